"""Penalised choice, allowances and certificates, where the risks are known."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import jaxlik as jl
from jaxlik import oracle

NORMAL = jl.subsets(jl.families.normal("y ~ a + b"))
LOGIT = jl.subsets(jl.families.bernoulli("z ~ a + b"))


def sample(seed=0, n=400):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(2, n))
    return pd.DataFrame({"a": a, "b": b, "y": a + rng.normal(size=n), "z": 1 * (rng.random(n) < special.expit(2 * a))})


def halves(table):
    is_held = np.random.default_rng(0).permutation(len(table)) < len(table) / 2
    return table[~is_held], table[is_held]


def design(table, label):
    return np.column_stack([np.ones(len(table)), *(table[x] for x in label.split(" + ") if x != "1")])


def test_the_basic_inequality_has_its_worked_value():
    terms = oracle.choose([[2.0, 2.0], [0.0, 0.0]], [0, 0.5]).compare([0.5, 2.5], comparator=0)
    assert tuple(terms) == (2, -2, 4, -0.5, 3.5)


def test_the_basic_inequality_always_holds():
    rng = np.random.default_rng(0)
    for delta in rng.exponential(0.2, 200):
        choice, risks = oracle.choose(rng.normal(size=(6, 5)), rng.random(6), delta), rng.normal(size=6)
        assert all((x := choice.compare(risks, q)).risk_difference <= x.bound + 1e-12 for q in range(6))


def test_finite_sample_allowances_equal_their_formulas():
    losses, prior = 2 * np.random.default_rng(1).random((3, 50)), np.array([0.5, 0.3, 0.1])
    found = lambda method: oracle.allowance(losses, method, alpha=0.1, width=2, prior=prior)
    log = np.log(40 / prior)
    np.testing.assert_allclose(found("hoeffding"), 2 * np.sqrt(np.log(20 / prior) / 100))
    np.testing.assert_allclose(found("bernstein"), np.sqrt(losses.var(1, ddof=1) * log / 25) + 14 * log / 147)


@pytest.mark.parametrize("n", [2000, 20_000])
@pytest.mark.parametrize("distinct", [1, 20])
def test_the_bootstrap_finds_the_quantile_of_the_maximum(n, distinct):
    losses = np.tile(np.random.default_rng(2).normal(size=(distinct, n)), (20 // distinct, 1))
    found = oracle.allowance(losses, "bootstrap", alpha=0.1, draws=4000) / stats.sem(losses, axis=1)
    np.testing.assert_allclose(found, stats.norm.ppf((1 + 0.9 ** (1 / distinct)) / 2), rtol=0.03)


def test_a_prior_moves_the_bootstrap_allowance_and_keeps_its_level():
    losses, prior = np.random.default_rng(3).normal(size=(10, 2000)), 0.5 ** np.arange(1, 11)
    z = oracle.allowance(losses, "bootstrap", alpha=0.1, prior=prior, draws=4000) / stats.sem(losses, axis=1)
    assert (np.diff(z) > 0).all() and np.prod(2 * stats.norm.cdf(z) - 1) == pytest.approx(0.9, abs=0.015)


def test_losses_of_fixed_densities_plain_and_conditional():
    table, slopes = sample(), np.linspace(0, 2, 5)
    found = oracle.losses(jl.families.normal("y ~ a"), table, {"loc": np.c_[0 * slopes, slopes], "scale": 2.0})
    np.testing.assert_allclose(found, -stats.norm.logpdf(table.y, np.outer(slopes, table.a), 2))
    found = oracle.losses(jl.grid(jl.families.normal("y"), loc=[0, 1], scale=[1, 3]), table)
    np.testing.assert_allclose(found, [-stats.norm.logpdf(table.y, m, s) for m in (0, 1) for s in (1, 3)])


def test_a_certificate_is_the_split_and_the_allowance_written_out():
    fitting, held = halves(sample())
    found = oracle.certify(NORMAL, sample(), alpha=0.1)
    losses = {}
    for label in found.table.candidate:
        beta, squares, *_ = np.linalg.lstsq(design(fitting, label), fitting.y)
        losses[label] = -stats.norm.logpdf(held.y, design(held, label) @ beta, np.sqrt(squares / 200))
    reference = losses[jl.select(NORMAL, fitting).table.candidate[0]]
    losses = np.array(list(losses.values()))
    allowance = oracle.allowance(losses - reference, "bootstrap", alpha=0.1)
    np.testing.assert_allclose(found.table[["loss", "allowance"]].T, [losses.mean(axis=1), allowance], atol=1e-5)
    assert oracle.choose(losses, allowance).selected == 0 and found.guarantee == "asymptotic"
    assert set(found.ruled_out) == {"1", "b"} and (found.table.within <= found.table.oracle_bound + 1e-12).all()
    np.testing.assert_allclose(-found.logpdf(held), losses[0], atol=1e-4)
    assert "With probability 90%" in str(found) and "<table>" in found._repr_html_()


def test_certificates_hold_as_often_as_they_say():
    misses = 0
    for seed in range(40):
        table = sample(seed)
        fitting, found, risks = halves(table)[0], oracle.certify(NORMAL, table, alpha=0.1, draws=500), []
        for label in found.table.candidate:
            beta, (squares,), *_ = np.linalg.lstsq(design(fitting, label), fitting.y)
            given = dict(zip(["0", *label.split(" + ")], beta))
            error = 1 + given["0"] ** 2 + (1 - given.get("a", 0)) ** 2 + given.get("b", 0) ** 2
            risks.append(np.log(squares / 200) / 2 + 100 * error / squares)
        misses += (risks[0] - np.array(risks) > found.table.within + 1e-9).any()
    assert misses <= 6


@pytest.mark.parametrize("method", ["hoeffding", "bernstein"])
def test_mixing_gives_a_binary_response_an_exact_certificate(method):
    fitting, held = halves(sample())
    found = oracle.certify(LOGIT, sample(), method=method, mix=0.1, prior="size")
    fits = jl.select(LOGIT, fitting)
    losses = np.array([-np.log(0.9 * np.exp(fits.fits[x].logpdf(held)) + 0.05) for x in found.table.candidate])
    prior, width = found.table.prior.to_numpy(), np.log(0.95 / 0.05)
    if method == "hoeffding":
        expected = oracle.allowance(losses, method, width=width, prior=prior)
    else:
        is_reference = (found.table.candidate == fits.table.candidate[0]).to_numpy()
        expected = oracle.allowance(losses - losses[is_reference], method, width=2 * width * ~is_reference, prior=prior)
    np.testing.assert_allclose(found.table.allowance, expected, atol=1e-5)
    assert found.guarantee == "exact" and found.table.sort_values("k").prior.is_monotonic_decreasing
    np.testing.assert_allclose(-found.logpdf(held), losses[0], atol=1e-4)


def test_knots_learnt_from_all_the_rows_cost_exactness():
    found = oracle.certify(jl.subsets(jl.families.bernoulli("z ~ bs(a, df=4) + b")), sample(), method="bernstein")
    assert found.guarantee == "asymptotic" and "bs(a" in found.reason
    assert -found.logpdf(halves(sample())[1]).mean() == pytest.approx(found.table.loss[0])


def with_outlier():
    table = sample()
    table.loc[halves(table)[1].index[0], "y"] = 300
    return table


@pytest.mark.parametrize(
    ("table", "options", "words"),
    [
        (sample(), {"method": "bernstein"}, "known range"),
        (sample(), {"method": "hoeffding", "width": 1.0}, "more than width"),
        (sample(), {"lags": 2}, "dependent"),
        (sample(), {"cluster": np.arange(400) % 20}, "held-out clusters"),
        (sample(), {"method": "hoeffding", "width": 99.0, "weights": np.ones(400)}, "equal weight"),
        (with_outlier(), {}, "finite variances"),
    ],
)
def test_a_failed_condition_gives_no_bound_and_is_named(table, options, words):
    found = oracle.certify(NORMAL, table, **options)
    assert not found.ok and np.isnan(found.bound) and found.table.within.isna().all() and not found.ruled_out
    assert words in found.reason and "No bound" in str(found)


def test_memory_does_not_grow_as_candidates_times_rows():
    data, count = {"y": np.random.default_rng(4).normal(size=40_000)}, 4000
    candidates = jl.grid(jl.families.normal("y", scale=jl.fixed(1.0)), loc=np.linspace(-1, 1, count))
    tracemalloc.start()
    found = oracle.certify(candidates, data, criterion="aic", draws=200)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.ok and abs(found.best.model.fixed["loc"].value) < 0.03 and peak < 8 * count * 20_000 / 3


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: oracle.allowance(np.eye(3), "hoeffding"), "width"),
        (lambda: oracle.allowance(np.eye(3), "bernstein", width=0.5), "span 1"),
        (lambda: oracle.allowance(np.eye(3), "bootstrap", prior=[0.5, 0.5, 0.5]), "at most 1"),
        (lambda: oracle.allowance(np.eye(3), "bootstrap", alpha=1e-6), "draws"),
        (lambda: oracle.choose([[np.nan]], 0), "NaN"),
        (lambda: oracle.choose(np.eye(3), [0, 1]), "each of the 3"),
        (lambda: oracle.losses(jl.families.normal("y"), sample(), {"loc": 0}), "scale"),
        (lambda: oracle.certify(NORMAL, sample(), mix=0.1), "finitely many"),
        (lambda: oracle.certify(NORMAL, sample(), surcharge=lambda table: -table.k), "below the allowance"),
    ],
)
def test_wrong_input_is_named(attempt, words):
    with pytest.raises(jl.InputError, match=words):
        attempt()
