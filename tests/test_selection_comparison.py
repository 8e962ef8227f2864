"""How sure the winner is, against least squares and plain simulation."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from test_selection import SUBSETS, WIDE, bic, design, greedy, row_losses, sample, wide

import jaxlik as jl
from jaxlik.inference import draws
from jaxlik.inference.contenders import elimination_p_values
from jaxlik.selection.resampling import Piece, replicates


def plain(gaps, table):
    return ((gaps - gaps.mean()) ** 2).sum()


def clustered(gaps, table):
    return (pd.Series(gaps - gaps.mean()).groupby(table.g).sum() ** 2).sum() * 6 / 5


def bartlett(gaps, table):
    x = gaps - gaps.mean()
    return x @ x + sum(2 * (1 - lag / 4) * x[lag:] @ x[:-lag] for lag in (1, 2, 3))


def weighted(gaps, table):
    return ((table.w / table.w.mean() * (gaps - np.average(gaps, weights=table.w))) ** 2).sum()


def repeated(gaps, table):
    return plain(np.repeat(gaps, table.w), table)


@pytest.mark.parametrize(
    ("options", "variance"),
    [
        ({}, plain),
        ({"cluster": "g"}, clustered),
        ({"lags": 3}, bartlett),
        ({"weights": "w"}, weighted),
        ({"frequency": "w"}, repeated),
    ],
)
def test_errors_of_differences_follow_the_sampling(options, variance):
    table, weights = sample().assign(w=np.arange(120) % 3 + 1), "w" if "w" in options.values() else None
    found = jl.select(SUBSETS, table, criterion="tic", **options).differences()
    losses = [row_losses(label, table, weights=weights) for label in found.candidate]
    np.testing.assert_allclose(found.se, [2 * np.sqrt(variance(x - losses[0], table)) for x in losses], rtol=1e-4)


def test_vuongs_test_is_given_whether_or_not_candidates_are_nested():
    table = sample()
    found = (
        jl.select(jl.subsets(SUBSETS.model, max_terms=1), table, criterion="aic").differences().set_index("candidate")
    )
    gaps = row_losses("b", table) - row_losses("a", table)
    assert found.pvalue["b"] == pytest.approx(2 * stats.norm.sf(np.sqrt(120) * gaps.mean() / gaps.std()), rel=1e-3)
    assert found.nested.to_dict() == {"a": False, "b": False, "c": False, "1": True} and found.pvalue["1"] < 1e-4


def test_each_group_is_compared_as_if_alone():
    table = sample(200).assign(g=np.repeat([0, 1], [80, 120]))
    both, alone = jl.select(SUBSETS, table, by="g"), jl.select(SUBSETS, table[80:])
    for method, *arguments in [("differences", 3), ("confidence_set",), ("term_weights",), ("frequencies", 20)]:
        found = getattr(both, method)(*arguments).query("key == 1").drop(columns="key").reset_index(drop=True)
        pd.testing.assert_frame_equal(found, getattr(alone, method)(*arguments), atol=2e-3, check_dtype=False)


def test_confidence_set_equals_elimination_written_out():
    rng = np.random.default_rng(0)
    parts, values = rng.normal(size=(5, 40)), np.array([0.0, 6, 11, 19, 27])
    errors, left, expected, most = parts @ rng.normal(size=(40, 40_000)), list(range(5)), np.ones(5), 0.0
    se = np.linalg.norm(parts[:, None] - parts, axis=2) + np.eye(5)
    while len(left) > 1:
        t = ((values[:, None] - values) / se)[np.ix_(left, left)]
        drawn = (np.abs(errors[:, None] - errors) / se[:, :, None])[np.ix_(left, left)].max(axis=(0, 1))
        expected[left.pop(t.max(axis=1).argmax())] = most = max(most, (drawn >= t.max()).mean())
    padded = np.append(values, np.nan)[None], np.vstack([parts, np.zeros(40)])[None], np.zeros((1, 6), int)
    np.testing.assert_allclose(elimination_p_values(*padded, 40_000, 0)[0, :5], expected, atol=0.012)


def test_confidence_set_holds_the_best_and_drops_the_bad():
    """a and b are equally good, so each must be in the set nine times in ten."""
    rng = np.random.default_rng(1)
    a, b, c, noise = rng.normal(size=(4, 300, 200))
    over = {"a": a, "b": b, "c": c, "y": a + b + 0.5 * noise}
    found = jl.select(jl.subsets(SUBSETS.model, max_terms=1), {}, over=over).confidence_set(0.9, draws=500)
    share = found.groupby("candidate").included.mean()
    assert 0.87 < share["a"] < 0.995 and 0.87 < share["b"] < 0.995 and share["c"] < 0.02


def test_frequencies_run_the_search_again_on_each_sample():
    table = wide(3)
    counts = draws.resampled(draws.streams(5, np.zeros(1, int), np.arange(12)), np.ones((1, 120))).astype(int)
    found = jl.select(jl.stepwise(WIDE), table, criterion="bic").frequencies(12, seed=5)
    winners = pd.Series([greedy(table.iloc[np.repeat(np.arange(120), count)], "both")[0] for count in counts])
    assert (
        found[found.frequency > 0].set_index("candidate").frequency.to_dict() == (winners.value_counts() / 12).to_dict()
    )


def test_bootstrap_samples_keep_clusters_whole_and_tell_their_copies_apart():
    cluster = np.array([0, 1, 2, 0, 1, 0, 3])
    (drawn,) = replicates(Piece(0, np.arange(7), cluster=cluster), None, draws.streams(0))
    assert drawn.units == 4 > len(set(cluster[drawn.rows]))
    for copy in range(4):
        rows = drawn.rows[drawn.cluster == copy]
        assert rows.tolist() == np.flatnonzero(cluster == cluster[rows[0]]).tolist()


def test_averages_use_the_weights():
    table, new = sample(), sample(7, seed=1)
    found = jl.select(SUBSETS, table, criterion="bic")
    labels = found.table.candidate
    weight = np.exp([(bic(table, "a") - bic(table, label)) / 2 for label in labels])
    weight /= weight.sum()
    means = [design(new, label) @ np.linalg.lstsq(design(table, label), table.y)[0] for label in labels]
    np.testing.assert_allclose(found.predict(new), weight @ means, atol=1e-5)
    expected = {term: weight[labels.str.contains(term)].sum() for term in "abc"}
    assert found.term_weights().set_index("term").weight.to_dict() == pytest.approx(expected, abs=1e-6)
