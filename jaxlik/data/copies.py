"""A data set's arrays on an accelerator. Each is sent once, as it is, and is surveyed and sorted there."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.engine.arrays import Array, Tree, namespace, owners, record, size_class, widened
from jaxlik.engine.runtime.backend import Backend
from jaxlik.engine.runtime.transfer import Packed


@record(static="dtype span shape")
class View:
    """Some rows of an array on the device, as (1, rows, ...) of the type that they are computed in.

    Each program takes the view for itself, through `opened`, so that no copy is kept.
    """

    array: Array
    dtype: Any
    span: tuple[int, int] | None = None
    index: Array | None = None  # without either, the array has its first two axes already
    shape: tuple[int, ...] | None = None  # to which a constant is broadcast

    def astype(self, dtype: Any, copy: bool) -> "View":
        return replace(self, dtype=dtype)

    def values(self) -> Array:
        array = self.array if self.shape is None else jnp.broadcast_to(self.array, self.shape)
        if self.span or self.index is not None:
            array = array[None, slice(*self.span) if self.span else self.index]
        return array.astype(self.dtype)


def opened(tree: Tree) -> Tree:
    if namespace(*jax.tree.leaves(tree)) is np:
        return tree
    is_view = lambda one: isinstance(one, View)
    return jax.tree.map(lambda one: one.values() if is_view(one) else one, tree, is_leaf=is_view)


def wide_type(array: Array) -> np.dtype:
    return widened(np.zeros(0, array.dtype)).dtype


class Survey(NamedTuple):
    """All but the first are known only for labels and weights."""

    is_finite: Any
    is_positive: Any = None
    is_whole: Any = None
    is_sorted: Any = None
    runs: Any = None  # of equal values


def _survey(has_role: tuple[bool, ...], arrays: list[Array]) -> list[Survey]:
    more = lambda x: ((x > 0).all(), (x == jnp.floor(x)).all(), (x[1:] >= x[:-1]).all(), (x[1:] != x[:-1]).sum() + 1)
    return [Survey(jnp.isfinite(x).all(), *more(x) if flag else ()) for x, flag in zip(arrays, has_role)]


def _sort(labels: Array, arrays: list[Array]) -> tuple[Array, Array, list[Array], Array]:
    order = jnp.argsort(labels, stable=True)
    labels = labels[order]
    return labels, order, [one[order] for one in arrays], (labels[1:] != labels[:-1]).sum() + 1


def _runs(most: int, wants_codes: bool, labels: Array, order: Array | None) -> tuple[Packed, Array | None]:
    ends = jnp.cumsum(jnp.concatenate([jnp.ones(1, bool), labels[1:] != labels[:-1]]), dtype=np.uint32)
    starts, codes = owners(ends, jnp.arange(most + 1, dtype=np.uint32)), ends.astype(int) - 1
    codes = codes if order is None else codes.at[order].set(codes, unique_indices=True)
    return Packed.of((widened(labels)[starts], jnp.diff(starts).astype(int))), codes if wants_codes else None


class Factor(NamedTuple):
    levels: np.ndarray
    sizes: np.ndarray
    codes: Array | None
    order: Array | None  # that sorts the rows, unless they are sorted
    arrays: list[Array]  # in that order


@dataclass(frozen=True, eq=False)
class Copies:
    backend: Backend
    sent: dict[int, tuple[Array, Array]] = field(default_factory=dict)  # by identity: an array, and its copy

    def of(self, array: Array) -> Array:
        if isinstance(array, jax.Array):
            return self.backend.send(array)
        if id(array) not in self.sent:
            self.sent[id(array)] = array, self.backend.send(array)
        return self.sent[id(array)][1]

    def view(self, array: Array, rows: slice | np.ndarray | None = None, dtype: Any = None) -> View:
        where = {"span": (int(rows.start), int(rows.stop))} if isinstance(rows, slice) else {"index": rows}
        if isinstance(array, np.ndarray) and array.size and array.strides == (0,):
            return View(array[0], dtype or wide_type(array), shape=array.shape, **where)  # type: ignore[arg-type]
        return View(self.of(array), dtype or wide_type(array), **where)  # type: ignore[arg-type]

    def survey(self, arrays: Mapping[str, Array], roles: Collection[str] = ()) -> dict[str, Survey]:
        size = sum(one.nbytes for one in arrays.values() if isinstance(one, np.ndarray) and id(one) not in self.sent)
        self.backend.require_memory(2.0 * size, "The data and their tiles")
        has_role, copies = tuple(name in roles for name in arrays), list(map(self.of, arrays.values()))
        return dict(zip(arrays, self.backend.fetch(_survey, has_role, copies, static=1))) if arrays else {}

    def factor(self, labels: Array, survey: Survey, arrays: list[Array] | None = None) -> Factor:
        """The levels of some labels, and either the `arrays` in their order or else each row's code."""
        labels, order, count, moved = self.of(labels), None, survey.runs, arrays or []
        if not survey.is_sorted:
            labels, order, moved, count = self.backend.run(_sort, labels, list(map(self.of, moved)))
        count = int(count)
        found, codes = self.backend.run(_runs, size_class(count, 8), arrays is None, labels, order, static=2)
        return Factor(*(one[:count] for one in found.read()), codes, order, moved)  # type: ignore[call-arg]
