"""Covariances, influence and summaries, against brute force."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import jaxlik as jl
from jaxlik.fitting.results.covariances import regressors_of
from jaxlik.fitting.results.per_member import in_sample_criterion
from jaxlik.inference.matching import match
from jaxlik.inference.meat import cluster_parts, independent_parts
from jaxlik.render import Note, Report, Rounded, Table

LINE = jl.families.normal("y ~ x + z", scale=jl.fixed(1.0))
NORMAL = jl.families.normal("y ~ x + z")


def sample(n=90, seed=0):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, n))
    roles = {"g": rng.integers(0, 3, n), "c": rng.integers(0, 9, n), "w": rng.integers(1, 4, n)}
    return pd.DataFrame({"x": x, "z": z + x, "y": x**2 + z + rng.normal(size=n), **roles})


DATA = sample()


def least_squares(data, weights=None):
    root = np.ones(len(data)) if weights is None else np.sqrt(weights)
    return np.linalg.lstsq(np.c_[np.ones(len(data)), data.x, data.z] * root[:, None], data.y * root)[0]


def matched(regressors, scores):
    """Σ Var(u | X), from every pair of rows."""
    gaps = regressors[:, None] - regressors
    distance = np.einsum("ijk,kl,ijl->ij", gaps, np.linalg.pinv(np.atleast_2d(np.cov(regressors.T))), gaps)
    np.fill_diagonal(distance, np.inf)
    nearest = distance <= distance.min(axis=1, keepdims=True) * (1 + 1e-9)
    differences = scores[:, None] - scores
    return np.einsum("ij,ijk,ijl->kl", nearest / nearest.sum(axis=1, keepdims=True), differences, differences) / 2


@pytest.mark.parametrize("design", ["continuous", "repeats", "grid", "collinear"])
def test_matching_equals_a_search_of_all_pairs(design):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(64, 2))
    grid = np.indices((8, 8)).reshape(2, -1).T * 0.1
    x = {"continuous": x, "repeats": (2 * x).round(), "grid": grid, "collinear": np.c_[x, x @ [1, 2], x[:, 0] * 0]}[
        design
    ]
    scores = rng.normal(size=(2, 64, 3))
    np.testing.assert_allclose(match(x[None], np.ones((1, 64))).meat(scores), [matched(x, one) for one in scores])


def test_conditional_covariance_and_the_split_of_k():
    fit = jl.fit(NORMAL, DATA)
    noise, bread = matched(DATA[["x", "z"]].to_numpy(), fit.scores()) / fit.n, np.linalg.inv(fit.J)
    np.testing.assert_allclose(fit.K_noise, noise)
    np.testing.assert_allclose(fit.K_noise + fit.K_misfit, fit.K)
    np.testing.assert_allclose(fit.cov("conditional"), bread @ noise @ bread / fit.n)
    assert fit.in_sample_cross_entropy == pytest.approx((np.trace(bread @ noise) - fit.loglik) / fit.n)
    np.testing.assert_allclose(fit.information_ratios, np.sort(np.linalg.eigvals(bread @ fit.K))[::-1])


def test_a_model_can_be_matched_on_the_regressors_of_another():
    fit = jl.fit(LINE, DATA)
    assert regressors_of(fit._layout.binding) == {"x": False, "z": False}
    trace = np.trace(np.linalg.solve(fit.J, matched(DATA[["x"]].to_numpy(), fit.scores()))) / fit.n
    assert in_sample_criterion(fit._solution, {"x": False})[0] == pytest.approx(2 * (trace - fit.loglik))


def test_without_regressors_the_conditional_covariance_is_the_sandwich():
    fit = jl.fit(jl.families.normal("y"), DATA)
    np.testing.assert_allclose(fit.cov("conditional"), fit.cov("sandwich"))


@pytest.mark.parametrize("options", [{}, {"weights": "w"}, {"cluster": "c"}])
def test_jackknife_of_least_squares_equals_refits(options):
    units = DATA.c.to_numpy() if "cluster" in options else DATA.index
    weights = DATA.w.to_numpy() if "weights" in options else np.ones(len(DATA))
    fit = jl.fit(LINE, DATA, **options)
    steps = np.array([least_squares(DATA, weights * (units != one)) for one in np.unique(units)]) - fit.estimate
    np.testing.assert_allclose(fit.cov("jackknife"), (1 - 1 / len(steps)) * steps.T @ steps, rtol=1e-6)


def test_jackknife_takes_one_newton_step_or_refits():
    fit = jl.fit(NORMAL, DATA)
    x, scale = np.c_[np.ones(90), DATA.x, DATA.z], fit.params["scale"]
    r = (DATA.y.to_numpy() - x @ fit.params["loc"]) / scale
    information = np.empty((90, 4, 4))  # in the coefficients and the log of the scale
    information[:, :3, :3], information[:, 3, 3] = x[:, :, None] * x[:, None] / scale**2, 2 * r**2
    information[:, 3, :3] = information[:, :3, 3] = 2 * x * r[:, None] / scale
    scores = np.c_[x * r[:, None] / scale, r**2 - 1]
    steps = np.linalg.solve(information.sum(axis=0) - information, scores[..., None])[..., 0]
    logged = lambda one: np.r_[one.params["loc"], np.log(one.params["scale"])]
    for row in np.flatnonzero(fit.leverage() > 0.2):
        steps[row] = logged(fit) - logged(jl.fit(NORMAL, DATA.drop(index=row)))
    steps *= [1, 1, 1, scale]
    np.testing.assert_allclose(fit.cov("jackknife"), 89 / 90 * steps.T @ steps, rtol=1e-5)


@pytest.mark.parametrize("kind", ["conditional", "jackknife"])
def test_frequency_equals_repeated_rows_and_members_equal_single_fits(kind):
    repeated = jl.fit(NORMAL, DATA.loc[DATA.index.repeat(DATA.w)])
    np.testing.assert_allclose(jl.fit(NORMAL, DATA, frequency="w").cov(kind), repeated.cov(kind), rtol=1e-5)
    groups = jl.fit_many(NORMAL, DATA, by="g")
    np.testing.assert_allclose(groups.cov(kind)[2], jl.fit(NORMAL, DATA[DATA.g == 2]).cov(kind), rtol=1e-4)
    y = np.stack([DATA.y, np.where(DATA.g == 0, np.nan, DATA.y), np.zeros(90)])
    with pytest.warns(jl.FitWarning):
        found = jl.fit_many(NORMAL, DATA, over={"y": y}).cov(kind)
    np.testing.assert_allclose(found[:2], [jl.fit(NORMAL, x).cov(kind) for x in (DATA, DATA[DATA.g > 0])], rtol=1e-4)
    assert np.isnan(found[2]).all()


@pytest.mark.parametrize(
    ("options", "kinds"),
    [
        ({"weights": "w"}, ["model", "opg", "cluster", "hac"]),
        ({"cluster": "c"}, ["conditional", "hac"]),
        ({"lags": 2}, ["conditional", "jackknife", "cluster"]),
        ({"penalty": lambda p: (p["loc"] ** 2).sum()}, ["model", "opg", "jackknife"]),
    ],
)
def test_a_kind_that_does_not_apply_is_refused(options, kinds):
    fit = jl.fit(LINE, DATA, **options)
    for kind in kinds:
        with pytest.raises(jl.InputError, match=kind):
            fit.se(kind)
    assert np.isnan(fit.in_sample_cross_entropy) == ("conditional" in kinds)
    assert "Converged" in str(fit.summary())


def test_influence_predicts_refits():
    fit, rng = jl.fit(LINE, DATA, cluster="c"), np.random.default_rng(2)
    weights = 1 + 1e-4 * rng.normal(size=90)
    np.testing.assert_allclose(fit.influence(weights=weights), least_squares(DATA, weights) - fit.estimate, rtol=1e-3)
    nudged = least_squares(DATA, 1 + 1e-5 * (DATA.c == 4).to_numpy()) - fit.estimate
    np.testing.assert_allclose(fit.influence(clusters=True)[4] / 90, nudged / 1e-5, rtol=1e-3)
    new = sample(2, seed=3)
    added = least_squares(pd.concat([DATA, new]), np.r_[np.ones(90), 0, 1e-5]) - fit.estimate
    np.testing.assert_allclose(fit.influence(new)[1] / 90, added / 1e-5, rtol=1e-3)


def test_reweighting_follows_the_rows_of_the_data_in_a_batch():
    weights = np.random.default_rng(4).random(90)
    alone = jl.fit(NORMAL, DATA[DATA.g == 1]).influence(weights=weights[DATA.g == 1])
    np.testing.assert_allclose(jl.fit_many(NORMAL, DATA, by="g").influence(weights=weights)[1], alone, atol=1e-6)


def test_leverage_is_the_hat_matrix():
    x = np.c_[np.ones(90), DATA.x, DATA.z]
    hat, fit = x @ np.linalg.pinv(x), jl.fit(LINE, DATA, cluster="c")
    np.testing.assert_allclose(fit.leverage(), np.diag(hat))
    blocks = [np.linalg.eigvalsh(hat[DATA.c == c][:, DATA.c == c])[-1] for c in range(9)]
    np.testing.assert_allclose(fit.leverage(clusters=True), blocks)


def test_frame_matches_statsmodels_with_t_for_few_clusters():
    options = {"groups": DATA.c, "use_correction": False}
    reference = smf.ols("y ~ x + z", DATA).fit(cov_type="cluster", cov_kwds=options, use_t=True)
    frame = jl.fit(LINE, DATA, cluster="c").to_frame(kind="cluster")
    np.testing.assert_allclose(frame.se, reference.bse * np.sqrt(9 / 8))
    np.testing.assert_allclose(frame.upper - frame.estimate, np.diff(reference.conf_int())[:, 0] / 2 * np.sqrt(9 / 8))
    many = jl.fit_many(NORMAL, DATA, by="g").to_frame()
    assert many.key.tolist() == [0] * 4 + [1] * 4 + [2] * 4 and many.pvalue.isna().tolist() == [0, 0, 0, 1] * 3


def test_summary_names_errors_that_rest_on_one_row_or_cluster():
    assert "single" not in str(jl.fit(NORMAL, DATA).summary())
    fit = jl.fit(NORMAL, DATA.assign(z=np.arange(90) == 7).astype(float))
    assert "do not show the variance of loc.z" in str(fit.summary())
    assert np.isfinite(fit.se("jackknife")).all() and fit.se("jackknife").max() < 1
    fit = jl.fit(NORMAL, DATA.assign(z=DATA.c == 2).astype(float), cluster="c")
    assert "do not show the variance of loc.z" in fit._repr_html_()


def test_summary_leads_with_bad_news():
    with pytest.warns(jl.FitWarning):
        fit = jl.fit(NORMAL, DATA.assign(z=DATA.x))
    assert repr(fit.summary()).splitlines()[2].startswith("! SINGULAR")
    assert fit.to_frame().se.isna().all() and np.isnan(fit.confint(method="profile")).all()
    with pytest.warns(jl.FitWarning):
        fits = jl.fit_many(NORMAL, DATA.assign(z=np.where(DATA.g == 0, DATA.x, DATA.z)), by="g")
    assert str(fits.summary()).splitlines()[2].startswith("! 1 of 3 fits")


def test_rendering_aligns_numbers_and_escapes_text():
    table = Table(["name", "n", "tic"], [["a", 1200, Rounded(1.234)], ["long", np.nan, 0.123456]])
    assert str(table) == "name      n     tic\n----  -----  ------\na     1,200    1.23\nlong      -  0.1235"
    text = "<b>\x1b"
    report = Report(text, [Note(text, is_alarm=True), Table([text], [[text]], text)])
    assert report._repr_html_().count("&lt;b&gt;") == 5 and "<b>" not in report.html() and "\x1b" not in str(report)


@pytest.mark.parametrize("lags", [0, 2, 6, 8, 30])
def test_parts_with_lags_give_bartlett_sums_across_gaps_and_can_be_traced(lags):
    values = np.random.default_rng(0).normal(size=(2, 9, 3))
    count = np.array([[1.0] * 9, [1, 0, 1, 1, 0, 0, 1, 1, 0]])
    parts = independent_parts(values, count, None, lags)
    for own, one, is_used in zip(parts, values, count > 0):
        time = np.arange(is_used.sum())
        window = np.maximum(1 - np.abs(time[:, None] - time) / (lags + 1), 0)
        np.testing.assert_allclose(own.T @ own, one[is_used].T @ window @ one[is_used])
    unpadded = independent_parts(values[1:, :8], count[1:, :8], None, lags)
    np.testing.assert_allclose(parts[1:, : unpadded.shape[1]], unpadded)
    with jax.enable_x64(True):
        traced = jax.jit(lambda *arrays: independent_parts(*arrays, None, lags))(values, count)
    np.testing.assert_allclose(traced, parts, atol=1e-12)


def test_parts_by_cluster_count_only_the_clusters_that_a_member_has():
    values = np.random.default_rng(0).normal(size=(2, 4, 3))
    count, cluster = np.array([[1.0, 2, 1, 1], [1, 0, 3, 1]]), np.array([[0, 1, 0, 2]])
    sums = (np.eye(3)[cluster[0]].T * count[:, None]) @ values
    expected = sums * np.sqrt([3 / 2, 2])[:, None, None]
    np.testing.assert_allclose(independent_parts(values, count, cluster, None), expected)
    np.testing.assert_allclose(jax.jit(cluster_parts)(sums, np.array([3, 2])), expected, rtol=1e-5)
