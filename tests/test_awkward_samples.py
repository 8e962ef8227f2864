"""The default errors, tests and rankings, with few rows, high leverage, and parameters that run off."""

import contextlib

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import statsmodels.api as sm
from gpu_path import as_on_a_gpu
from jax.scipy import stats

import jaxlik as jl
from jaxlik.fitting import robust

pytestmark = pytest.mark.filterwarnings("ignore::jaxlik.FitWarning")
PATHS = [contextlib.nullcontext, pytest.param(as_on_a_gpu, marks=pytest.mark.slow)]
LINE, COUNTS = jl.families.normal("y ~ x"), jl.families.poisson("y ~ x")


def skewed_line(n=24, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.lognormal(size=n)
    return pd.DataFrame({"x": x, "y": x + rng.normal(size=n), "c": rng.permutation(n) % 6})


def bell_mccaffrey(data, clusters):
    """CR2 errors of least squares and their degrees of freedom, from n × n matrices."""
    x = sm.add_constant(data.x.to_numpy())
    solver = np.linalg.pinv(x)
    rest, columns = np.eye(len(x)) - x @ solver, []
    for rows in (clusters == one for one in np.unique(clusters)):
        values, axes = np.linalg.eigh(rest[np.ix_(rows, rows)])
        columns.append(rest[:, rows] @ (axes / np.sqrt(values) @ axes.T) @ solver[:, rows].T)
    columns = np.transpose(columns)
    eigenvalues = np.linalg.eigvalsh(columns.swapaxes(1, 2) @ columns)
    return np.linalg.norm(data.y.to_numpy() @ columns, axis=1), eigenvalues.sum(1) ** 2 / (eigenvalues**2).sum(1)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("cluster", [None, "c"])
def test_least_squares_has_bell_and_mccaffreys_errors_and_degrees(cluster, path):
    data = skewed_line()
    se, df = bell_mccaffrey(data, data.c.to_numpy() if cluster else np.arange(len(data)))
    with path():
        fit = jl.fit(LINE, data, cluster=cluster)
        np.testing.assert_allclose(fit.se()[:2], se, rtol=1e-5)
        np.testing.assert_allclose(np.sqrt(np.diag(fit.cov()))[:2], se, rtol=1e-5)
        np.testing.assert_allclose(fit.df[:2], df, rtol=1e-5)
        np.testing.assert_allclose(
            fit.confint()[:2, 1], fit.estimate[:2] + scipy.stats.t.isf(0.025, df) * se, rtol=1e-5
        )


def test_large_clusters_are_corrected_to_first_order(monkeypatch):
    data = skewed_line(300).assign(x=lambda one: np.log(one.x), c=np.arange(300) % 15)
    se, df = bell_mccaffrey(data, data.c.to_numpy())
    monkeypatch.setattr(robust, "_MOST_FOR_CLUSTERS", 0)
    fit = jl.fit_many(LINE, data, over={"y": np.array([-(data.x**2), data.y])}, cluster="c")[1]
    np.testing.assert_allclose(fit.se()[:2], se, rtol=0.003)
    np.testing.assert_allclose(fit.df[:2], df, rtol=0.1)


def test_default_errors_are_invariant_to_order_units_repeats_and_batching():
    data = skewed_line().assign(f=np.arange(24) % 3 + 1)
    fit = jl.fit(LINE, data.loc[data.index.repeat(data.f)])
    counted = jl.fit(LINE, data[::-1].assign(x=lambda one: 1e4 * one.x), frequency="f")
    np.testing.assert_allclose(counted.se() * [1, 1e4, 1], fit.se(), rtol=1e-5)
    np.testing.assert_allclose(counted.df, fit.df, rtol=1e-5)
    fits, alone = jl.fit_many(LINE, data, by="f"), jl.fit(LINE, data[data.f == 2])
    np.testing.assert_allclose([fits.confint()[1], fits[1].confint()], [alone.confint()] * 2, rtol=1e-5)


@pytest.mark.parametrize("method", ["wald", "score", "lr"])
def test_three_against_three_keeps_its_level(method):
    responses = np.random.default_rng(1).normal(size=(2000, 6))
    pvalues = jl.fit_many(LINE, {"x": np.arange(6) % 2}, over={"y": responses}).test("x", method=method).pvalue
    assert np.mean(pvalues < 0.05) < 0.07 and np.mean(pvalues < 0.001) < 0.005 and np.mean(pvalues < 0.3) > 0.2


def test_a_count_that_no_score_sees_has_the_models_error():
    assert jl.fit(jl.families.poisson("y"), {"y": [49]}).se() == pytest.approx([7])
    fit = jl.fit(COUNTS, {"x": [0] * 4 + [1], "y": [2, 4, 9, 5, 25]})
    np.testing.assert_allclose(fit.derive(lambda p: p["mean"].sum()).se, 1 / 5, rtol=1e-4)


def test_high_leverage_is_refitted_exactly():
    rng = np.random.default_rng(2)
    x, c = np.r_[rng.normal(size=28), 4.0, 4.5], np.arange(30) // 10
    data = pd.DataFrame({"x": x, "y": rng.poisson(np.exp(1 + 0.3 * x)), "c": c})
    fit, refits = jl.fit(COUNTS, data, cluster="c"), [jl.fit(COUNTS, data[c != one]) for one in range(3)]
    assert ((fit.leverage(clusters=True) > 0.2) & (fit.leverage(clusters=True) <= 1)).all()
    assert fit.loo == pytest.approx(-2 * sum(refits[i].logpdf(data[c == i]).sum() for i in range(3)), abs=1e-3)
    steps = np.array([one.estimate - fit.estimate for one in refits])
    np.testing.assert_allclose(fit.cov("jackknife"), 2 / 3 * steps.T @ steps, rtol=1e-3)


def test_a_junk_candidate_changes_no_other_score():
    data = skewed_line(60).assign(x=lambda one: np.log(one.x), junk=np.arange(60) == 0)
    scores = []
    for junk in ({}, {"junk": jl.families.normal("y ~ x + junk")}):
        result = jl.select({"line": LINE, "flat": jl.families.normal("y")} | junk, data)
        scores.append(result.table.set_index("candidate")[result.criterion][["line", "flat"]])
    np.testing.assert_allclose(*scores)


@pytest.mark.parametrize("path", PATHS)
def test_a_level_of_zeros_leaves_the_rest(path):
    rng = np.random.default_rng(3)
    data = pd.DataFrame({"x": rng.normal(size=90), "g": np.repeat(list("abc"), 30)})
    data["y"] = rng.poisson(np.exp(1 + 0.3 * data.x)) * (data.g != "c")
    model = jl.families.poisson("y ~ x + g")
    with path():
        fit, rest = jl.fit(model, data), jl.fit(model, data[:60])
        kept = [fit.names.index(name) for name in rest.names]
        assert fit.status == "diverged" and np.isnan(fit.se()).sum() == 1
        np.testing.assert_allclose(fit.se()[kept], rest.se(), rtol=1e-3)
        assert fit.aic == pytest.approx(rest.aic + 2, abs=1e-3)
        assert jl.select({"with": model, "without": COUNTS}, data).table.candidate[0] == "with"


def test_a_gene_that_is_absent_in_one_group_gets_the_likelihood_ratio():
    found = jl.fit(COUNTS, {"x": [0, 0, 0, 1, 1, 1], "y": [9, 12, 9, 0, 0, 0]}).test("x", kind="model")
    assert found.statistic == pytest.approx(60 * np.log(2), abs=1e-3)
    assert found.pvalue == pytest.approx(scipy.stats.chi2.sf(60 * np.log(2), 1), rel=1e-2)


def test_a_signal_at_its_edge_has_an_upper_limit_and_half_a_tail():
    model = jl.Model(lambda y, signal: stats.norm.logpdf(y, signal), signal=jl.positive())
    noise = np.tile([-1.0, 1.0], 8)
    fit = jl.fit(model, {"y": noise - 0.1})
    upper = np.sqrt(0.01 + scipy.stats.chi2.isf(0.05, 1) / 16) - 0.1
    assert fit.status == "boundary"
    np.testing.assert_allclose(fit.confint(method="profile", kind="model"), [[0, upper]], atol=1e-3)
    found = jl.fit(model, {"y": noise + 0.5}).test("signal", 0.0, kind="model")
    assert found.pvalue == pytest.approx(scipy.stats.norm.sf(2), rel=1e-3)


@pytest.mark.parametrize("slope", [0.5, 5.0])
def test_the_classical_score_test_is_n_r_squared(slope):
    data = skewed_line(100).assign(y=lambda one: one.y + (slope - 1) * one.x)
    found = jl.fit(LINE, data).test("x", method="score", kind="model")
    assert found.statistic == pytest.approx(100 * data.x.corr(data.y) ** 2, rel=0.02)


@pytest.mark.parametrize("far_response", [1, 0])
def test_one_far_value_leaves_a_maximum(far_response):
    rng = np.random.default_rng(4)
    x = rng.normal(size=200)
    y, model = 1 * (rng.logistic(size=200) < x), jl.families.bernoulli("y ~ x")
    fit = jl.fit(model, {"x": np.r_[x, 999_999_999], "y": np.r_[y, far_response]})
    # The far row agrees with the others' slope and adds nothing, or it forces the slope to 0.
    expected = sm.Logit(y, sm.add_constant(x)).fit(disp=0)
    assert fit.ok and fit.loglik == pytest.approx(expected.llf if far_response else expected.llnull, abs=1e-3)


def test_plain_functions_are_compared_only_with_their_like():
    data = {"y": np.random.default_rng(5).gamma(9, 0.1, 200)}
    model = lambda function: jl.Model(function, loc=jl.real(), scale=jl.positive())
    normal = model(lambda y, loc, scale: stats.norm.logpdf(y, loc, scale))
    lognormal = model(lambda y, loc, scale: stats.norm.logpdf(jnp.log(y), loc, scale) - jnp.log(y))
    assert jl.select({"normal": normal, "lognormal": lognormal}, data).table.delta.notna().all()
    for function in (
        lambda y, loc, scale: -(((y - loc) / scale) ** 2) / 2 - jnp.log(scale),
        lambda y, loc, scale: stats.norm.logpdf(jnp.log(y), loc, scale),
    ):
        with pytest.raises(jl.InputError, match="'faulty' cannot be compared"):
            jl.select({"normal": normal, "faulty": model(function)}, data)


def test_differences_keep_their_level_between_nested_families():
    counts = np.random.default_rng(6).poisson(4, (400, 100))
    candidates = {"poisson": jl.families.poisson("y"), "wider": jl.families.negative_binomial("y")}
    found = jl.select(candidates, {}, over={"y": np.r_[counts, 5 * counts[:20]]}).differences()
    rejects = found.groupby("key").pvalue.min() < 0.05
    assert rejects[:400].mean() < 0.06 and rejects[400:].all()
