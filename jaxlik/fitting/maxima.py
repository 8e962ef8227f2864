"""Some members at their maxima, from which all that is reported about them follows.

Besides β, θ and φ there are *standard* coordinates z, with φ = root · z, in which the information is the identity. A
covariance is then A Z Aᵀ, with A = `spread` and Z a meat in z, and tr(J⁻¹K) is the trace of Z.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.linalg import Array
from jaxlik.engine.passes.derivatives import Terms
from jaxlik.engine.passes.problem import Problem
from jaxlik.engine.runtime.backend import take
from jaxlik.engine.solve.driver import Maximum, Status, members_of
from jaxlik.fitting.batch import Batch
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


@dataclass(frozen=True, eq=False)
class Maxima:
    batch: Batch
    index: np.ndarray  # where the members stand in the batch that was solved
    problem: Problem
    coordinates: Coordinates
    maximum: Maximum
    sizes: np.ndarray  # (m,) n

    def __len__(self) -> int:
        return len(self.index)

    def take(self, index: np.ndarray) -> "Maxima":
        parts = (
            self.problem.take(index),
            take(self.coordinates, index),
            members_of(self.maximum, index),
            self.sizes[index],
        )
        return Maxima(self.batch.take(index), self.index[index], *parts)

    def pieces(self, numbers: float) -> Iterator[tuple[np.ndarray, "Maxima"]]:
        """The members a few at a time, with their positions here, if each needs an array of this many numbers."""
        size = max(int(self.batch.backend.chunk_elements // max(numbers, 1)), 1)
        for start in range(0, len(self), size):
            index = np.arange(start, min(start + size, len(self)))
            yield index, self if len(index) == len(self) else self.take(index)

    @property
    def phi(self) -> np.ndarray:
        return self.maximum.position

    @cached_property
    def beta(self) -> np.ndarray:
        return self.coordinates.beta(self.phi)

    @cached_property
    def is_ranked(self) -> np.ndarray:
        """(m,): whether there is a verified maximum, perhaps on a boundary."""
        return self.maximum.status <= Status.BOUNDARY

    @cached_property
    def is_moving(self) -> np.ndarray:
        """(m, P): the coordinates that have a standard error."""
        return np.asfortranarray(self.coordinates.is_free & ~self.maximum.at_edge & self.is_ranked[:, None])

    @cached_property
    def root(self) -> np.ndarray:
        """(m, P, P): z to φ. It is zero in the coordinates that are not moving."""
        if self.is_moving.all():
            return linalg.inverse_root(self.maximum.information) if self.phi.shape[1] else self.maximum.information
        both = linalg.outer(self.is_moving, self.is_moving)
        return linalg.inverse_root(np.where(both, self.maximum.information, np.eye(both.shape[1]))) * both

    @cached_property
    def root_theta(self) -> np.ndarray:
        """z to θ, the coordinates in which kernels work."""
        return linalg.product(self.problem.members.basis, self.root)

    @cached_property
    def root_beta(self) -> np.ndarray:
        """z to β."""
        return linalg.product(self.coordinates.forward, self.root)

    @cached_property
    def spread(self) -> np.ndarray:
        """z to the reported coordinates. A row is NaN if its coordinate has no standard error."""
        spread = self.batch.layout.to_reported(self.beta, self.root_beta)
        return spread if self.is_moving.all() else np.where(self.is_moving[:, :, None], spread, np.nan)

    @cached_property
    def dual(self) -> np.ndarray:
        """Derivatives in z to derivatives in the reported coordinates: the inverse of `spread`, transposed."""
        information = np.where(linalg.outer(self.is_moving, self.is_moving), self.maximum.information, 0.0)
        backward = None if self.coordinates.backward is None else linalg.transpose(self.coordinates.backward)
        dual = self.batch.layout.slopes_to_reported(self.beta, linalg.product(backward, information @ self.root))
        return np.where(self.is_moving[:, :, None], dual, np.nan)

    @cached_property
    def penalty(self) -> tuple[np.ndarray, np.ndarray]:
        """The penalty's value, and the mean score of a row in z, which only a penalty keeps from being 0."""
        if self.problem.penalty is None:
            return np.zeros(len(self)), np.zeros((len(self), self.phi.shape[1]))
        value, gradient, _ = self.problem.penalty_at(self.phi)
        return value, linalg.apply(linalg.transpose(self.root), gradient) / self.sizes[:, None]

    @property
    def clusters(self) -> int:
        """How many cluster codes the members can have."""
        dataset: Any = self.batch.dataset
        if not dataset.is_grouped:
            return len(dataset.cluster_labels.levels)
        return max(int(np.max(slab.cluster)) for slab in self.problem.rows.slabs) + 1  # type: ignore[arg-type]

    @property
    def longest(self) -> int:
        return int(self.batch.lengths.max())

    def scores(self, *, by_cluster: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The weighted scores in z, (m, n or G, P), of one copy of each row or of each cluster; and their counts."""
        kernel, clusters = (_summed_scores, self.clusters) if by_cluster else (_weighted_scores, None)
        scores, count = self.problem.collect(kernel, self.phi, clusters=clusters)
        scores = scores @ self.root_theta
        if self.problem.penalty is not None:
            scores -= (count if by_cluster else count > 0)[:, :, None] * self.penalty[1][:, None]
        return scores, count

    @cached_property
    def row_meat(self) -> np.ndarray:
        """Σ u uᵀ in z."""
        usable = self.maximum.meat if self.is_ranked.all() else np.nan_to_num(self.maximum.meat)
        standard = linalg.congruence(linalg.transpose(self.root), usable)
        if self.problem.penalty is None:
            return standard
        return standard - linalg.outer(self.penalty[1], self.penalty[1]) * self.sizes[:, None, None]

    @cached_property
    def default_meat(self) -> tuple[np.ndarray, np.ndarray]:
        """The meat in z by rows, by clusters or with lags, as the data ask; and the number of clusters, or NaN."""
        dataset, size = self.batch.dataset, self.phi.shape[1]
        groups = np.full(len(self), np.nan)
        if dataset.cluster is None and dataset.lags is None:
            return self.row_meat, groups
        result = np.empty((len(self), size, size))
        for index, piece in self.pieces((self.longest if dataset.cluster is None else self.clusters) * (size + 1)):
            scores, count = piece.scores(by_cluster=dataset.cluster is not None)
            if dataset.lags is None:
                groups[index] = (count > 0).sum(axis=1)
                result[index] = meat.clustered(scores, groups[index])
            else:
                if (np.diff(count, axis=1) > 0).any():  # close the gaps that missing rows leave
                    scores = np.take_along_axis(scores, np.argsort(count == 0, axis=1, kind="stable")[..., None], 1)
                result[index] = meat.newey_west(scores, dataset.lags)
        return result, groups

    @cached_property
    def covariance_theta(self) -> np.ndarray:
        """H⁻¹ in θ."""
        return linalg.product(self.root_theta, linalg.transpose(self.root_theta))

    def may_be_leveraged(self) -> np.ndarray:
        """(m,): False where a cheap bound shows that no row or cluster has high leverage."""
        if not self.is_moving.any():
            return np.zeros(len(self), bool)
        if self.batch.dataset.cluster is not None:
            bound = np.empty(len(self))
            for index, piece in self.pieces(self.clusters):
                arguments = leverage.cluster_bounds, piece.phi, piece.covariance_theta
                bound[index] = piece.problem.collect(*arguments, clusters=piece.clusters).max(axis=1)
        elif self.maximum.peak is None:
            return self.is_ranked
        else:
            bound = leverage.leverage_bound(self.problem.likelihood, self.maximum.peak, self.covariance_theta)
        return self.is_ranked & ~(bound <= leverage.HIGH_LEVERAGE)

    def cluster_information(self) -> np.ndarray:
        """(m, G, P, P): each cluster's information in z."""
        information = self.problem.collect(_summed_information, self.phi, clusters=self.clusters)
        return linalg.transpose(self.root_theta)[:, None] @ information @ self.root_theta[:, None]

    def leave_one_out(self) -> tuple[np.ndarray, np.ndarray]:
        """Whether any row or cluster has high leverage, and what one-step leave-one-out adds to −2 loglik."""
        dataset, size = self.batch.dataset, self.phi.shape[1]
        totals: Any = np.zeros((len(self), 2))
        if size and dataset.cluster is None:
            totals = self.problem.total(leverage.row_totals, self.phi, self.covariance_theta)
        elif size:
            for index, piece in self.pieces(self.clusters * size**2):
                information, scores = piece.cluster_information(), piece.scores(by_cluster=True)[0]
                units = leverage.Units.of(information.reshape(-1, size, size), scores.reshape(-1, size))
                shares, charges = units.leverage_and_charge()
                both = np.stack([shares > leverage.HIGH_LEVERAGE, charges], axis=1)
                totals[index] = both.reshape(len(index), -1, 2).sum(axis=1)
        charge = totals[:, 1] + 2 * self.maximum.at_edge.sum(axis=1)
        if dataset.lags is not None:
            # Leaving out one row cannot see serial dependence, so TIC's charge for that is added.
            charge += 2 * linalg.diagonal(self.default_meat[0] - self.row_meat).sum(axis=1)
        return self.is_ranked & (totals[:, 0] > 0), np.where(self.is_ranked, charge, np.nan)

    def without_progress(self) -> "Maxima":
        return replace(self, problem=replace(self.problem, on_pass=lambda: None))
