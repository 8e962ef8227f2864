"""Time the main workloads beside their peers, and check that the answers agree.

    python bench/speed.py [--other-sizes] [NAME ...]

It runs on the CPU. `gpu.py` has the sizes for a GPU.
"""

import argparse

import jax
import numpy as np
import workloads
from timing import ceilings, describe, header, once, row, seconds, warm


def check(label, ours, theirs, compared, members=slice(None), share=0.99):
    """Estimates within 0.01 standard errors, and errors and TIC to match, in this share of the members."""
    estimate, errors, tic = (None if one is None else one[members] for one in ours)
    agrees = ~(np.abs(tic - theirs[2]) > 0.02)
    if estimate is not None:
        estimate, errors, other, other_errors = (np.atleast_2d(x)[:, compared] for x in (estimate, errors, *theirs[:2]))
        agrees &= (np.abs(estimate - other) < 0.01 * errors).all(axis=1)
        agrees &= np.isclose(errors, other_errors, rtol=0.01).all(axis=1)
    if not np.isfinite(tic).all() or agrees.mean() < share:
        raise SystemExit(f"{label} agrees with jaxlik in only {agrees.mean():.1%} of members.")


def loop_time(workload, fit_one, ours):
    """Scaled up from at most 100 members."""
    members = np.unique(np.linspace(0, workload.members - 1, 100).astype(int))
    loop = lambda: [fit_one(i) for i in members]
    estimates, errors, tics = zip(*loop())
    check("The loop", ours, (estimates, errors, np.array(tics)), workload.compared, members)
    return warm(loop) * workload.members / len(members)


def measure(name, workload):
    first, ours = once(workload.ours)
    time, ours = warm(workload.ours), workload.aligned(ours)
    against = lambda theirs: f"{seconds(theirs)} ({theirs / time:.1f}×)"
    workload.ours(kind="robust")
    default, trials = against(warm(lambda: workload.ours(kind="robust"))), {}
    for chunk in workload.chunks:
        check("Plain JAX", ours, workload.plain(chunk), workload.compared)
        trials[chunk] = once(lambda chunk=chunk: workload.plain(chunk))[0]
    cells = [against(warm(lambda: workload.plain(min(trials, key=trials.get))))]
    if workload.loop is not None:
        cells.append(against(loop_time(workload, workload.loop, ours)))
        if workload.tuned_loop is not None:
            cells[-1] += f"; hand-tuned {against(loop_time(workload, workload.tuned_loop, ours))}"
        for label, other in workload.others.items():
            check(label, ours, other(), workload.compared)
            cells[-1] += f"; {label} {against(warm(other))}"
    row(f"{name}: {workload.description}", seconds(first), seconds(time), default, *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--other-sizes", action="store_true")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    describe()
    flops, bandwidth, copy_rate = ceilings()
    print(f"GEMM {flops / 1e9:,.0f} Gflop/s, memory {bandwidth / 1e9:,.1f} GB/s, host copy {copy_rate / 1e9:,.1f} GB/s")
    header("workload", "first call", "warm", "with default errors", "plain JAX", "statsmodels or SciPy loop")
    chosen = workloads.OTHER_SIZES if arguments.other_sizes else workloads.CPU
    for name, make in chosen.items():
        if not arguments.names or name.partition(",")[0] in arguments.names:
            measure(name, make())


if __name__ == "__main__":
    main()
