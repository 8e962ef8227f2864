"""Refits under a restriction, as batches: the null models of tests, and the points of profiles.

Coordinates of β are held. Any other function g is drawn to its value by the penalty ½‖W g − τ‖².
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.passes.tiling import Tiling
from jaxlik.engine.solve.driver import Status
from jaxlik.engine.trace.program import Array, Program
from jaxlik.fitting.batch import Batch, Effort, Penalty
from jaxlik.fitting.maxima import Maxima
from jaxlik.fitting.results.quantities import Quantities
from jaxlik.fitting.solve import solve
from jaxlik.inference.intervals import crossings
from jaxlik.inference.meat import whitener

_STIFFNESS = 100.0  # the penalty's curvature over the likelihood's. More would slow Newton's method on a curved valley
_MOST_ROUNDS = 25
_RETURN = 10.0  # about how far a coordinate has run, on its log scale, beyond where the likelihood levels off


class _Spring(NamedTuple):
    program: Program

    def __call__(self, beta: Array, weights: Array, anchor: Array, *constants: Array) -> Array:
        return ((weights @ self.program(beta, *constants)[0].ravel() - anchor) ** 2).sum() / 2


def copies_of(batch: Batch, owner: np.ndarray, start: np.ndarray) -> Batch:
    """Members `owner` of a batch that is already solved, each to be solved again from its owner's `start`."""
    batch = replace(batch, start=start, effort=Effort(seed=batch.effort.seed), checks_leverage=False, pinned=None)
    return batch.take(owner)


@dataclass(frozen=True, eq=False)
class Refits:
    """Refit i restricts the quantities `chosen[i]` in member `owner[i]`. Coordinates at an edge stay there."""

    maxima: Maxima
    quantities: Quantities
    owner: np.ndarray  # (M,)
    chosen: np.ndarray  # (M, s) positions among the quantities
    values: np.ndarray  # (M, s) at the maximum
    slopes: np.ndarray  # (M, s, P) in z; 0 for a restriction that is void

    @classmethod
    def of_each(cls, maxima: Maxima, quantities: Quantities, owner: np.ndarray, which: np.ndarray) -> "Refits":
        """One quantity for each refit."""
        values, slopes = quantities.at(maxima)
        return cls(maxima, quantities, owner, which[:, None], values[owner, which, None], slopes[owner, which, None])

    @cached_property
    def white(self) -> np.ndarray:
        """(M, s, s): from changes in the values to model-based standard errors."""
        return whitener(self.slopes @ linalg.transpose(self.slopes))[0]

    @cached_property
    def _batch(self) -> Batch:
        maxima = self.maxima
        batch, own = copies_of(maxima.batch, self.owner, maxima.beta), maxima.problem.rows.tiling
        # A tile of the fit's own shape needs no compiling, and later rounds keep the first one's shape.
        tiling: Tiling = own if len(batch) <= 48 * own.members and not batch.is_large else batch.tiling
        return replace(batch, pinned=tiling)

    def guess(self, index: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The restricted maxima of the quadratic approximation."""
        white, owner = self.white[index], self.owner[index]
        shift = linalg.apply(white, targets - self.values[index])
        step = linalg.apply(linalg.transpose(white @ self.slopes[index]), shift)
        return self.maxima.beta[owner] + linalg.apply(self.maxima.root_beta[owner], step)

    def _solve(
        self, index: np.ndarray, start: np.ndarray, is_held: np.ndarray, **more: Penalty
    ) -> tuple[np.ndarray, np.ndarray]:
        batch = replace(self._batch.take(index), start=start, **more)  # type: ignore[arg-type]
        is_held = is_held | self.maxima.maximum.at_edge[self.owner[index]]
        if is_held.any():
            batch = replace(batch, keep=~is_held if batch.keep is None else batch.keep & ~is_held)
        outcome = solve(batch, keep=False).outcome
        # A refit that diverges still has its supremum, if that is finite.
        return outcome.beta.copy(), np.where(outcome.status <= Status.DIVERGED, outcome.loglik, np.nan)

    def _held(self, index: np.ndarray, targets: np.ndarray, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        assert self.quantities.positions is not None
        is_held, start, is_real = np.zeros(start.shape, bool), start.copy(), self.slopes[index].any(axis=2)
        where = np.nonzero(is_real)[0], self.quantities.positions[self.chosen[index][is_real]]
        is_held[where], start[where] = True, targets[is_real]
        return self._solve(index, start, is_held)

    def _drawn(
        self, index: np.ndarray, weights: np.ndarray, anchor: np.ndarray, start: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """β, the log-likelihood and the chosen values, under a penalty with (M, s, s) `weights` on those values."""
        quantities, chosen = self.quantities, self.chosen[index]
        assert quantities.program is not None
        spread = weights @ (chosen[:, :, None] == np.arange(len(quantities)))
        spring: Any = _Spring(quantities.program)
        penalty = Penalty(spring, (spread, anchor, *quantities.constants))
        beta, loglik = self._solve(index, start, np.zeros(start.shape, bool), penalty=penalty)
        return beta, loglik, np.take_along_axis(quantities.values(beta), chosen, axis=1)

    def near(self, index: np.ndarray, targets: np.ndarray, start: np.ndarray) -> tuple[np.ndarray, ...]:
        """β, the log-likelihood and the values reached. Each is an exact restricted maximum, near `targets`."""
        if self.quantities.program is None:
            return *self._held(index, targets, start), targets
        weights = self.white[index] * _STIFFNESS**0.5
        beyond = targets + (targets - self.values[index]) / _STIFFNESS  # exact for a quadratic
        return self._drawn(index, weights, linalg.apply(weights, beyond), start)

    def at(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """β and the log-likelihood, or NaN, where the chosen values equal `targets`: the method of multipliers."""
        index = np.arange(len(self.owner))
        beta = self.guess(index, targets)
        if self.quantities.program is None:
            return self._held(index, targets, beta)
        goal, loglik = linalg.apply(self.white, targets), np.full(len(index), np.nan)
        force, stiffness = goal - linalg.apply(self.white, self.values), np.full((len(index), 1), _STIFFNESS)
        last = np.full(len(index), np.inf)
        for _ in range(_MOST_ROUNDS):
            white, root = self.white[index], np.sqrt(stiffness[index])
            anchor = root * goal[index] + force[index] / root
            beta[index], height, reached = self._drawn(index, white * root[:, :, None], anchor, beta[index])
            gap = goal[index] - linalg.apply(white, reached)
            force[index] += stiffness[index] * gap
            size = np.abs(gap).max(axis=1)
            # The multiplier is the profile's slope, so it closes the last of the gap.
            loglik[index] = np.where(size < 1e-5, height - (force[index] * gap).sum(axis=1), np.nan)
            stiffness[index] = np.minimum(stiffness[index] * np.where(size > last[index] / 8, 10, 1)[:, None], 1e5)
            last[index], index = size, index[(size >= 1e-5) & np.isfinite(height)]
            if not len(index):
                break
        return beta, loglik


def profile_ends(maxima: Maxima, quantities: Quantities, margins: np.ndarray) -> np.ndarray:
    """(m, r, 2) working values, at which the log-likelihood has fallen as a quadratic would at ± `margins`, (m, r)."""
    values = quantities.at(maxima)[0]
    ends = values[:, :, None] + margins[:, :, None] * np.array([-1.0, 1.0])
    owner, which, side = np.nonzero(np.repeat(margins[:, :, None] > 0, 2, axis=2))
    if not len(owner):
        return ends
    refits, margin = Refits.of_each(maxima, quantities, owner, which), margins[owner, which] * (2 * side - 1)
    centre, peak, top = refits.values[:, 0], maxima.beta[owner], maxima.maximum.value[owner]
    # How far β and the quantity had moved for each margin asked of them, at the last point that was solved.
    stride, gain = refits.guess(np.arange(len(owner)), (centre + margin)[:, None]) - peak, margin.copy()

    def height(index: np.ndarray, x: np.ndarray) -> np.ndarray:
        targets, start = centre[index] + x * margin[index], peak[index] + x[:, None] * stride[index]
        beta, loglik, reached = refits.near(index, targets[:, None], start)
        solved = np.flatnonzero(np.isfinite(loglik))
        stride[index[solved]] = ((beta - peak[index]) / x[:, None])[solved]
        gain[index[solved]] = ((reached[:, 0] - centre[index]) / x)[solved]
        return np.sqrt(np.maximum(2 * (top[index] - loglik), 0.0)) / np.abs(margin * refits.white[:, 0, 0])[index]

    ends[owner, which, side] = centre + crossings(height, len(owner)) * gain
    return ends


def _has_run_off(maxima: Maxima) -> np.ndarray:
    return maxima.is_ranked[:, None] & maxima.coordinates.is_free & ~maxima.has_error


def held_at(maxima: Maxima, owner: np.ndarray, is_held: np.ndarray, values: np.ndarray) -> np.ndarray:
    """(M,): the highest log-likelihood of members `owner` with some coordinates of β held at these (M, P) values.

    Any others that had run off start from 0, since from the edge they would feel no pull back.
    """
    batch = copies_of(maxima.batch, owner, maxima.beta)
    keep = ~is_held if batch.keep is None else batch.keep & ~is_held
    start = np.where(is_held, values, np.where(_has_run_off(maxima)[owner], 0.0, maxima.beta[owner]))
    outcome = solve(replace(batch, start=start, keep=keep), keep=False).outcome
    return np.where(outcome.status <= Status.DIVERGED, outcome.loglik, np.nan)


def one_sided_ends(maxima: Maxima, positions: np.ndarray, fall: float) -> np.ndarray:
    """(m, r, 2) working values for those coordinates that have run off, and NaN for the others.

    The finite end is where twice the log-likelihood has fallen by this much.
    """
    has_run_off = _has_run_off(maxima)[:, positions]
    ends, (owner, which) = np.full((*has_run_off.shape, 2), np.nan), np.nonzero(has_run_off)
    edge, is_held = maxima.beta[owner, positions[which]], np.arange(maxima.size) == positions[which, None]

    def end(side: float) -> np.ndarray:
        def height(index: np.ndarray, x: np.ndarray) -> np.ndarray:
            values = edge[index] + side * (_RETURN + np.log(x))
            loglik = held_at(maxima, owner[index], is_held[index], values[:, None])
            return np.sqrt(np.maximum(2 * (maxima.maximum.value[owner[index]] - loglik), 0.0) / fall)

        return edge + side * (_RETURN + np.log(crossings(height, len(owner))))

    if len(owner):
        ends[owner, which] = np.stack([end(-1.0), end(1.0)], axis=1)
    return ends
