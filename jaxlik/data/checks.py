"""What the data must satisfy. A device only counts the failures; the host then finds the rows at fault."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxlik.data.copies import opened
from jaxlik.data.dataset import Dataset, Part
from jaxlik.engine.arrays import Array, namespace, put, zeros
from jaxlik.errors import InputError, listing
from jaxlik.model.density import call


class Check(NamedTuple):
    """Each row must pass `test(*settings, *arrays)`. The test and its settings can be hashed."""

    test: Callable[..., Array]
    settings: tuple
    arrays: tuple
    complaint: str
    is_own: bool  # whether the arrays differ by member
    shows_value: bool = True


def is_finite(values: Array) -> Array:
    return namespace(values).isfinite(values)


def passes(test: Callable[..., Array], names: tuple[str, ...], response: Array, *values: Array) -> Array:
    return namespace(response).asarray(call(test, dict(zip(names, values)), response), bool)


class Census(NamedTuple):
    """What each source holds. None stands for what needs no counting."""

    sizes: Array  # n
    is_one_cluster: Array
    present: list[Array]  # for each factor, (sources, levels)

    @classmethod
    def of(cls, part: Part, codes: Sequence[Array], levels: Sequence[int]) -> "Census":
        count, is_one_cluster, present = 1.0 if part.count is None else part.count, None, []
        if part.cluster is not None:
            top, squares = (part.total(part.cluster.astype(float) ** power * count) for power in (1, 2))
            is_one_cluster = (squares * part.sizes <= top**2 * (1 + 1e-14)) & (part.sizes > 0)
        for some, most in zip(codes, levels):
            xp, blank = namespace(some), zeros(part.lengths, most + 1, dtype=bool)
            where: Any = part.spread(xp.arange(len(blank))), xp.where(count > 0, some, most)
            present.append(put(blank, where, np.True_)[:, :most])
        return cls(None if part.count is None else part.sizes, is_one_cluster, present)


def inspect(tests: tuple, levels: tuple, arrays: list[tuple], part: Part, codes: list[Array]) -> tuple[Array, Census]:
    """A program: how many checks fail, and the census."""
    arrays, part, codes = opened((arrays, part, codes))
    failures = sum((~test(*settings, *some)).any().astype(int) for (test, settings), some in zip(tests, arrays))
    return failures, Census.of(part, codes, levels)


@dataclass
class Faults:
    """Wrong values are an error, unless they belong to only some members of a batch."""

    dataset: Dataset
    part: Part
    by_source: dict[int, str] = field(default_factory=dict)

    def look_for(self, check: Check) -> None:
        if not (is_wrong := ~check.test(*check.settings, *check.arrays)).any():
            return
        dataset, part, values = self.dataset, self.part, check.arrays[0]
        is_wrong = np.asarray(is_wrong.reshape(*is_wrong.shape[:2], -1).any(axis=2))
        is_wrong = is_wrong if part.count is None else is_wrong & (part.count > 0)
        position, starts = dataset.position(part.rows), np.cumsum(part.lengths) - part.lengths
        for source in np.flatnonzero(part.total(is_wrong)).tolist():
            first, line = (starts[source], 0) if part.is_ragged else (0, min(source, len(is_wrong) - 1))
            rows = first + np.flatnonzero(is_wrong[line, first : first + part.lengths[source]])
            example = f"; the first holds {values[min(line, len(values) - 1), rows[0]]}" * check.shows_value
            where = listing(position[rows[:6]], 5).removesuffix(" and 1 more") + ", …" * (len(rows) > 5)
            text = f"{check.complaint} in {len(rows):,} row{'s' * (len(rows) > 1)} ({where}, counting from 0){example}."
            if not (check.is_own or dataset.is_grouped):
                raise InputError(text)
            self.by_source.setdefault(int(source), text)

    def add_too_few(self, sizes: np.ndarray, is_one_cluster: Any) -> None:
        self.by_source.update(dict.fromkeys(np.flatnonzero(sizes == 0).tolist(), "It has no complete rows."))
        for source in () if is_one_cluster is None else np.flatnonzero(is_one_cluster).tolist():
            if self.dataset.keys is None:
                raise InputError("Clustered errors need at least 2 clusters, and all rows are in one.")
            self.by_source.setdefault(source, "All its rows are in one cluster, and clustered errors need 2.")
