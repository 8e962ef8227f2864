"""Some members at their maxima, from which all that is reported about them follows.

Besides β, θ and φ there are *standard* coordinates z, with φ = root · z, in which the information is the identity. A
covariance is then A Z Aᵀ, with A = `spread` and Z a meat in z, and tr(J⁻¹K) is the trace of Z.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.arrays import Array, choose, members_of, namespace, record, take, zeros
from jaxlik.engine.passes.derivatives import Terms
from jaxlik.engine.passes.problem import Problem
from jaxlik.engine.runtime.backend import HOST_ELEMENTS
from jaxlik.engine.solve.driver import Maximum, Status
from jaxlik.fitting.batch import Batch
from jaxlik.fitting.layout import Links
from jaxlik.fitting.objective import Coordinates
from jaxlik.inference import leverage, meat


def _weighted_scores(terms: Terms) -> tuple[Array, Array]:
    weight = 1.0 if terms.tile.weight is None else terms.tile.weight[..., None]
    return terms.scores() * weight, jnp.broadcast_to(terms.tile.count, terms.shape)


def _summed_scores(terms: Terms) -> tuple[Array, Array]:
    scores, count = _weighted_scores(terms)
    return scores * count[..., None], count


def _summed_information(terms: Terms) -> Array:
    return terms.information() * terms.tile.mass[..., None, None]


def _summed_values(terms: Terms) -> Array:
    return terms.plain_value() * terms.tile.mass


def _of_some(function: Callable[["Maxima"], Any], maxima: "Maxima", index: Array) -> Any:
    return function(maxima.take(index))


def _without_rows(maxima: "Maxima") -> "Maxima":
    return replace(maxima, problem=replace(maxima.problem, rows=None))  # type: ignore[arg-type]


@record(static="links lags", host="batch index")
class Maxima:
    """After a solve on a device, its arrays are there, and may be padded: use `fetch`, or take it `on_host`."""

    problem: Problem
    coordinates: Coordinates
    maximum: Maximum
    sizes: Array  # (m,) n
    links: Links
    lags: int | None
    batch: Batch = None  # type: ignore[assignment]
    index: Any = None  # where the members stand in the batch that was solved

    @classmethod
    def of(cls, batch: Batch, index: np.ndarray, *parts: Any) -> "Maxima":
        return cls(*parts, batch.layout.links, batch.dataset.lags, batch, index)  # type: ignore[call-arg]

    def __len__(self) -> int:
        return len(self.problem)

    def take(self, index: Array) -> "Maxima":
        parts = self.problem.take(index), take(self.coordinates, index), *members_of((self.maximum, self.sizes), index)
        host = () if self.batch is None else (self.batch.take(index), self.index[index])
        return Maxima(*parts, self.links, self.lags, *host)  # type: ignore[call-arg]

    @property
    def for_program(self) -> "Maxima":
        """Without n, unless there is a penalty, since the solve's own programs have no other need of it."""
        return self if self.problem.penalty or not self.problem.backend.is_resident else replace(self, sizes=None)

    def fetch(self, function: Callable[["Maxima"], Any], index: np.ndarray, *, needs_n: bool = False) -> Any:
        """A function of some members, computed where the rows are."""
        backend = self.problem.backend
        if not backend.is_resident:
            return function(self if len(index) == len(self) else self.take(index))
        found = backend.fetch(
            _of_some, function, self if needs_n else self.for_program, backend.padded(index), static=1
        )
        return jax.tree.map(lambda one: one[: len(index)].copy(), found)

    def on_host(self, index: np.ndarray | None = None) -> "Maxima":
        """All or some of the members, in NumPy. The rows stay where they are."""
        if namespace(self.phi) is np:
            return self if index is None else self.take(index)
        index, batch = (np.arange(len(self.index)), self.batch) if index is None else (index, self.batch.take(index))
        found = self.fetch(_without_rows, index)
        problem = replace(found.problem, rows=self.problem.rows)
        return replace(found, problem=problem, sizes=self.sizes[index], batch=batch, index=self.index[index])

    def pieces(self, numbers: float, most: int = HOST_ELEMENTS) -> Iterator[tuple[np.ndarray, "Maxima"]]:
        """The members a few at a time, with their positions here, if each needs an array of this many numbers."""
        size = max(int(most // max(numbers, 1)), 1)
        for start in range(0, len(self), size):
            index = np.arange(start, min(start + size, len(self)))
            yield index, self if len(index) == len(self) else self.take(index)

    def by_pieces(self, numbers: float, function: Callable[["Maxima"], Any]) -> Any:
        """A function of all the members. A program's were chosen so that they fit together."""
        if namespace(self.phi) is jnp:
            return function(self)
        return jax.tree.map(lambda *parts: np.concatenate(parts), *(function(x) for _, x in self.pieces(numbers)))

    @property
    def size(self) -> int:
        return self.phi.shape[1]

    @property
    def phi(self) -> Array:
        return self.maximum.position

    @cached_property
    def beta(self) -> Array:
        return self.coordinates.beta(self.phi)

    @cached_property
    def is_ranked(self) -> Array:
        """(m,): whether there is a verified maximum, perhaps on a boundary; or a limit."""
        return (self.maximum.status <= Status.BOUNDARY) | (self.limits > 0)

    @cached_property
    def limits(self) -> Array:
        return zeros(self.phi, dtype=np.int32) if self.maximum.limits is None else self.maximum.limits

    @cached_property
    def edges(self) -> Array:
        """(m,): the directions that have run off. Each costs 1 in every criterion."""
        return self.maximum.at_edge.sum(axis=1) + self.limits

    @cached_property
    def has_error(self) -> Array:
        """(m, P): the coordinates of β that have a standard error."""
        return self.is_moving if self.maximum.is_lost is None else self.is_moving & ~self.maximum.is_lost

    @cached_property
    def is_moving(self) -> Array:
        """(m, P): the coordinates that are free, and not at an edge."""
        is_moving = self.coordinates.is_free & ~self.maximum.at_edge & self.is_ranked[:, None]
        return np.asfortranarray(is_moving) if namespace(is_moving) is np else is_moving

    @cached_property
    def _all_move(self) -> bool:
        """Whether that is known."""
        return not self.size or (namespace(self.phi) is np and self.has_error.all())

    @cached_property
    def root(self) -> Array:
        """(m, P, P): z to φ. It is zero in the coordinates that are not moving."""
        if self._all_move:
            return linalg.inverse_root(self.maximum.information) if self.size else self.maximum.information
        both = linalg.outer(self.is_moving, self.is_moving)
        return linalg.inverse_root(namespace(both).where(both, self.maximum.information, np.eye(both.shape[1]))) * both

    @cached_property
    def root_theta(self) -> Array:
        """z to θ, the coordinates in which kernels work."""
        return linalg.product(self.problem.members.basis, self.root)

    @cached_property
    def root_beta(self) -> Array:
        """z to β."""
        return linalg.product(self.coordinates.forward, self.root)

    @cached_property
    def spread(self) -> Array:
        """z to the reported coordinates. A row is NaN if its coordinate has no standard error."""
        spread = self.links.to_reported(self.beta, self.root_beta)
        return spread if self._all_move else namespace(spread).where(self.has_error[:, :, None], spread, np.nan)

    @cached_property
    def dual(self) -> Array:
        """Derivatives in z to derivatives in the reported coordinates: the inverse of `spread`, transposed."""
        information = np.where(linalg.outer(self.is_moving, self.is_moving), self.maximum.information, 0.0)
        backward = None if self.coordinates.backward is None else linalg.transpose(self.coordinates.backward)
        dual = self.links.slopes_to_reported(self.beta, linalg.product(backward, information @ self.root))
        return np.where(self.has_error[:, :, None], dual, np.nan)

    @cached_property
    def penalty(self) -> tuple[Array, Array]:
        """The penalty's value, and the mean score of a row in z, which only a penalty keeps from being 0."""
        if self.problem.penalty is None:
            return zeros(self.phi), zeros(self.phi, self.size)
        value, gradient, _ = self.problem.penalty_at(self.phi)
        return value, linalg.apply(linalg.transpose(self.root), gradient) / self.sizes[:, None]

    @property
    def clusters(self) -> int:
        """How many cluster codes the members can have; 0 without clusters."""
        return self.problem.rows.clusters

    @property
    def longest(self) -> int:
        return int(self.batch.lengths.max())

    def scores(self, *, by_cluster: bool = False) -> tuple[Array, Array]:
        """The weighted scores in z, (m, n or G, P), of one copy of each row or of each cluster; and their counts."""
        kernel = _summed_scores if by_cluster else _weighted_scores
        scores, count = self.problem.collect(kernel, self.phi, by_cluster=by_cluster)
        scores = scores @ self.root_theta
        if self.problem.penalty is not None:
            scores -= (count if by_cluster else count > 0)[:, :, None] * self.penalty[1][:, None]
        return scores, count

    @cached_property
    def row_meat(self) -> Array:
        """Σ u uᵀ in z."""
        usable = (
            self.maximum.meat
            if self._all_move
            else choose(self.is_ranked, self.maximum.meat, zeros(self.phi, self.size, self.size))
        )
        return self.centred(linalg.congruence(linalg.transpose(self.root), usable))

    def centred(self, standard: Array) -> Array:
        """A meat in z, about the mean score."""
        if self.problem.penalty is None:
            return standard
        return standard - linalg.outer(self.penalty[1], self.penalty[1]) * self.sizes[:, None, None]

    @cached_property
    def default_meat(self) -> tuple[Array, Array]:
        """The meat in z by rows, by clusters or with lags, as the data ask; and the number of clusters, or None."""

        def summed(piece: Maxima) -> tuple[Array, Array]:
            scores, count = piece.scores(by_cluster=self.clusters > 0)
            groups = (count > 0).sum(axis=1) * 1.0 if self.clusters else None
            parts = (
                meat.cluster_parts(scores, groups)
                if self.clusters
                else meat.independent_parts(scores, count, None, self.lags)
            )
            return linalg.transpose(parts) @ parts, groups

        if not self.clusters and self.lags is None:
            return self.row_meat, None
        return self.by_pieces((self.clusters or self.problem.rows.capacity) * (self.size + 1), summed)

    @cached_property
    def covariance_theta(self) -> Array:
        """H⁻¹ in θ."""
        return linalg.product(self.root_theta, linalg.transpose(self.root_theta))

    def may_be_leveraged(self) -> Array:
        """(m,): False where a cheap bound shows that no row or cluster has high leverage."""
        if not self.size:
            return zeros(self.phi, dtype=bool)
        if self.clusters:
            bounds = lambda x: x.problem.collect(leverage.cluster_bounds, x.phi, x.covariance_theta, by_cluster=True)
            bound = self.by_pieces(self.clusters, lambda piece: bounds(piece).max(axis=1))
        elif self.maximum.peak is None:
            return self.is_ranked
        else:
            bound = leverage.leverage_bound(self.problem.likelihood, self.maximum.peak, self.covariance_theta)
        return self.is_ranked & ~(bound <= leverage.HIGH_LEVERAGE)

    def information_by_cluster(self) -> Array:
        """(m, G, P, P) in θ."""
        self.problem.backend.require_memory(32.0 * self.clusters * self.size**2, "The information of every cluster")
        return self.problem.collect(_summed_information, self.phi, by_cluster=True)

    def cluster_information(self) -> Array:
        """The same in z."""
        return linalg.transpose(self.root_theta)[:, None] @ self.information_by_cluster() @ self.root_theta[:, None]

    def cluster_units(self) -> tuple[leverage.Units, Array, Array]:
        """The clusters of all the members, end to end; and their (m, G, P) scores in z and (m, G) counts."""
        (scores, count), size = self.scores(by_cluster=True), self.size
        information = self.cluster_information().reshape(-1, size, size)
        return leverage.Units.of(information, scores.reshape(-1, size)), scores, count

    def unit_charges(self) -> tuple[Array, ...]:
        """As `leverage.row_charges`, for each row or cluster, (m, units)."""
        if not self.clusters:
            return self.problem.collect(leverage.row_charges, self.phi, self.covariance_theta)
        units, _, count = self.cluster_units()
        values = self.problem.collect(_summed_values, self.phi, by_cluster=True)
        return *(one.reshape(count.shape) for one in units.leverage_and_charge()), values, count > 0

    def leave_one_out(self) -> tuple[Array, Array]:
        """Whether any row or cluster has high leverage, and what one-step leave-one-out adds to −2 loglik."""
        xp, size, totals = namespace(self.phi), self.size, zeros(self.phi, 2)
        if size and not self.clusters:
            totals = self.problem.total(leverage.row_totals, self.phi, self.covariance_theta)
        elif size:
            shares, charges = self.cluster_units()[0].leverage_and_charge()
            totals = xp.stack([shares > leverage.HIGH_LEVERAGE, charges], axis=1).reshape(len(self), -1, 2).sum(axis=1)
        charge = totals[:, 1] + 2 * self.edges
        if self.lags is not None:
            # Leaving out one row cannot see serial dependence, so TIC's charge for that is added.
            charge += 2 * linalg.diagonal(self.default_meat[0] - self.row_meat).sum(axis=1)
        return self.is_ranked & (totals[:, 0] > 0), xp.where(self.is_ranked, charge, np.nan)
