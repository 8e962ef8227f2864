"""One fit against closed forms and statsmodels, and the invariances that any fit must have."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from jax import lax
from jax.scipy import stats

import jaxlik as jl

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": RNG.normal(size=300), "f": RNG.choice(list("uvw"), 300), "firm": RNG.integers(0, 25, 300)})
TABLE["y"] = RNG.negative_binomial(3, 3 / (3 + np.exp(1 + 0.4 * TABLE.x + 0.5 * (TABLE.f == "v"))))
POISSON = jl.families.poisson("y ~ x + f")


def normal(y, loc, scale):
    return stats.norm.logpdf(y, loc, scale)


NORMAL = jl.Model(normal, loc=jl.real(), scale=jl.positive())


def reference(table=TABLE, **options):
    design = np.c_[np.ones(len(table)), table.x, table.f == "v", table.f == "w"]
    return sm.GLM(table.y.to_numpy(), design, sm.families.Poisson(), var_weights=options.pop("weights", None)).fit(
        tol=1e-12, **options
    )


def test_every_reported_quantity_of_a_normal_sample_has_its_closed_form():
    y = np.random.default_rng(1).exponential(size=300)
    fit, spread = jl.fit(NORMAL, {"y": y}), y.std()
    z = (y - y.mean()) / spread
    scores = np.c_[z, z * z - 1] / spread
    assert fit.params == pytest.approx({"loc": y.mean(), "scale": spread})
    assert fit.loglik == pytest.approx(-150 * np.log(2 * np.pi * np.e * spread**2))
    np.testing.assert_allclose(fit.J, np.diag([1, 2]) / spread**2, atol=1e-5)
    np.testing.assert_allclose(fit.scores(), scores, atol=1e-4)
    np.testing.assert_allclose(fit.cov("opg"), np.linalg.inv(scores.T @ scores), rtol=1e-4)
    np.testing.assert_allclose(fit.cov("sandwich"), fit.influence().T @ fit.influence() / 300**2)
    assert fit.tic == pytest.approx(-2 * fit.loglik + 1 + np.mean(z**4))
    assert fit.bic - fit.aic == pytest.approx(2 * np.log(300) - 4)


@pytest.mark.parametrize(
    ("options", "theirs", "factor"),
    [
        ({}, {"cov_type": "HC0"}, 1),
        ({"lags": 4}, {"cov_type": "HAC", "cov_kwds": {"maxlags": 4, "use_correction": False}}, 1),
        (
            {"cluster": "firm"},
            {"cov_type": "cluster", "cov_kwds": {"groups": TABLE.firm, "use_correction": False}},
            25 / 24,
        ),
        ({"weights": TABLE.firm + 1.0}, {"cov_type": "HC0", "weights": TABLE.firm.to_numpy() + 1.0}, 1),
    ],
)
def test_the_plain_covariance_equals_that_of_statsmodels(options, theirs, factor):
    fit, expected = jl.fit(POISSON, TABLE, **options), reference(**theirs)
    np.testing.assert_allclose(fit.estimate, expected.params, atol=1e-6)
    kind = {"HC0": "sandwich", "HAC": "hac", "cluster": "cluster"}[theirs["cov_type"]]
    np.testing.assert_allclose(fit.cov(kind), factor * expected.cov_params(), rtol=1e-4)
    np.testing.assert_allclose(fit.se(), np.sqrt(np.diag(fit.cov())))


@pytest.mark.parametrize("options", [{}, {"cluster": "firm", "weights": "w"}])
def test_frequency_is_repetition(options):
    table = TABLE.assign(times=np.arange(300) % 3, w=np.exp(TABLE.x))
    fit = jl.fit(POISSON, table, frequency="times", **options)
    repeated = jl.fit(POISSON, table.loc[table.index.repeat(table.times)], **options)
    for name in ("n", "estimate", "loglik", "tic", "loo", "K"):
        np.testing.assert_allclose(getattr(fit, name), getattr(repeated, name), rtol=1e-5, atol=1e-6, err_msg=name)


def test_sampling_weights_refuse_what_is_model_based():
    fit = jl.fit(POISSON, TABLE, weights=TABLE.firm + 1.0)
    assert np.isnan([fit.aic, fit.bic]).all()
    with pytest.raises(jl.InputError, match="weights"):
        fit.se("model")


@pytest.mark.parametrize(("shift", "unit"), [(1e9, 1.0), (0.0, 1e-9), (-3e5, 1e4)])
def test_units_do_not_matter(shift, unit):
    y = np.random.default_rng(2).standard_t(5, 300)
    model = jl.Model(normal, loc=jl.real("x"), scale=jl.positive())
    plain = jl.fit(model, {"y": y, "x": TABLE.x})
    moved = jl.fit(model, {"y": shift + unit * y, "x": 2000 + 1e-3 * TABLE.x})
    np.testing.assert_allclose(moved.se()[1:], plain.se()[1:] * unit * [1e3, 1], rtol=1e-4)
    assert moved.tic - 600 * np.log(unit) == pytest.approx(plain.tic, abs=1e-3)


def test_row_order_and_parameterisation_do_not_matter():
    def by_precision(y, centre, precision):
        return normal(y, centre, precision**-0.5)

    other = jl.Model(by_precision, centre=jl.interval(-50, 50), precision=jl.positive(link="softplus"))
    assert jl.fit(other, TABLE[::-1]).tic == pytest.approx(jl.fit(NORMAL, TABLE).tic, abs=1e-4)


def test_simplex_and_covariance_are_reported_on_their_natural_scale():
    def joint(y, level, centre, spread, shares):
        return stats.multivariate_normal.logpdf(y, centre, spread) + jnp.log(shares[level])

    y, level = np.random.default_rng(3).normal(size=(300, 2)) @ [[2, 1], [0, 1]], TABLE.firm.to_numpy() % 3
    model = jl.Model(joint, centre=jl.real(shape=2), spread=jl.covariance(2), shares=jl.simplex(3))
    fit, shares = jl.fit(model, {"y": y, "level": level}), np.bincount(level) / 300
    np.testing.assert_allclose(fit.params["spread"], np.cov(y.T, bias=True), rtol=1e-5)
    np.testing.assert_allclose(fit.params["shares"], shares, rtol=1e-5)
    np.testing.assert_allclose(fit.se("sandwich")[-2:], np.sqrt(shares * (1 - shares) / 300)[:2], rtol=1e-4)
    np.testing.assert_allclose(np.linalg.inv(fit.J) / 300, fit.cov("model"), atol=1e-9)


def test_a_model_with_nothing_free_is_evaluated():
    fit = jl.fit(jl.Model(normal, loc=jl.fixed(1.0), scale=jl.fixed(2.0)), {"y": np.array([1.0, 3.0])})
    assert (fit.k, fit.ok) == (0, True)
    assert fit.tic == pytest.approx(2 * np.log(8 * np.pi) + 1)


def test_a_large_fit_from_a_pilot_equals_statsmodels():
    rng = np.random.default_rng(4)
    x = np.sort(rng.normal(size=(300_000, 12)), axis=0) + rng.normal(size=(300_000, 12))
    y = rng.random(300_000) < 1 / (1 + np.exp(-x @ np.linspace(-0.3, 0.2, 12)))

    def logistic(y, x, beta):
        return y * (x @ beta) - jnp.logaddexp(0, x @ beta)

    fit = jl.fit(jl.Model(logistic, beta=jl.real(shape=12)), {"y": y, "x": x})
    expected = sm.Logit(y, x).fit(disp=0, cov_type="HC0")
    np.testing.assert_array_less(np.abs(fit.estimate - expected.params), 1e-5 * expected.bse)
    np.testing.assert_allclose(fit.se("sandwich"), expected.bse, rtol=1e-6)


def autoregression(y, rho, scale):
    before = lax.scan(lambda last, value: (value, last), 0.0, y)[1]
    return normal(y, rho * before, scale)


def test_a_whole_column_density_fits_and_keeps_its_rows():
    model = jl.Model(jl.Density(autoregression, rowwise=False), rho=jl.interval(-1, 1), scale=jl.positive())
    y = np.convolve(TABLE.x, 0.6 ** np.arange(20))[:300]
    assert jl.fit(model, {"y": y}).params["rho"] == pytest.approx(y[1:] @ y[:-1] / (y[:-1] @ y[:-1]), abs=1e-6)
    with pytest.raises(jl.InputError, match="rowwise"):
        jl.fit(model, {"y": np.r_[y, np.nan]})
    with pytest.raises(jl.InputError, match="rowwise"):
        jl.fit_many(model, {"y": y}, by=TABLE.f)


def test_a_fit_survives_pickling_and_later_edits_of_its_data():
    data = {"y": TABLE.x.to_numpy().copy()}
    fit = jl.fit(NORMAL, data)
    expected = fit.cov()
    data["y"] *= 2
    np.testing.assert_allclose(pickle.loads(pickle.dumps(fit)).cov(), expected, rtol=1e-5)


def test_large_data_that_changed_after_the_fit_are_noticed():
    y = np.random.default_rng(5).normal(size=(2, 140_000))
    fits = jl.fit_many(NORMAL, {}, over={"y": y})
    before = fits.cov()[1]
    y[1, 7] += 1
    np.testing.assert_allclose(fits[1].cov(), before, rtol=1e-12)  # from the tiles that the fit kept
    with pytest.raises(jl.InputError, match="changed"):
        pickle.loads(pickle.dumps(fits[1])).cov()


def test_a_fixed_small_integer_does_not_overflow():
    model = jl.Model(lambda y, loc, c: -((y - loc - c * c) ** 2), loc=jl.real(), c=jl.fixed(np.int8(100)))
    assert jl.fit(model, {"y": np.array([-1.0, 1.0])}).estimate[0] == pytest.approx(-1e4)


@pytest.mark.parametrize(
    "pick", [lambda m, g: m[g], lambda m, g: m[g[None]][0], lambda m, g: jnp.append(m, 0)[g + 1] + m[0]]
)
def test_an_index_out_of_range_is_refused_and_not_clamped(pick):
    model = jl.Model(lambda y, g, means: -((y - pick(means, g)) ** 2), means=jl.real(shape=(3,)))
    found = jl.fit(model, {"y": np.arange(12.0), "g": np.arange(12) % 3})
    for use in (found.logpdf, lambda data: jl.fit(model, data)):
        with pytest.raises(jl.InputError, match=r"'g' is an index .* out of range in 3 rows"):
            use({"y": np.arange(12.0), "g": np.arange(12) % 4})
