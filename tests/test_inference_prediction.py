"""Predictions, simulation and residuals, against SciPy and statsmodels."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from jax.scipy import stats as jax_stats
from scipy import stats

import jaxlik as jl

rng = np.random.default_rng(0)
DATA = pd.DataFrame({"x": rng.normal(size=400), "g": rng.integers(0, 2, 400)})
DATA["count"], DATA["y"] = rng.poisson(np.exp(0.5 + 0.5 * DATA.x)), 1 + DATA.x + 2 * rng.logistic(size=400)
NEW = pd.DataFrame({"x": [-1.0, np.nan, 2.0]})
POISSON = jl.families.poisson("count ~ x")
pytestmark = pytest.mark.filterwarnings("ignore::jaxlik.DataWarning")


def logistic(y, loc, scale):
    return jax_stats.logistic.logpdf(y, loc, scale)


def logistic_fit(**extras):
    return jl.fit(jl.Model(jl.Density(logistic, **extras), loc=jl.real("x"), scale=jl.positive()), DATA)


def test_mean_and_its_interval_match_statsmodels_row_for_row():
    fit = jl.fit(POISSON, DATA)
    expected = smf.glm("count ~ x", DATA, family=sm.families.Poisson()).fit(cov_type="HC0").get_prediction(NEW.dropna())
    found = fit.predict(NEW, level=0.9, kind="sandwich")
    np.testing.assert_allclose(found.to_frame().iloc[[0, 2], 1:], expected.summary_frame(alpha=0.1), rtol=1e-5)
    np.testing.assert_array_equal(fit.predict(NEW), found.estimate)
    assert np.isnan(found.lower[1]) and fit.predict().sum() == pytest.approx(DATA["count"].sum())
    np.testing.assert_allclose(fit.predict(NEW, "parameters", level=0.9, kind="sandwich")["mean"].upper, found.upper)
    np.testing.assert_array_equal(fit.predict(NEW, p=0.9), stats.poisson.ppf(0.9, found.estimate))
    with pytest.raises(jl.InputError, match="discrete"):
        fit.predict(NEW, p=0.9, level=0.9)


def test_a_plain_density_predicts_its_parameters_and_says_what_else_needs():
    fit = logistic_fit()
    found, (a, b, scale) = fit.predict(NEW), fit.estimate
    np.testing.assert_allclose([found["loc"], found["scale"]], [a + b * NEW.x, scale + 0 * NEW.x])
    for ask in (lambda: fit.predict(NEW, "mean"), lambda: fit.predict(NEW, p=0.5), fit.simulate, fit.residuals):
        with pytest.raises(jl.InputError, match="logcdf="):
            ask()


def test_a_distribution_function_gives_quantiles_means_draws_and_residuals():
    fit = logistic_fit(logcdf=lambda y, loc, scale: jax.nn.log_sigmoid((y - loc) / scale))
    (a, b, scale), p = fit.estimate, np.array([0.01, 0.995])
    found = fit.predict(NEW, p=p, level=0.95)
    np.testing.assert_allclose(found.estimate, stats.logistic.ppf(p, (a + b * NEW.x.to_numpy())[:, None], scale))
    slopes = np.array([1, 2, np.log(0.995 / 0.005)])
    assert found.se[2, 1] == pytest.approx(np.sqrt(slopes @ fit.cov() @ slopes))
    np.testing.assert_allclose(fit.predict(NEW, "mean"), a + b * NEW.x, atol=1e-6)
    fitted = stats.logistic(a + b * DATA.x, scale)
    np.testing.assert_allclose(fit.residuals(), stats.norm.ppf(fitted.cdf(DATA.y)))
    assert stats.kstest(fitted.cdf(fit.simulate(replicates=20)).ravel(), "uniform").pvalue > 0.01


@pytest.mark.parametrize(
    ("name", "law"),
    [
        ("negative_binomial", lambda mean, size: stats.nbinom(size, size / (size + mean))),
        ("gamma", lambda mean, shape: stats.gamma(shape, scale=mean / shape)),
        ("student_t", lambda loc, scale, df: stats.t(df, loc, scale)),
    ],
)
def test_numerical_quantiles_are_exact_near_and_far_from_the_mean(name, law):
    draw = np.random.default_rng(1)
    data = DATA.assign(y=1 + draw.poisson(np.exp(2 + DATA.x) * draw.gamma(2, 0.5, 400)))
    fit, new = jl.fit(getattr(jl.families, name)("y ~ x"), data), pd.DataFrame({"x": np.linspace(-12, 12, 25)})
    p, fitted = np.array([1e-12, 0.01, 0.5, 0.9, 1 - 2.0**-30]), law(**fit.predict(new, "parameters"))
    expected = np.column_stack([fitted.ppf(one) if one <= 0.5 else fitted.isf(1 - one) for one in p])
    np.testing.assert_allclose(fit.predict(new, p=p), expected, rtol=1e-8 if name == "student_t" else 1e-11)


def test_residuals_of_counts_lie_within_their_atoms():
    fit = jl.fit(POISSON, DATA)
    fitted = stats.poisson(fit.predict())
    share = (stats.norm.cdf(fit.residuals()) - fitted.cdf(DATA["count"] - 1)) / fitted.pmf(DATA["count"])
    assert share.min() > 0 and share.max() < 1 and stats.kstest(share, "uniform").pvalue > 0.01
    assert 8 < fit.residuals({"x": [0.0], "count": [200]})[0] < np.inf


def test_residuals_of_censored_rows_lie_beyond_the_limit():
    data = DATA.assign(y=DATA.y.clip(-2, 3), low=DATA.y < -2, high=DATA.y > 3)
    fit = jl.fit(jl.censored(jl.families.logistic("y ~ x"), left="low", right="high"), data)
    at_limit = stats.norm.ppf(stats.logistic.cdf(data.y, fit.predict(data[["x"]]), fit.params["scale"]))
    found = fit.residuals()
    np.testing.assert_array_equal(np.sign((found - at_limit).round(8)), data.high * 1 - data.low)
    assert stats.kstest(found, "norm").pvalue > 0.01
    with pytest.raises(jl.InputError, match="Censored"):
        fit.simulate()


def test_members_predict_and_simulate_as_single_fits_do():
    fits = jl.fit_many(POISSON, DATA, by="g")
    np.testing.assert_allclose(fits.predict(NEW, level=0.9).lower[1], fits[1].predict(NEW, level=0.9).lower)
    drawn = fits.simulate(NEW, replicates=4000, seed=3)
    np.testing.assert_allclose(drawn.mean(axis=1), fits.predict(NEW), rtol=0.05)
    np.testing.assert_array_equal(drawn[1, :5], fits[1].simulate(NEW, replicates=5, seed=3))
    assert np.isfinite(fits.residuals()).sum(axis=1).tolist() == fits.n.tolist()


def test_a_recursion_has_profiles_and_simulates_whole_series_but_keeps_its_rows():
    def autoregression(y, rho):
        return jax_stats.norm.logpdf(y, rho * jnp.concatenate([jnp.zeros(1), y[:-1]]))

    def sample(key, y, rho):
        return jax.lax.scan(lambda last, noise: (rho * last + noise,) * 2, 0.0, jax.random.normal(key, y.shape))[1]

    density = jl.Density(autoregression, sample=sample, rowwise=False)
    fit = jl.fit(jl.Model(density, y="x", rho=jl.real()), DATA)
    np.testing.assert_allclose(fit.confint(method="profile"), fit.confint(), atol=1e-5)
    assert fit.bootstrap(200, "parametric").se() == pytest.approx(0.05, rel=0.15)
    np.testing.assert_allclose(fit.predict()["rho"], fit.params["rho"])
    assert "Converged" in str(fit.summary())
    for ask in (fit.bootstrap, lambda: fit.cov("jackknife"), lambda: fit.cov("conditional")):
        with pytest.raises(jl.InputError, match="rowwise=False"):
            ask()
