"""Time a study of 10,000 replicates of a 200-row regression: `python bench/study.py [replicates]`."""

import resource
import sys
import time

import jaxlik as jl


def regressors(rng, n):
    return {"x1": rng.normal(size=n), "x2": rng.normal(size=n)}


def truth(rng, x):
    return {"y": x["x1"] + x["x2"] ** 2 / 2 + rng.normal(size=len(x["x1"]))}


def main(replicates=10_000):
    model = jl.families.normal("y ~ x1 + x2")
    cases = {
        "redrawn, with compilation": {},
        "redrawn": {},
        "fixed, with compilation": {"designs": "fixed"},
        "fixed": {"designs": "fixed"},
    }
    print(f"{replicates:,} replicates of {model!r} on 200 rows")
    for name, options in cases.items():
        start = time.perf_counter()
        jl.study(truth, model, regressors=regressors, sizes=200, replicates=replicates, **options).summary()
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        print(f"{name:<28}{seconds:6.1f} s{peak:8,.0f} MB at the peak so far", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
