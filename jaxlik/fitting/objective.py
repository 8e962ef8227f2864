"""Some members of a batch, as a problem for the engine. Only `jl.estimator`, whose data are traced, makes its own.

Three sets of coordinates meet. β is the user's, on the link scale. θ = Rβ goes with the whitened designs. The solver
moves φ, which spans a member's free coordinates: β = held + Tφ.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from jaxlik.data.binding import Inputs
from jaxlik.data.copies import opened
from jaxlik.engine import linalg
from jaxlik.engine.arrays import Array, as_run, is_all, namespace, put, take
from jaxlik.engine.passes.likelihood import Likelihood, Tile
from jaxlik.engine.passes.problem import Members, Problem
from jaxlik.engine.passes.rows import Rows, Transforms, cut_grid
from jaxlik.engine.passes.tiling import Tiling
from jaxlik.engine.passes.whiten import orthonormalise, whitened
from jaxlik.engine.runtime.processes import add_up
from jaxlik.engine.runtime.transfer import Packed
from jaxlik.fitting.batch import Batch, Redrawn
from jaxlik.fitting.layout import Layout, Reading

_SHARE = 4096  # rows, which are enough to whiten a long design


class Coordinates(NamedTuple):
    """Between β and φ. Leading axes are m or 1, and None stands for the identity or zero."""

    forward: Array  # T
    backward: Array  # U, the inverse of T on the free coordinates
    held: Array
    is_active: Array  # (m or 1, P) the coordinates that a member is to estimate
    is_free: Array  # those of them that its designs identify, and that the density uses

    def beta(self, phi: Array) -> Array:
        beta = linalg.apply(self.forward, phi)
        return beta if self.held is None else beta + self.held

    def phi(self, beta: Array) -> Array:
        return linalg.apply(self.backward, namespace(beta).where(self.is_active, beta, 0.0)) * self.is_free


@dataclass(frozen=True)
class InBeta:
    """A penalty on β as one on φ."""

    function: Callable[..., Any]

    def __call__(self, phi: Array, forward: Array, held: Array, *arguments: Array) -> Array:
        beta = phi if forward is None else forward @ phi
        return self.function(beta if held is None else beta + held, *arguments)


class Whitening(NamedTuple):
    triangles: list[Array]  # each design's R, (sources or 1, p, p)
    upper: Array = None  # R for all of β, (sources or 1, P, P); None without designs


@dataclass(frozen=True, eq=False)
class TiledData:
    """The rows of some sources, checked and cut into tiles. Of rows that stay in their files, `inputs` is a sample."""

    batch: Batch  # that they were cut for, as a part of it
    sources: np.ndarray
    inputs: Inputs
    rows: Rows
    whitening: Whitening
    coupled: Packed  # (P,): the coordinates of θ that depend on later ones of β

    @classmethod
    def of(
        cls, part: Batch, whole: Batch | None = None, *, whitens: bool = True, leading: Sequence[Array] = ()
    ) -> "TiledData":
        """For some members of a `whole` batch. `leading` are more columns, (m or 1, n, ...).

        With those, or with redrawn data, each member is a source of its own.
        """
        whole, layout, backend = whole or part, part.layout, part.backend
        binding, source, dataset = layout.binding, part.source, part.dataset
        is_own = part.redrawn is not None or len(leading) > 0
        sources = source if is_own or (source[1:] > source[:-1]).all() else np.flatnonzero(np.bincount(source))
        reader = binding if is_own or binding.sample is None else binding.sample
        inputs = layout.inputs(reader, sources, whole.is_ragged, backend=backend, is_known=part.redrawn is not None)
        # Nobody asks for the clustered errors of a replicate.
        clusters = 0 if part.redrawn is not None else dataset.clusters
        if clusters and dataset.is_grouped:
            clusters = int(np.asarray(dataset.cluster)[inputs.part.rows].max(initial=0)) + 1
        plan = Rows.plan(dataset.lengths[as_run(sources)], whole.tiling, whole.is_ragged, clusters)
        masks = None if not whitens else part.keep is not None and len(part) > 8
        settings = layout.reading, layout.likelihood, masks, part.penalty is not None, layout.whitens
        if reader is binding:
            total, own = whole.row_numbers
            cells = inputs.part.length * (total + own * (not whole.is_ragged) * (len(sources) - 1))
            backend.require_memory(8.0 * cells, "A copy of the data")
            rows, whitening, coupled = backend.run(_tiled, *settings, plan, inputs, leading, part.redrawn, static=5)
        else:
            stream = partial(_Streamed, layout, inputs, whole.tiling)
            rows, whitening, coupled = _tiled(*settings, plan, inputs, (), None, stream)
            inputs = replace(inputs, sizes=np.array([dataset.size]))  # type: ignore[attr-defined]
        return cls(whole, sources, inputs, replace(rows, lengths=plan.lengths), whitening, coupled)

    def serves(self, part: Batch) -> bool:
        return part.redrawn is None and len(self.sources) == 1 and bool((part.source == self.sources[0]).all())

    def source_of(self, part: Batch) -> np.ndarray:
        """(m,): each member's position among these sources."""
        if part.source is self.sources or np.array_equal(self.sources, part.source):
            return np.arange(len(part))
        return np.searchsorted(self.sources, part.source)

    def problem(self, part: Batch) -> Problem:
        """With φ = θ, all of it free, and any penalty on that."""
        parts = self._members(part), part.backend, part.penalty and part.penalty.function, self.batch.is_large
        return Problem(part.layout.likelihood, self.rows, self.source_of(part), *parts, part.has_kinks)

    @staticmethod
    def _members(part: Batch) -> Members:
        free, arguments = np.ones((1, part.layout.size), bool), () if part.penalty is None else part.penalty.arguments
        return Members(free, part.layout.constants(part.constants), penalty=arguments)

    @cached_property
    def is_absent(self) -> np.ndarray:
        """(sources or 1, P): the coefficients of levels that a source lacks."""
        layout = self.batch.layout
        is_absent = np.zeros((1, layout.size), bool)
        for (design, factor), is_present in self.inputs.present.items():
            lacking = design.lacking(factor, is_present)
            for name in (name for name, one in layout.binding.designs.items() if one is design):
                is_absent = is_absent | layout.columns_to_coordinates(name, lacking)
        return is_absent

    def is_active(self, part: Batch, source: np.ndarray) -> np.ndarray:
        """(m or 1, P): the coordinates that members on these of the sources are to estimate."""
        return ~take(self.is_absent, source) & (True if part.keep is None else part.keep)

    def pose(
        self, part: Batch, source: np.ndarray, starts: Any = None, *, on_host: bool = False
    ) -> tuple[Problem, Coordinates, Array]:
        """The problem in φ for members that read these of the sources; and the (C, m, P) φ of some `starts`."""
        layout, backend, penalty = part.layout, part.backend, part.penalty
        is_active = is_used = self.is_active(part, source)
        for name in layout.traced.unused if penalty is None else ():
            is_used = is_used & ~layout.columns_to_coordinates(name, np.ones(layout.widths[name], bool))
        held = None
        if part.keep is not None and part.start is not None:
            held = np.where(part.keep | take(self.is_absent, source), 0.0, part.start)
        # Dropping a coordinate of β drops the same one of θ, unless that is coupled to others.
        is_dropped = ~is_active.all(axis=0)
        needs_basis = bool(self.whitening.triangles and is_dropped.any() and self.coupled.read()[is_dropped].any())
        members = self._members(part)._replace(free=is_used)
        given = None if is_all(source, len(self.sources)) else source
        arguments = given, self.whitening.upper, members, is_active, held, starts
        settings = len(source), needs_basis, penalty is not None
        run: Any = backend.fetch if on_host else backend.run
        source, members, coordinates, candidates = run(_posed, *settings, *arguments, static=3)
        parts = source, members, backend, penalty and InBeta(penalty.function), self.batch.is_large, part.has_kinks
        return Problem(layout.likelihood, self.rows, *parts), coordinates, candidates


def _posed(
    count: int,
    needs_basis: bool,
    has_penalty: bool,
    source: Array,
    upper: Array,
    members: Members,
    is_active: Array,
    held: Array,
    starts: Any,
) -> tuple[Array, Members, Coordinates, Array]:
    xp, is_free, basis, forward = namespace(is_active), members.free, None, None
    source = xp.arange(count) if source is None else source
    backward = upper = take(upper, source)
    if needs_basis:
        shape = max(len(upper), len(is_active)), is_active.shape[1]
        basis, backward = orthonormalise(upper, xp.broadcast_to(is_active, shape))
    if upper is not None:
        forward, is_free = linalg.pseudo_invert(backward), is_free & (linalg.diagonal(backward) != 0)
    origin = None if held is None else linalg.apply(upper, xp.broadcast_to(held, (count, held.shape[1])))
    penalty = (forward, held, *members.penalty) if has_penalty else ()
    members = Members(np.asfortranarray(is_free) if xp is np else is_free, members.constants, basis, origin, penalty)
    coordinates = Coordinates(forward, backward, held, is_active, is_free)
    return source, members, coordinates, starts and starts.candidates(source, members, coordinates)


def _tiled(
    reading: Reading,
    likelihood: Likelihood,
    masks: bool | None,
    has_penalty: bool,
    may_mix: bool,
    plan: Rows,
    inputs: Inputs,
    leading: Sequence[Array],
    redrawn: Redrawn | None,
    stream: Callable[[Transforms], Any] | None = None,
) -> tuple[Rows, Whitening, Packed]:
    """`masks` says whether members will mask the designs' columns, and is None if they are not to be whitened."""
    inputs = opened(inputs)
    part, share = inputs.part, None
    if redrawn is not None and redrawn.count is None:
        response = part.from_dense(redrawn.response).astype(inputs.columns[reading.response].dtype, copy=False)
        inputs = replace(inputs, columns=inputs.columns | {reading.response: response})
    elif redrawn is not None:
        count = part.from_dense(redrawn.count)
        inputs = replace(inputs, part=replace(part, count=count if part.count is None else count * part.count))
    sample = reading.sample(inputs, leading)
    xp, step = namespace(sample.count), part.length // max([_SHARE, *(64 * len(x) for x in sample.designs)])
    cut = partial(plan.filled, sample, part.lengths)
    if stream is not None:
        share, pilot = cut(), cut
        cut = lambda matrices: replace(plan, slabs=stream(matrices), combine=add_up, pilot=pilot(matrices))  # type: ignore[assignment]
    elif xp is np and step >= 3 and sample.designs and masks is False and not part.is_ragged:
        share = replace(plan, slabs=cut_grid(some := sample.every(step | 1), some.count.shape[1]))
    if masks is None or not sample.designs:
        return cut(()), Whitening([]), Packed.of(None)
    if may_mix:
        rows, triangles = whitened(cut, len(sample.designs), share, is_masked=masks)
    else:
        rows, triangles = cut(()), [xp.eye(len(one))[None] for one in sample.designs]
    # A penalty can identify an aliased column, so it keeps a coordinate of its own.
    triangles, identity = list(map(_invertible, triangles)) if has_penalty else triangles, np.eye(likelihood.size)
    upper = xp.tile(identity, (max(map(len, triangles)), 1, 1))
    for design, start, stop in likelihood.locals:
        if design is not None:
            upper = put(upper, np.s_[:, start:stop, start:stop], triangles[design])
    return rows, Whitening(triangles, upper), Packed.of(((upper != 0) & (identity == 0)).any(axis=(0, 2)))


def _invertible(triangle: Array) -> Array:
    xp = namespace(triangle)
    norms = xp.sqrt((triangle**2).sum(axis=1))
    filler = xp.where(linalg.diagonal(triangle) != 0, 0.0, xp.where(norms > 0, norms, 1.0))
    return triangle + filler[:, None, :] * np.eye(triangle.shape[1])


@dataclass(frozen=True, eq=False)
class _Streamed:
    """The slabs of data that are read from their files again for each pass."""

    layout: Layout
    sample: Inputs
    tiling: Tiling
    transforms: Transforms

    def _cut(self, inputs: Inputs) -> list[Tile]:
        return cut_grid(self.layout.reading.sample(inputs), self.tiling.rows, self.transforms)

    def __iter__(self) -> Iterator[Tile]:
        binding, is_empty = self.layout.binding, True
        stream: Any = binding.dataset
        for block in stream.blocks(sum(map(len, self.layout.reading.sample(self.sample).designs)), self.tiling.rows):
            bound, is_empty = replace(binding, dataset=block, shared={}, sample=None), False
            yield from self._cut(self.layout.inputs(bound, np.zeros(1, int), False))
        if is_empty:  # a process without rows still has sums to report
            yield self._cut(self.sample)[0]._replace(count=np.zeros((1, self.tiling.rows)))
