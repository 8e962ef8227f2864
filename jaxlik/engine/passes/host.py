"""Passes that the host drives: it hands out the tiles, a run to each core, and puts their results together."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxlik.engine.arrays import as_run, padded, size_class, take
from jaxlik.engine.passes.kernels import Call, Kernel, fitted
from jaxlik.engine.passes.likelihood import Tile
from jaxlik.engine.passes.rows import gather
from jaxlik.engine.runtime.progress import tick
from jaxlik.engine.runtime.threads import in_order, in_runs

if TYPE_CHECKING:
    from jaxlik.engine.passes.problem import Problem


class _Block(NamedTuple):
    """The entries of one tile, padded."""

    where: slice  # of the real ones, among all the entries that are read
    entry: np.ndarray
    owner: np.ndarray
    piece: np.ndarray


def _blocks(problem: "Problem", is_total: bool) -> list[_Block]:
    found, size = problem.rows.entries_of(problem.source), problem.rows.tiling.members
    count = len(found[0])
    if not is_total and count <= size // 8:
        size = size_class(count)
    elif problem.has_stragglers and size > 1 and count <= max(size // 8, 1):
        size = max(size // 32, 1)
    cuts = [slice(start, min(start + size, count)) for start in range(0, count, size)]
    return [_Block(cut, *(padded(one[cut], size) for one in found)) for cut in cuts]


def _launch(problem: "Problem", call: Call, arrays: tuple, blocks: list[_Block]) -> Iterator[tuple]:
    """Run a kernel on every tile, a few ahead of the caller. Yields the slab's number, the slab, block and result."""
    theta = np.ascontiguousarray(arrays[0])  # or each take would copy it all
    arguments = [(theta.take(block.owner, axis=0), *take(arrays[1:], block.owner)) for block in blocks]
    slabs = iter(problem.rows.slabs)
    compiled = fitted(call, problem.backend, arguments[0], first := next(slabs))

    def start(job: tuple[int, Tile, int]) -> tuple:
        number, slab, i = job
        return number, slab, blocks[i], compiled(arguments[i], gather(slab, blocks[i].entry))

    def finish(jobs: tuple) -> list[tuple]:
        # All are started before any is awaited, so that the core never waits for Python.
        return [(*done[:3], jax.tree.map(np.asarray, done[3])) for done in list(map(start, jobs))]

    jobs = ((number, slab, i) for number, slab in enumerate(chain([first], slabs)) for i in range(len(blocks)))
    results: Iterator[tuple] = map(start, jobs)
    if problem.is_large and problem.backend.is_cpu:
        may_pile_up = call.is_total and not problem.rows.is_streamed  # only sums are small enough
        count = len(blocks) * len(problem.rows.slabs) if may_pile_up else 1
        longest = min(2**20 // (len(blocks[0].entry) * problem.likelihood.size**2 + 1) + 1, 16)
        results = chain.from_iterable(in_order(finish, in_runs(jobs, count, longest)))
    pending: deque[tuple] = deque()
    for done in results:
        pending.append(done)
        if len(pending) > 4:
            tick()
            yield pending.popleft()
    tick()
    yield from pending


def total(problem: "Problem", arrays: tuple, kernel: Kernel) -> np.ndarray:
    blocks, found = _blocks(problem, True), None
    for _, _, block, result in _launch(problem, Call(kernel, problem.likelihood, True), arrays, blocks):
        found = np.zeros((blocks[-1].where.stop, result.shape[1])) if found is None else found
        found[block.where] += np.asarray(result)[: block.where.stop - block.where.start]
    assert found is not None
    if len(found) == len(problem):
        return found
    pieces = problem.rows.pieces[problem.source]  # type: ignore[index]
    return np.add.reduceat(found, np.cumsum(pieces) - pieces, axis=0)


def collect(problem: "Problem", arrays: tuple, kernel: Kernel, length: int, by_cluster: bool) -> Any:
    totals: list[np.ndarray] = []
    rows, call = problem.rows, Call(kernel, problem.likelihood, False)
    for number, slab, block, result in _launch(problem, call, arrays, _blocks(problem, False)):
        tile = gather(slab._replace(columns=(), designs=(), weight=None), block.entry)
        leaves, structure = jax.tree.flatten(result)
        totals = totals or [np.zeros((len(problem), length, *leaf.shape[2:]), leaf.dtype) for leaf in leaves]
        piece = np.array([number]) if rows.pieces is None else block.piece
        position = tile.cluster if by_cluster else piece[:, None] * rows.tiling.rows + np.arange(rows.tiling.rows)
        real = slice(block.where.stop - block.where.start)
        position, count, *leaves = (np.asarray(one)[real] for one in (position, tile.count, *leaves))
        _deposit(totals, leaves, block.owner[real], position, count > 0, is_summed=by_cluster)
    return jax.tree.unflatten(structure, totals)


def _deposit(
    totals: Sequence[np.ndarray],
    values: Sequence[np.ndarray],
    owner: np.ndarray,
    position: np.ndarray,
    is_counted: np.ndarray,
    *,
    is_summed: bool,
) -> None:
    """Write the counted rows of each of `values`, (entries or 1, T, ...), into its total, (members, length, ...).

    `owner`, (entries,), and `position`, (entries or 1, T), say where. With `is_summed`, positions may repeat.
    """
    shape = len(owner), position.shape[1]
    values = [np.broadcast_to(one, shape + one.shape[2:]) for one in values]
    if len(position) == 1:
        totals = [one[owner[0] : owner[-1] + 1] for one in totals]
    else:  # all the entries become one long row
        position = (owner[:, None] * totals[0].shape[1] + position).reshape(1, -1)
        is_counted = np.broadcast_to(is_counted, shape).reshape(1, -1)
        totals, values = ([one.reshape(1, -1, *one.shape[2:]) for one in some] for some in (totals, values))
    if not len(rows := np.flatnonzero(is_counted.any(axis=0))):
        return
    if is_summed:
        rows = rows[np.argsort(position[0, rows], kind="stable")]
    cells, chosen = position[0, rows], as_run(rows)
    starts, is_counted = np.flatnonzero(np.diff(cells, prepend=-1)), is_counted[:, chosen]
    for total, part in zip(totals, values):
        part = part[:, chosen] if isinstance(chosen, slice) else np.take(part, chosen, axis=1)
        if not is_counted.all():
            part = np.where(is_counted.reshape(is_counted.shape + (1,) * (part.ndim - 2)), part, part.dtype.type(0))
        if is_summed:
            total[:, cells[starts]] += np.add.reduceat(part, starts, axis=1)
        else:
            total[:, as_run(cells)] = part
