"""Tables and formulas: every spelling of the same data gives the same fit, and wrong input is named."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxlik as jl

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": RNG.normal(size=60), "f": RNG.choice(list("wvu"), 60), "count": RNG.integers(1, 9, 60)})
TABLE["y"] = TABLE.x + RNG.normal(size=60)


def fit(formula, data=TABLE, **options):
    return jl.fit(jl.families.normal(formula, scale=jl.fixed(1.0)), data, **options)


def least_squares(*columns, y=TABLE.y):
    return np.linalg.lstsq(np.column_stack(columns).astype(float), y, rcond=None)[0]


GAPS = TABLE.astype({"count": "Int32", "f": object}).copy()
GAPS.loc[3, "count"], GAPS.loc[5, "f"], GAPS.loc[8, "x"] = None, None, np.nan


@pytest.mark.parametrize(
    "data",
    [
        GAPS,
        GAPS.set_axis([0] * 60).astype({"f": pd.CategoricalDtype(list("uvwz"))}),
        pl.from_pandas(GAPS).with_columns(pl.col("f").cast(pl.Categorical)),
        pl.from_pandas(GAPS).lazy(),
        pa.Table.from_pandas(GAPS),
        {name: [None if pd.isna(value) else value for value in column] for name, column in GAPS.items()},
        dict(GAPS) | {"x": np.ma.masked_invalid(GAPS.x.to_numpy())},
    ],
    ids=["pandas", "categorical", "polars", "lazy", "arrow", "lists", "masked"],
)
def test_every_table_drops_the_same_rows(data):
    with pytest.warns(jl.DataWarning, match="3 of 60 .*x: 1, f: 1, count: 1"):
        found = fit("y ~ x + f + count", data)
    kept = TABLE.drop([3, 5, 8])
    expected = least_squares(np.ones(57), kept.x, kept.f == "v", kept.f == "w", kept["count"], y=kept.y)
    np.testing.assert_allclose(found.estimate, expected)
    with pytest.raises(jl.InputError, match="missing"):
        fit("y ~ x + f + count", data, missing="raise")


@pytest.mark.parametrize(
    ("formula", "columns", "y"),
    [
        ("y ~ x - 1", [TABLE.x], TABLE.y),
        ("y ~ 0 + `big x`", [TABLE.x], TABLE.y),
        (
            "y ~ x + offset(2 * x) - offset(np.log(count))",
            [np.ones(60), TABLE.x],
            TABLE.y - 2 * TABLE.x + np.log(TABLE["count"]),
        ),
        ("y ~ log(scale)", [np.ones(60), np.log(TABLE["count"])], TABLE.y),
        ("y ~ I(huge ** 2)", [np.ones(60), TABLE["count"] ** 2 * 1e20], TABLE.y),
        ("np.exp(`big x`) ~ count", [np.ones(60), TABLE["count"]], np.exp(TABLE.x)),
    ],
)
def test_formulas_mean_what_they_say(formula, columns, y):
    table = TABLE.assign(**{"big x": TABLE.x, "scale": TABLE["count"], "huge": TABLE["count"] * 10**10})
    norms = np.linalg.norm(columns, axis=1)
    np.testing.assert_allclose(fit(formula, table).estimate, least_squares(*(columns / norms[:, None]), y=y) / norms)


def test_a_dot_is_every_other_column_and_headers_stay_text():
    table = TABLE[["y", "x", "count"]].rename(columns={"x": "print('hi') + 1"})
    assert fit("y ~ .", table, weights="count").names == ["loc.Intercept", "loc.print('hi') + 1"]
    with pytest.raises(jl.InputError, match="Rename"):
        fit("y ~ .", table.rename(columns={"count": "a` + `b"}))


def test_new_data_are_coded_as_the_first_were():
    found, new = fit("y ~ center(x) + f"), TABLE[TABLE.f == "w"][:4]
    np.testing.assert_allclose(found.predict(new), found.predict(TABLE)[new.index])
    with pytest.raises(jl.InputError, match="other rows"):
        fit("y ~ I(x - x.mean())").predict(new)
    with pytest.raises(jl.InputError, match="99"):
        fit("y ~ C(count)").predict({"count": np.array([1, 99])})


@pytest.mark.parametrize(
    ("formula", "changes", "options", "words"),
    [
        ("y ~ cuont", {}, {}, "Did you mean 'count'"),
        ("y ~ x +", {}, {}, "Cannot read the formula"),
        ("y ~ np.log(x)", {}, {}, r"np.log\(x\) is not finite"),
        ("y ~ x:offset(count)", {}, {}, "term of its own"),
        ("y ~ nothing(x)", {}, {}, "nothing"),
        ("y ~ C(f, levels=['u', 'v'])", {}, {}, "'w'"),
        ("f ~ x", {}, {}, "must hold numbers"),
        ("y ~ x", {"x": [f"{i},5" for i in range(60)]}, {}, "60 different values"),
        ("y ~ x", {"x": [1, "n/a"] * 30}, {}, "int and str"),
        ("y ~ x", {"x": pd.to_datetime(["2020-01-01", "2021-01-01"] * 30)}, {}, "dates"),
        ("y ~ x", {"x": np.ones(59)}, {}, "59 rows"),
        ("y ~ x", {"x": TABLE.x[::-1]}, {}, "another order"),
        ("y ~ x", {}, {"weights": "x"}, "0 or above"),
        ("y ~ x", {}, {"frequency": np.full(60, 0.5)}, "whole"),
        ("y ~ x", {}, {"cluster": np.ones(60)}, "2 clusters"),
        ("y ~ x", {}, {"lags": 2, "cluster": "f"}, "lags"),
        ("y ~ x", {}, {"init": {"lok": 1}}, "Did you mean 'loc'"),
        ("y ~ x", {}, {"device": "abacus"}, "abacus"),
    ],
)
def test_wrong_input_is_named(formula, changes, options, words):
    with pytest.raises(jl.InputError, match=words):
        fit(formula, dict(TABLE) | changes, **options)


def test_a_design_past_the_limit_is_refused_before_it_is_built():
    with pytest.raises(jl.InputError, match="limit"):
        fit("y ~ C(row)", {"y": np.zeros(10**6), "row": np.arange(10**6) // 2})


@pytest.mark.parametrize("term", ["I(t - t.min())", "I(t / t.max())", "I(tiny - tiny.mean())", "I(x > np.median(x))"])
def test_a_transform_that_reads_other_rows_is_found_in_any_order_and_units(term):
    table = TABLE.assign(t=np.arange(1960, 2020), tiny=TABLE.x * 1e-9)
    with pytest.raises(jl.InputError, match="other rows"):
        fit(f"y ~ {term}", table).predict(table[5:9])


@pytest.mark.parametrize("term", ["poly(x, 3)", "bs(x, df=5)", "cr(x, df=3)", "scale(x):f", "C(x > 0)"])
def test_a_transform_that_remembers_serves_new_data(term):
    found = fit(f"y ~ 0 + {term}")
    np.testing.assert_allclose(found.predict(TABLE[:3]), found.predict()[:3])


def test_a_categorical_of_small_integers_is_widened():
    table = TABLE.assign(c=pd.Categorical(TABLE["count"].astype("int8") * 15))
    expected = fit("y ~ offset(count * count * 225)").estimate
    np.testing.assert_allclose(fit("y ~ offset(c * c)", table).estimate, expected)


@pytest.mark.parametrize(
    ("matrix", "words"),
    [([[1, 2], [1]], "differ in length"), (pd.DataFrame({"id": ["a", "b"], "t": [1, 2]}), "only numbers")],
)
def test_a_wrong_matrix_is_named(matrix, words):
    with pytest.raises(jl.InputError, match=words):
        jl.fit_many(jl.families.poisson("y"), {}, over={"y": matrix})


def test_a_constant_offset_is_named():
    with pytest.raises(jl.InputError, match="reads no column"):
        fit("y ~ x + offset(np.log(2))")


@pytest.mark.parametrize(
    ("formula", "changes", "words"),
    [
        ("y ~ Intercept", {"Intercept": TABLE.x}, "two coefficients"),
        ("y ~ f + `f[T.v]`", {"f[T.v]": TABLE.x}, "two coefficients"),
        ("y ~ x", {"y": TABLE[["y"]]}, "Flatten"),
        ("y ~ offset(m)", {"m": np.ones((60, 2))}, "one number for each row"),
        ("y ~ offset(m.sum(axis=1))", {"m": TABLE[["x", "count"]][::-1]}, "another order"),
    ],
)
def test_clashing_names_and_wrong_shapes_are_refused(formula, changes, words):
    with pytest.raises(jl.InputError, match=words):
        fit(formula, dict(TABLE) | changes)


def test_new_data_must_have_the_shapes_and_kinds_of_the_first():
    model = jl.Model(lambda y, m, b: -((y - (m * b).sum()) ** 2), b=jl.real(shape=(2,)))
    with pytest.raises(jl.InputError, match=r"in the fit it had \(2,\)"):
        jl.fit(model, {"y": TABLE.y, "m": TABLE[["x", "count"]]}).logpdf({"y": TABLE.y, "m": TABLE.x})
    found = fit("y ~ count + f")
    np.testing.assert_allclose(found.predict(TABLE.astype({"count": "category"})), found.predict())
    with pytest.raises(jl.InputError, match="'count' must hold numbers"):
        found.predict(TABLE.assign(count="many"))
