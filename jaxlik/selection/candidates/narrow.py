"""Small subsets of a wide design, fitted on a few of its columns at a time.

A mask saves no work: a subset of 8 columns among 100 would still cost a 100 × 100 Hessian. So members are grouped until
their columns fill a narrower design, whose width is the same for every group, as is the compiled code.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxlik.data.encoders import Columns, Design, Encoded
from jaxlik.engine.passes.tiling import Tiling
from jaxlik.engine.runtime.progress import Progress
from jaxlik.fitting.batch import Batch
from jaxlik.fitting.outcome import Outcome
from jaxlik.fitting.solve import Solution, solve
from jaxlik.selection.resampling import is_streamed

_NARROWEST = 24
_ROOM = 8  # columns beyond the largest member's


@dataclass(frozen=True, eq=False)
class _Window(Design):
    """Some columns of another design."""

    whole: Any = None
    columns: Any = None

    @property
    def plain(self) -> tuple[str | None, ...] | None:
        return self.whole.plain and tuple(self.whole.plain[j] for j in self.columns)

    def cut(self, encoded: Encoded) -> Encoded:
        return encoded._replace(arrays=[encoded.arrays[j] for j in self.columns])

    def __call__(self, columns: Columns, length: int) -> Encoded:
        return self.cut(self.whole(columns, length))

    def lacking(self, factor: str, is_present: np.ndarray) -> np.ndarray:
        return self.whole.lacking(factor, is_present)[:, self.columns]


@dataclass
class Narrower:
    """Solves batches that mask one parameter's design. Those of one width share a tile."""

    parameter: str
    tiling: Tiling  # for the whole design
    wants_leave_one_out: bool
    _tilings: dict[int, Tiling] = field(default_factory=dict)

    def solve(self, batch: Batch, progress: Progress) -> Solution:
        layout, name = batch.layout, self.parameter
        assert batch.keep is not None
        first, full = layout.slices[name].start, layout.widths[name]
        is_used, width = np.broadcast_to(batch.keep[:, first : first + full], (len(batch), full)), _NARROWEST
        while width < is_used.sum(axis=1).max() + _ROOM:
            width *= 2
        # A penalty, or a start for each coefficient, is written for the whole design.
        if 1.5 * width > full or batch.penalty is not None or name in batch.init or is_streamed(batch):
            return solve(replace(batch, pinned=self.tiling), progress, keep=False)
        outcome = Outcome.blank(len(batch), layout.size)
        faults: dict[int, str] = {}
        outcome.beta[...] = outcome.estimate[...] = 0
        for members, columns in _groups(is_used, width):
            part, coordinates = self._narrowed(batch.take(members), columns)
            if width not in self._tilings:
                self._tilings[width] = part.take(np.resize(np.arange(len(part)), width)).tiling
            found = solve(replace(part, pinned=self._tilings[width]), progress)
            found.with_leave_one_out(np.full(len(part), self.wants_leave_one_out))
            faults |= found.faults
            for whole, values in zip(outcome, found.outcome):
                whole[members if values.ndim == 1 else np.ix_(members, coordinates)] = values
        return Solution(batch, outcome, faults)

    def _narrowed(self, batch: Batch, columns: np.ndarray) -> tuple[Batch, np.ndarray]:
        """The batch on those columns alone, and where its coordinates lie in the whole β."""
        layout, name, binding = batch.layout, self.parameter, batch.layout.binding
        whole = binding.designs[name]
        names = tuple(whole.names[j] for j in columns)
        window = _Window(whole.text, whole.variables, names, levels=whole.levels, whole=whole, columns=columns)
        shared = binding.shared | ({window: window.cut(binding.shared[whole])} if whole in binding.shared else {})
        binding = replace(binding, designs={**binding.designs, name: window}, shared=shared)
        is_inside = ~layout.columns_to_coordinates(name, ~np.isin(np.arange(len(whole.names)), columns))
        assert batch.keep is not None
        narrowed = replace(batch, layout=replace(layout, binding=binding), keep=batch.keep[:, is_inside])
        return narrowed, np.flatnonzero(is_inside)


def _groups(is_used: np.ndarray, width: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Runs of members, and `width` columns that include all of theirs."""
    start = 0
    while start < len(is_used):
        unions = np.logical_or.accumulate(is_used[start : start + 4096], axis=0)
        count = int((unions.sum(axis=1) <= width).sum())
        yield np.arange(start, start + count), np.sort(np.argsort(~unions[count - 1], kind="stable")[:width])
        start += count
