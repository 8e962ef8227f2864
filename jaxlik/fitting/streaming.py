"""The tiles of data that are read from their files again for each pass."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.passes.likelihood import Tile
from jaxlik.engine.passes.rows import Rows, Sample, Tiling, cut_grid
from jaxlik.engine.passes.whiten import gram, triangle
from jaxlik.engine.runtime.backend import Backend
from jaxlik.engine.runtime.processes import add_up
from jaxlik.fitting.layout import Layout


@dataclass(frozen=True, eq=False)
class _Slabs:
    layout: Layout
    sample: Sample
    tiling: Tiling
    transforms: list[list[np.ndarray]]  # for each design, the matrices that whiten it, in order

    def tiles(self, sample: Sample) -> list[Tile]:
        return cut_grid(sample, self.tiling.rows, self.transforms)

    def __iter__(self) -> Iterator[Tile]:
        layout, binding, is_empty = self.layout, self.layout.binding, True
        stream: Any = binding.dataset
        for block in stream.blocks(sum(map(len, self.sample.designs)), self.tiling.rows):
            bound = replace(binding, dataset=block, shared={}, sample=None)
            inputs = bound.inputs(np.zeros(1, int), False, layout.traced.products.values(), layout.traced.ranges)
            yield from self.tiles(layout.sample(inputs))
            is_empty = False
        if is_empty:  # a process without rows still has sums to report
            yield self.tiles(self.sample)[0]._replace(count=np.zeros((1, self.tiling.rows)))


def streamed_rows(layout: Layout, sample: Sample, tiling: Tiling, backend: Backend) -> tuple[Rows, list[np.ndarray]]:
    """The whitened rows, and each design's R."""
    slabs = _Slabs(layout, sample, tiling, [[] for _ in sample.designs])
    rows = Rows(slabs, layout.binding.dataset.lengths, tiling, combine=add_up)
    pilot = lambda: Rows(slabs.tiles(sample), sample.lengths, tiling)
    triangles = []
    for design, matrices in enumerate(slabs.transforms):
        # The sample's R conditions the whole as well as its own would. Only a doubt about rank needs a pass.
        for source in (pilot, lambda: rows):
            matrices.clear()
            upper = triangle(lambda: source().by_source(partial(gram, design=design)), matrices.append)  # noqa: B023
            if linalg.diagonal(upper).all():
                break
        triangles.append(upper)
    return replace(rows, pilot=pilot().placed(backend)), triangles
