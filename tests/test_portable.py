"""Starts, tests of the data and links give the same results under `jax.jit` as in NumPy."""

import pickle
from functools import partial

import jax
import numpy as np
import pytest

import jaxlik as jl
from jaxlik.model import families
from jaxlik.model.density import call

QUICK = {"xla_backend_optimization_level": 0}
RNG = np.random.default_rng(0)
X = RNG.normal(size=60)
Z = X + RNG.normal(size=(3, 60))
POSITIVE, COUNTS = np.exp(Z), RNG.poisson(np.exp(Z / 2)).clip(max=9)
FLAGS = RNG.integers(0, 2, (2, *Z.shape))
COLUMNS = {"left": FLAGS[0], "right": FLAGS[1], "interval_end": POSITIVE + FLAGS[0], "trials": COUNTS + FLAGS[0]}
RESPONSES = {"real": Z, "positive": POSITIVE, "unit": 1 / (1 + POSITIVE), "binary": (Z > 0) * 1, "counts": COUNTS}
RESPONSES |= {"categories": COUNTS.clip(max=2)}  # of four levels, so the last is never seen
VECTORS, EDGED = np.stack([Z, Z**2, POSITIVE, 1 / POSITIVE], axis=-1), POSITIVE * FLAGS[1]
TRIALS = {"binomial": {"trials": "n"}, "beta_binomial": {"trials": 9}}

# For each model, how to build it, and its response unless that follows from the support.
MODELS = {name: (partial(getattr(families, name), "y", **TRIALS.get(name, {})), None) for name in families.__all__}
MODELS |= {
    "multivariate_normal": (lambda: families.multivariate_normal("y"), VECTORS),
    "float levels": (lambda: families.ordinal("y", link="cloglog"), RESPONSES["categories"] * 1.0),
    "censored": (lambda: jl.censored(families.weibull("y"), right="r"), POSITIVE),
    "censored at the edge": (lambda: jl.censored(families.weibull("y"), "l", "r", upper="u"), EDGED),
    "censored counts": (lambda: jl.censored(families.poisson("y"), upper="u"), COUNTS),
    "truncated": (lambda: jl.truncated(families.normal("y"), -1, 2), Z),
    "hurdle": (lambda: jl.hurdle(jl.truncated(families.gamma("y"), 0.2)), EDGED),
    "zero_inflated": (lambda: jl.zero_inflated(families.binomial("y", trials="n")), COUNTS * 1.0),
    "mixture": (lambda: jl.mixture([families.normal("y"), families.gamma("y"), families.cauchy("y")]), Z),
    "mixture with tests": (lambda: jl.mixture([families.binomial("y", trials=n) for n in (9, 12)]), COUNTS),
    "mixture of levels": (lambda: jl.mixture(families.categorical("y"), 2), RESPONSES["categories"]),
    "mixture of vectors": (lambda: jl.mixture(families.multivariate_normal("y"), 2), VECTORS),
}


def regress(has_formula, name, z):
    level = z.mean(axis=1, keepdims=True)
    centred = X - X.mean()
    return level + (z @ centred)[:, None] * centred / (centred @ centred) if has_formula else level


def assert_same_when_jitted(function, *arguments):
    with jax.enable_x64(True):
        found = jax.tree.map(np.asarray, jax.jit(function, compiler_options=QUICK)(*arguments))
    same = lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-12, strict=True)
    with np.errstate(all="ignore"):
        jax.tree.map(same, found, function(*arguments))
    return found


@pytest.mark.parametrize("name", MODELS)
def test_start_and_tests_are_portable_and_equal_each_time_they_are_built(name):
    build, y = MODELS[name]
    model = build().sized(4)
    density, again = model.density, build().density
    y = RESPONSES[density.support] if y is None else y
    assert density.portable and pickle.loads(pickle.dumps(density)).portable
    assert {density.start, *density.requires.values()} == {again.start, *again.requires.values()}
    shapes = {name: one.shape for name, one in model.parameters.items()}

    def run(y, values):
        fits = [partial(regress, has_formula) for has_formula in (False, True)]
        starts = [call(density.start, values | {"regress": fit, "shapes": shapes}, y) for fit in fits]
        return starts, [call(test, values, y) for test in density.requires.values()], density.domain.contains(y / 2)

    values = COLUMNS | {name: one.argument() for name, one in model.fixed.items()}
    starts = assert_same_when_jitted(run, y, values)[0]
    assert all(np.isfinite(one).all() for one in jax.tree.leaves(starts))


def test_a_wrapper_is_portable_unless_a_part_has_numpy_code():
    def wrapped(**extras):
        own = jl.Model(jl.Density(lambda y, loc: -abs(y - loc), **extras), loc=jl.real())
        return jl.mixture([own, families.normal("y")]).density

    assert wrapped().portable
    assert not wrapped(start=lambda y: {}).portable and not wrapped(requires={"y is not 0": np.nonzero}).portable


def test_wrappers_of_one_likelihood_with_different_starts_differ():
    logpdf = lambda y, loc: -abs(y - loc)
    models = [jl.Model(jl.Density(logpdf, start=lambda y: {}), loc=jl.real()) for _ in range(2)]
    first, second = (jl.mixture(one, 2).density for one in models)
    assert first.logpdf is second.logpdf and first.start != second.start


PARAMETERS = [jl.real(shape=2), jl.simplex(3), jl.ordered(3), jl.covariance(3)]
PARAMETERS += [jl.positive(link=link) for link in ("log", "softplus")]
PARAMETERS += [jl.interval(-1, 2, link=link) for link in ("logit", "probit", "cloglog")]


@pytest.mark.parametrize("parameter", PARAMETERS, ids=lambda one: repr(one.link))
def test_links_are_portable(parameter):
    link, shape = parameter.link, parameter.shape

    def run(free):
        natural = link.to_natural(free, shape)
        back, outside = link.to_free(natural, shape), link.to_free(-3 * natural, shape)
        return back, outside, link.reported(free, shape), link.jacobian(free, shape)

    free = X[: 4 * parameter.size].reshape(4, -1)
    np.testing.assert_allclose(assert_same_when_jitted(run, free)[0], free)
