"""The five workloads at a GPU's sizes: their answers against the CPU's, their times against the goals.

    python bench/gpu.py [NAME ...]

Without a GPU it rehearses: the CPU executes the GPU's programs, and only the host's share is measured.
"""

import argparse
import contextlib
import math
import sys
from pathlib import Path

import jax
import workloads
from speed import check
from timing import ceilings, describe, header, once, row, seconds, warm

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from gpu_path import as_on_a_gpu, watched  # noqa: E402

# On an H100: seconds, or None for 1.3 times the copy to the card; and how many times quicker than plain JAX.
GOALS = {"single": (None, 2), "subsets": (0.25, 5), "responses": (0.1, 2), "groups": (0.3, 2), "spots": (0.4, 2)}


def host_cells(workload):
    host = math.inf
    for _ in range(2):  # the first may pay for memory that the process has never touched
        with watched() as traffic:
            workload.ours()
        host = min(host, traffic.host)
    copy = min(once(lambda: [one.copy() for one in workload.inputs])[0] for _ in range(2))
    sent = f"{traffic.sent / 1e6:,.0f} of {sum(one.nbytes for one in workload.inputs) / 1e6:,.0f}"
    counts = f"{len(traffic.programs)}, {traffic.programs.total()}, {traffic.waits}"
    return f"{seconds(host)} ({seconds(0.1 + copy / 2)})", sent, counts


def timed_cells(name, workload, ours, first, copy_rate):
    time, (goal, lead), trials = warm(workload.ours), GOALS[name], []
    for chunk in workload.chunks:
        check("Plain JAX", ours, workload.plain(chunk), workload.compared)
        trials.append(once(lambda chunk=chunk: workload.plain(chunk))[0])
    goal = goal or 1.3 * sum(one.nbytes for one in workload.inputs) / copy_rate
    return seconds(first), f"{seconds(time)} ({seconds(goal)})", f"{min(trials) / time:.1f}× ({lead}×)"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    names, is_real = parser.parse_args().names or GOALS, jax.default_backend() != "cpu"
    describe()
    if is_real:
        copy_rate = ceilings()[2]
    else:
        print("Rehearsed: no GPU was found, so no time on a device is given.")
    timed = ["first call", "warm (goal)", "against plain JAX (goal)"] * is_real
    header("workload", "host (goal)", "MB sent, of the input's", "programs, launches, waits", *timed)
    for name in names:
        workload = workloads.GPU[name]()
        with contextlib.nullcontext() if is_real else as_on_a_gpu():
            first, ours = once(workload.ours)
            cells = host_cells(workload)
        ours = workload.aligned(ours)
        check("The CPU", ours, workload.aligned(workload.ours(device="cpu")), slice(None), share=1.0)
        row(workload.description, *cells, *(timed_cells(name, workload, ours, first, copy_rate) if is_real else ()))
        del workload, ours


if __name__ == "__main__":
    main()
