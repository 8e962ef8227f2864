"""A batch of likelihoods to maximise, and passes over their rows."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.linalg import Array, namespace
from jaxlik.engine.passes.collection import deposit
from jaxlik.engine.passes.derivatives import Terms, is_forward, local_derivatives, over_axis
from jaxlik.engine.passes.likelihood import Likelihood, Sums, Tile
from jaxlik.engine.passes.rows import Rows, gather
from jaxlik.engine.passes.sums import Order, tile_sums, unpack
from jaxlik.engine.runtime.backend import Backend, cpu_options, padded, take
from jaxlik.engine.runtime.threads import in_order, in_runs
from jaxlik.engine.trace.program import calls_lapack, narrow

# A function `(terms, *arrays)` that runs under jit. Compiled code is cached on its hash.
Kernel = Callable[..., Any]
_may_thread: dict[int, bool] = {}  # by the hash of each large pass that has run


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
        xp, gradient, information, meat = namespace(sums.value), sums.gradient, sums.information, sums.meat
        if self.basis is not None:
            back = linalg.transpose(self.basis)
            gradient, information = linalg.apply(back, gradient), linalg.congruence(back, information)
            meat = None if meat is None else linalg.congruence(back, meat)
        return self.hold(Sums(sums.value, gradient, information, meat, sums.peak), xp)

    def hold(self, sums: Sums, xp: Any) -> Sums:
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
    is_rough: bool

    def __call__(self, terms: Terms) -> Array:
        return tile_sums(self.order, _narrowed(terms) if self.is_rough else terms).astype(np.float64)


def _narrowed(terms: Terms) -> Terms:
    return Terms(terms.likelihood, *jax.tree.map(narrow, (terms.theta, terms.constants, terms.tile)))


def _rough_values(terms: Terms, thetas: Array) -> Array:
    """A kernel: (m, C) sums of log-densities, in float32 and up to a constant, at (m, C, P) coordinates."""
    thetas = jnp.broadcast_to(thetas, (len(terms.theta), *thetas.shape[1:]))
    at = lambda theta: tile_sums(Order.VALUE, _narrowed(replace(terms, theta=theta)))[:, 0]
    return jax.lax.map(at, jnp.swapaxes(thetas, 0, 1)).T.astype(np.float64)


def _on_tile(kernel: Kernel, likelihood: Likelihood, sharding: Any, members: tuple, tile: Tile) -> Any:
    if sharding is not None:
        split = lambda leaf: leaf if len(leaf) == 1 else jax.lax.with_sharding_constraint(leaf, sharding)
        members, tile = jax.tree.map(split, (members, tile))
    theta, constants, *arrays = members
    return kernel(Terms(likelihood, theta, constants, tile), *arrays)


@cache
def _compiled(is_resident: bool) -> Any:
    options = None if is_resident else cpu_options()
    return jax.jit(_on_tile, static_argnums=(0, 1, 2), compiler_options=options)


@partial(jax.jit, static_argnums=0)
def penalty_sums(penalty: Callable[..., Array], phi: Array, *arguments: Any) -> tuple[Array, Array, Array]:
    """The value, gradient and Hessian of `penalty(phi, *arguments)` for each member."""
    leaves, structure = jax.tree.flatten(arguments)

    def member(phi: Array, *leaves: Array) -> tuple[Array, Array, Array]:
        function = lambda phi: penalty(phi, *jax.tree.unflatten(structure, leaves))
        return function(phi), jax.grad(function)(phi), jax.hessian(function)(phi)

    return over_axis(member, [phi, *leaves])


def penalised(sums: Sums, value: Array, gradient: Array, hessian: Array) -> Sums:
    if sums.gradient is None:
        return sums._replace(value=sums.value - value)
    return Sums(sums.value - value, sums.gradient - gradient, sums.information + hessian, sums.meat, sums.peak)


def _penalise(members: Members, sums: Sums, *terms: Array) -> Sums:
    sums = penalised(sums, *terms)
    return sums if sums.gradient is None else members.hold(sums, namespace(sums.value))


def _finish(likelihood: Likelihood, order: Order, members: Members, packed: Array, rounded: Array | None) -> Sums:
    sums = unpack(likelihood, order, packed)
    if (
        rounded is not None and sums.gradient is not None
    ):  # a float32 pass saw θ rounded, which matters where standard errors are small
        sums = sums._replace(gradient=sums.gradient - linalg.apply(sums.information, rounded - narrow(rounded)))
    return members.project(sums)


@partial(jax.jit, donate_argnums=0)
def _add_to_members(total: Array, block: Array, owner: Array, real: Array) -> Array:
    return total.at[owner].add(jnp.where(jnp.arange(len(block))[:, None] < real, block, 0.0))


@dataclass(frozen=True, eq=False)
class Problem:
    likelihood: Likelihood
    rows: Rows
    source: np.ndarray  # (m,) which source each member reads
    members: Members
    backend: Backend
    penalty: Callable[..., Array] | None = None  # of one member's φ and `members.penalty`
    is_large: bool = False  # whether threads, and more compiling, cost less than the work that they save
    on_pass: Callable[[], None] = field(default=lambda: None)
    is_rough: bool = False  # whether passes run in float32
    is_lingering: bool = False  # whether a smaller tile for a few members is worth compiling

    def __len__(self) -> int:
        return len(self.source)

    def take(self, index: np.ndarray) -> "Problem":
        """Some of the members, in any order and with repeats."""
        return replace(self, source=self.source[index], members=take(self.members, index))

    @cached_property
    def rough(self) -> "Problem":
        """The same problem in float32, where that is worth compiling. It can only lead the way to a maximum."""
        is_worthwhile = self.is_large and is_forward(self.likelihood) and isinstance(self.rows.slabs, list)
        return replace(self, is_rough=True) if is_worthwhile and local_derivatives(self.likelihood).can_narrow else self

    @cached_property
    def _resident(self) -> Members:
        return self.backend.put(take(self.members, padded(np.arange(len(self)), self.backend.length(len(self)))))

    def _blocks(self) -> list[tuple[np.ndarray, np.ndarray, int]]:
        size = self.rows.tiling.members
        if self.is_lingering and size > 1 and len(self.rows.entries(self.source)[0]) <= max(size // 8, 1):
            size = max(size // 32, 1)
        return self.rows.blocks(self.source, size)

    def _launch(self, kernel: Kernel, arrays: tuple, blocks: list) -> Iterator[tuple[int, int, Tile, Any]]:
        """Run a kernel on every tile, a few ahead of the caller. Yields the slab's number, block, slab and result."""
        backend, size, slabs = self.backend, len(blocks[0][0]), self.rows.slabs
        sharding = backend.sharding(0) if len(backend.devices) > 1 and size % len(backend.devices) == 0 else None
        theta, *rest = arrays
        if isinstance(theta, np.ndarray):
            theta = np.ascontiguousarray(theta)  # or each take would copy it all
        arguments = [(namespace(theta).take(theta, owner, axis=0), *take(rest, owner)) for _, owner, _ in blocks]
        compiled, static = _compiled(backend.is_resident), (kernel, self.likelihood, sharding)

        def start(job: tuple[int, int, Tile]) -> tuple[int, int, Tile, Any]:
            _, block, slab = job
            return *job, compiled(*static, arguments[block], gather(slab, blocks[block][0]))

        def finish(jobs: tuple) -> list[tuple[int, int, Tile, Any]]:
            # All are started before any is awaited, so that the core never waits for Python.
            return [(*done[:3], jax.tree.map(np.asarray, done[3])) for done in list(map(start, jobs))]

        jobs = ((number, block, slab) for number, slab in enumerate(slabs) for block in range(len(blocks)))
        results: Iterator[tuple[int, int, Tile, Any]] = map(start, jobs)
        is_threaded = self.is_large and not backend.is_resident
        if is_threaded and (key := hash((kernel, self.likelihood, size, self.rows.tiling.rows))) not in _may_thread:
            first = next(results)  # alone, so that it is compiled once
            # A batch of LAPACK calls waits for XLA's other threads. With a tile on each, they would all wait for ever.
            _may_thread[key] = not calls_lapack(
                compiled.trace(*static, arguments[0], gather(first[2], blocks[0][0])).jaxpr
            )
            yield first
        if is_threaded and _may_thread[key]:
            may_pile_up = isinstance(kernel, _Pass) or kernel is _rough_values  # only sums are small enough
            count = len(blocks) * len(slabs) if may_pile_up and isinstance(slabs, list) else 1
            longest = min(2**20 // (size * self.likelihood.size**2 + 1) + 1, 16)
            results = chain.from_iterable(in_order(finish, in_runs(jobs, count, longest)))
        pending: deque[tuple[int, int, Tile, Any]] = deque()
        for done in results:
            pending.append(done)
            if len(pending) > 4:
                self.on_pass()
                yield pending.popleft()
        self.on_pass()
        yield from pending

    def _total(self, kernel: Kernel, arrays: tuple, *, is_resident: bool) -> Array:
        """(m, F): a kernel's (entries, F) results, added up over each member's tiles."""
        own = lambda: self._own_total(kernel, arrays, is_resident)
        return own() if self.rows.combine is None else self.rows.combine(lambda: np.asarray(own()))

    def _own_total(self, kernel: Kernel, arrays: tuple, is_resident: bool) -> Array:
        blocks = self._blocks()
        total: Any = None
        size, entries = len(blocks[0][0]), sum(real for _, _, real in blocks)
        for _, block, _, result in self._launch(kernel, arrays, blocks):
            _, owner, real = blocks[block]
            if is_resident:
                if total is None:
                    total = self.backend.put(jnp.zeros((len(arrays[0]), result.shape[1])))
                total = _add_to_members(total.block_until_ready() if block % 8 == 7 else total, result, owner, real)
            else:
                total = np.zeros((entries, result.shape[1])) if total is None else total
                total[block * size : block * size + real] += np.asarray(result)[:real]
        if not is_resident and entries > len(self):
            owner = self.rows.entries(self.source)[1]
            total = np.add.reduceat(total, np.flatnonzero(np.diff(owner, prepend=-1)), axis=0)
        return total

    def resident_sums(self, phi: Array, order: Order) -> Sums:
        """One pass at φ, on arrays that are where the solver works, and padded to the backend's length."""
        backend = self.backend
        members = self._resident if backend.is_resident else self.members
        arrays = backend.run(Members.theta, members, phi), members.constants
        packed = self._total(_Pass(order, self.is_rough), arrays, is_resident=backend.is_resident)
        sums = backend.run(
            _finish, self.likelihood, order, members, packed, arrays[0] if self.is_rough else None, static=2
        )
        if self.penalty is None:
            return sums
        terms = penalty_sums(self.penalty, phi, *members.penalty) if backend.is_resident else self.penalty_at(phi)
        return backend.run(_penalise, members, sums, *terms)

    def penalty_at(self, phi: np.ndarray) -> tuple[np.ndarray, ...]:
        """The penalty's value, gradient and Hessian."""
        size, parts = min(self.rows.tiling.members, 64), []
        for start in range(0, len(self), size):
            index = padded(np.arange(start, min(start + size, len(self))), size)
            parts.append(penalty_sums(self.penalty, phi[index], *take(self.members.penalty, index)))
        return tuple(np.concatenate(part)[: len(self)] for part in zip(*parts))

    def sums(self, phi: np.ndarray, order: Order) -> Sums:
        """One pass at φ, (m, P), from NumPy to NumPy."""
        if not self.backend.is_resident:
            return self.resident_sums(phi, order)
        phi = self.backend.put(phi[padded(np.arange(len(self)), self.backend.length(len(self)))])
        return jax.tree.map(lambda leaf: np.array(leaf)[: len(self)], self.resident_sums(phi, order))

    def rough_values(self, candidates: list[np.ndarray]) -> np.ndarray:
        """(C, m): the objective at each φ, up to a constant, from one float32 pass."""
        values = self.total(_rough_values, candidates[0], np.stack(list(map(self.members.theta, candidates)), axis=1)).T
        return values if self.penalty is None else values - [self.penalty_at(phi)[0] for phi in candidates]

    def total(self, kernel: Kernel, phi: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
        """(m, F): add up `kernel(terms, *arrays)` over each member's tiles. `arrays` have leading axes of m or 1."""
        return self._total(kernel, (self.members.theta(phi), self.members.constants, *arrays), is_resident=False)

    def collect(self, kernel: Kernel, phi: np.ndarray, *arrays: np.ndarray, clusters: int | None = None) -> Any:
        """A kernel's (m, T, ...) results for whole sources: a tree of (m, n, ...), zero in rows that are not counted.

        With a number of `clusters`, the rows of each cluster are added up instead: (m, clusters, ...).
        """
        return self.rows.combined(lambda: self._own_collection(kernel, phi, arrays, clusters))

    def _own_collection(self, kernel: Kernel, phi: np.ndarray, arrays: tuple, clusters: int | None) -> Any:
        blocks, structure = self._blocks(), None
        totals: list[np.ndarray] = []
        length = int(self.rows.lengths[self.source].max()) if clusters is None else clusters
        per_member = (self.members.theta(phi), self.members.constants, *arrays)
        for number, block, slab, result in self._launch(kernel, per_member, blocks):
            entry, owner, real = blocks[block]
            tile = gather(slab._replace(columns=(), designs=(), weight=None), entry)
            leaves, structure = jax.tree.flatten(result)
            totals = totals or [np.zeros((len(self), length, *leaf.shape[2:]), leaf.dtype) for leaf in leaves]
            position = self.rows.positions(number, entry) if clusters is None else tile.cluster
            position, count, *leaves = (np.asarray(one)[:real] for one in (position, tile.count, *leaves))
            deposit(totals, leaves, owner[:real], position, count > 0, is_summed=clusters is not None)
        return jax.tree.unflatten(structure, totals)
