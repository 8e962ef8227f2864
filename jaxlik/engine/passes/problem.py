"""A batch of likelihoods to maximise, and passes over their rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.arrays import Array, members_of, namespace, padded, record, stacked, take, zeros
from jaxlik.engine.passes import device, host
from jaxlik.engine.passes.derivatives import Terms, is_forward, local_derivatives, over_axis
from jaxlik.engine.passes.kernels import Kernel
from jaxlik.engine.passes.likelihood import Likelihood, Sums
from jaxlik.engine.passes.rows import Rows
from jaxlik.engine.passes.sums import Order, tile_sums, unpack
from jaxlik.engine.runtime.backend import Backend
from jaxlik.engine.runtime.compiled import compiled
from jaxlik.engine.trace.program import narrow


class Members(NamedTuple):
    """What sets members apart, besides their data. Leading axes are m or 1.

    The solver moves φ, and the likelihood reads θ = origin + basis φ. None stands for zero or the identity.
    """

    free: Array  # (m, P) the coordinates of φ that may move
    constants: tuple[Array, ...] = ()
    basis: Array | None = None  # (m, P, P)
    origin: Array | None = None  # (m, P)
    penalty: tuple[Array, ...] = ()  # the penalty's arguments after φ

    def theta(self, phi: Array) -> Array:
        theta = linalg.apply(self.basis, phi)
        return theta if self.origin is None else theta + self.origin

    def project(self, sums: Sums) -> Sums:
        """Sums in θ as sums in φ. A coordinate that is not free has unit curvature, and no gradient or score."""
        if sums.gradient is None:
            return sums
        gradient, information, meat = sums.gradient, sums.information, sums.meat
        if self.basis is not None:
            back = linalg.transpose(self.basis)
            gradient, information = linalg.apply(back, gradient), linalg.congruence(back, information)
            meat = None if meat is None else linalg.congruence(back, meat)
        return self.hold(Sums(sums.value, gradient, information, meat, sums.peak))

    def hold(self, sums: Sums) -> Sums:
        xp = namespace(sums.value, self.free)
        if xp is np and self.free.all():
            return sums
        both = linalg.outer(self.free, self.free)
        return sums._replace(
            gradient=xp.where(self.free, sums.gradient, 0.0),
            information=xp.where(both, sums.information, np.eye(both.shape[1])),
            meat=None if sums.meat is None else xp.where(both, sums.meat, 0.0),
        )


@dataclass(frozen=True)
class _Pass:
    """`tile_sums` as a kernel that hashes by value."""

    order: Order
    in_float32: bool

    def __call__(self, terms: Terms) -> Array:
        return tile_sums(self.order, _narrowed(terms) if self.in_float32 else terms).astype(np.float64)


def _narrowed(terms: Terms) -> Terms:
    return Terms(terms.likelihood, *jax.tree.map(narrow, (terms.theta, terms.constants, terms.tile)))


def _float32_values(terms: Terms, thetas: Array) -> Array:
    """A kernel: (m, C) sums of log-densities, in float32 and up to a constant, at (m, C, P) coordinates.

    They only rank crude guesses, so a share of the rows will do.
    """
    terms = terms.sampled(max(terms.shape[1] // 8, 80))
    thetas = jnp.broadcast_to(thetas, (len(terms.theta), *thetas.shape[1:]))
    at = lambda theta: tile_sums(Order.VALUE, _narrowed(replace(terms, theta=theta)))[:, 0]
    return jax.lax.map(at, jnp.swapaxes(thetas, 0, 1)).T.astype(np.float64)


@compiled
def _penalty_sums(penalty: Callable[..., Array], phi: Array, *arguments: Any) -> tuple[Array, Array, Array]:
    """The value, gradient and Hessian of `penalty(phi, *arguments)` for each member."""
    leaves, structure = jax.tree.flatten(arguments)

    def member(phi: Array, *leaves: Array) -> tuple[Array, Array, Array]:
        function = lambda phi: penalty(phi, *jax.tree.unflatten(structure, leaves))
        return function(phi), jax.grad(function)(phi), jax.hessian(function)(phi)

    return over_axis(member, [phi, *leaves])


@record(static="likelihood backend penalty is_large has_kinks in_float32 has_stragglers")
class Problem:
    """Its methods take NumPy arrays on the host, wherever the rows are, and JAX arrays within a program."""

    likelihood: Likelihood
    rows: Rows
    source: Array  # (m,) which source each member reads
    members: Members
    backend: Backend
    penalty: Callable[..., Array] | None = None  # of one member's φ and `members.penalty`
    is_large: bool = False  # whether threads, and more compiling, cost less than the work that they save
    has_kinks: bool = False  # whether the objective may have some
    in_float32: bool = False
    has_stragglers: bool = False  # whether a smaller tile for a few members is worth compiling

    def __len__(self) -> int:
        return len(self.source)

    def take(self, index: Array) -> "Problem":
        """Some of the members, in any order and with repeats."""
        return replace(self, source=members_of(self.source, index), members=take(self.members, index))

    def holding(self, is_held: Array) -> "Problem":
        return replace(self, members=self.members._replace(free=self.members.free & ~is_held))

    @cached_property
    def pilot(self) -> "Problem":
        """The same problem in float32, where that is worth compiling. It can only lead the way to a maximum."""
        return replace(self, in_float32=True) if self.is_large and self.can_narrow else self

    @property
    def can_narrow(self) -> bool:
        likelihood = self.likelihood
        return is_forward(likelihood) and not self.rows.is_streamed and local_derivatives(likelihood).can_narrow

    def blank(self, order: Order) -> Sums:
        """Zeros in the shape of `sums`."""
        size, count = self.likelihood.size, len(self.likelihood.locals)
        meat = zeros(self.source, size, size) if order >= Order.MEAT else None
        peak = zeros(self.source, count, count) if order >= Order.PEAK and is_forward(self.likelihood) else None
        return Sums(zeros(self.source), zeros(self.source, size), zeros(self.source, size, size), meat, peak)

    def sums(self, phi: Array, order: Order, due: Array | None = None) -> Sums:
        """One pass at φ, (m, P). A program may skip the members that are not `due`."""
        theta, members = self.members.theta(phi), self.members
        sums = unpack(self.likelihood, order, self._pass("total", (_Pass(order, self.in_float32),), (theta,), due))
        if self.in_float32 and sums.gradient is not None:
            # The pass saw θ rounded, which matters where standard errors are small.
            rounded = narrow(theta) if namespace(theta) is np else jax.lax.reduce_precision(theta, 8, 23)
            sums = sums._replace(gradient=sums.gradient - linalg.apply(sums.information, theta - rounded))
        sums = members.project(sums)
        if self.penalty is None:
            return sums
        value, gradient, hessian = self.penalty_at(phi)
        if sums.gradient is None:
            return sums._replace(value=sums.value - value)
        return members.hold(Sums(sums.value - value, sums.gradient - gradient, sums.information + hessian, *sums[3:]))

    def penalty_at(self, phi: Array) -> tuple[Array, ...]:
        """The penalty's value, gradient and Hessian."""
        if namespace(phi) is jnp:
            return _penalty_sums(self.penalty, phi, *self.members.penalty)
        size, parts = min(self.rows.tiling.members, 64), []
        for start in range(0, len(self), size):
            index = padded(np.arange(start, min(start + size, len(self))), size)
            parts.append(_penalty_sums(self.penalty, phi[index], *take(self.members.penalty, index)))
        return tuple(np.concatenate(part)[: len(self)] for part in zip(*parts))

    def float32_values(self, candidates: Array) -> Array:
        """(C, m): the objective at each of the (C, m, P) φ, up to a constant, from one pass."""
        thetas = namespace(candidates).stack(list(map(self.members.theta, candidates)), axis=1)
        values = self.total(_float32_values, candidates[0], thetas).T
        return values if self.penalty is None else values - stacked(lambda phi: self.penalty_at(phi)[0], candidates)

    def total(self, kernel: Kernel, phi: Array, *arrays: Array) -> Array:
        """(m, F): add up `kernel(terms, *arrays)` over each member's tiles. `arrays` have leading axes of m or 1."""
        return self._pass("total", (kernel,), (self.members.theta(phi), *arrays), None)

    def collect(self, kernel: Kernel, phi: Array, *arrays: Array, by_cluster: bool = False) -> Any:
        """A kernel's (m, T, ...) results for whole sources: a tree of (m, n, ...), zero in rows that are not counted.

        With `by_cluster`, the rows of each cluster are added up instead: (m, clusters, ...).
        """
        rows = self.rows
        length = room = rows.clusters if by_cluster else rows.capacity
        if not by_cluster and namespace(self.source) is np:
            rows.require_order()
            length = int(rows.lengths[self.source].max())
            room = min(room, -(-length // rows.tiling.rows) * rows.tiling.rows) if rows.is_on_device else length
        found = self._pass("collect", (kernel, room, by_cluster), (self.members.theta(phi), *arrays), None)
        return found if room == length else jax.tree.map(lambda one: one[:, :length], found)

    def _pass(self, name: str, settings: tuple, arrays: tuple, due: Array | None) -> Any:
        arrays, rows = (arrays[0], self.members.constants, *arrays[1:]), self.rows
        if not rows.is_on_device:
            return rows.combined(lambda: getattr(host, name)(self, arrays, *settings))
        if namespace(self.source) is jnp:
            return _on_device(name, settings, self, arrays, due)
        index = self.backend.padded(np.arange(len(self)))
        bare = replace(self, source=self.source[index], members=None, penalty=None)  # type: ignore[arg-type]
        found = self.backend.fetch(_on_device, name, settings, bare, take(arrays, index), None, static=2)
        return jax.tree.map(lambda one: one[: len(self)].copy(), found)


def _on_device(name: str, settings: tuple, problem: Problem, arrays: tuple, due: Array | None) -> Any:
    return getattr(device, name)(problem, arrays, due, *settings)
