"""The contract that every family keeps, against SciPy, and how a formula becomes a model."""

import pickle
import subprocess
import sys
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest
from scipy import special, stats

import jaxlik as jl
from jaxlik.model import families
from jaxlik.model.density import call
from jaxlik.model.families.draws import log_gamma_ratio, poisson_count

# Compiling is most of these tests' time. The older code generator is twice as quick where it still exists.
QUICK = {"xla_backend_optimization_level": 0}
QUICK |= {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
CUTS = np.array([-0.8, 0.3, 1.5])
ODDS = np.array([0.5, -0.4])
COV = np.array([[2.0, -0.6], [-0.6, 0.5]])


class Case(NamedTuple):
    params: dict[str, Any]
    law: Any  # the same distribution in SciPy
    options: dict[str, Any] = {}
    size: int = 1  # the response's levels, or its length


def masses(values):
    return stats.rv_discrete(values=(np.arange(len(values)), values / np.sum(values)))


def inflated(law, zero):
    return masses((1 - zero) * law.pmf(np.arange(150)) + zero * (np.arange(150) == 0))


def ordinal(link, latent):
    law = masses(np.diff(latent.cdf([-np.inf, *(CUTS - 0.4), np.inf])))
    return Case({"loc": 0.4, "cuts": CUTS}, law, {"link": link}, 4)


CASES = {
    "normal": Case({"loc": 1, "scale": 2}, stats.norm(1, 2)),
    "logistic": Case({"loc": 1, "scale": 2}, stats.logistic(1, 2)),
    "cauchy": Case({"loc": 1, "scale": 2}, stats.cauchy(1, 2)),
    "gumbel": Case({"loc": 1, "scale": 2}, stats.gumbel_r(1, 2)),
    "student_t": Case({"loc": 1, "scale": 2, "df": 3.5}, stats.t(3.5, 1, 2)),
    "gev": Case({"loc": 1, "scale": 2, "shape": 0.2}, stats.genextreme(-0.2, 1, 2)),
    "skew_normal": Case({"loc": 1, "scale": 2, "shape": -3}, stats.skewnorm(-3, 1, 2)),
    "exponential": Case({"mean": 2}, stats.expon(scale=2)),
    "gamma": Case({"mean": 2, "shape": 0.8}, stats.gamma(0.8, scale=2.5)),
    "inverse_gamma": Case({"scale": 2, "shape": 3}, stats.invgamma(3, scale=2)),
    "inverse_gaussian": Case({"mean": 2, "shape": 5}, stats.invgauss(0.4, scale=5)),
    "lognormal": Case({"loc": 1, "scale": 0.6}, stats.lognorm(0.6, scale=np.e)),
    "weibull": Case({"scale": 2, "shape": 1.7}, stats.weibull_min(1.7, scale=2)),
    "loglogistic": Case({"scale": 2, "shape": 3}, stats.fisk(3, scale=2)),
    "burr": Case({"scale": 2, "shape": 3, "tail": 0.7}, stats.burr12(3, 0.7, scale=2)),
    "pareto": Case({"scale": 2, "shape": 2.5}, stats.lomax(2.5, scale=2)),
    "generalized_pareto": Case({"scale": 2, "shape": -0.2}, stats.genpareto(-0.2, scale=2)),
    "beta": Case({"mean": 0.3, "precision": 5}, stats.beta(1.5, 3.5)),
    "bernoulli": Case({"prob": 0.3}, stats.bernoulli(0.3)),
    "bernoulli probit": Case({"prob": 0.3}, stats.bernoulli(0.3), {"link": "probit"}),
    "binomial": Case({"prob": 0.7}, stats.binom(12, 0.7), {"trials": 12, "link": "cloglog"}),
    "beta_binomial": Case({"prob": 0.3, "precision": 5}, stats.betabinom(12, 1.5, 3.5), {"trials": 12}),
    "poisson": Case({"mean": 3}, stats.poisson(3)),
    "negative_binomial": Case({"mean": 8, "size": 2}, stats.nbinom(2, 0.2)),
    "zero_inflated_poisson": Case({"mean": 3, "zero": 0.3}, inflated(stats.poisson(3), 0.3)),
    "zero_inflated_negative_binomial": Case({"mean": 6, "size": 4, "zero": 0.3}, inflated(stats.nbinom(4, 0.4), 0.3)),
    "categorical": Case({"log_odds": ODDS}, masses(special.softmax([0, *ODDS])), size=3),
    "ordinal": ordinal("logit", stats.logistic),
    "ordinal probit": ordinal("probit", stats.norm),
    "ordinal cloglog": ordinal("cloglog", stats.gumbel_l),
    "multivariate_normal": Case({"loc": ODDS, "cov": COV}, stats.multivariate_normal(ODDS, COV), size=2),
}


def build(name, formula="y ~ x", **options):
    return getattr(families, name.split()[0])(formula, **CASES[name].options | options)


def arguments(model, params):
    """What the density receives at these natural-scale values."""
    held = model.update(**{name: jl.fixed(value) for name, value in params.items()})
    return {name: one.argument() for name, one in held.fixed.items()}


def evaluate(name, **inputs):
    """Each named extra of the family, mapped over its input. Those that the family lacks are left out."""
    model = build(name).sized(CASES[name].size)

    def run(values, inputs):
        found = {"mean": call(model.density.mean, values)} if model.density.mean else {}
        for extra, leading in inputs.items():
            if function := getattr(model.density, extra):
                found[extra] = jax.vmap(lambda one, function=function: call(function, values, one))(leading)
        return found

    with jax.enable_x64(True):
        results = jax.jit(run, compiler_options=QUICK)(arguments(model, CASES[name].params), inputs)
        return {extra: np.asarray(one) for extra, one in results.items()}


def keys(count):
    return jax.random.split(jax.random.key(0), count)


def test_every_family_has_a_case():
    assert {name.split()[0] for name in CASES} == set(families.__all__)


@pytest.mark.parametrize("name", [name for name in CASES if name != "multivariate_normal"])
def test_family_is_the_distribution_in_scipy(name):
    law, domain = CASES[name].law, build(name).density.domain
    p = np.array([0.001, 0.04, 0.31, 0.52, 0.83, 0.999])
    is_discrete, y = domain.kind == "discrete", law.ppf(p)
    anywhere = np.array([*y, y[2] + 0.5, -np.inf, -30, -1, 0, 1, 30, np.inf])
    y = y.astype(np.int64) if is_discrete else y

    searched = name.startswith("zero_inflated")  # their quantile is the wrapper's search, which is slow to compile
    inputs = {"logpdf": y, "logcdf": anywhere, "logsf": anywhere, "sample": keys(4000)}
    found = evaluate(name, **inputs, **{} if searched else {"quantile": p})

    np.testing.assert_allclose(found["logpdf"], law.logpmf(y) if is_discrete else law.logpdf(y), rtol=1e-11)
    if name != "categorical":
        below = law.cdf(np.floor(anywhere) if is_discrete else anywhere)
        np.testing.assert_allclose(np.exp(found["logcdf"]), below, rtol=1e-9, atol=1e-14)
        np.testing.assert_allclose(np.exp(found["logsf"]), 1 - below, rtol=1e-9, atol=1e-14)
    if "quantile" in found:
        np.testing.assert_allclose(found["quantile"], y, rtol=1e-10)
    if name != "cauchy":
        np.testing.assert_allclose(found["mean"], law.pk if domain.has_levels else law.mean(), rtol=1e-11)
    assert domain.contains(found["sample"]).all()
    # By the Dvoretzky-Kiefer-Wolfowitz inequality, a right sampler is this far out with chance 0.0006.
    grid = law.ppf(np.linspace(0.02, 0.98, 25))
    np.testing.assert_allclose((found["sample"][:, None] <= grid).mean(axis=0), law.cdf(grid), atol=0.032)


def test_multivariate_normal_is_the_distribution_in_scipy():
    law = CASES["multivariate_normal"].law
    y = law.rvs(5, random_state=0)
    found = evaluate("multivariate_normal", logpdf=y, sample=keys(20_000))
    np.testing.assert_allclose(found["logpdf"], law.logpdf(y), rtol=1e-12)
    np.testing.assert_allclose(found["mean"], ODDS)
    np.testing.assert_allclose(found["sample"].mean(axis=0), ODDS, atol=0.04)
    np.testing.assert_allclose(np.cov(found["sample"].T), COV, rtol=0.05)


@pytest.mark.parametrize("name", CASES)
def test_family_is_an_ordinary_model(name):
    model = build(name)
    assert model.name == name.split()[0]
    assert list(model.parameters) == list(CASES[name].params)
    assert [one.formula for one in model.parameters.values()] == ["x"] + [None] * (len(model.parameters) - 1)
    assert model.density.normalised
    assert model.density.logpdf is build(name, "z").density.logpdf
    assert repr(pickle.loads(pickle.dumps(model))) == repr(model)


@pytest.mark.parametrize(
    ("name", "params", "expected"),
    [
        ("student_t", {"df": 0.9}, np.nan),
        ("gev", {"shape": 1.2}, np.inf),
        ("gev", {"shape": 0.0}, 1 + 2 * np.euler_gamma),
        ("gev", {"shape": -0.04}, stats.genextreme(0.04, 1, 2).mean()),
        ("generalized_pareto", {"shape": 1.0}, np.inf),
        ("inverse_gamma", {"shape": 0.9}, np.inf),
        ("loglogistic", {"shape": 0.9}, np.inf),
        ("pareto", {"shape": 0.9}, np.inf),
        ("burr", {"tail": 0.3}, np.inf),
    ],
)
def test_mean_at_special_shapes(name, params, expected):
    model = build(name)
    with jax.enable_x64(True):
        mean = jax.jit(lambda values: call(model.density.mean, values), compiler_options=QUICK)
        np.testing.assert_allclose(mean(arguments(model, CASES[name].params | params)), expected, rtol=1e-12)


@pytest.mark.parametrize(("name", "outside"), [("gev", -9.5), ("generalized_pareto", 10.5)])
def test_support_that_depends_on_the_shape_ends(name, outside):
    found = evaluate(name, logpdf=np.array([outside]), quantile=np.array([0.0, 1.0]))
    assert found["logpdf"] == -np.inf
    np.testing.assert_allclose(found["quantile"], CASES[name].law.support())


def test_poisson_draws_are_right_at_every_size():
    means = np.array([0.0, 0.02, 9.9, 10.0, 39.9, 40.0, 1e3, 1e9, 1e14])
    with jax.enable_x64(True):
        draw = jax.vmap(jax.vmap(poisson_count, (0, None)), (None, 0))
        draws = np.asarray(jax.jit(draw, compiler_options=QUICK)(keys(4000), means))
    assert (draws[0] == 0).all()
    for mean, row in zip(means[1:], draws[1:]):
        grid = np.floor(mean + np.sqrt(mean) * np.linspace(-2, 2, 17))
        np.testing.assert_allclose((row[:, None] <= grid).mean(axis=0), stats.poisson.cdf(grid, mean), atol=0.032)


def test_gamma_draws_are_right_at_every_shape_and_independent_across_labels():
    shapes = np.array([0.03, 0.99, 1.0, 7.0, 1e12])
    with jax.enable_x64(True):
        both = lambda key, log_shape: [log_gamma_ratio(key, log_shape, label) for label in (0, 1)]
        draw = jax.jit(jax.vmap(jax.vmap(both, (0, None)), (None, 0)), compiler_options=QUICK)
        draws = np.asarray(draw(jax.vmap(jax.random.key)(np.arange(50_000)), np.log(shapes)))
    for shape, first, second in zip(shapes, *special.gammainc(shapes[:, None], np.exp(draws) * shapes[:, None])):
        assert stats.kstest(first, "uniform").pvalue > 1e-3, shape
        assert abs(np.corrcoef(first, second)[0, 1]) < 0.02


@pytest.mark.parametrize(
    ("formula", "response", "terms"),
    [
        ("y", "y", None),
        ("net wage", "net wage", None),
        ("y ~ 1", "y", "1"),
        (" np.log(y)~a + b ", "np.log(y)", "a + b"),
        ("`a ~ b` ~ I(~c)", "`a ~ b`", "I(~c)"),
        ("I(~y) ~ C(f, levels=['(', '~'])", "I(~y)", "C(f, levels=['(', '~'])"),
    ],
)
def test_formula_splits_at_its_own_tilde(formula, response, terms):
    model = families.normal(formula)
    assert (model.columns["y"], model.parameters["loc"].formula) == (response, terms)


def test_options_reach_their_parameters():
    model = families.student_t("y ~ x", loc=jl.real(init=3.0), scale="z", df=jl.fixed(4))
    assert repr(model) == "student_t(y, loc ~ x, scale ~ z, df=4)"
    assert model.parameters["loc"].init == 3.0
    assert model.fixed["df"].argument() == pytest.approx(np.log(4))
    assert list(families.ordinal("y").parameters) == ["cuts"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: families.normal("~ x"), "names no response"),
        (lambda: families.normal("y ~ "), "nothing after"),
        (lambda: families.normal("y ~ x ~ z"), "more than one"),
        (lambda: families.normal(np.ones(3)), "takes a formula"),
        (lambda: families.normal("y ~ x", loc="z"), "already models loc"),
        (lambda: families.normal("y", scales="x"), "Did you mean 'scale'"),
        (lambda: families.student_t("y", df=4), r"jl.fixed\(4\)"),
        (lambda: families.student_t("y", df=jl.fixed(-1)), "outside"),
        (lambda: families.bernoulli("y", link="probti"), "Did you mean 'probit'"),
        (lambda: families.binomial("y", trials=2.5), "whole number"),
    ],
)
def test_mistakes_are_explained(make, message):
    with pytest.raises(jl.InputError, match=message):
        make()


def test_import_loads_no_heavy_package():
    code = "import sys, jaxlik.model.families; print(*{'formulaic', 'pandas', 'scipy.stats'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"
