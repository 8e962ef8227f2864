"""Intervals and tests, against closed forms, statsmodels and plain refits."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from jax.scipy import stats as jax_stats
from scipy import integrate, optimize, special, stats
from statsmodels.stats.multitest import multipletests

import jaxlik as jl
from jaxlik.inference import draws
from jaxlik.inference.intervals import crossings
from jaxlik.inference.significance import weighted_chi2_tail

POISSON, NORMAL = jl.families.poisson("y ~ x + f"), jl.families.normal("x")
Z = stats.norm.ppf(0.975)


def sample(n=120):
    rng = np.random.default_rng(0)
    x, f = rng.standard_t(8, n), rng.choice(["a", "b", "c"], n)
    y = rng.poisson(np.exp(1 + 0.3 * x + 0.2 * (f == "b")) * rng.gamma(3, 1 / 3, n))
    return pd.DataFrame({"x": x, "f": f, "y": y, "c": rng.integers(0, 10, n), "w": rng.integers(1, 4, n)})


DATA = sample()
GROUPED = DATA.assign(g=np.where((DATA.f != "c") & (DATA.index % 2 == 0), 0, 1))  # group 0 lacks a level


@pytest.fixture(scope="module")
def fit():
    return jl.fit(POISSON, DATA)


@pytest.fixture(scope="module")
def normal():
    return jl.fit(NORMAL, DATA)


def reference(formula="y ~ x + f", offset=None, **options):
    return smf.poisson(formula, DATA, offset=offset).fit(disp=0, **options)


def test_wald_interval_is_formed_on_the_link_scale(normal):
    (loc, scale), se = normal.estimate, normal.se()
    margin = stats.t.isf(0.025, normal.df) * se
    expected = [loc + margin[0] * np.array([-1, 1]), scale * np.exp(margin[1] / scale * np.array([-1, 1]))]
    np.testing.assert_allclose(normal.confint(), expected)
    np.testing.assert_allclose(normal.confint(names="scale"), expected[1:])
    derived = normal.derive(lambda p: p["scale"], link="log")
    np.testing.assert_allclose([derived.lower, derived.upper], expected[1])


@pytest.mark.parametrize("kind", [None, "model"])
def test_profile_ends_are_where_refits_fall_by_the_adjusted_cutoff(fit, kind):
    adjustment = (fit.se(kind)[1] / fit.se("model")[1]) ** 2
    ends = fit.confint(method="profile", names="x", kind=kind)[0]
    falls = [2 * (fit.loglik - reference("y ~ f", end * DATA.x).llf) for end in ends]
    np.testing.assert_allclose(falls, adjustment * (Z if kind else stats.t.isf(0.025, fit.df[1])) ** 2, rtol=1e-4)
    curve = fit.profile("mean.x", ends, kind=kind)
    np.testing.assert_allclose(curve.statistic, curve.cutoff, rtol=1e-4)
    curve = fit.profile("x", kind=kind)
    assert curve.values[0] < ends[0] < curve.values[10] < ends[1] < curve.values[-1] and curve.statistic[10] < 1e-8


def test_profile_of_a_function_equals_a_reparameterised_search(normal):
    def profiled(level):
        loss = lambda s: -stats.norm.logpdf(DATA.x, level - 2.5 * np.exp(s), np.exp(s)).sum()
        return -optimize.minimize_scalar(loss, (-1, 1), tol=1e-10).fun

    function = lambda p: jnp.exp(p["loc"] + 2.5 * p["scale"])
    found = normal.derive(function, method="profile", kind="model")
    falls = [2 * (normal.loglik - profiled(np.log(end))) for end in (found.lower, found.upper)]
    np.testing.assert_allclose(falls, Z**2, rtol=1e-4)
    values = [5.0, 30.0, 2000.0]
    np.testing.assert_allclose(normal.profile(function, values).loglik, [profiled(np.log(x)) for x in values])


def test_delta_method_for_an_array_and_a_changed_closure(normal):
    loc, scale = normal.estimate
    for power in (1.0, 2.0):
        found = normal.derive(lambda p: jnp.array([p["loc"] / p["scale"], p["scale"] ** power]))  # noqa: B023
        slopes = np.array([[1 / scale, -loc / scale**2], [0, power * scale ** (power - 1)]])
        np.testing.assert_allclose(found.estimate, [loc / scale, scale**power])
        np.testing.assert_allclose(found.se**2, np.diag(slopes @ normal.cov() @ slopes.T))
    assert len(found.to_frame()) == 2 and "95% Wald" in repr(found)


def test_intervals_for_a_simplex_are_those_of_a_binomial():
    model = jl.Model(lambda y, p: jnp.log(p[y]), p=jl.simplex(3))
    fit = jl.fit(model, {"y": np.repeat([0, 1, 2], [3, 30, 17])})
    np.testing.assert_allclose(
        fit.confint(kind="sandwich")[0],
        special.expit(special.logit(0.06) + Z / np.sqrt(2.82) * np.array([-1, 1])),
        rtol=1e-6,
    )
    ends = fit.confint(method="profile", names="p[0]", kind="sandwich")[0]
    np.testing.assert_allclose(2 * (stats.binom.logpmf(3, 50, 0.06) - stats.binom.logpmf(3, 50, ends)), Z**2, rtol=1e-3)


def test_profile_that_never_falls_far_enough_ends_at_the_edge():
    y = stats.t.ppf((np.arange(120) + 0.5) / 120, 8)
    fit = jl.fit(jl.families.student_t("y"), {"y": y})
    assert fit.ok and 2 * (fit.loglik - stats.norm.logpdf(y, y.mean(), y.std()).sum()) < Z**2
    low, high = fit.confint(method="profile", names="df", kind="model")[0]
    assert 1 < low < fit.params["df"] and high == np.inf


def test_crossings_of_curves_that_bend_level_off_or_break():
    curves = [np.sqrt, lambda x: x**3 / 27, lambda x: 0.9 * np.tanh(x), lambda x: 2 * x if x < 0.6 else np.nan]
    curves.append(lambda x: np.nan)
    found = crossings(lambda which, x: np.array([curves[i](one) for i, one in zip(which, x)]), 5)
    np.testing.assert_allclose(found, [1, 3, np.inf, 0.5, np.nan], rtol=1e-4)


def test_a_parameter_at_its_edge_has_one_end_and_the_rest_are_the_limit_models():
    rng = np.random.default_rng(1)
    data = DATA.assign(y=rng.binomial(8, special.expit(0.3 * DATA.x)))
    with pytest.warns(jl.FitWarning):
        fit = jl.fit(jl.families.negative_binomial("y ~ x + f"), data)
    limit, ends = jl.fit(POISSON, data), fit.confint(method="profile")
    np.testing.assert_allclose(ends[:4], limit.confint(method="profile"), atol=1e-4)
    assert (
        2 < ends[4, 0] < ends[4, 1] == np.inf
        and fit.test("size", 2.0).pvalue < 0.05
        and np.isnan(fit.information_ratios[4])
    )
    for method in ("wald", "score", "lr"):
        assert fit.test("f", method=method).pvalue == pytest.approx(limit.test("f", method=method).pvalue, rel=1e-3)


def test_wald_score_and_ratio_tests_of_a_term(fit):
    full, null = reference(cov_type="HC0"), reference("y ~ x")
    assert fit.test("f", kind="sandwich").pvalue == pytest.approx(
        full.wald_test_terms(scalar=True).table.pvalue["f"], rel=1e-5
    )
    ratio = fit.test("mean.f", method="lr", kind="sandwich")
    assert ratio.statistic == pytest.approx(2 * (full.llf - null.llf)) and ratio.df == 2
    weights = np.linalg.eigvals(np.linalg.solve(fit.cov("model")[2:, 2:], fit.cov("sandwich")[2:, 2:]))
    np.testing.assert_allclose(ratio.eigenvalues, np.sort(weights)[::-1])
    simulated = np.random.default_rng(0).chisquare(1, (400_000, 2)) @ weights
    assert ratio.pvalue == pytest.approx((simulated > ratio.statistic).mean(), abs=3e-3)
    assert fit.test("f", method="lr", kind="model").pvalue == pytest.approx(stats.chi2.sf(ratio.statistic, 2))

    mean, kept, tested = null.predict(), null.model.exog, pd.get_dummies(DATA.f).to_numpy(float)[:, 1:]
    net = tested - kept @ np.linalg.solve(kept.T * mean @ kept, kept.T * mean @ tested)
    scores = net * (DATA.y.to_numpy() - mean)[:, None]
    for kind, variance in (("sandwich", scores.T @ scores), ("model", net.T * mean @ net)):
        expected = scores.sum(axis=0) @ np.linalg.solve(variance, scores.sum(axis=0))
        assert fit.test("f", method="score", kind=kind).statistic == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("method", ["score", "lr"])
def test_a_restriction_gives_the_same_test_however_it_is_written(fit, method):
    expected = fit.test({"x": 0.1, "f[T.b]": 0}, method=method)
    curved = lambda p: jnp.array([jnp.exp(p["mean"][1]), p["mean"][2] * (1 + p["mean"][0] ** 2)])
    found = fit.test(curved, [np.exp(0.1), 0], method=method)
    assert found.statistic == pytest.approx(expected.statistic, rel=1e-4) and found.df == 2


def test_members_equal_single_fits_and_an_absent_level_drops_out():
    fits = jl.fit_many(POISSON, GROUPED, by="g", cluster="c")
    singles = [jl.fit(POISSON, GROUPED[GROUPED.g == g], cluster="c") for g in (0, 1)]
    for method in ("wald", "score", "lr"):
        found = fits.test("f", method=method)
        assert found.df.tolist() == [1, 2]
        np.testing.assert_allclose(found.pvalue, [one.test("f", method=method).pvalue for one in singles], rtol=1e-4)
    ends = fits.confint(method="profile")
    np.testing.assert_allclose(ends[0], [*singles[0].confint(method="profile"), [np.nan] * 2], atol=1e-4)
    assert np.isnan(fits.derive(lambda p: p["mean"][3]).estimate).tolist() == [True, False]
    assert fits.test("x", fits.estimate[:, 1]).statistic == pytest.approx(0)
    assert fits.profile("x").values.shape == (2, 21)
    np.testing.assert_allclose(fits.bootstrap(30).estimates[1], fits[1].bootstrap(30).estimates, atol=1e-5)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_member_with_unusable_data_has_no_bootstrap_interval():
    with pytest.warns(jl.FitWarning):
        fits = jl.fit_many(NORMAL, DATA, by=DATA.c == 0, cluster="c")
    assert np.isnan(fits.bootstrap(30).confint()).all(axis=(1, 2)).tolist() == [False, True]


def test_few_clusters_use_f_and_too_few_give_no_test():
    found = jl.fit(POISSON, DATA, cluster="c").test("f", kind="cluster")
    assert found.pvalue == pytest.approx(stats.f.sf(found.statistic / 2, 2, 9))
    with pytest.warns(jl.FitWarning, match="too few"):
        assert np.isnan(jl.fit(POISSON, DATA, cluster=DATA.c % 3).test("mean").pvalue)


@pytest.mark.parametrize("x", [1e-8, 0.3, 2.0, 9.0, 60.0, 900.0])
def test_weighted_chi_square_tail_is_accurate_far_out(x):
    tail = lambda weights: weighted_chi2_tail(np.array([x]), np.array([weights], float))[0]
    assert tail([2, 2, 0.5, 0.5]) == pytest.approx((2 * np.exp(-x / 4) - 0.5 * np.exp(-x)) / 1.5, rel=1e-8, abs=0)
    for df in (1, 3, 200):
        assert tail([1] * df + [0]) == pytest.approx(stats.chi2.sf(x, df), rel=1e-7, abs=0)
    polar = integrate.quad(lambda t: np.exp(-x / (2 * np.cos(t) ** 2 + 0.02 * np.sin(t) ** 2)), 0, np.pi / 2, epsabs=0)
    assert tail([1, 0.01]) == pytest.approx(polar[0] * 2 / np.pi, rel=1e-6, abs=0)


def test_adjusted_pvalues_match_statsmodels_and_skip_failed_members():
    x = np.random.default_rng(2).normal(0.1, 1, (40, 120))
    x[0] = 0
    with pytest.warns(jl.FitWarning):
        found = jl.fit_many(NORMAL, {}, over={"x": x}).test("loc")
    for ours, theirs in (("bh", "fdr_bh"), ("by", "fdr_by"), ("holm", "holm")):
        np.testing.assert_allclose(found.adjusted(ours), [np.nan, *multipletests(found.pvalue[1:], method=theirs)[1]])


@pytest.mark.parametrize("kind", ["rows", "clusters"])
def test_bootstrap_replicates_are_fits_to_resampled_data(kind):
    units = DATA.c.to_numpy() if kind == "clusters" else np.arange(120)
    counts = draws.resampled(draws.streams(7, np.zeros(30, int), np.arange(30)), np.ones((1, units.max() + 1)))
    resampled = [np.repeat(DATA.x, one[units].astype(int)).to_numpy() for one in counts]
    found = jl.fit(NORMAL, DATA, cluster="c").bootstrap(30, kind, seed=7)
    np.testing.assert_allclose(found.estimates, [[x.mean(), x.std()] for x in resampled], atol=1e-5)
    np.testing.assert_allclose(found.cov(), np.cov(found.estimates.T))


@pytest.mark.parametrize("scale", [1, 1000])
def test_resampling_is_multinomial(scale):
    copies = np.array([[3.0, 0, 1, 6], [0, 5, 5, 0]]) * scale
    drawn = draws.resampled(draws.streams(0, np.arange(8000)), np.repeat(copies, 4000, axis=0)).reshape(2, 4000, 4)
    assert (drawn.sum(axis=2) == 10 * scale).all()
    for found, pool in zip(drawn, copies):
        np.testing.assert_allclose(found.mean(axis=0), pool, atol=0.1 * scale**0.5)
        np.testing.assert_allclose(np.cov(found.T) / scale, stats.multinomial.cov(10, pool / pool.sum()), atol=0.2)


@pytest.mark.parametrize("kind", ["rows", "parametric"])
def test_bootstrap_with_frequency_is_that_of_repeated_rows(kind):
    expected = jl.fit(NORMAL, DATA.loc[DATA.index.repeat(DATA.w)]).bootstrap(30, kind).estimates
    np.testing.assert_allclose(jl.fit(NORMAL, DATA, frequency="w").bootstrap(30, kind).estimates, expected, atol=1e-5)


def test_bootstrap_errors_are_the_sandwich_and_parametric_ones_the_models(fit):
    np.testing.assert_allclose(fit.bootstrap().se(), fit.se(), rtol=0.15)
    np.testing.assert_allclose(fit.bootstrap(kind="parametric").se(), fit.se("model"), rtol=0.1)
    ends = fit.confint(method="bootstrap", names="x")[0]
    np.testing.assert_allclose(ends, np.quantile(fit.bootstrap().estimates[:, 1], [0.025, 0.975], method="weibull"))
    found = fit.derive(lambda p: jnp.exp(p["mean"][1]), method="bootstrap")
    np.testing.assert_allclose([found.lower, found.upper], np.exp(ends), rtol=1e-4)


def test_parametric_bootstrap_of_a_continuous_response_recorded_as_integers():
    fit = jl.fit(NORMAL, {"x": DATA.y.to_numpy() % 2})
    np.testing.assert_allclose(fit.bootstrap(30, "parametric").estimates.mean(axis=0), fit.estimate, atol=0.03)


def test_replicates_that_lack_a_level_are_counted():
    fit = jl.fit(POISSON, DATA.assign(f=np.where(DATA.index == DATA.y.argmax(), "c", DATA.f.replace("c", "a"))))
    with pytest.warns(jl.FitWarning, match="of 1,000 bootstrap replicates"):
        found = fit.bootstrap()
    assert 320 < found.failures == np.isnan(found.estimates[:, 0]).sum() < 420


def test_information_test_keeps_its_size_and_finds_a_wrong_model(fit, normal):
    assert fit.information_test(replicates=999).pvalue == 0.001
    fits = jl.fit_many(NORMAL, {}, over={"x": np.random.default_rng(3).normal(size=(300, 30))})
    assert 0.02 < (fits.information_test(replicates=19).pvalue <= 0.05).mean() < 0.09
    r = stats.zscore(DATA.x.to_numpy())
    hermite = np.c_[r, r**2, r**3, r**4] - [0, 1, 0, 3]
    found = normal.information_test("asymptotic")
    assert found.df == 2 and found.statistic == pytest.approx(
        120 - np.linalg.lstsq(hermite, np.ones(120))[1][0], rel=1e-4
    )


def test_a_sampler_may_work_in_single_precision():
    density = jl.Density(
        lambda y, rate: jax_stats.poisson.logpmf(y, rate), sample=lambda key, rate: jax.random.poisson(key, rate)
    )
    fit = jl.fit(jl.Model(density, rate=jl.positive()), DATA)
    assert fit.simulate().mean() == pytest.approx(DATA.y.mean(), abs=0.6)
    ends = fit.confint(method="profile", kind="model")[0]  # with nothing left to move
    np.testing.assert_allclose(
        [2 * (fit.loglik - stats.poisson.logpmf(DATA.y, x).sum()) for x in ends], Z**2, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("options", "ask", "text"),
    [
        ({"weights": "w"}, lambda fit: fit.test("loc", method="lr"), "sampling weights"),
        ({"weights": "w"}, lambda fit: fit.confint(method="profile"), "sampling weights"),
        ({"weights": "w"}, lambda fit: fit.bootstrap(kind="parametric"), "sampling weights"),
        ({"weights": "w"}, lambda fit: fit.information_test(), "sampling weights"),
        ({"penalty": lambda p: p["loc"] ** 2}, lambda fit: fit.test("loc", method="score"), "penalty"),
        ({"lags": 2}, lambda fit: fit.bootstrap(), "lags"),
        ({}, lambda fit: fit.bootstrap(kind="clusters"), "cluster="),
        ({}, lambda fit: fit.bootstrap(1), "replicates"),
        ({}, lambda fit: fit.confint(95), "level"),
        ({}, lambda fit: fit.confint(method="profil"), "Did you mean 'profile'"),
        ({}, lambda fit: fit.test("scale"), "domain"),
        ({}, lambda fit: fit.test("lco"), "Did you mean 'loc'"),
        ({}, lambda fit: fit.test("loc", [1, 2]), "value"),
        ({}, lambda fit: fit.derive(lambda p: p["sigma"]), "sigma"),
        ({}, lambda fit: fit.derive(lambda p: np.log(p["scale"])), "jax.numpy"),
        ({}, lambda fit: fit.derive(lambda p: -p["scale"], link="log"), "link"),
    ],
)
def test_what_is_not_valid_is_refused(options, ask, text):
    with pytest.raises(jl.InputError, match=text):
        ask(jl.fit(NORMAL, DATA, **options))
