"""Newton's method, the verdict and the trace from Hessian-vector products, for models too large for a matrix."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import jax
import numpy as np

from jaxlik.engine.linalg import Array
from jaxlik.engine.solve.descent import Loss, Whole, value_and_gradient
from jaxlik.engine.solve.driver import Status

_NEWTON_STEPS = 60
_MOST_PRODUCTS = 3000  # for one solve
_LEAST_CURVATURE = 1e-10
_WIDTH = 16  # products that are computed together


@partial(jax.jit, static_argnums=0)
def _hessian_times(loss: Loss, phi: Array, whole: Whole, vectors: Array) -> Array:
    return jax.vmap(lambda v: jax.jvp(lambda phi: jax.grad(loss)(phi, whole), (phi,), (v,))[1])(vectors)


@partial(jax.jit, static_argnums=0)
def _penalty_times(loss: Loss, phi: Array, whole: Whole, vector: Array) -> Array:
    return jax.jvp(lambda phi: jax.grad(loss.penalty_at)(phi, whole), (phi,), (vector,))[1]


@partial(jax.jit, static_argnums=0)
def _scores_times(loss: Loss, phi: Array, whole: Whole, vectors: Array) -> Array:
    return jax.vmap(lambda v: jax.jvp(lambda phi: loss.rows(phi, whole), (phi,), (v,))[1])(vectors)


@partial(jax.jit, static_argnums=0)
def _times_scores(loss: Loss, phi: Array, whole: Whole, factors: Array) -> Array:
    return jax.vmap(jax.vjp(lambda phi: loss.rows(phi, whole), phi)[1])(factors)[0]


@dataclass(frozen=True, eq=False)
class Curvature:
    """The information H and the rows' scores at one point, as linear maps."""

    loss: Loss
    whole: Whole
    phi: np.ndarray
    tick: Callable[[], None] = lambda: None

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
        return np.where(scale > 0, scale, 1.0)

    def solve(self, right: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
        """H⁻¹ times each row of `right` by conjugate gradients, and whether H was definite and the solve finished."""
        solution, residual = np.zeros_like(right), right.copy()
        direction = residual / self.scale
        size = (residual * direction).sum(axis=1)
        goal, is_definite = tolerance**2 * size, np.isfinite(size)
        for _ in range(_MOST_PRODUCTS):
            going = np.flatnonzero(is_definite & (size > goal))
            if not len(going):
                break
            along = direction[going]
            product = self._apply(_hessian_times, along)
            curvature = (along * product).sum(axis=1)
            is_definite[going] = curvature > _LEAST_CURVATURE * (along * along * self.scale).sum(axis=1)
            step = np.where(is_definite[going], size[going] / curvature, 0.0)[:, None]
            solution[going] += step * along
            residual[going] -= step * product
            scaled = residual[going] / self.scale
            before, size[going] = size[going], (residual[going] * scaled).sum(axis=1)
            direction[going] = scaled + (size[going] / before)[:, None] * along
            self.tick()
        return solution, is_definite & (size <= goal)


def polish(at: Curvature) -> tuple[Curvature, Status]:
    """Truncated Newton steps to a maximum, with the verdicts of the dense solver."""
    last, fading = np.inf, 0
    for _ in range(_NEWTON_STEPS):
        value, gradient = map(np.asarray, value_and_gradient(at.loss, at.phi, at.whole))
        if not np.isfinite(value + gradient.sum()):
            return at, Status.INVALID
        (step,), (is_solved,) = at.solve(-gradient[None], 1e-2 if last > 1e-3 else 1e-4)
        step = step if step.any() else -gradient / at.scale
        decrement, reach = -gradient @ step, np.abs(step / (1 + np.abs(at.phi))).max()
        # In a tail the decrement falls by e at each step while the steps stay long.
        fading = fading + 1 if last / 10 < decrement < 1e-6 and reach > 1e-3 else 0
        if fading >= 3:
            return at, Status.DIVERGED
        if decrement < 1e-10 and reach < 1e-3:
            # A random right side has a part in every direction, so it meets any that is flat or curves upwards.
            probe = np.random.default_rng(0).normal(size=(1, len(step))) * np.sqrt(at.scale)
            return at, Status.CONVERGED if is_solved and at.solve(probe, 1e-5)[1][0] else Status.SINGULAR
        slack, last = 1e-3 * (decrement < 1e-3), decrement
        trials = (at.phi + step / 2**halvings for halvings in range(30))
        better = next((x for x in trials if value_and_gradient(at.loss, x, at.whole)[0] < value + slack), None)
        if better is None:
            break
        at = replace(at, phi=better)
    return at, Status.STALLED


def trace(at: Curvature, factors: np.ndarray) -> tuple[float, float]:
    """Hutchinson's estimate of tr(H⁻¹M) and its standard error, if M is the covariance of `times_scores(factors)`."""
    probes = at.times_scores(factors)
    solution, is_solved = at.solve(probes, 1e-3)
    draws = np.where(is_solved, (probes * solution).sum(axis=1), np.nan)
    return float(draws.mean()), float(draws.std(ddof=1) / np.sqrt(len(draws)))
