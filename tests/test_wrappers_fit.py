"""Fits of wrapped models, against closed forms and SciPy's optimiser."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

import jaxlik as jl
from jaxlik import families


def assert_matches_scipy(fit, loglik, start):
    """`loglik` takes the reported parameters. Compares the maximum, the estimate and the observed information."""
    simplex = start + 0.05 * np.eye(len(start) + 1, len(start))
    best = optimize.minimize(
        lambda at: -loglik(*at),
        start,
        method="Nelder-Mead",
        options={"xatol": 1e-7, "fatol": 1e-11, "maxfev": 5000, "initial_simplex": simplex},
    )
    assert fit.status == "converged"
    assert fit.loglik == pytest.approx(-best.fun, abs=1e-7)
    np.testing.assert_allclose(fit.estimate, best.x, rtol=1e-4, atol=1e-5)
    steps = 1e-4 * np.eye(len(start))
    at = lambda step: loglik(*best.x + step)
    hessian = np.array([[at(a + b) - at(a - b) - at(b - a) + at(-a - b) for a in steps] for b in steps]) / 4e-8
    np.testing.assert_allclose(fit.se("model"), np.sqrt(np.diag(np.linalg.inv(-hessian))), rtol=1e-3)


def test_exponential_losses_over_deductibles_give_exposure_over_events():
    rng = np.random.default_rng(0)
    deductible = rng.choice([0.0, 1, 2], 300)
    loss = deductible + rng.exponential(3, 300)
    data = {"y": np.minimum(loss, 6), "capped": loss > 6, "deductible": deductible, "top": np.full(300, np.inf)}
    model = jl.truncated(jl.censored(families.exponential("y"), right="capped"), "deductible", "top")
    fit, events = jl.fit(model, data), np.sum(loss <= 6)
    mean = (data["y"] - deductible).sum() / events
    np.testing.assert_allclose([fit.estimate[0], fit.se("model")[0]], [mean, mean / np.sqrt(events)], rtol=1e-6)
    with pytest.raises(jl.InputError, match="within its bounds"):
        jl.fit(model, data | {"deductible": deductible + 1})


def test_interval_censored_gamma_has_a_free_shape():
    time = np.random.default_rng(1).gamma(2.5, 1.2, 300)
    low = np.minimum(np.floor(time), 6)
    high = np.where(low == 6, np.inf, low + 1)

    def loglik(mean, shape):
        truth = stats.gamma(shape, scale=mean / shape)
        return np.log(truth.sf(low) - truth.sf(high)).sum()

    fit = jl.fit(jl.censored(families.gamma("low"), upper="high"), {"low": low, "high": high})
    assert_matches_scipy(fit, loglik, [3, 2.5])


def test_censored_student_t_has_free_degrees_of_freedom():
    latent = 1 + 2 * np.random.default_rng(2).standard_t(3, 400)
    y, is_low = np.maximum(latent, 0), latent < 0

    def loglik(loc, scale, df):
        return np.where(is_low, stats.t.logcdf(y, df, loc, scale), stats.t.logpdf(y, df, loc, scale)).sum()

    fit = jl.fit(jl.censored(families.student_t("y"), left="low"), {"y": y, "low": is_low})
    assert_matches_scipy(fit, loglik, [1, 2, 3])


def test_hurdle_splits_into_a_share_of_zeros_and_a_fit_to_the_rest():
    rng = np.random.default_rng(3)
    y = rng.lognormal(1, 0.5, 200) * (rng.random(200) < 0.6)
    logs = np.log(y[y > 0])
    fit = jl.fit(jl.hurdle(families.lognormal("y")), {"y": y})
    np.testing.assert_allclose(fit.estimate, [logs.mean(), logs.std(), np.mean(y == 0)], rtol=1e-6)

    y = rng.poisson(1.5, 200)
    rate = optimize.brentq(lambda rate: rate / -np.expm1(-rate) - y[y > 0].mean(), 0.1, 10)
    fit = jl.fit(jl.hurdle(families.poisson("y")), {"y": y})
    np.testing.assert_allclose(fit.estimate, [rate, np.mean(y == 0)], rtol=1e-6)


def test_zero_inflation_is_estimated_or_runs_cleanly_to_its_boundary():
    rng = np.random.default_rng(4)
    model, y = jl.zero_inflated(families.poisson("y")), rng.poisson(3, 300) * (rng.random(300) < 0.7)
    loglik = lambda mean, zero: np.log(zero * (y == 0) + (1 - zero) * stats.poisson.pmf(y, mean)).sum()
    assert_matches_scipy(jl.fit(model, {"y": y}), loglik, [3, 0.3])

    y = rng.binomial(4, 0.45, 300)
    with pytest.warns(jl.FitWarning, match="zero"):
        fit = jl.fit(model, {"y": y})
    assert fit.status == "boundary"
    assert fit.loglik == pytest.approx(stats.poisson.logpmf(y, y.mean()).sum(), abs=1e-4)


def test_mixture_finds_two_components_with_no_start():
    rng = np.random.default_rng(5)
    y = 1000 + rng.normal(size=300) + 3 * (rng.random(300) < 0.3)

    def loglik(first, scale, second, weight):
        return special.logsumexp(stats.norm.logpdf(y[:, None], [first, second], scale), 1, [weight, 1 - weight]).sum()

    fit = jl.fit(jl.mixture(families.normal("y"), 2, shared="scale"), {"y": y})
    is_in_order = fit.params["loc_1"] < fit.params["loc_2"]
    assert_matches_scipy(fit, loglik, [1000, 1, 1003, 0.7] if is_in_order else [1003, 1, 1000, 0.3])


def test_a_changed_outside_value_is_seen_through_every_wrapper():
    def logpdf(y, mean):
        return -y / mean - jnp.log(mean) + setting["constant"]

    setting, data = {"constant": 0.0}, {"y": np.array([0, 1.0, 2, 4]), "c": np.array([0, 0, 0, 1])}
    base = jl.Model(jl.Density(logpdf, support="positive", logsf=lambda y, mean: -y / mean), mean=jl.positive())
    model = jl.censored(jl.hurdle(jl.truncated(base, 0.5)), right="c")
    before = jl.fit(model, data).loglik
    setting["constant"] = 1.0
    assert jl.fit(model, data).loglik == pytest.approx(before + 2)
