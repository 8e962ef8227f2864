"""The user's samplers, and the samples that they draw."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxlik.data.dataset import Dataset
from jaxlik.data.sampling import Sampling, read_dataset
from jaxlik.data.tables import Table
from jaxlik.errors import InputError

Columns = dict[str, np.ndarray]


class Samples(NamedTuple):
    """Samples of one size. Columns are (samples, n, ...), or (1, n, ...) for regressors that are held fixed."""

    regressors: Columns
    responses: Columns

    @property
    def shape(self) -> tuple[int, int]:
        return next(iter(self.responses.values())).shape[:2]

    def long(self) -> Columns:
        """The samples end to end."""
        return _long(self.regressors | self.responses, self.shape[0])

    def regrouped(self, count: int) -> "Samples":
        """The same rows, as `count` samples."""
        return Samples(*(_split(_long(columns, self.shape[0]), count) for columns in self))

    def dataset(self, variables: Sequence[str], cluster: str | None = None, lags: int | None = None) -> Dataset:
        """One source for each sample."""
        columns = {name: one for name, one in (self.regressors | self.responses).items() if name in variables}
        over = {name: one for name, one in columns.items() if len(one) > 1}
        if over and cluster is None and all(one.dtype.kind in "biuf" for one in over.values()):
            shared = {name: one[0] for name, one in columns.items() if name not in over}
            return read_dataset(Table(shared), variables, Sampling(over=over, lags=lags, missing="raise"))
        # Text and cluster labels cannot differ by member in `over`.
        by = np.repeat(np.arange(self.shape[0]), self.shape[1])
        return read_dataset(Table(self.long()), variables, Sampling(by, cluster=cluster, lags=lags, missing="raise"))


@dataclass(frozen=True, eq=False)
class Truth:
    """P: `sampler(rng, n)`, or `regressors(rng, n)` and then `sampler(rng, x)`."""

    sampler: Callable[..., Any]
    regressors: Callable[..., Any] | None = None
    is_dependent: bool = False  # whether the rows of one call depend on each other, so that it yields one sample

    def design(self, rng: np.random.Generator, count: int, n: int) -> Columns:
        """The regressors of `count` samples."""
        if (regressors := self.regressors) is None:
            return {}
        return self._collect(lambda rows: regressors(rng, rows.stop - rows.start), count, n, "regressors")

    def draw(self, rng: np.random.Generator, count: int, n: int, design: Columns | None = None) -> Samples:
        """`count` samples of n rows, at the regressors `design` if it is given."""
        design = self.design(rng, count, n) if design is None else design
        x = _long(design, count)
        for column in x.values():
            column.flags.writeable = False  # a sampler that edited them would change the design

        def call(rows: slice) -> Any:
            return self.sampler(rng, {name: one[rows] for name, one in x.items()} if x else rows.stop - rows.start)

        drawn = self._collect(call, count, n, "truth")
        responses = {name: one for name, one in drawn.items() if name not in design}
        if not responses:
            raise InputError("truth(rng, x) must return the response, and it returned only the regressors.")
        return Samples(design, responses)

    def _collect(self, call: Callable[[slice], Any], count: int, n: int, label: str) -> Columns:
        step = n if self.is_dependent else count * n
        parts = [_checked(call(slice(start, start + step)), step, label) for start in range(0, count * n, step)]
        return _split({name: np.concatenate([part[name] for part in parts]) for name in parts[0]}, count)


def _checked(table: Any, rows: int, label: str) -> Columns:
    names = list(table if isinstance(table, Mapping) else getattr(table, "columns", ()))
    if not names:
        raise InputError(f"{label} must return a dict of columns, such as {{'y': y}}, not {type(table).__name__}.")
    columns = {str(name): np.asarray(table[name]) for name in names}
    for name, column in columns.items():
        if column.shape[:1] != (rows,):
            raise InputError(
                f"{label} was asked for {rows:,} rows, and its column {name!r} has the shape {column.shape}. "
                "It is called with many lengths, so it must follow its second argument."
            )
        if column.dtype.kind == "f" and np.isnan(column).any():
            raise InputError(f"{label} returned NaN in its column {name!r}. Samples in a study must be complete.")
    return columns


def _long(columns: Columns, count: int) -> Columns:
    return {name: np.broadcast_to(x, (count, *x.shape[1:])).reshape(-1, *x.shape[2:]) for name, x in columns.items()}


def _split(columns: Columns, count: int) -> Columns:
    return {name: one.reshape(count, -1, *one.shape[1:]) for name, one in columns.items()}
