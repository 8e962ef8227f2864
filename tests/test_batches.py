"""A member of a batch gets the answer that it would get alone."""

import numpy as np
import pandas as pd
import pytest

import jaxlik as jl
from jaxlik.engine.runtime.backend import Backend

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": RNG.normal(size=900), "f": RNG.choice(list("uvw"), 900), "firm": RNG.integers(0, 12, 900)})
TABLE = TABLE.assign(g=RNG.choice([7, -2, 40, 3], 900, p=[0.1, 0.1, 0.2, 0.6]), w=RNG.uniform(1, 3, 900))
TABLE["y"] = RNG.poisson(np.exp(1 + 0.3 * TABLE.x + RNG.normal(0, 0.3, 900)))
MODEL = jl.families.poisson("y ~ x + f")


def assert_member(fits, member, alone):
    shared = [fits.names.index(name) for name in alone.names]
    assert (fits.n[member], fits.k[member], fits.status[member]) == (alone.n, alone.k, alone.status)
    np.testing.assert_allclose(fits.estimate[member, shared], alone.estimate, atol=1e-5)
    np.testing.assert_allclose(fits.se()[member, shared], alone.se(), rtol=1e-4)
    assert fits.tic[member] == pytest.approx(alone.tic, abs=1e-4)


@pytest.mark.parametrize("options", [{}, {"weights": "w", "cluster": "firm"}, {"lags": 2}])
def test_groups_that_lack_a_level_or_the_baseline_equal_their_own_fits(options):
    table = TABLE[~((TABLE.g == 7) & (TABLE.f == "v")) & ~((TABLE.g == 40) & (TABLE.f == "u"))]
    fits = jl.fit_many(MODEL, table, by="g", **options)
    assert fits.keys.tolist() == [-2, 3, 7, 40]
    assert np.isnan(fits.estimate).sum(axis=1).tolist() == [0, 0, 1, 1]
    for member, key in enumerate(fits.keys):
        assert_member(fits, member, jl.fit(MODEL, table[table.g == key], **options))
    with pytest.raises(jl.InputError, match="'u'"):
        fits[3].predict(TABLE)


def test_chunks_do_not_change_the_answers(monkeypatch):
    whole = jl.fit_many(MODEL, TABLE, by="g")
    monkeypatch.setattr(Backend, "chunk_elements", 1500)
    pieces = jl.fit_many(MODEL, TABLE, by="g")
    np.testing.assert_allclose(pieces.estimate, whole.estimate, atol=1e-6)
    np.testing.assert_allclose(pieces.influence(), whole.influence(), atol=1e-4)
    np.testing.assert_allclose(whole[0].scores(), whole.scores()[0, : whole.n[0]], atol=1e-9)


def test_covariates_offsets_and_gaps_may_differ_by_member():
    rng = np.random.default_rng(1)
    over = {
        "y": rng.poisson(4.0, (3, 900)).astype(float),
        "x": rng.normal(size=(3, 900)),
        "t": rng.uniform(1, 2, (3, 900)),
    }
    over["y"][0, TABLE.f == "u"], over["x"][1, :40] = np.nan, np.nan
    model = jl.families.poisson("y ~ x * f + offset(np.log(t))")
    fits = jl.fit_many(model, TABLE[["f"]], over=over, lags=2)
    for member in range(3):
        table = TABLE.assign(**{name: values[member] for name, values in over.items()}).dropna()
        assert_member(fits, member, jl.fit(model, table, lags=2))
    for formula in ("y ~ center(x)", "y ~ I(x - x.mean())", "y ~ C(x > 0)"):
        with pytest.raises(jl.InputError, match="row by row"):
            jl.fit_many(jl.families.poisson(formula), {}, over={"y": over["y"], "x": over["t"] - 1.5})


def test_a_group_with_unusable_data_is_invalid_and_says_why():
    table = TABLE.assign(y=TABLE.y.where(TABLE.g != 7, np.nan), x=TABLE.x.where(TABLE.g != -2, np.inf))
    with pytest.warns(jl.DataWarning), pytest.warns(jl.FitWarning, match="2 of 4"):
        fits = jl.fit_many(MODEL, table, by="g")
    assert fits.status.tolist() == ["invalid", "converged", "invalid", "converged"]
    assert "x is not finite" in fits.message[0] and "no complete rows" in fits.message[2]
    assert np.isnan(fits.cov()[[0, 2]]).all()
    assert_member(fits, 1, jl.fit(MODEL, TABLE[TABLE.g == 3]))


def test_several_columns_make_tuple_keys():
    fits = jl.fit_many(jl.families.poisson("y"), TABLE, by=["f", "g"])
    means = TABLE.groupby(["f", "g"]).y.mean()
    assert fits.keys.tolist() == means.index.tolist()
    np.testing.assert_allclose(fits.params["mean"], means, rtol=1e-6)


def hills(y, place):
    return -((place**2 - 4) ** 2) + 0.1 * place * y


def test_each_member_can_have_its_own_start():
    model, over = jl.Model(hills, place=jl.real()), {"y": np.ones((2, 5))}
    assert np.sign(jl.fit_many(model, {}, over=over, init={"place": [-3, 3]}).estimate).tolist() == [[-1], [1]]


def test_many_starts_find_the_higher_maximum_and_count_both():
    fit = jl.fit(jl.Model(hills, place=jl.real(init=-0.8)), {"y": np.ones(5)}, starts=40)
    assert fit.estimate[0] > 0 and fit.maxima == 2 and "2 distinct maxima" in fit.message


def test_a_missing_first_member_does_not_hide_a_transform_that_mixes_members():
    over = {"x": np.stack([np.full(900, np.nan), TABLE.x, TABLE.x + 3])}
    with pytest.raises(jl.InputError, match="row by row"):
        jl.fit_many(jl.families.poisson("y ~ I(x - x.mean())"), TABLE, over=over)


def test_a_lag_cannot_run_from_one_group_into_the_next():
    with pytest.raises(jl.InputError, match="other groups"):
        jl.fit_many(jl.families.poisson("y ~ np.roll(x, 1)"), TABLE, by="g")


def test_a_missing_row_may_hold_anything_in_other_columns():
    model, is_gone = jl.families.poisson("y ~ np.log(w) + offset(np.log(w))"), TABLE.firm == 0
    table = TABLE.assign(y=TABLE.y.mask(is_gone), w=TABLE.w.mask(is_gone, 0))
    alone = jl.fit(model, table[~is_gone])
    for names in (["y"], ["y", "w"]):
        assert_member(jl.fit_many(model, table, over={name: [table[name]] for name in names}), 0, alone)


def test_sum_contrasts_drop_a_level_that_a_group_lacks():
    model, table = jl.families.poisson("y ~ C(f, contr.sum)"), TABLE[(TABLE.g != 3) | (TABLE.f != "u")]
    assert_member(jl.fit_many(model, table, by="g"), 1, jl.fit(model, table[table.g == 3]))


def test_a_later_edit_of_a_small_matrix_does_not_reach_the_fits():
    matrix = np.array([[1.0, 2, 3], [2, 4, 6]])
    fits = jl.fit_many(jl.families.poisson("y"), {}, over={"y": matrix})
    matrix[:] = 0
    np.testing.assert_allclose(fits.logpdf().sum(axis=1), fits.loglik)


def test_one_group_of_several_pieces_has_the_errors_of_its_own_fit():
    rng = np.random.default_rng(0)
    data = {"x": rng.normal(size=6000), "y": rng.normal(size=6000), "g": np.minimum(np.arange(6000) // 20, 100)}
    model = jl.families.normal("y ~ x")
    alone = jl.fit(model, {name: one[data["g"] == 100] for name, one in data.items()})
    np.testing.assert_allclose(jl.fit_many(model, data, by="g")[100].se("jackknife"), alone.se("jackknife"), rtol=1e-6)
