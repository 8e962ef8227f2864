"""One member's loss as a plain function of φ, and optax's optimisers on it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.engine.arrays import Array, take
from jaxlik.engine.passes.derivatives import Terms
from jaxlik.engine.passes.likelihood import Likelihood, Tile
from jaxlik.engine.passes.problem import Members, Problem
from jaxlik.engine.runtime.compiled import compiled
from jaxlik.engine.runtime.progress import tick
from jaxlik.engine.trace.cost import calls_lapack, matrix_by_matrix

_STRIDE = 25  # steps between looks at the loss, and between chances to interrupt


class Descent(NamedTuple):
    """How to run an optimiser. Without one, it is L-BFGS."""

    optimizer: Any = None
    steps: int = 2000
    batch_size: int | None = None


class Whole(NamedTuple):
    """All of one member's rows in one tile."""

    members: Members
    tile: Tile

    @classmethod
    def of(cls, problem: Problem, member: int) -> "Whole":
        whole = cls(take(problem.members, np.array([member])), problem.rows.whole(int(problem.source[member])))
        return jax.device_put(whole, problem.backend.devices[0])


def _held(phi: Array, members: Members) -> Array:
    """φ, with no derivative in the coordinates that are not free."""
    return jnp.where(members.free[0], phi, jax.lax.stop_gradient(phi))


@dataclass(frozen=True)
class Loss:
    """Minus the penalised log-likelihood."""

    likelihood: Likelihood
    penalty: Callable[..., Array] | None

    def rows(self, phi: Array, whole: Whole) -> Array:
        """(n,): each row's log-density times its sampling weight."""
        members, tile = whole
        values = Terms(self.likelihood, members.theta(_held(phi, members)[None]), members.constants, tile).value()
        return jnp.where(tile.count > 0, values * (1.0 if tile.weight is None else tile.weight), 0.0)[0]

    def penalty_at(self, phi: Array, whole: Whole) -> Array:
        arguments = jax.tree.map(lambda leaf: leaf[0], whole.members.penalty)
        return jnp.zeros(()) if self.penalty is None else self.penalty(_held(phi, whole.members), *arguments)

    def __call__(self, phi: Array, whole: Whole) -> Array:
        return self.penalty_at(phi, whole) - self.rows(phi, whole) @ whole.tile.count[0]


def of_loss(static: int = 1) -> Callable[[Callable], Callable]:
    """`jax.jit` for a function whose first `static` arguments, starting with a `Loss`, are not arrays."""

    def decorate(function: Callable) -> Callable:
        def safely(*arguments: Any) -> Any:
            bound, rest = partial(function, *arguments[:static]), arguments[static:]
            return matrix_by_matrix(bound, *rest) if calls_lapack(arguments[0].likelihood.program) else bound(*rest)

        return compiled(safely, static)

    return decorate


@of_loss()
def value_and_gradient(loss: Loss, phi: Array, whole: Whole) -> tuple[Array, Array]:
    return jax.value_and_grad(loss)(phi, whole)


@cache
def _lbfgs() -> Any:
    import optax

    return optax.lbfgs(memory_size=30)


def _minibatch(whole: Whole, running: Array, size: int, key: Array) -> Whole:
    """Rows drawn with replacement, each counted so that the loss keeps its expectation."""
    rows = jnp.searchsorted(running, running[-1] * jax.random.uniform(key, (size,)), side="right")
    tile = whole.tile.along_rows(lambda axis, array: jnp.take(array, rows, axis, mode="clip"))
    return whole._replace(tile=tile._replace(count=jnp.full((1, size), running[-1] / size)))


@of_loss(3)
def _stride(loss: Loss, optimizer: Any, size: int | None, carry: Any, whole: Whole, key: Array, count: Array) -> Any:
    import optax

    running = jnp.cumsum(whole.tile.count[0])

    def step(number: Array, carry: Any) -> Any:
        phi, state = carry
        rows = whole if size is None else _minibatch(whole, running, size, jax.random.fold_in(key, number))
        mean = lambda phi: loss(phi, rows) / running[-1]
        # A line search leaves the value and gradient of the new point in its state.
        if size is None and all(optax.tree.get(state, name) is not None for name in ("value", "grad")):
            value, gradient = optax.value_and_grad_from_state(mean)(phi, state=state)
        else:
            value, gradient = jax.value_and_grad(mean)(phi)
        update = optax.with_extra_args_support(optimizer).update
        change, state = update(gradient, state, phi, value=value, grad=gradient, value_fn=mean)
        return phi + change, state

    return jax.lax.fori_loop(0, count, step, carry)


def descend(loss: Loss, whole: Whole, start: np.ndarray, descent: Descent, seed: int) -> np.ndarray:
    """The best point, (P,), that the optimiser meets."""
    optimizer = descent.optimizer or _lbfgs()
    carry = jnp.asarray(start), optimizer.init(jnp.asarray(start))
    best, lowest = start, float(value_and_gradient(loss, start, whole)[0])
    for done in range(0, descent.steps, _STRIDE):
        key, count = jax.random.fold_in(jax.random.key(seed), done), min(_STRIDE, descent.steps - done)
        carry = _stride(loss, optimizer, descent.batch_size, carry, whole, key, count)
        value = float(value_and_gradient(loss, carry[0], whole)[0])
        has_settled = descent.optimizer is None and abs(lowest - value) < 1e-7
        if not value >= lowest and np.isfinite(value):
            best, lowest = np.asarray(carry[0]), value
        if has_settled or not np.isfinite(carry[0]).all():
            break
        tick()
    return best
