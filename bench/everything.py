"""Time every family, wrapper, method, criterion and file format once, small and large, to find what is out of line.

python bench/everything.py [WORD ...]
"""

import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from timing import describe, header, once, row, seconds

import jaxlik as jl

SIZES = (1000, 100_000)
RESPONSES = {"real": "real", "positive": "size", "nonnegative": "size", "unit": "share", "binary": "flag"}


def make_table(rows):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(rows, 6)), columns=list("abcdef"))
    scale, chance = np.exp(0.3 * table.a), rng.beta(3, 5, rows)
    return table.assign(
        real=table.a + rng.standard_t(5, rows) + rng.gumbel(size=rows),
        size=scale * rng.gamma(2, 1, rows) / rng.gamma(4, 0.25, rows) + 0.01,
        share=chance,
        flag=rng.logistic(size=rows) < table.a,
        count=rng.negative_binomial(2, 2 / (2 + 4 * scale)) * (rng.random(rows) > 0.2),
        hits=rng.binomial(10, chance),
        level=rng.integers(0, 4, rows),
        censored=rng.random(rows) < 0.2,
        firm=np.arange(rows) % 100,
    )


def family(name):
    make = getattr(jl.families, name)
    if name == "multivariate_normal":
        return make("cbind(real, size) ~ a + b")
    if "binomial" in name and "negative" not in name:
        return make("hits ~ a + b", trials=10)
    support = make("y").density.support
    return make(f"{RESPONSES.get(support, 'level' if support == 'categories' else 'count')} ~ a + b")


def jobs(table, folder):
    """Each job's name and a function that runs it."""
    models = {name: family(name) for name in jl.families.__all__}
    models |= {f"censored {x}": jl.censored(models[x], right="censored") for x in ("weibull", "gamma", "student_t")}
    models |= {"truncated lognormal": jl.truncated(models["lognormal"], lower=0.005)}
    models |= {"hurdle": jl.hurdle(models["negative_binomial"]), "mixture": jl.mixture(jl.families.normal("real"), 2)}
    for name, model in models.items():
        yield f"fit {name}", lambda model=model: jl.fit(model, table)
    model, wide = models["negative_binomial"], jl.families.negative_binomial("count ~ a + b + c + d + e + f")
    for option, value in {"cluster": "firm", "lags": 10, "weights": "size", "starts": 8}.items():
        yield f"fit with {option}", lambda options={option: value}: jl.fit(model, table, **options)
    fit = lambda: jl.fit(model, table)
    for kind in ("opg", "conditional", "jackknife"):
        yield f"cov {kind}", lambda kind=kind: fit().cov(kind)
    yield "confint profile", lambda: fit().confint(method="profile")
    yield "bootstrap 200", lambda: fit().bootstrap(200)
    yield "derive profile", lambda: fit().derive(lambda params: params["mean"][1] / params["size"], method="profile")
    for method in ("wald", "score", "lr"):
        yield f"test {method}", lambda method=method: fit().test("b", method=method)
    yield "information_test", lambda: fit().information_test()
    for name in ("summary", "influence", "leverage", "residuals", "simulate"):
        yield name, lambda name=name: getattr(fit(), name)()
    yield "predict mean", lambda: fit().predict(table, level=0.95)
    yield "predict quantile", lambda: fit().predict(table, p=0.9)
    for criterion in ("auto", "bic", "loo", "in_sample_tic", "cv"):
        yield f"select 64 by {criterion}", lambda name=criterion: jl.select(jl.subsets(wide), table, criterion=name)
    yield "select 64 with cluster", lambda: jl.select(jl.subsets(wide), table, cluster="firm")
    yield "stepwise", lambda: jl.select(jl.stepwise(wide), table)
    yield "confidence_set 64", lambda: jl.select(jl.subsets(wide), table).confidence_set()
    yield "certify 64", lambda: jl.oracle.certify(jl.subsets(wide), table)
    for suffix, write in {"csv": table.to_csv, "parquet": table.to_parquet, "xlsx": table[:20_000].to_excel}.items():
        write(path := Path(folder) / f"table.{suffix}", index=False)
        yield f"read {suffix}", lambda path=path: jl.read_table(path)


def main():
    describe()
    warnings.simplefilter("ignore", jl.FitWarning)
    header("job", *(f"{rows:,} rows, {when}" for rows in SIZES for when in ("first", "warm")))
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        for pair in zip(*(jobs(make_table(rows), folder) for rows, folder in zip(SIZES, (small, large)))):
            if not sys.argv[1:] or any(word in pair[0][0] for word in sys.argv[1:]):
                row(pair[0][0], *(seconds(once(job)[0]) for _, job in pair for _ in range(2)))


if __name__ == "__main__":
    main()
