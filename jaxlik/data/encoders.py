"""Columns of data to the arrays that a density reads: an expression's values, or a formula's design matrix."""

import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxlik.data import formulas
from jaxlik.data.tables import Column, as_column, as_factor
from jaxlik.engine.arrays import Array, widened
from jaxlik.engine.runtime.memory import require_memory
from jaxlik.errors import InputError, did_you_mean, listing

Columns = Mapping[str, Column]
MOST_COLUMNS = 5000
_MOST_PROBED = 8

_FUNCTIONS = {
    "np": np,
    "I": lambda x: x,
    "cbind": lambda *columns: np.column_stack(columns),
    **{name: getattr(np, name) for name in ("log", "log2", "log10", "log1p", "exp", "sqrt")},
}


class Encoded(NamedTuple):
    arrays: list[Array]  # each (N, ...), as a column is stored
    codes: Mapping[str, np.ndarray] = {}  # for each factor, each row's level

    def __reduce__(self) -> tuple[Any, ...]:
        # JAX would unpickle its own arrays as float32.
        return Encoded, (list(map(np.asarray, self.arrays)), self.codes)


@dataclass(frozen=True, eq=False)
class Encoder:
    """Remembers what it learnt from the first data, such as factor levels, and treats new data alike."""

    text: str
    variables: tuple[str, ...]
    probe: tuple[Columns, list[np.ndarray]] | None = field(default=None, kw_only=True)  # a few rows, and their values

    def __call__(self, columns: Columns, length: int) -> Encoded:
        raise NotImplementedError

    @property
    def plain(self) -> tuple[str | None, ...] | None:
        """If its arrays are columns as they stand, their names, with None for a column of ones."""
        return None

    def probed(self, columns: Columns, encoded: Encoded) -> Any:
        """A copy that can tell whether it is `is_rowwise`."""
        if not (suspects := [encoded.arrays[j] for j in self._transformed()]):
            return self
        length = len(suspects[0])
        ends = [x.reshape(length, -1)[:, 0].argmax() for x in suspects[:_MOST_PROBED] if x.size]
        rows = np.array(list(dict.fromkeys([0, length // 2, length - 1, *ends])))
        kept = {name: columns[name].take(rows) for name in self.variables}
        return replace(self, probe=(kept, [array[rows] for array in encoded.arrays]))

    def _transformed(self) -> list[int]:
        """One array of each part that is computed from the data."""
        return [0]

    def _again(self, rows: np.ndarray) -> list[np.ndarray]:
        """The values of some probed rows, in a table that holds nothing else."""
        assert self.probe is not None
        return self({name: one.take(rows) for name, one in self.probe[0].items()}, len(rows)).arrays

    @cached_property
    def is_rowwise(self) -> bool:
        """Whether a row's values depend on that row alone, unlike those of `x - x.mean()`."""
        if self.probe is None:
            return True
        try:
            alone = [self._again(np.array([row, row])) for row in range(len(self.probe[1][0]))]
        except InputError:
            return False
        return all(_is_close(np.stack([one[j][1] for one in alone]), x) for j, x in enumerate(self.probe[1]))

    @property
    def reads_order(self) -> bool:
        """Whether a row's values depend on which rows come before it, like those of `x.cumsum()`."""
        if self.probe is None:
            return False
        rows = np.arange(len(self.probe[1][0]))
        try:
            return not all(_is_close(x[::-1], y) for x, y in zip(self._again(rows[::-1]), self._again(rows)))
        except InputError:
            return False


def _is_close(one: np.ndarray, other: np.ndarray) -> bool:
    """In any units."""
    scale = np.abs(other[np.isfinite(other)].astype(float)).max(initial=0)
    return one.shape == other.shape and np.allclose(one, other, rtol=0, atol=1e-11 * scale, equal_nan=True)


@dataclass(frozen=True, eq=False)
class Expression(Encoder):
    """A column, or a Python expression of columns. With `levels`, its values are replaced by their positions there."""

    is_name: bool = True
    levels: np.ndarray | None = None

    @classmethod
    def of(cls, text: str, names: Collection[str]) -> "Expression":
        name = text if text in names else text.strip()
        if name in names or name.isidentifier():
            return cls(name, (name,))
        if re.fullmatch("`[^`]+`", name):
            return cls(name[1:-1], (name[1:-1],))
        try:
            variables = formulas.expression_variables(text, names, _FUNCTIONS)
        except InputError:
            variables = []
        return cls(text, tuple(dict.fromkeys(variables)), is_name=False) if variables else cls(name, (name,))

    @property
    def plain(self) -> tuple[str | None, ...] | None:
        return self.variables if self.is_name and self.levels is None else None

    def column(self, columns: Columns, length: int) -> Column:
        if self.is_name:
            return columns[self.text]
        # Integers become floats, since their powers and products overflow silently.
        values = {name: _as_float(columns[name]) for name in self.variables}
        tree, aliases = formulas.python_of(self.text)
        scope = _FUNCTIONS | values | {alias: values[name] for alias, name in aliases.items()} | {"Q": values.get}
        try:
            with np.errstate(all="ignore"):
                result = as_column(eval(compile(tree, "<formula>", "eval"), scope), self.text)
        except Exception as error:
            raise InputError(f"Cannot evaluate {self.text!r}: {error}") from None
        if len(result.values) != length:
            raise InputError(f"{self.text!r} gives {len(result.values):,} values for {length:,} rows.")
        return result

    def __call__(self, columns: Columns, length: int) -> Encoded:
        column = self.column(columns, length)
        if self.levels is not None:
            return Encoded([_codes(column, self.levels, self.text)])
        if column.levels is not None and column.levels.dtype.kind not in "biuf":
            raise InputError(
                f"{self.text!r} must hold numbers, but it has {listing(map(repr, column.levels.tolist()), 3)}."
            )
        return Encoded([column.stored if column.levels is None else widened(column.labels)])


def plain_column(name: str | None, columns: Columns, length: int) -> Array:
    return np.broadcast_to(1.0, length) if name is None else Expression(name, (name,))(columns, length).arrays[0]


def _as_float(column: Column) -> np.ndarray:
    labels = column.labels
    return labels.astype(np.float64, copy=False) if labels.dtype.kind in "iuf" else labels


def _codes(column: Column, levels: np.ndarray, label: str) -> np.ndarray:
    """Each row's position in `levels`."""
    factor, known = as_factor(column), {level: code for code, level in enumerate(levels.tolist())}
    assert factor.levels is not None
    unseen = [level for level in factor.levels.tolist() if level not in known]
    if unseen:
        raise InputError(
            f"{label} has a level that the model does not know: {listing(map(repr, unseen))}. "
            + did_you_mean(unseen[0], known)
        )
    return np.array([known[level] for level in factor.levels.tolist()], np.int64)[factor.values]


class Term(NamedTuple):
    label: str  # as a formula spells it; "1" is the intercept
    factors: frozenset[str]
    columns: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Design(Encoder):
    """The terms of a formula. `spec` is formulaic's; a plain sum of numeric columns has none."""

    names: tuple[str, ...] = ()
    terms: tuple[Term, ...] = ()
    levels: Mapping[str, np.ndarray] = field(default_factory=dict)  # of each factor that is categorical
    spec: Any = None
    skipped: int = 0  # 1 if another parameter plays the intercept's part

    @classmethod
    def learn(cls, text: str, columns: Columns, length: int, *, intercept: bool = True) -> tuple["Design", Encoded]:
        formula = formulas.parse(text)
        variables = tuple(formulas.term_variables(formula, columns))
        for name in variables:
            _check_variable(name, columns[name], formula)
        if formula.plain is not None and all(columns[name].levels is None for name in variables):
            has_intercept = formula.has_intercept and intercept
            terms = [Term("1", frozenset(), (0,))] * has_intercept
            terms += [Term(formulas.quote(x), frozenset([x]), (j + has_intercept,)) for j, x in enumerate(variables)]
            design = cls(text, variables, ("Intercept",) * has_intercept + variables, tuple(terms))
            _check_names(design.names, text)
            return design, design(columns, length)
        parsed = formulas.terms_of(formula.text if intercept else f"{formula.text} + 1")
        _check_width(parsed, columns, length)
        design = cls(text, variables, skipped=int(not intercept))
        spec, arrays, factors = design._materialise(parsed, columns, length)
        levels = {name: np.array(spec.encoder_state[name][1]["categories"], dtype=object) for name in factors}
        found = []
        for term, indices in list(spec.term_indices.items())[design.skipped :]:
            parts = frozenset(one.expr for one in term.factors if one.eval_method.name != "LITERAL")
            label = ":".join(map(formulas.spelling, term.factors))
            found.append(Term(label, parts, tuple(j - design.skipped for j in indices)))
        _check_names(spec.column_names, text)
        names = tuple(spec.column_names)[design.skipped :]
        design = replace(design, names=names, terms=tuple(found), levels=levels, spec=spec)
        encoded = design._encoded(arrays, factors)
        return design.probed(columns, encoded), encoded

    @property
    def plain(self) -> tuple[str | None, ...] | None:
        return None if self.spec is not None else (None,) * (len(self.names) - len(self.variables)) + self.variables

    def __call__(self, columns: Columns, length: int) -> Encoded:
        if self.plain is None:
            return self._encoded(*self._materialise(self.spec, columns, length)[1:])
        return Encoded([plain_column(name, columns, length) for name in self.plain])

    def _transformed(self) -> list[int]:
        return [x.columns[-1] for x in self.terms if x.columns and not x.factors <= set(self.variables)]

    def _encoded(self, arrays: list[np.ndarray], factors: Mapping[str, Column]) -> Encoded:
        codes = {name: _codes(column, self.levels[name], name) for name, column in factors.items()}
        return Encoded(arrays[self.skipped :], codes)

    def _materialise(self, spec: Any, columns: Columns, length: int) -> tuple[Any, list[np.ndarray], dict[str, Column]]:
        import pandas as pd
        from formulaic.materializers import PandasMaterializer

        factors = [one for term in getattr(spec, "formula", spec) for one in term.factors]
        coded = {x for one in factors if one.expr.startswith("C(") for x in formulas.factor_variables(one, columns)}
        bare = {one.expr for one in factors if one.eval_method.name == "LOOKUP"}
        series = {}
        for name in self.variables:
            column = columns[name].without_unused_levels()
            if name in bare and name in self.levels and column.levels is None:
                column = as_factor(column)
            elif name in bare and name not in self.levels and spec is self.spec and column.levels is not None:
                column = Column(plain_column(name, columns, length))  # it held numbers at first
            if column.levels is None:
                series[name] = column.values if name in coded else _as_float(column)
            elif column.is_text and name not in bare | coded:
                series[name] = column.labels
            else:
                series[name] = pd.Categorical.from_codes(column.values, column.levels, validate=False)
        materializer = PandasMaterializer(pd.DataFrame(series, index=pd.RangeIndex(length), copy=False), context={})
        try:
            # Unseen levels and values that are not finite are errors, which are raised from the result.
            with warnings.catch_warnings(action="ignore"):
                matrix = materializer.get_model_matrix(spec, output="pandas", na_action="ignore")
                arrays = [values.to_numpy(np.float64) for _, values in matrix.items()]
        except Exception as error:
            raise InputError(f"Cannot evaluate the formula {self.text!r}: {error}") from None
        categorical = {}
        for name, factor in materializer.factor_cache.items():
            if factor.metadata.kind.name == "CATEGORICAL":
                categorical[name] = as_column(pd.Series(getattr(factor.values, "__wrapped__", factor.values)), name)
                if categorical[name].missing is not None:
                    raise InputError(f"{name} gives no level to {categorical[name].missing.sum():,} rows.")  # type: ignore[union-attr]
        return matrix.model_spec, arrays, categorical

    def variables_of(self, term: Term) -> tuple[str, ...]:
        """The columns of data that a term reads."""
        reads = (Expression.of(factor, self.variables).variables for factor in term.factors)
        return tuple(name for names in reads for name in names if name in self.variables)

    def lacking(self, factor: str, is_present: np.ndarray) -> np.ndarray:
        """(sources, p): the columns that data with only these levels, (sources, levels), would not have."""
        holders = {j for term in self.terms if factor in term.factors for j in term.columns}

        def columns_of(pattern: str) -> np.ndarray:
            marks = [f":{factor}{pattern.format(level)}:" for level in self.levels[factor]]
            return np.array([[j in holders and mark in f":{x}:" for j, x in enumerate(self.names)] for mark in marks])

        full, contrasts = columns_of("[{}]"), columns_of("[T.{}]")
        gone = ~is_present @ (full | contrasts | columns_of("[S.{}]"))
        baseline = np.flatnonzero(~contrasts.any(axis=1))
        if len(baseline) == 1:
            # Without the baseline, the first level that is present takes its place.
            gone |= contrasts[is_present.argmax(axis=1)] & ~is_present[:, baseline]
        return gone


def _check_names(names: Sequence[str], text: str) -> None:
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise InputError(f"In {text!r}, two coefficients would be named {twice!r}. Rename that column.")


def _check_variable(name: str, column: Column, formula: formulas.Formula) -> None:
    is_bare = formula.plain is not None or any(
        factor.expr == name for term in formulas.terms_of(formula.text) for factor in term.factors
    )
    if column.stored.ndim > 1:
        raise InputError(f"{name!r} has more than one dimension, so it cannot be in a formula. Use `{name} @ beta`.")
    if is_bare and column.is_text and column.levels is not None:
        rows, advice = len(column.values), f"If it really is a factor, write C({formulas.quote(name)})."
        if column.levels.dtype.kind in "mM" or hasattr(column.levels[0], "isoformat"):
            raise InputError(f"{name!r} holds dates or times. Convert it to a number. {advice}")
        if rows >= 20 and len(column.levels) > 0.8 * rows:
            raise InputError(
                f"{name!r} is text with {len(column.levels):,} different values in {rows:,} rows, such as "
                f"{column.levels[0]!r}. Convert it to numbers, or leave it out. {advice}"
            )


def _check_width(terms: Any, columns: Columns, length: int) -> None:
    """Refuse a design that is too wide before it is built."""

    def levels(factor: Any) -> int:
        variables = formulas.factor_variables(factor, columns)
        if len(variables) != 1 or not (factor.expr == variables[0] or factor.expr == f"C({variables[0]})"):
            return 1
        column = columns[variables[0]]
        column = as_factor(column) if factor.expr != variables[0] else column
        return 1 if column.levels is None else max(len(column.levels) - 1, 1)

    widths = {str(term): int(np.prod([float(levels(factor)) for factor in term.factors])) for term in terms}
    if sum(widths.values()) > MOST_COLUMNS:
        widest = max(widths, key=widths.__getitem__)
        raise InputError(
            f"The formula has {sum(widths.values()):,} columns, {widths[widest]:,} of them from {widest}; the limit is "
            f"{MOST_COLUMNS:,}. For one fit for each level, use by=."
        )
    require_memory(24 * length * sum(widths.values()), "The design matrix")
