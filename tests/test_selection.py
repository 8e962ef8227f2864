"""Candidate sets and criteria, against least squares."""

import itertools
import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy import stats as jstats
from scipy import optimize, stats

import jaxlik as jl

MODEL = jl.families.normal("y ~ a + b + c")
SUBSETS = jl.subsets(MODEL)


def sample(n=120, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(n, 3)), columns=list("abc"))
    return table.assign(y=1 + table.a + 0.2 * table.b + rng.normal(size=n), g=np.arange(n) % 6)


def design(table, label):
    return np.column_stack([np.ones(len(table)), *(table[x] for x in label.split(" + ") if x != "1")])


def row_losses(label, train, test=None, weights=None):
    """Of the normal regression on those terms, fitted to `train`."""
    test, x = train if test is None else test, design(train, label)
    root = np.sqrt(np.ones(len(train)) if weights is None else np.asarray(train[weights]))
    beta = np.linalg.lstsq(x * root[:, None], train.y * root)[0]
    scale = np.sqrt(np.average((train.y - x @ beta) ** 2, weights=root**2))
    return -stats.norm.logpdf(test.y, design(test, label) @ beta, scale)


def bic(table, label):
    return 2 * row_losses(label, table).sum() + (design(table, label).shape[1] + 1) * np.log(len(table))


def column(result, name):
    return result.table.set_index("candidate")[name]


@pytest.fixture(scope="module")
def result():
    return jl.select(SUBSETS, sample())


@pytest.mark.parametrize(
    ("criterion", "name", "charge"),
    [
        ("aic", "aic", lambda k: 2 * k),
        ("aicc", "aicc", lambda k: 2 * k * 120 / (120 - k - 1)),
        ("bic", "bic", lambda k: k * np.log(120)),
        (lambda table: table.k**2, "custom", lambda k: k**2),
    ],
)
def test_reranking_gives_each_criterion_its_formula(result, criterion, name, charge):
    again = result.rerank(criterion)
    expected = [2 * row_losses(x.candidate, sample()).sum() + charge(x.k) for x in again.table.itertuples()]
    np.testing.assert_allclose(again.table[name], expected, atol=1e-6)
    assert again.criterion == name and again.table[name].is_monotonic_increasing and result.criterion == "tic"


def test_penalties_by_candidate_must_cover_them_all(result):
    penalties = dict.fromkeys(result.table.candidate, 1e3) | {"c": 0}
    assert result.rerank(penalties).best.names == ["loc.Intercept", "loc.c", "scale"]
    with pytest.raises(jl.InputError, match="no number"):
        result.rerank({"c": 0})


def test_aicc_leaves_out_candidates_with_too_many_parameters():
    table = jl.select(SUBSETS, sample(6), criterion="aicc").table
    assert table.aicc.isna().tolist() == [False] * 7 + [True] and table.k.iloc[-1] == 5


def test_auto_is_the_same_whether_chosen_first_or_later():
    table = sample()
    table.loc[0, "c"] = 30
    first, later = jl.select(SUBSETS, table), jl.select(SUBSETS, table, criterion="bic").rerank("auto")
    assert first.criterion == later.criterion == "auto"
    pd.testing.assert_frame_equal(first.table, later.table, rtol=1e-6)


def test_in_sample_tic_matches_every_candidate_on_all_the_regressors():
    """The candidate without x misfits at each x, which new responses at the same x would not sample."""
    rng = np.random.default_rng(1)
    x = np.repeat(np.arange(4.0), 30)
    table = pd.DataFrame({"x": x, "y": 2 * x + rng.normal(size=120)})
    found = jl.select(jl.subsets(jl.families.normal("y ~ x", scale=jl.fixed(1.0))), table, criterion="in_sample_tic")
    expected = -2 * column(found, "loglik")["1"] + 2 * table.groupby("x").y.var().mean()
    assert column(found, "in_sample_tic")["1"] == pytest.approx(expected)


@pytest.mark.parametrize("weights", [None, "w"])
def test_cross_validation_by_cluster_equals_refits(weights):
    table = sample().assign(w=np.linspace(1, 3, 120))
    scale = table.w / table.w.mean() if weights else pd.Series(1.0, table.index)
    found = column(jl.select(SUBSETS, table, criterion="cv", cluster="g", weights=weights), "cv")
    for label, value in found.items():
        parts = [
            row_losses(label, table[table.g != g], table[table.g == g], weights) @ scale[table.g == g] for g in range(6)
        ]
        assert value == pytest.approx(2 * sum(parts), abs=1e-3)


def test_cross_validation_of_a_series_leaves_a_gap():
    table, rows = sample(), np.arange(120)
    found = column(jl.select(SUBSETS, table, criterion="cv", lags=3, folds=6), "cv")
    parts = [row_losses("a", table[(rows < i - 3) | (rows >= i + 23)], table[i : i + 20]) for i in range(0, 120, 20)]
    assert found["a"] == pytest.approx(2 * np.sum(parts), abs=1e-3)


def test_cross_validation_with_frequencies_equals_repeated_rows():
    table = sample(60).assign(times=np.arange(60) % 3 + 1)
    counted = jl.select(SUBSETS, table, criterion="cv", folds=6, frequency="times")
    repeated = jl.select(SUBSETS, table.loc[table.index.repeat(table.times)], criterion="cv", folds=6)
    pd.testing.assert_series_equal(column(counted, "cv"), column(repeated, "cv"), atol=1e-3)


def test_each_key_is_cross_validated_as_if_alone():
    table = sample()
    y = np.stack([table.y, table.y + table.c])
    y[1, :7] = np.nan
    both = jl.select(SUBSETS, table.drop(columns="y"), over={"y": y}, criterion="cv", folds=6).table
    alone = jl.select(SUBSETS, table.assign(y=y[1])[7:], criterion="cv", folds=6).table
    np.testing.assert_allclose(both[both.key == 1].cv, alone.cv, atol=1e-3)


def test_a_level_that_a_fold_lacks_does_not_unrank_its_candidate():
    table = sample().assign(f=["rare"] + ["u", "v"] * 59 + ["u"])
    assert np.isfinite(jl.select([jl.families.normal("y ~ a + f")], table, criterion="cv", folds=6).table.cv).all()


def test_subsets_of_two_parameters_cross():
    model = jl.families.normal("y ~ a + b", scale="c")
    found = jl.select(jl.subsets(jl.subsets(model, keep="a"), of="scale"), sample())
    assert set(found.table.candidate) == {f"{x}, scale ~ {z}" for x in ("a", "a + b") for z in "1c"}
    fit = found.fits["a, scale ~ 1"]
    assert fit.names == ["loc.Intercept", "loc.a", "scale.Intercept"]
    assert fit.loglik == pytest.approx(-row_losses("a", sample()).sum())
    assert set(found.term_weights().term) == {"a", "b", "scale ~ c"}


def linear(y, x, beta):
    return jstats.norm.logpdf(y, x @ beta)


def test_subsets_of_a_vector_hold_the_other_entries_at_zero():
    table = sample()
    data = {"y": table.y.to_numpy(), "x": design(table, "a + b + c")}
    found = jl.select(jl.subsets(jl.Model(linear, beta=jl.real(shape=4)), keep=0, max_terms=2), data)
    assert len(found.table) == 4 and found.table.candidate[0] == "beta[0] + beta[1]" and found.best.k == 2
    np.testing.assert_allclose(found.best.estimate, [*np.polyfit(table.a, table.y, 1)[::-1], 0, 0], atol=1e-6)
    assert found.estimates.name.tolist() == ["beta[0]", "beta[1]"]


def test_subsets_whose_coding_changes_equal_their_own_formulas():
    table = sample().assign(f=lambda t: t.g % 2 > 0, h=lambda t: (t.g % 3).astype(str))
    found = jl.select(jl.subsets(jl.families.normal("y ~ 0 + C(f) + h"), keep="h"), table)
    assert column(found, "k").to_dict() == {"h": 4, "C(f) + h": 5}
    residuals = table.y - table.groupby("h").y.transform("mean")
    assert column(found, "loglik")["h"] == pytest.approx(stats.norm.logpdf(residuals, 0, residuals.std(ddof=0)).sum())


def test_a_grid_shares_one_trace_and_each_point_is_its_own_fit():
    traces = []

    def student(y, loc, df):
        traces.append(1)
        return jstats.t.logpdf(y, df, loc)

    y, model = sample().y.to_numpy(), jl.Model(student, loc=jl.real(), df=jl.positive())
    found = jl.select(jl.grid(model, df=[1, 3, 30]), {"y": y})
    assert len(traces) == 1
    for df in (1, 3, 30):
        best = optimize.minimize_scalar(lambda loc, df=df: -stats.t.logpdf(y, df, loc).sum(), (0, 2))
        fit = found.fits[f"df={df}"]
        assert (fit.k, fit.loglik) == (1, pytest.approx(-best.fun)) and fit.model.fixed["df"].value == df


def test_families_cross_with_subsets_and_grids():
    table = sample()
    found = jl.select({"free": SUBSETS, "known": jl.grid(SUBSETS, scale=[1, 2])}, table, criterion="aic")
    assert len(found.table) == 24
    residuals = table.y - np.polyval(np.polyfit(table.a, table.y, 1), table.a)
    assert found.fits["known: a, scale=2"].loglik == pytest.approx(stats.norm.logpdf(residuals, 0, 2).sum())
    assert list(jl.subsets({"one": MODEL, "two": MODEL})) == ["one", "two"]


def test_a_grid_of_whole_numbers_may_change_the_function():
    def power(y, a, slope, order):
        return jstats.norm.logpdf(y, slope * jnp.prod(jnp.repeat(a, order)))

    table = sample().assign(y=lambda t: t.a**2 + t.c)
    found = jl.select(jl.grid(jl.Model(power, slope=jl.real()), order=[1, 2]), table)
    assert found.table.candidate[0] == "order=2"
    assert found.best.estimate[0] == pytest.approx(table.y @ table.a**2 / (table.a**4).sum())


def test_a_penalty_path_is_ridge_regression():
    table = sample()
    x, y = design(table, "a + b + c"), table.y.to_numpy()
    ridge = lambda params: jnp.sum(params["beta"] ** 2) / 2
    path = jl.penalty_path(jl.Model(linear, beta=jl.real(shape=4)), ridge, [0, 5, 500])
    found = jl.select(path, {"x": x, "y": y}, criterion="tic")
    for strength in (0, 5, 500):
        inverse = np.linalg.inv(x.T @ x + strength * np.eye(4))
        fit, beta = found.fits[f"strength={strength}"], inverse @ x.T @ y
        np.testing.assert_allclose(fit.estimate, beta, atol=1e-6)
        assert fit.effective_params == pytest.approx(120 * np.trace(inverse @ np.cov(x.T * (y - x @ beta), ddof=0)))
    with pytest.raises(jl.InputError, match="penalty"):
        found.rerank("aic")


def wide(seed, n=120):
    """x0 and x1 help only together."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 6))
    x[:, 1] = x[:, 0] + 0.1 * x[:, 1]
    y = 6 * (x[:, 1] - x[:, 0]) + x[:, 3] + 0.5 * x[:, 4] + rng.normal(size=n)
    return pd.DataFrame(x, columns=[f"x{j}" for j in range(6)]).assign(y=y)


WIDE = jl.families.normal("y ~ x0 + x1 + x2 + x3 + x4 + x5")


def greedy(table, direction):
    names, label = list(table.columns[:6]), lambda terms: " + ".join(sorted(terms)) or "1"
    current, seen = set(names * (direction == "backward")), set()
    while True:
        moves = [x for x in names if direction != ("forward" if x in current else "backward")]
        options = [current, *(current ^ {x} for x in moves)]
        seen |= set(map(label, options))
        if (best := min(options, key=lambda terms: bic(table, label(terms)))) == current:
            return label(current), seen
        current = best


@pytest.mark.parametrize("direction", ["both", "forward", "backward"])
def test_stepwise_visits_what_a_plain_greedy_search_does(direction):
    found = jl.select(jl.stepwise(WIDE, direction=direction), wide(0), criterion="bic").table
    assert (found.candidate[0], set(found.candidate)) == greedy(wide(0), direction)
    assert found.candidate.is_unique
    np.testing.assert_allclose(found.bic, [bic(wide(0), label) for label in found.candidate], atol=1e-6)


def test_a_beam_finds_terms_that_help_only_together():
    labels = [" + ".join(x) for size in range(1, 7) for x in itertools.combinations(wide(0).columns[:6], size)]
    best = min(labels, key=lambda label: bic(wide(0), label))
    found = jl.select(jl.stepwise(WIDE, width=6), wide(0), criterion="bic").table
    assert found.candidate[0] == best != greedy(wide(0), "both")[0] and len(found) < 64


def test_each_key_has_its_own_search():
    tables = [wide(1), wide(2, 90).assign(y=lambda t: t.y + t.x5)]
    found = jl.select(jl.stepwise(WIDE), pd.concat(tables), by=np.repeat([0, 1], [120, 90]), criterion="bic")
    for key, table in enumerate(tables):
        assert (found.winners[key], set(found.table.candidate[found.table.key == key])) == greedy(table, "both")
    assert found.fits["1"].keys.tolist() == [0, 1] and found.fits[found.winners[1]].keys[-1] == 1
    assert found.fits[found.table.candidate.drop_duplicates(keep=False).iloc[-1]].keys.tolist() == [1]


def test_a_search_of_a_wide_design_equals_least_squares():
    rng = np.random.default_rng(4)
    table = pd.DataFrame(rng.normal(size=(120, 45))).add_prefix("x")
    table["y"] = table.x2 + table.x44 + rng.normal(size=120)
    found = jl.select(jl.stepwise(jl.families.normal("y ~ ."), max_steps=2), table, criterion="bic")
    np.testing.assert_allclose(found.table.bic, [bic(table, label) for label in found.table.candidate], atol=1e-6)
    assert len(found.table) == 90 and found.best.names == ["loc.Intercept", "loc.x2", "loc.x44", "scale"]
    np.testing.assert_allclose(-found.best.logpdf(table), row_losses("x2 + x44", table), atol=1e-5)


def test_a_search_gives_an_interaction_its_main_effects():
    table = sample().assign(y=lambda t: t.y + t.b + 3 * t.a * t.b)
    found = jl.select(jl.stepwise(jl.families.normal("y ~ a * b"), width=2), table)
    assert set(found.table.candidate) == {"1", "a", "b", "a + b", "a + b + a:b"}


def test_too_many_subsets_are_refused_with_advice():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 101))).add_prefix("x")
    with pytest.raises(jl.InputError, match="2,097,152.*stepwise"):
        jl.select(jl.subsets(jl.families.normal("x0 ~ .")), table)


def test_a_key_without_a_winner_stays_in_the_estimates():
    table = sample()
    y = np.stack([table.y, np.full(120, np.nan)])
    with pytest.warns(jl.FitWarning, match="1 keys have no winner"):
        found = jl.select(SUBSETS, table.drop(columns="y"), over={"y": y})
    first, second = (found.estimates[found.estimates.key == key] for key in (0, 1))
    alone = jl.select(SUBSETS, table).best
    assert first.name.tolist() == alone.names
    np.testing.assert_allclose(first[["estimate", "se"]].T, [alone.estimate, alone.se()], rtol=1e-4)
    assert len(second) == 1 and second[["candidate", "estimate"]].isna().all(axis=None)
    assert "1 of 2 keys have a winner" in str(found.summary())
    assert np.isnan(found.predict(table)[1]).all() and set(found.confidence_set().key) == {0}


def test_reports_and_intervals_say_that_errors_ignore_the_selection(result):
    words = lambda shown: " ".join(str(shown).split())
    assert repr(result.table.candidate[0]) in words(result.summary()) and "<table>" in result._repr_html_()
    for shown in (result.summary(), result.best.summary(), result.best.predict(sample(), level=0.9)):
        assert "ignore" in words(shown) and "select" in words(shown)
    assert "select" not in words(jl.fit(result.best.model, sample()).summary())


def test_a_selection_can_be_pickled(result):
    again = pickle.loads(pickle.dumps(result))
    pd.testing.assert_frame_equal(again.table, result.table)
    assert again.best.names == result.best.names


def test_a_recursive_likelihood_is_ranked_but_never_resampled():
    def lagged(y, slope):
        return jstats.norm.logpdf(y, slope * jnp.roll(y, 1))

    model, y = jl.Model(jl.Density(lagged, rowwise=False), slope=jl.real()), sample().y.to_numpy()
    found = jl.select(jl.grid(model, slope=[0.0, 0.3]), {"y": y})
    gaps = stats.norm.logpdf(y, 0.3 * np.roll(y, 1)) - stats.norm.logpdf(y)
    assert found.differences().se[1] == pytest.approx(2 * np.sqrt(120) * gaps.std())
    for attempt in (lambda: found.rerank("cv"), found.frequencies, lambda: jl.oracle.certify(model, {"y": y})):
        with pytest.raises(jl.InputError, match="rowwise=False"):
            attempt()


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: jl.grid(MODEL, scale=[1, -1]), "domain"),
        (lambda: jl.grid(MODEL, scale=2), "list"),
        (lambda: jl.grid(MODEL, scael=[2]), "'scale'"),
        (lambda: jl.subsets(SUBSETS), "already vary loc"),
        (lambda: jl.subsets(MODEL, of="scale"), "formula"),
        (lambda: jl.stepwise(MODEL, width=0), "width"),
        (lambda: jl.penalty_path(MODEL, abs, [-1]), "0 or above"),
        (lambda: jl.select(SUBSETS, sample(), criterion="aicc", weights=np.ones(120)), "weights"),
        (lambda: jl.select(SUBSETS, sample(), criterion="in_sample_tic", cluster="g"), "clusters"),
        (lambda: jl.select(SUBSETS, sample(), criterion="cv", folds=1), "folds"),
    ],
)
def test_wrong_input_is_named(attempt, words):
    with pytest.raises(jl.InputError, match=words):
        attempt()


def test_starts_reach_subsets_that_need_their_own_designs():
    table = sample().assign(f=np.arange(120) % 5 > 1)
    candidates = jl.subsets(jl.families.normal("y ~ 0 + C(f) + C(g) + a"))
    expected = jl.select(candidates, table).table
    for init in ({"loc.a": 1.0}, {"loc": np.zeros(8), "scale": 2.0}):
        np.testing.assert_allclose(jl.select(candidates, table, init=init).table.tic, expected.tic)


def test_dates_in_nanoseconds_are_keys():
    days = np.array(["2020-01-01", "2020-01-02"] * 60, "datetime64[ns]")
    found = jl.select([MODEL], sample(), by=days)
    assert [found.best[key].n for key in found.winners.index] == [60, 60]


def test_keys_that_repeat_are_refused():
    with pytest.raises(jl.InputError, match="must differ"):
        jl.select([MODEL], sample(), over={"y": pd.DataFrame(np.ones((2, 120)), index=["a", "a"])})
