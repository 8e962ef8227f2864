"""What a solver cannot see in a user's function: an index out of range, or an edit that has changed its value."""

from dataclasses import replace
from functools import lru_cache

import jax.numpy as jnp
import numpy as np

from jaxlik.engine.arrays import Array, members_of, namespace
from jaxlik.engine.passes.derivatives import Terms
from jaxlik.engine.passes.problem import Problem
from jaxlik.engine.solve.driver import Status
from jaxlik.engine.trace.indices import misread
from jaxlik.engine.trace.program import Program, trace
from jaxlik.engine.trace.switches import has_switch
from jaxlik.errors import InputError, listing
from jaxlik.fitting.batch import Batch
from jaxlik.fitting.tracing import Traced

_SAMPLE = 2**13  # members × rows


class Altered(Exception):
    """The edited program differs from the function as it is written, so that has to be fitted instead."""


@lru_cache(maxsize=256)
def flags(traced: Traced, compares: bool) -> Program:
    """For each row, (..., 2): whether it reads a bad index, and whether the edits change its value."""
    program, count = traced.program, len(traced.program.inputs)
    constants = range(traced.parameters, traced.parameters + len(traced.constants) + traced.arrays)

    def row(*arguments: Array) -> Array:
        (written,) = program(*arguments)
        is_misread = differs = jnp.zeros(written.shape, bool)
        if traced.indices is not None:
            data = [i for i in range(count) if i not in constants]
            is_misread = misread(program, data, range(count - traced.leading, count))(*arguments)
        if compares:
            # The edits keep a tail exact, where the function as written has lost its digits, or overflowed.
            room = 1e-4 * (1 + abs(written)) + (abs(written) > 20)
            differs = jnp.isfinite(written) & ~(abs(traced.edits[0](*arguments)[0] - written) <= room)
        return jnp.stack([is_misread, differs], axis=-1).astype(float)

    return trace(row, program.input_types, keep_rules=False)


@lru_cache(maxsize=256)
def _is_guarded(traced: Traced) -> bool:
    """Whether a switch reads an edited value, so that a single row's overflow can decide it."""
    return has_switch(traced.program, traced.edits[1], traced.program.inputs)


def _by_row(terms: Terms) -> Array:
    values = terms.value()
    return jnp.where(terms.tile.count[..., None] > 0, values.reshape(*terms.shape, -1, 2).max(axis=2), 0.0)


def _counts(terms: Terms) -> Array:
    return _by_row(terms).sum(axis=1)


def _sampled_counts(terms: Terms) -> Array:
    return _counts(terms.sampled(256))


def _findings(is_sample: bool, problem: Problem, phi: Array, status: Array) -> tuple[Array, Array]:
    if is_sample:
        most = min(max(_SAMPLE // problem.rows.tiling.rows, 1), len(problem))
        index = namespace(phi).arange(most) * (len(problem) // most)
        problem = replace(problem.take(index), rows=problem.rows.first(), has_stragglers=True)
        phi, status = members_of((phi, status), index)
    counts = problem.total(_sampled_counts if is_sample else _counts, phi)
    return counts[:, 0] > 0, ((counts[:, 1] > 0) & (status == Status.CONVERGED)).any()


def audit(batch: Batch, problem: Problem, phi: Array, status: Array = None) -> dict[int, str]:
    """Why some members cannot be used, by position. With their `status`, it may also raise `Altered`."""
    layout, traced = batch.layout, batch.layout.traced
    compares = status is not None and not traced.is_ours and layout.likelihood.program is not traced.program
    if traced.indices is None and not compares:
        return {}
    is_sample = traced.indices is None and not _is_guarded(traced)
    problem = replace(problem, likelihood=replace(problem.likelihood, program=flags(traced, compares)), penalty=None)
    backend = problem.backend.from_host if isinstance(phi, np.ndarray) else problem.backend
    status = np.zeros(len(phi), np.int8) if status is None else status
    is_misread, differs = backend.fetch(_findings, is_sample, problem, phi, status, static=1)
    if not len(members := np.flatnonzero(is_misread[: len(batch)])):
        if differs:
            raise Altered
        return {}

    columns, dataset = layout.binding.columns, batch.dataset
    read = [columns[name] for name in traced.indices or () if name in columns]
    subject = f"{listing(repr(one.text) for one in read)} is an index that" if len(read) == 1 else "an index"
    complaint = f"In {layout.model.name}, {subject} is out of range"
    advice = (
        "JAX would read another element, as it does for a negative index from the data. "
        "If that is meant, say so with jnp.clip, jnp.where or %."
    )
    if dataset.is_grouped or any(dataset.over.keys() & set(one.variables) for one in read):
        if differs:
            raise Altered
        return dict.fromkeys(members.tolist(), f"{complaint}. {advice}")
    if not problem.rows.is_streamed:
        rows = np.flatnonzero(backend.fetch(_rows_of, problem, phi, members[:1]))
        where = listing(dataset.position(dataset.part(batch.source[:1]).rows)[rows], 5)
        complaint += f" in {len(rows):,} row{'s' * (len(rows) > 1)} ({where}, counting from 0)"
    raise InputError(f"{complaint}. {advice}")


def _rows_of(problem: Problem, phi: Array, member: Array) -> Array:
    return problem.take(member).collect(_by_row, members_of(phi, member))[0, :, 0]
