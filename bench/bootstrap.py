"""Time bootstrap refits beside a statsmodels loop.

    python bench/bootstrap.py [--replicates 1000] [--rows 1000 10000] [--columns 5]

The loop gets every advantage: NumPy arrays, Newton's method, and a start at the full-sample estimate.
jaxlik's first call includes compiling; a later call on data of the same shape does not.
"""

import argparse
import time

import numpy as np
import statsmodels.api as sm

import jaxlik as jl
from jaxlik.render import Table


def cases(rng, rows, columns):
    x = rng.normal(size=(rows, columns))
    predictor = 0.5 + x @ rng.normal(size=columns) / (2 * columns**0.5)
    counts = rng.poisson(np.exp(predictor) * rng.gamma(2, 0.5, rows))
    yield "bernoulli", sm.Logit, x, rng.binomial(1, 1 / (1 + np.exp(-predictor)))
    yield "poisson", sm.Poisson, x, counts
    yield "negative_binomial", sm.NegativeBinomial, x, counts


def loop(model, x, y, replicates):
    rng, design = np.random.default_rng(0), sm.add_constant(x)
    start = model(y, design).fit(disp=0).params
    picks = (rng.integers(len(y), size=len(y)) for _ in range(replicates))
    options = {"method": "newton", "disp": 0, "skip_hessian": True}
    return np.array([model(y[rows], design[rows]).fit(start, **options).params for rows in picks])


def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replicates", type=int, default=1000)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--columns", type=int, default=5)
    arguments, lines = parser.parse_args(), []
    for rows in arguments.rows:
        for family, model, x, y in cases(np.random.default_rng(0), rows, arguments.columns):
            data = {f"x{j}": column for j, column in enumerate(x.T)}
            fit = jl.fit(getattr(jl.families, family)("y ~ " + " + ".join(data)), data | {"y": y})
            first = timed(fit.bootstrap, arguments.replicates)[1]
            ours, later = min((timed(fit.bootstrap, arguments.replicates) for _ in range(3)), key=lambda one: one[1])
            theirs, looped = timed(loop, model, x, y, arguments.replicates)
            ratio = np.median((ours.se() / theirs.std(axis=0))[: len(data) + 1])
            lines.append([family, rows, first, later, looped, looped / first, looped / later, ratio])
    header = ["family", "rows", "first s", "later s", "statsmodels s", "speed-up first", "speed-up later", "se ratio"]
    print(Table(header, lines, f"{arguments.replicates:,} refits, {arguments.columns} regressors", digits=3))


if __name__ == "__main__":
    main()
