"""Time the main workloads beside their peers, and check that the answers agree.

    python bench/speed.py [--other-sizes] [NAME ...]

With a GPU it uses the GPU's sizes, and leaves out the peers that run on a CPU.
"""

import argparse

import jax
import numpy as np
import workloads
from timing import ceilings, describe, header, once, row, seconds, warm

from jaxlik.engine.solve import driver


def check(label, ours, theirs, compared, members=slice(None)):
    """Estimates within 0.01 standard errors, and errors and TIC to match, in 99 of 100 members."""
    estimate, errors, tic = (None if one is None else one[members] for one in ours)
    agrees = ~(np.abs(tic - theirs[2]) > 0.02)
    if estimate is not None:
        estimate, errors, other, other_errors = (np.atleast_2d(x)[:, compared] for x in (estimate, errors, *theirs[:2]))
        agrees &= (np.abs(estimate - other) < 0.01 * errors).all(axis=1)
        agrees &= np.isclose(errors, other_errors, rtol=0.01).all(axis=1)
    if not np.isfinite(tic).all() or agrees.mean() < 0.99:
        raise SystemExit(f"{label} agrees with jaxlik in only {agrees.mean():.1%} of members.")


def resident_time(workload):
    """The time in the solver alone, when the data are already on the device."""
    climb, spent = driver.climb, []

    def timed(*arguments):
        taken, result = once(lambda: climb(*arguments))
        spent.append(taken)
        return result

    driver.climb = timed
    try:
        workload.ours()
    finally:
        driver.climb = climb
    return sum(spent)


def loop_time(workload, fit_one, ours):
    """Scaled up from at most 100 members."""
    members = np.unique(np.linspace(0, workload.members - 1, 100).astype(int))
    loop = lambda: [fit_one(i) for i in members]
    estimates, errors, tics = zip(*loop())
    check("The loop", ours, (estimates, errors, np.array(tics)), workload.compared, members)
    return warm(loop) * workload.members / len(members)


def measure(name, workload, copy_rate):
    first, ours = once(workload.ours)
    time = warm(workload.ours)
    against = lambda theirs: f"{seconds(theirs)} ({theirs / time:.1f}×)"
    trials = {}
    for chunk in workload.chunks:
        check("Plain JAX", ours, workload.plain(chunk), workload.compared)
        trials[chunk] = once(lambda chunk=chunk: workload.plain(chunk))[0]
    cells = [against(warm(lambda: workload.plain(min(trials, key=trials.get))))]
    if jax.default_backend() != "cpu":
        cells += [seconds(resident_time(workload)), seconds(sum(one.nbytes for one in workload.inputs) / copy_rate)]
    elif workload.loop is not None:
        cells.append(against(loop_time(workload, workload.loop, ours)))
        if workload.tuned_loop is not None:
            cells[-1] += f"; hand-tuned {against(loop_time(workload, workload.tuned_loop, ours))}"
        for label, other in workload.others.items():
            check(label, ours, other(), workload.compared)
            cells[-1] += f"; {label} {against(warm(other))}"
    row(f"{name}: {workload.description}", seconds(first), seconds(time), *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--other-sizes", action="store_true")
    arguments, is_cpu = parser.parse_args(), jax.default_backend() == "cpu"
    describe()
    flops, bandwidth, copy_rate = ceilings()
    print(f"GEMM {flops / 1e9:,.0f} Gflop/s, memory {bandwidth / 1e9:,.1f} GB/s, host copy {copy_rate / 1e9:,.1f} GB/s")
    rest = ["statsmodels or SciPy loop"] if is_cpu else ["data on the device", "host copy"]
    header("workload", "first call", "warm", "plain JAX", *rest)
    chosen = workloads.OTHER_SIZES if arguments.other_sizes else workloads.CPU if is_cpu else workloads.GPU
    for name, make in chosen.items():
        if not arguments.names or name.partition(",")[0] in arguments.names:
            measure(name, make(), copy_rate)


if __name__ == "__main__":
    main()
