"""Some members of a batch, as a problem for the engine.

Three sets of coordinates meet here. β is the user's, on the link scale. θ = Rβ goes with the whitened designs. The
solver moves φ, which spans a member's free coordinates: β = held + Tφ.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxlik.data.binding import Inputs
from jaxlik.engine import linalg
from jaxlik.engine.passes.problem import Members, Problem
from jaxlik.engine.passes.rows import Rows, Sample, Tiling
from jaxlik.engine.passes.whiten import orthonormalise, pseudo_invert, whitened
from jaxlik.engine.runtime.backend import take
from jaxlik.engine.runtime.memory import require_memory
from jaxlik.errors import InputError
from jaxlik.fitting.batch import Batch
from jaxlik.fitting.layout import Layout
from jaxlik.fitting.streaming import streamed_rows


class Coordinates(NamedTuple):
    """Between β and φ. Leading axes are m or 1, and None stands for the identity or zero."""

    forward: Any  # T
    backward: Any  # U, the inverse of T on the free coordinates
    held: Any
    is_active: np.ndarray  # (m or 1, P) the coordinates that a member is to estimate
    is_free: np.ndarray  # those of them that its designs identify, and that the density uses

    def beta(self, phi: np.ndarray) -> np.ndarray:
        beta = linalg.apply(self.forward, phi)
        return beta if self.held is None else beta + self.held

    def phi(self, beta: np.ndarray) -> np.ndarray:
        return linalg.apply(self.backward, np.where(self.is_active, beta, 0.0)) * self.is_free


@dataclass(frozen=True)
class _InBeta:
    """A penalty on β as one on φ."""

    function: Callable[..., Any]

    def __call__(self, phi: Any, forward: Any, held: Any, *arguments: Any) -> Any:
        beta = phi if forward is None else forward @ phi
        return self.function(beta if held is None else beta + held, *arguments)


@dataclass(frozen=True, eq=False)
class Ground:
    """The rows of some sources, tiled and whitened."""

    layout: Layout
    sources: np.ndarray
    inputs: Inputs
    sample: Sample
    rows: Rows
    triangles: list[np.ndarray]  # each design's R, (sources or 1, p, p)

    @classmethod
    def of(cls, batch: Batch, tiling: Tiling, is_ragged: bool) -> "Ground":
        """With `redraw`, each member is a source of its own. Of rows that stay in their files, `inputs` is a sample."""
        layout, binding = batch.layout, batch.layout.binding
        is_own = batch.redraw is not None
        sources = batch.source if is_own or (np.diff(batch.source) > 0).all() else np.unique(batch.source)
        reader = binding if is_own or binding.sample is None else binding.sample
        inputs = reader.inputs(sources, is_ragged, layout.traced.products.values(), layout.traced.ranges)
        inputs = _redrawn(batch, inputs) if is_own else inputs
        sample = layout.sample(inputs)
        if reader is binding:
            arrays = [*sample.columns, *(column for design in sample.designs for column in design)]
            require_memory(8.0 * sum(one.size for one in arrays), "A copy of the data")
            rows, triangles = whitened(sample, tiling, is_masked=batch.keep is not None and len(batch) > 8)
        else:
            rows, triangles = streamed_rows(layout, sample, tiling, batch.backend)
        if batch.penalty is not None:
            # A penalty can identify an aliased column, so it keeps a coordinate of its own.
            triangles = [_invertible(triangle) for triangle in triangles]
        return cls(layout, sources, inputs, sample, rows.placed(batch.backend), triangles)

    @cached_property
    def sizes(self) -> np.ndarray:
        """(sources,) n."""
        binding: Any = self.layout.binding
        return self.inputs.part.sizes if binding.sample is None else np.array([binding.dataset.size])

    def serves(self, batch: Batch) -> bool:
        return batch.redraw is None and len(self.sources) == 1 and bool((batch.source == self.sources[0]).all())

    def source_of(self, batch: Batch) -> np.ndarray:
        """(m,): each member's position among these sources."""
        if len(self.sources) == len(batch) and np.array_equal(self.sources, batch.source):
            return np.arange(len(batch))
        return np.searchsorted(self.sources, batch.source)

    @cached_property
    def upper(self) -> np.ndarray | None:
        """R, (sources or 1, P, P); None without designs."""
        if not self.triangles:
            return None
        likelihood = self.layout.likelihood
        upper = np.tile(np.eye(likelihood.size), (max(map(len, self.triangles)), 1, 1))
        for design, start, stop in likelihood.locals:
            if design is not None:
                upper[:, start:stop, start:stop] = self.triangles[design]
        return upper

    @cached_property
    def is_absent(self) -> np.ndarray:
        """(sources or 1, P): the coefficients of levels that a source lacks."""
        is_absent = np.zeros((1, self.layout.size), bool)
        for (design, factor), is_present in self.inputs.present.items():
            lacking = design.lacking(factor, is_present)
            for name in (name for name, one in self.layout.binding.designs.items() if one is design):
                is_absent = is_absent | self.layout.columns_to_coordinates(name, lacking)
        return is_absent

    def pose(self, batch: Batch, is_large: bool) -> tuple[Problem, Coordinates]:
        layout, source = batch.layout, self.source_of(batch)
        upper, is_absent = take((self.upper, self.is_absent), source)
        is_kept = np.ones((1, layout.size), bool) if batch.keep is None else batch.keep
        is_active = is_free = is_kept & ~is_absent
        held = None if batch.held is None else np.where(is_kept | is_absent, 0.0, batch.held)
        basis, forward = None, None
        backward: Any = upper
        if upper is not None:
            # Dropping a coordinate of β drops the same one of θ, if that row of R has only its diagonal.
            dropped = np.flatnonzero(~is_active.all(axis=0))
            if (upper[:, dropped] * (1 - np.eye(layout.size)[dropped])).any():
                wanted = np.broadcast_to(is_active, (max(len(upper), len(is_active)), layout.size))
                basis, backward = orthonormalise(upper, wanted)
            forward, is_free = pseudo_invert(backward), is_active & (linalg.diagonal(backward) != 0)
        if layout.traced.unused and batch.penalty is None:
            is_free = is_free.copy()
            for name in layout.traced.unused:
                is_free[:, layout.slices[name]] = False
        origin = (
            None
            if held is None
            else linalg.apply(upper, held if upper is None else np.broadcast_to(held, (len(batch), layout.size)))
        )
        arguments = () if batch.penalty is None else (forward, held, *batch.penalty.arguments)
        members = Members(np.asfortranarray(is_free), layout.constants(batch.constants), basis, origin, arguments)
        penalty = None if batch.penalty is None else _InBeta(batch.penalty.function)
        problem = Problem(layout.likelihood, self.rows, source, members, batch.backend, penalty, is_large)
        return problem, Coordinates(forward, backward, held, is_active, is_free)


def _redrawn(batch: Batch, inputs: Inputs) -> Inputs:
    assert batch.redraw is not None and batch.ids is not None
    part, (count, response) = inputs.part, batch.redraw(batch.ids, int(batch.lengths.max()))
    if count is not None:
        count = part.from_dense(count) * (1.0 if part.count is None else part.count)
        inputs = inputs._replace(part=replace(part, count=count))
    if response is not None:
        name = batch.layout.model.response
        if inputs.columns[name].dtype.kind != "f" and (response % 1 > 0).any():
            raise InputError("The response is stored as integers, which its simulated values are not. Make it float.")
        response = part.from_dense(np.asarray(response, inputs.columns[name].dtype))
        inputs = inputs._replace(columns=inputs.columns | {name: response})
    return inputs


def _invertible(triangle: np.ndarray) -> np.ndarray:
    norms = np.sqrt((triangle**2).sum(axis=1))
    filler = np.where(linalg.diagonal(triangle) != 0, 0.0, np.where(norms > 0, norms, 1.0))
    return triangle + filler[:, None, :] * np.eye(triangle.shape[1])
