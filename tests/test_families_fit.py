"""Each family recovers the truth from its own start, whatever the units of the data."""

import numpy as np
import pytest
from scipy import special, stats

import jaxlik as jl
from jaxlik.model import families

ROWS = 800
SLOPE = 0.5
X = np.random.default_rng(0).normal(size=ROWS)
TREND = SLOPE * X
TRIALS = np.random.default_rng(1).integers(0, 20, ROWS)

# For each family, standard noise from SciPy and the true values of the parameters after the first.
LOCATED = {
    "normal": (stats.norm(), [1]),
    "logistic": (stats.logistic(), [1]),
    "cauchy": (stats.cauchy(), [1]),
    "gumbel": (stats.gumbel_r(), [1]),
    "student_t": (stats.t(1.5), [1, 1.5]),
    "gev": (stats.genextreme(0.25), [1, -0.25]),
    "skew_normal": (stats.skewnorm(-3), [1, -3]),
}
SCALED = {
    "exponential": (stats.expon(), []),
    "gamma": (stats.gamma(0.1, scale=10), [0.1]),
    "inverse_gamma": (stats.invgamma(0.7), [0.7]),
    "inverse_gaussian": (stats.invgauss(0.5, scale=2), [2]),
    "lognormal": (stats.lognorm(2), [2]),
    "weibull": (stats.weibull_min(0.6), [0.6]),
    "loglogistic": (stats.fisk(3), [3]),
    "burr": (stats.burr12(3, 0.7), [3, 0.7]),
    "pareto": (stats.lomax(1.5), [1.5]),
    "generalized_pareto": (stats.genpareto(0.3), [0.3]),
}
PROB, MEAN = special.expit(TREND), np.exp(TREND)
UNITLESS = {
    "beta": (stats.beta(3 * PROB, 3 * (1 - PROB)), [3], {}),
    "bernoulli": (stats.bernoulli(-np.expm1(-MEAN)), [], {"link": "cloglog"}),
    "binomial": (stats.binom(TRIALS, special.ndtr(TREND)), [], {"trials": "n", "link": "probit"}),
    "beta_binomial": (stats.betabinom(9, 4 * PROB, 4 * (1 - PROB)), [4], {"trials": 9}),
    "poisson": (stats.poisson(MEAN), [], {}),
    "negative_binomial": (stats.nbinom(0.8, 0.8 / (0.8 + MEAN)), [0.8], {}),
}


def recover(model, y, truth, **columns):
    fit = jl.fit(model, {"y": y, "x": X} | columns)
    assert fit.status == "converged"
    np.testing.assert_array_less(np.abs(fit.estimate - truth), 3.5 * fit.se())
    return fit


def test_every_family_is_fitted():
    special_cases = {"categorical", "ordinal", "multivariate_normal"}
    inflated = {name for name in families.__all__ if name.startswith("zero_inflated")}
    assert {*LOCATED, *SCALED, *UNITLESS, *special_cases, *inflated} == set(families.__all__)


@pytest.mark.parametrize("name", LOCATED)
def test_location_family_recovers_the_truth_in_any_units(name):
    (noise, rest), model = LOCATED[name], getattr(families, name)("y ~ x")
    y = TREND + noise.rvs(ROWS, random_state=2)
    plain = recover(model, y, [0, SLOPE, *rest])
    for origin, unit in [(1e9, 1.0), (0.0, 1e-9), (-1e12, 1e12)]:
        moved = recover(model, origin + unit * y, [origin, unit * SLOPE, unit * rest[0], *rest[1:]])
        assert moved.loglik + ROWS * np.log(unit) == pytest.approx(plain.loglik, abs=1e-3)


@pytest.mark.parametrize("name", SCALED)
def test_scale_family_recovers_the_truth_in_any_units(name):
    (noise, rest), model = SCALED[name], getattr(families, name)("y ~ x")
    is_wald = name == "inverse_gaussian"  # whose shape has the units of y, and does not follow the mean
    y = stats.invgauss(MEAN / 2, scale=2).rvs(random_state=2) if is_wald else MEAN * noise.rvs(ROWS, random_state=2)
    plain = recover(model, y, [0, SLOPE, *rest])
    for unit in (1e-9, 1e12):
        moved = recover(model, unit * y, [np.log(unit), SLOPE, *np.multiply(rest, unit if is_wald else 1)])
        assert moved.loglik + ROWS * np.log(unit) == pytest.approx(plain.loglik, abs=1e-6)


@pytest.mark.parametrize("name", UNITLESS)
def test_unitless_family_recovers_the_truth_with_a_covariate_in_any_units(name):
    law, rest, options = UNITLESS[name]
    model, y = getattr(families, name)("y ~ x", **options), law.rvs(random_state=2)
    plain = recover(model, y, [0, SLOPE, *rest], n=TRIALS)
    moved = recover(model, y, [-2000 * SLOPE, 1e6 * SLOPE, *rest], n=TRIALS, x=1e-6 * (2000 + X))
    assert moved.loglik == pytest.approx(plain.loglik, abs=1e-6)


@pytest.mark.parametrize(("name", "rest"), [("poisson", []), ("negative_binomial", [3])])
def test_zero_inflated_family_recovers_the_truth(name, rest):
    rng = np.random.default_rng(2)
    y = rng.poisson(4 * MEAN * (rng.gamma(3, 1 / 3, ROWS) if rest else 1)) * (rng.random(ROWS) > 0.3)
    recover(getattr(families, f"zero_inflated_{name}")("y ~ x"), y, [np.log(4), SLOPE, *rest, 0.3])


def test_categorical_recovers_the_truth_from_labels():
    utility = np.c_[0 * X, 1 + TREND, -TREND] + np.random.default_rng(2).gumbel(size=(ROWS, 3))
    y = np.array(["bus", "car", "train"])[utility.argmax(axis=1)]
    fit = recover(families.categorical("y ~ x"), y, [1, SLOPE, 0, -SLOPE])
    # With an intercept, the fitted probabilities add up to the counts.
    np.testing.assert_allclose(fit.predict({"x": X}).sum(axis=0), np.unique(y, return_counts=True)[1], rtol=1e-5)


def test_ordinal_recovers_the_truth():
    cuts = [-1.0, 0.2, 2.0]
    y = 10 * np.searchsorted(cuts, TREND + np.random.default_rng(2).logistic(size=ROWS))
    recover(families.ordinal("y ~ x"), y, [SLOPE, *cuts])


def test_multivariate_normal_is_least_squares_in_any_units():
    noise = np.random.default_rng(2).multivariate_normal([0, 0], [[1, 0.6], [0.6, 2]], ROWS)
    y = (np.c_[TREND, -TREND] + noise) * [1e-6, 1e6]
    fit = jl.fit(families.multivariate_normal("cbind(a, b) ~ x"), {"a": y[:, 0], "b": y[:, 1], "x": X})
    design = np.c_[np.ones(ROWS), X]
    coefficients = np.linalg.lstsq(design, y)[0]
    cov = np.cov((y - design @ coefficients).T, bias=True)
    assert fit.status == "converged"
    np.testing.assert_allclose(fit.estimate, [*coefficients.T.ravel(), *cov[np.tril_indices(2)]], rtol=1e-6)


@pytest.mark.parametrize(
    ("model", "y", "limit"),
    [
        (families.student_t("y ~ x"), TREND + np.random.default_rng(2).uniform(size=ROWS), families.normal("y ~ x")),
        (families.negative_binomial("y ~ x"), stats.binom(3, PROB).rvs(random_state=2), families.poisson("y ~ x")),
    ],
    ids=["student_t", "negative_binomial"],
)
def test_family_reaches_its_limit(model, y, limit):
    with pytest.warns(jl.FitWarning):
        fit = jl.fit(model, {"y": y, "x": X})
    assert fit.status == "boundary"
    assert fit.loglik == pytest.approx(jl.fit(limit, {"y": y, "x": X}).loglik, abs=1e-3)


def test_more_successes_than_trials_are_refused():
    with pytest.raises(jl.InputError, match="at most trials"):
        jl.fit(families.binomial("y", trials="n"), {"y": [1, 5, 2], "n": [4, 4, 4]})


def test_level_too_rare_for_the_start_to_see_is_still_fitted():
    y = np.where(np.arange(50_000) == 17, 3, np.arange(50_000) % 3)
    fit = jl.fit(families.ordinal("y"), {"y": y})
    np.testing.assert_allclose(special.expit(fit.estimate), np.cumsum(np.bincount(y))[:-1] / len(y), rtol=1e-6)


@pytest.mark.parametrize("family", [families.ordinal, families.categorical])
def test_many_levels_give_their_shares(family):
    counts = np.random.default_rng(0).integers(3, 9, 40)
    fit = jl.fit(family("y"), {"y": np.repeat(np.arange(40), counts)})
    assert fit.loglik == pytest.approx(counts @ np.log(counts / counts.sum()), abs=1e-6)
    assert fit.effective_params == pytest.approx(39, abs=1e-3)


def test_a_start_from_a_sample_of_rows_is_right_far_from_the_origin():
    x = np.random.default_rng(0).normal(size=5000)
    y = x + stats.genextreme(-0.1).rvs(5000, random_state=1)
    near, far = (jl.fit(families.gev("y ~ x"), {"x": x, "y": y + origin}) for origin in (0.0, 1e9))
    assert far.loglik == pytest.approx(near.loglik, abs=1e-2)
