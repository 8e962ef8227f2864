"""Columns of any kind of in-memory table."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlik.engine.arrays import Array, can_be_sent, widened
from jaxlik.errors import InputError, did_you_mean

MOST_COPIED = 2**18  # a column up to this size is copied, so that a later edit of the data cannot reach a fit
_NUMBERS = {"integer": np.int64, "boolean": bool} | dict.fromkeys(
    ("floating", "mixed-integer-float", "decimal", "empty"), np.float64
)


class Column(NamedTuple):
    """float64, int64 or bool values, (N, ...). With `levels`, the values are positions in it."""

    stored: Array  # for an accelerator, numbers stay as they were given: in any type, and on either side
    missing: np.ndarray | None = None
    levels: np.ndarray | None = None
    is_text: bool = False  # text or dates, which nobody has declared to be a factor
    is_finite: bool = False  # whether that is known already

    @property
    def values(self) -> np.ndarray:
        return widened(np.asarray(self.stored))

    def __reduce__(self) -> tuple[Any, ...]:
        return Column, (self.values, *self[1:])

    def take(self, rows: np.ndarray | slice) -> "Column":
        """Some rows, none of them missing."""
        values = self.values[rows] if isinstance(rows, slice) else np.take(self.values, rows, axis=0)
        return self._replace(stored=values, missing=None)

    @property
    def labels(self) -> np.ndarray:
        """The values as the user wrote them."""
        return self.values if self.levels is None else self.levels[self.values]

    def without_unused_levels(self) -> "Column":
        if self.levels is None:
            return self
        is_used = np.bincount(self.values, minlength=len(self.levels)) > 0
        if is_used.all():
            return self
        return self._replace(stored=(np.cumsum(is_used) - 1)[self.values], levels=self.levels[is_used])


def is_pandas(value: Any, *kinds: str) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, tuple(getattr(pandas, kind) for kind in kinds))


class Table:
    """A dict of arrays, or a pandas, polars or pyarrow table. Only the columns that are asked for are converted.

    If it `is_lazy`, columns of numbers are not even looked at, so their missing values are not yet known.
    """

    def __init__(self, data: Any, *, is_lazy: bool = False) -> None:
        self.index, self.length, self._is_lazy = None, None, is_lazy
        if is_pandas(data, "DataFrame"):
            self.index, self.length = data.index, len(data)
        elif isinstance(data, np.ndarray) and data.dtype.names:
            data = {name: data[name] for name in data.dtype.names}
        elif not isinstance(data, Mapping):
            data = as_frame(data, "data must be a dict of arrays, or a pandas, polars or pyarrow table")
            self.length = len(data)
        self._data = data
        self._labels = list(data if isinstance(data, Mapping) else data.columns)
        self.names = [str(label) for label in self._labels]

    def column(self, name: str) -> Column:
        if name not in self.names:
            raise InputError(f"The data have no column {name!r}. {did_you_mean(name, self.names)}".strip())
        if self.names.count(name) > 1:
            raise InputError(f"The data have {self.names.count(name)} columns named {name!r}.")
        return self.adopt(self._data[self._labels[self.names.index(name)]], name)

    def adopt(self, values: Any, name: str) -> Column:
        """`values` as one more column of this table."""
        column = as_column(values, name, is_lazy=self._is_lazy)
        self.length = len(column.stored) if self.length is None else self.length
        if len(column.stored) != self.length:
            raise InputError(f"{name!r} has {len(column.stored):,} rows, but the other columns have {self.length:,}.")
        if is_pandas(values, "Series", "DataFrame"):
            self.check_order(values.index, name)
            self.index = values.index if self.index is None else self.index
        return column

    def check_order(self, labels: Any, name: str) -> None:
        """Rows are matched by position, which is a mistake if they carry the same labels in another order."""
        index = self.index
        if index is not None and not index.equals(labels) and labels.isin(index).all() and index.isin(labels).all():
            raise InputError(f"{name!r} labels the same rows as the data, in another order. Reindex it first.")

    def any_length(self) -> int | None:
        """The number of rows, even if no column has been read."""
        if self.length is None and self.names:
            self.column(self.names[0])
        return self.length


def as_frame(data: Any, complaint: str) -> Any:
    import narwhals

    try:
        frame = narwhals.from_native(data)
    except TypeError:
        raise InputError(f"{complaint}, not {type(data).__name__}.") from None
    return frame.collect() if isinstance(frame, narwhals.LazyFrame) else frame


def as_column(values: Any, name: str, *, is_lazy: bool = False) -> Column:
    if is_lazy and isinstance(values, jax.Array) and values.ndim and values.dtype.kind in "bif":
        return Column(values if values.size > MOST_COPIED else jax.device_put(values, may_alias=False))
    if type(values).__module__.partition(".")[0] in ("narwhals", "polars", "pyarrow"):
        values = _from_arrow_like(values)
    if is_pandas(values, "Series", "Index", "Categorical"):
        is_plain = isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf"
        return _from_numbers(values.to_numpy(), is_lazy) if is_plain else _from_pandas(values, name)
    try:
        array = np.asarray(values)
        if array.dtype.kind == "U" and not isinstance(values, np.ndarray):
            array = np.asarray(values, dtype=object)  # NumPy would turn a NaN among text into "nan"
    except ValueError:
        raise InputError(f"The rows of {name!r} differ in length.") from None
    if array.ndim == 0:
        is_role = name in ("by", "weights", "frequency", "cluster")
        advice = "Give a column's name, or a value for each row" if is_role else "Pass a constant as jl.fixed(value)"
        raise InputError(f"{name!r} is one value, not a column. {advice}.")
    if array.dtype.kind in "biuf":
        column = _from_numbers(array, is_lazy and not np.ma.is_masked(values))
    elif array.ndim == 1 and array.dtype.kind != "c":
        column = _from_pandas(array, name)
    else:
        raise InputError(f"{name!r} must hold real numbers, not {array.dtype} of shape {array.shape}.")
    if np.ma.is_masked(values):
        mask: Any = np.ma.getmaskarray(values).reshape(len(array), -1).any(axis=1)
        column = column._replace(missing=mask if column.missing is None else mask | column.missing)
    return column


def _from_numbers(array: np.ndarray, is_lazy: bool) -> Column:
    if is_lazy and array.size > MOST_COPIED and can_be_sent(array):
        return Column(array)
    values = widened(array)
    if values is array and array.size <= MOST_COPIED:
        values = values.copy()
    if values.ndim > 1 or is_all_finite(values):
        return Column(values, is_finite=values.ndim == 1)
    missing = np.isnan(values)
    return Column(values, missing if missing.any() else None)


def is_all_finite(values: np.ndarray) -> bool:
    if values.dtype.kind != "f":
        return True
    # A sum reads the values once and writes nothing. It can also overflow, so a failure is checked again.
    with np.errstate(all="ignore"):
        return bool(np.isfinite(np.einsum(values, range(values.ndim), ())) or np.isfinite(values).all())


def _from_arrow_like(values: Any) -> Any:
    import narwhals

    if type(values).__module__.startswith("pyarrow"):
        values = sys.modules["pyarrow"].chunked_array([values]) if not hasattr(values, "chunks") else values
    series = narwhals.from_native(values, series_only=True)
    if series.dtype.is_decimal():
        series = series.cast(narwhals.Float64)
    if series.dtype.is_numeric() and not series.null_count():
        return series.to_numpy()
    if series.dtype == narwhals.Categorical and not getattr(
        getattr(series.to_native(), "type", None), "ordered", False
    ):
        series = series.cast(narwhals.String)  # its levels are in the order of first appearance, which means nothing
    return series.to_pandas().astype("Int64") if series.dtype.is_integer() else series.to_pandas()


def _from_pandas(values: Any, name: str) -> Column:
    import pandas as pd

    series = pd.Series(values, copy=False)
    absent = series.isna().to_numpy()
    missing = absent if absent.any() else None
    if isinstance(series.dtype, pd.CategoricalDtype):
        codes = np.maximum(series.cat.codes.to_numpy(np.int64), 0)
        return Column(codes, missing, _as_levels(series.cat.categories))
    kind = pd.api.types.infer_dtype(series[~absent] if series.dtype == object else series)
    if kind in _NUMBERS:
        numbers = np.zeros(len(series), _NUMBERS[kind])
        numbers[~absent] = series[~absent].to_numpy(numbers.dtype)
        return Column(numbers, missing if missing is not None else _from_numbers(numbers, False).missing)
    if missing is None and len(series) and isinstance(series.iloc[0], list | np.ndarray):
        return as_column(series.tolist(), name)
    if kind in ("mixed", "mixed-integer", "complex", "unknown-array"):
        kinds = sorted({type(value).__name__ for value in series[~absent]})
        raise InputError(f"{name!r} holds {' and '.join(kinds)} values. Make it all numbers or all text.")
    codes, levels = pd.factorize(series, sort=True)
    return Column(np.maximum(codes, 0).astype(np.int64), missing, _as_levels(levels), is_text=True)


def _as_levels(index: Any) -> np.ndarray:
    """In nanoseconds, NumPy would hand dates back as integers."""
    levels = np.asarray(index)
    if levels.dtype.kind not in "mM" or np.datetime_data(levels.dtype)[0] != "ns":
        return levels
    coarser = levels.astype(f"{levels.dtype.kind}8[us]")
    return coarser if (coarser == levels).all() else levels


def as_factor(column: Column) -> Column:
    """Any complete one-dimensional column as codes of its sorted values."""
    values = column.values
    if column.levels is not None:
        column = column.without_unused_levels()
        try:
            order = np.argsort(column.levels, kind="stable")  # type: ignore[arg-type]
        except TypeError:
            return column
        return Column(np.argsort(order)[column.values], levels=column.levels[order])  # type: ignore[index]
    if len(values) and (values[1:] >= values[:-1]).all():
        starts = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))
        return Column(np.repeat(np.arange(len(starts)), np.diff(starts, append=len(values))), levels=values[starts])
    if values.dtype.kind == "i" and len(values) and int(values.max()) - (low := int(values.min())) < 4 * len(values):
        return Column(values - low, levels=np.arange(low, values.max() + 1)).without_unused_levels()
    levels, codes = np.unique(values, return_inverse=True)
    return Column(codes, levels=levels)
