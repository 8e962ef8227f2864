"""Newton steps and the trace from Hessian-vector products, for models too large for a matrix."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import jax
import numpy as np

from jaxlik.engine.arrays import Array, choose
from jaxlik.engine.passes.likelihood import Sums
from jaxlik.engine.passes.sums import Order
from jaxlik.engine.runtime.progress import tick
from jaxlik.engine.solve.descent import Loss, Whole, of_loss, value_and_gradient
from jaxlik.engine.solve.steps import Point, State, Tier
from jaxlik.engine.solve.sweeps import Objective

_MOST_PRODUCTS = 3000  # for one solve
_LEAST_CURVATURE = 1e-10
_WIDTH = 16  # products that are computed together


@of_loss()
def _hessian_times(loss: Loss, phi: Array, whole: Whole, vectors: Array) -> Array:
    return jax.vmap(lambda v: jax.jvp(lambda phi: jax.grad(loss)(phi, whole), (phi,), (v,))[1])(vectors)


@of_loss()
def _penalty_times(loss: Loss, phi: Array, whole: Whole, vector: Array) -> Array:
    return jax.jvp(lambda phi: jax.grad(loss.penalty_at)(phi, whole), (phi,), (vector,))[1]


@of_loss()
def _scores_times(loss: Loss, phi: Array, whole: Whole, vectors: Array) -> Array:
    return jax.vmap(lambda v: jax.jvp(lambda phi: loss.rows(phi, whole), (phi,), (v,))[1])(vectors)


@of_loss()
def _times_scores(loss: Loss, phi: Array, whole: Whole, factors: Array) -> Array:
    return jax.vmap(jax.vjp(lambda phi: loss.rows(phi, whole), phi)[1])(factors)[0]


@dataclass(frozen=True, eq=False)
class Curvature:
    """The information H and the rows' scores at one point, as linear maps."""

    loss: Loss
    whole: Whole
    phi: np.ndarray

    def _apply(self, function: Callable[..., Array], vectors: np.ndarray) -> np.ndarray:
        width = 1 if len(vectors) == 1 else _WIDTH
        padded = np.resize(vectors, (-(-len(vectors) // width) * width, vectors.shape[1]))
        parts = [function(self.loss, self.phi, self.whole, part) for part in padded.reshape(-1, width, padded.shape[1])]
        return np.concatenate(parts)[: len(vectors)]

    @cached_property
    def count(self) -> np.ndarray:
        return np.asarray(self.whole.tile.count[0])

    def scores_times(self, vectors: np.ndarray) -> np.ndarray:
        """(k, P) to (k, n): each row's centred score times each vector."""
        products = self._apply(_scores_times, vectors)
        return (products - (products @ self.count / self.count.sum())[:, None]) * (self.count > 0)

    def times_scores(self, factors: np.ndarray) -> np.ndarray:
        """(k, n) to (k, P): the transpose of `scores_times`."""
        factors = factors * (self.count > 0)
        return self._apply(_times_scores, factors - factors.sum(axis=1, keepdims=True) * self.count / self.count.sum())

    @cached_property
    def scale(self) -> np.ndarray:
        """(P,): about the diagonal of H, from the scores and the penalty."""
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (_WIDTH, max(len(self.count), len(self.phi))))
        scale = (self.times_scores(signs[:, : len(self.count)] * np.sqrt(self.count)) ** 2).mean(axis=0)
        scale += np.abs(_penalty_times(self.loss, self.phi, self.whole, signs[0, : len(self.phi)]))
        # Where every row has the same score, only H itself shows a size.
        scale = np.maximum(scale, 1e-6 * np.abs(self._apply(_hessian_times, signs[:1, : len(self.phi)])[0]))
        return np.where(scale > 0, scale, 1.0)

    def solve(self, right: np.ndarray, tolerance: float, damping: float = 0.0) -> tuple[np.ndarray, ...]:
        """(H + λD)⁻¹ times each row of `right` by conjugate gradients, and whether that was definite and solved.

        Last comes the direction in which each search ended.
        """
        solution, residual = np.zeros_like(right), right.copy()
        direction = residual / self.scale
        size = (residual * direction).sum(axis=1)
        goal, is_definite = tolerance**2 * size, np.isfinite(size)
        for _ in range(_MOST_PRODUCTS):
            going = np.flatnonzero(is_definite & (size > goal))
            if not len(going):
                break
            along = direction[going]
            product = self._apply(_hessian_times, along) + damping * self.scale * along
            curvature = (along * product).sum(axis=1)
            is_definite[going] = curvature > _LEAST_CURVATURE * (along * along * self.scale).sum(axis=1)
            step = np.where(is_definite[going], size[going] / curvature, 0.0)[:, None]
            solution[going] += step * along
            residual[going] -= step * product
            scaled = residual[going] / self.scale
            before, size[going] = size[going], (residual[going] * scaled).sum(axis=1)
            direction[going] = choose(is_definite[going], scaled + (size[going] / before)[:, None] * along, along)
            tick()
        return solution, is_definite & (size <= goal), direction

    def along(self, step: np.ndarray) -> float:
        return self._apply(_hessian_times, step[None])[0] @ step

    def weak_direction(self) -> np.ndarray | None:
        """A random right side has a part in every direction, so it meets any that is flat or curves upwards."""
        probe = np.random.default_rng(0).normal(size=(1, len(self.phi))) * np.sqrt(self.scale) * self.whole.members.free
        _, is_definite, direction = self.solve(probe, 1e-5)
        return None if is_definite[0] else direction[0]


@dataclass(frozen=True, eq=False)
class MatrixFree(Objective):
    """One member, with Newton steps from conjugate gradients. Its `information` is a rough diagonal."""

    whole: Whole
    patience = 60

    @property
    def loss(self) -> Loss:
        return Loss(self.problem.likelihood, self.problem.penalty)

    def at(self, phi: np.ndarray) -> Curvature:
        members = self.whole.members._replace(free=self.problem.members.free)
        return Curvature(self.loss, self.whole._replace(members=members), phi)

    def blank(self, order: Order) -> Sums:
        size = len(self.saturates)
        return Sums(np.zeros(1), np.zeros((1, size)), np.zeros((1, size)), None, None)

    def assess(self, state: State, order: Order, due: Array | None) -> tuple[Point, tuple]:
        at, old = self.at(state.trial[0]), state.point
        value, gradient = (-np.asarray(one)[None] for one in value_and_gradient(at.loss, at.phi, at.whole))
        newton = at.solve(gradient, 1e-4 if 0 < old.decrement < 1e-3 else 1e-2)[0]
        decrement = (gradient * newton).sum(axis=1) if newton.any() or not gradient.any() else np.full(1, np.inf)
        # The verdicts ask how much curvature a step has lost. What it lost along itself stands in for log det H.
        step, level = at.phi - old.position[0], np.nan_to_num(old.log_determinant)
        if step.any():
            level = level + np.nan_to_num(np.log(at.along(step) / replace(at, phi=old.position[0]).along(step)), nan=1)
        return Point(state.trial, value, gradient, at.scale[None], newton, decrement, level), (None, None)

    def damped_step(self, tier: Tier, saturates: Array, current: tuple, _: Array, *point: Array) -> tuple:  # type: ignore[override]
        at, damping = self.at(point[0][0]), np.where(current[1] > 0, current[1], 0.1)
        while not (found := at.solve(point[1], 1e-2, damping[0]))[1][0] and damping < 1e12:
            damping = 4 * damping
        return found[0], damping


def trace(at: Curvature, factors: np.ndarray) -> tuple[float, float]:
    """Hutchinson's estimate of tr(H⁻¹M) and its standard error, if M is the covariance of `times_scores(factors)`."""
    probes = at.times_scores(factors)
    solution, is_solved, _ = at.solve(probes, 1e-3)
    draws = np.where(is_solved, (probes * solution).sum(axis=1), np.nan)
    return float(draws.mean()), float(draws.std(ddof=1) / np.sqrt(len(draws)))
