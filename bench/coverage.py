"""Coverage of 95% intervals and size of 5% tests when the model is wrong.

    python bench/coverage.py [--samples 4000] [--rows 500] [--seed 0]
    python bench/coverage.py --small [--samples 4000]

Every target is known in closed form. The script exits with 1 if a robust method is outside 93-97% or 3-7%;
with --small, it marks any default that is outside 92-98%.
"""

import argparse
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from timing import header, row

import jaxlik as jl
from jaxlik.render import Rounded, Table

REPLICATES = 199


def heteroskedastic(rng, shape):
    """A normal regression whose noise grows with |x|. The target is the true line, and z is useless."""
    x, z = rng.normal(size=(2, *shape))
    y = 1 + x + np.sqrt((1 + x**2 + z**2) / 3) * rng.normal(size=shape)
    fits = jl.fit_many(jl.families.normal("y ~ x + z"), {}, over={"x": x, "z": z, "y": y})
    return fits, "loc.x", 1.0, {"x": 1.0, "z": 0.0}


def overdispersed(rng, shape):
    """A Poisson regression of negative binomial counts. The mean is right, and the factor is useless."""
    x, f = rng.uniform(-1, 1, shape[1]), rng.choice(["a", "b", "c"], shape[1])
    y = rng.poisson(np.exp(1 + 0.5 * x) * rng.gamma(2, 0.5, shape))
    return jl.fit_many(jl.families.poisson("y ~ x + f"), {"x": x, "f": f}, over={"y": y}), "mean.x", 0.5, "f"


def skewed(rng, shape):
    """An exponential model of gamma data with shape 1/2. The target is the true mean."""
    fits = jl.fit_many(jl.families.exponential("y"), {}, over={"y": rng.gamma(0.5, 4, shape)})
    return fits, "mean", 2.0, {"mean": 2.0}


def clustered(rng, shape):
    """A normal regression that ignores the effects of 50 clusters, in the regressor and in the noise."""
    cluster = np.arange(shape[1]) % 50
    x, noise = rng.normal(size=(2, *shape)) + rng.normal(size=(2, shape[0], 50))[..., cluster]
    fits = jl.fit_many(jl.families.normal("y ~ x"), {"c": cluster}, over={"x": x, "y": x + noise}, cluster="c")
    return fits, "loc.x", 1.0, {"x": 1.0}


def percent(events):
    return Rounded(100 * np.mean(events), 1)


def covers(lower, upper, target):
    return percent((lower <= target) & (target <= upper))


def coverage(fits, name, target, **options):
    return covers(*fits.confint(names=name, **options)[:, 0].T, target)


def tail_quantile(rng, shape):
    """The 99.5% quantile of a normal model of logistic data. Its target is that of the closest normal."""
    fits = jl.fit_many(jl.families.normal("y"), {}, over={"y": rng.logistic(size=shape)})
    function, target = (lambda p: jnp.add(p["loc"], 2.5758 * p["scale"])), 2.5758 * np.pi / np.sqrt(3)
    options = [{}, {"method": "profile"}, {"method": "bootstrap", "replicates": REPLICATES}]
    options += [{"kind": "model"}, {"kind": "model", "method": "profile"}]
    return [covers(one.lower, one.upper, target) for one in (fits.derive(function, **x) for x in options)]


def two_targets(rng, shape):
    """A line through y = x² + noise. The slope's target is 0, or at the sample's own x the slope of x² on x."""
    x = rng.normal(size=shape)
    model = jl.families.normal("y ~ x", scale=jl.fixed(1.0))
    fits = jl.fit_many(model, {}, over={"x": x, "y": x**2 + rng.normal(size=shape) * np.sqrt(1 + x**2)})
    centred = x - x.mean(axis=1, keepdims=True)
    targets = {"population": 0.0, "conditional": (centred * x**2).sum(axis=1) / (centred**2).sum(axis=1)}
    kinds = ["robust", "jackknife", "conditional", "model"]
    rows = [[label, *(coverage(fits, "x", one, kind=kind) for kind in kinds)] for label, one in targets.items()]
    return Table(["target", *kinds], rows, "A line through a parabola: coverage of the slope, %")


def information(rng, shape):
    x, rows = rng.normal(size=shape[1]), []
    for label, noise in (("normal (size)", rng.normal(size=shape)), ("t, 8 df (power)", rng.standard_t(8, shape))):
        fits = jl.fit_many(jl.families.normal("y ~ x"), {"x": x}, over={"y": x + noise})
        tests = fits.information_test(replicates=99), fits.information_test("asymptotic")
        rows.append([label, *(percent(one.pvalue <= 0.05) for one in tests)])
    return Table(["noise", "bootstrap", "asymptotic"], rows, "Information test of a normal regression: rejections, %")


def decay(y, t, top, rate, scale):
    return jax.scipy.stats.norm.logpdf(y, top * jnp.exp(-rate * t), scale)


def small_cases(rng, samples, n):
    """Each is a label, its fits, a parameter, and that parameter's target."""
    families, arm, x, shape = jl.families, np.arange(n) % 2 * 1.0, np.linspace(-1, 1, n), (samples, n)
    fits = lambda model, y, x=arm, **options: jl.fit_many(model, {"x": x}, over={"y": y * 1.0}, **options)
    noise = lambda: rng.normal(size=shape)
    yield "normal, two arms", fits(families.normal("y ~ x"), noise()), "loc.x", 0.0
    yield "normal, noise grows with \\|x\\|", fits(families.normal("y ~ x"), noise() * (0.5 + abs(x)), x), "loc.x", 0.0
    counts = rng.negative_binomial(5, 5 / 55, shape)
    yield "negative binomial, two arms", fits(families.negative_binomial("y ~ x"), counts), "mean.x", 0.0
    yield "the same counts as Poisson", fits(families.poisson("y ~ x"), counts), "mean.x", 0.0
    yield "gamma, two arms", fits(families.gamma("y ~ x"), rng.gamma(4, 1, shape)), "mean.x", 0.0
    yield "logistic slope", fits(families.bernoulli("y ~ x"), rng.logistic(size=shape) < x, x), "prob.x", 1.0
    curve = jl.Model(decay, t="x", top=jl.real(init=5.0), rate=jl.real(init=1.0), scale=jl.positive())
    yield "a user's decay curve", fits(curve, 5 * np.exp(-(x + 1)) + 0.3 * noise(), x + 1), "rate", 1.0
    cluster = np.repeat(np.arange(n), 5)
    y = rng.normal(size=(samples, 5 * n)) + noise()[:, cluster]
    yield "clusters of 5, two arms", fits(families.normal("y ~ x"), y, arm[cluster], cluster=cluster), "loc.x", 0.0
    yield "the mean of an exponential", fits(families.exponential("y"), rng.exponential(2, shape)), "mean", 2.0
    yield "the scale of a normal", fits(families.normal("y"), noise()), "scale", 1.0


def small_samples(samples, seed):
    """A test covers where it does not reject the target. A sample without an answer does not count."""
    rows = {}
    for n in (6, 12, 30, 100):
        for label, fits, name, target in small_cases(np.random.default_rng([seed, n]), samples, n):
            ends = (fits.confint(names=name, method=x)[:, 0] for x in ("wald", "profile"))
            events = [((x[:, 0] <= target) & (target <= x[:, 1]))[~np.isnan(x).any(axis=1)] for x in ends]
            pvalues = (fits.test(name, target, method=x).pvalue for x in ("score", "lr"))
            rates = [100 * one.mean() for one in [*events, *(p[~np.isnan(p)] >= 0.05 for p in pvalues)]]
            cells = [f"{x:.0f}" if 91.5 <= x < 98.5 else f"**{x:.0f}**" for x in rates]
            rows.setdefault(label, []).append(", ".join(cells))
    print("Coverage, %, by Wald, profile, score and LR")
    header("case", "6 rows or clusters", 12, 30, 100)
    for label, cells in rows.items():
        row(label, *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=4000)
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--small", action="store_true")
    arguments = parser.parse_args()
    if arguments.small:
        with warnings.catch_warnings(action="ignore", category=jl.FitWarning):
            return small_samples(arguments.samples, arguments.seed)
    shape, generators = (arguments.samples, arguments.rows), iter(np.random.default_rng(arguments.seed).spawn(7))

    intervals, tests = [], []
    for case in (heteroskedastic, overdispersed, skewed, clustered):
        fits, name, target, null = case(next(generators), shape)
        robust = [
            coverage(fits, name, target, method=x, replicates=REPLICATES) for x in ("wald", "profile", "bootstrap")
        ]
        classical = [coverage(fits, name, target, method=x, kind="model") for x in ("wald", "profile")]
        intervals.append([case.__name__, *robust, *classical])
        found = [fits.test(null, method=x, kind=kind) for kind in (None, "model") for x in ("wald", "score", "lr")]
        tests.append([case.__name__, int(found[0].df.max()), *(percent(one.pvalue < 0.05) for one in found)])
    intervals.append(["tail quantile", *tail_quantile(next(generators), shape)])
    conditional = two_targets(next(generators), shape)

    error = 100 * np.sqrt(0.05 * 0.95 / shape[0])
    print(f"{shape[0]:,} samples of {shape[1]:,} rows. The standard error of a nominal rate is {error:.2f} points.")
    titles = ["case", "Wald", "profile", "bootstrap", "model Wald", "model profile"]
    print("", Table(titles, intervals, "Coverage of 95% intervals, %"), sep="\n")
    titles = ["case", "df", "Wald", "score", "LR", "model Wald", "model score", "model LR"]
    print("", Table(titles, tests, "Rejections by 5% tests of a true null, %"), "", conditional, sep="\n")
    print("", information(next(generators), shape), sep="\n")
    covered = [one for line in intervals for one in line[1:4]] + [conditional.rows[0][1], conditional.rows[1][3]]
    return not all(93 <= x.value <= 97 for x in covered) or not all(3 <= x.value <= 7 for r in tests for x in r[2:5])


if __name__ == "__main__":
    sys.exit(main())
