"""Maps between the unconstrained values that the solver moves and a parameter's natural values.

`to_natural` runs on JAX arrays inside a likelihood and on NumPy arrays when results are reported, so it takes the
array module `xp`. All methods act on the trailing axes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special

Array = Any
Shape = tuple[int, ...]


def _special(xp: Any) -> Any:
    return scipy.special if xp is np else jax.scipy.special


@dataclass(frozen=True)
class _Curve:
    inverse: Callable[[Array, Any], Array]
    link: Callable[[Array, Any], Array]
    slope: Callable[[Array], Array]  # of `inverse`


_CURVES = {
    "identity": _Curve(lambda x, xp: x, lambda x, xp: x, np.ones_like),
    "log": _Curve(lambda x, xp: xp.exp(x), lambda x, xp: xp.log(x), np.exp),
    "softplus": _Curve(
        lambda x, xp: xp.logaddexp(x, 0.0), lambda x, xp: x + xp.log(-xp.expm1(-x)), scipy.special.expit
    ),
    "logit": _Curve(
        lambda x, xp: _special(xp).expit(x),
        lambda x, xp: _special(xp).logit(x),
        lambda x: scipy.special.expit(x) * scipy.special.expit(-x),
    ),
    "probit": _Curve(
        lambda x, xp: _special(xp).ndtr(x),
        lambda x, xp: _special(xp).ndtri(x),
        lambda x: np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
    ),
    "cloglog": _Curve(
        lambda x, xp: -xp.expm1(-xp.exp(x)), lambda x, xp: xp.log(-xp.log1p(-x)), lambda x: np.exp(x - np.exp(x))
    ),
}


@dataclass(frozen=True)
class Link:
    """A bijection from a vector of unconstrained values to one parameter."""

    def size(self, shape: Shape) -> int:
        """How many unconstrained values a parameter of this shape has."""
        return len(self.entries(shape))

    def entries(self, shape: Shape) -> list[tuple[int, ...]]:
        """The entries that are reported. They determine the rest."""
        return list(np.ndindex(*shape))

    def saturates(self, shape: Shape) -> tuple[bool, ...]:
        """Which unconstrained values reach the edge of the domain as they grow without bound."""
        return (True,) * self.size(shape)

    def to_natural(self, free: Array, shape: Shape, xp: Any) -> Array:
        raise NotImplementedError

    def to_free(self, natural: np.ndarray, shape: Shape) -> np.ndarray:
        """The inverse of `to_natural`; not finite outside the domain."""
        raise NotImplementedError

    def reported(self, free: Array, shape: Shape, xp: Any = np) -> Array:
        """The natural values of `entries`, (..., size)."""
        flat = self.to_natural(free, shape, xp).reshape(*free.shape[:-1], math.prod(shape))
        return flat[..., np.ravel_multi_index(tuple(np.transpose(self.entries(shape))), shape)]

    def from_reported(self, reported: Array, shape: Shape) -> Array:
        """The inverse of `reported` for one vector, in JAX."""
        raise NotImplementedError

    def jacobian(self, free: np.ndarray, shape: Shape) -> np.ndarray:
        """d reported / d free, (..., size, size), by a complex step, which is exact to rounding."""
        step = 1e-30
        moved = self.reported(free[..., None, :] + 1j * step * np.eye(free.shape[-1]), shape)
        return np.swapaxes(moved.imag, -1, -2) / step


@dataclass(frozen=True)
class Elementwise(Link):
    """The named link applied to each entry, on the domain (low, high)."""

    name: str
    low: float = -math.inf
    high: float = math.inf

    @property
    def is_onto(self) -> bool:
        """Whether every link-scale value lies in the domain. If not, the likelihood has to check."""
        if self.name == "identity":
            return math.isinf(self.low)
        return self.name != "log" or math.isinf(self.high)

    @property
    def _is_rescaled(self) -> bool:
        return self.name != "identity" and math.isfinite(self.high) and (self.low, self.high) != (0, 1)

    def size(self, shape: Shape) -> int:
        return math.prod(shape)

    def saturates(self, shape: Shape) -> tuple[bool, ...]:
        return (self.name != "identity",) * self.size(shape)

    def to_natural(self, free: Array, shape: Shape, xp: Any) -> Array:
        return self.reported(free, shape, xp).reshape((*free.shape[:-1], *shape))

    def to_free(self, natural: np.ndarray, shape: Shape) -> np.ndarray:
        natural = natural.reshape((*natural.shape[: natural.ndim - len(shape)], math.prod(shape)))
        if math.isfinite(self.low):
            natural = np.where((natural > self.low) & (natural < self.high), natural, np.nan)
        return self._link(natural, np)

    def from_reported(self, reported: Array, shape: Shape) -> Array:
        return self._link(reported, jnp)

    def _link(self, natural: Array, xp: Any) -> Array:
        share = (natural - self.low) / (self.high - self.low) if self._is_rescaled else natural
        return _CURVES[self.name].link(share, xp)

    def reported(self, free: Array, shape: Shape, xp: Any = np) -> Array:
        value = _CURVES[self.name].inverse(free, xp)
        return self.low + (self.high - self.low) * value if self._is_rescaled else value

    def slope(self, free: np.ndarray) -> np.ndarray:
        """d natural / d free, entry by entry."""
        return _CURVES[self.name].slope(free) * (self.high - self.low if self._is_rescaled else 1.0)

    def jacobian(self, free: np.ndarray, shape: Shape) -> np.ndarray:
        return np.where(np.eye(free.shape[-1], dtype=bool), self.slope(free)[..., None], 0.0)


@dataclass(frozen=True)
class Simplex(Link):
    """Log-odds of each entry against the last."""

    def entries(self, shape: Shape) -> list[tuple[int, ...]]:
        return [(i,) for i in range(shape[0] - 1)]

    def to_natural(self, free: Array, shape: Shape, xp: Any) -> Array:
        logits = xp.concatenate([free, xp.zeros_like(free[..., :1])], axis=-1)
        if xp is not np:
            return jax.nn.softmax(logits)
        weights = np.exp(logits - logits.real.max(axis=-1, keepdims=True))
        return weights / weights.sum(axis=-1, keepdims=True)

    def to_free(self, natural: np.ndarray, shape: Shape) -> np.ndarray:
        sums_to_one = np.abs(natural.sum(axis=-1, keepdims=True) - 1) < 1e-6
        return np.where(sums_to_one, np.log(natural[..., :-1]) - np.log(natural[..., -1:]), np.nan)

    def from_reported(self, reported: Array, shape: Shape) -> Array:
        return jnp.log(reported) - jnp.log1p(-reported.sum())


@dataclass(frozen=True)
class Ordered(Link):
    """The first entry, then the logs of the gaps."""

    def saturates(self, shape: Shape) -> tuple[bool, ...]:
        return (False,) + (True,) * (shape[0] - 1)

    def to_natural(self, free: Array, shape: Shape, xp: Any) -> Array:
        return xp.cumsum(xp.concatenate([free[..., :1], xp.exp(free[..., 1:])], axis=-1), axis=-1)

    def to_free(self, natural: np.ndarray, shape: Shape) -> np.ndarray:
        return np.concatenate([natural[..., :1], np.log(np.diff(natural, axis=-1))], axis=-1)

    def from_reported(self, reported: Array, shape: Shape) -> Array:
        return jnp.concatenate([reported[:1], jnp.log(jnp.diff(reported))])


@dataclass(frozen=True)
class Covariance(Link):
    """Σ = LLᵀ with L = diag(exp(d)) U and U unit lower triangular, so a change of units moves only d."""

    def entries(self, shape: Shape) -> list[tuple[int, ...]]:
        return [(i, j) for i in range(shape[0]) for j in range(i + 1)]

    def saturates(self, shape: Shape) -> tuple[bool, ...]:
        return tuple(i == j for i, j in self.entries(shape))

    def factor(self, free: Array, shape: Shape, xp: Any) -> Array:
        """The Cholesky factor L."""
        row, column = np.indices(shape)
        position = row * (row + 1) // 2 + np.minimum(row, column)
        unit = xp.where(column < row, free[..., position], np.eye(shape[0]))
        return xp.exp(free[..., np.diag(position)])[..., None] * unit

    def to_natural(self, free: Array, shape: Shape, xp: Any) -> Array:
        factor = self.factor(free, shape, xp)
        return factor @ xp.swapaxes(factor, -1, -2)

    def to_free(self, natural: np.ndarray, shape: Shape) -> np.ndarray:
        identity = np.eye(shape[0])
        spread = np.sqrt(np.diagonal(natural, axis1=-2, axis2=-1))[..., None]
        correlation = np.nan_to_num(natural / spread / np.swapaxes(spread, -1, -2), posinf=0, neginf=0)
        is_valid = (np.linalg.eigvalsh(correlation)[..., :1] > 1e-13)[..., None]
        factor = spread * np.linalg.cholesky(np.where(is_valid, correlation, identity))
        diagonal = np.diagonal(factor, axis1=-2, axis2=-1)[..., None]
        free = np.where(is_valid, np.where(identity == 1, np.log(diagonal), factor / diagonal), np.nan)
        return free[(..., *np.tril_indices(shape[0]))]

    def from_reported(self, reported: Array, shape: Shape) -> Array:
        row, column = np.tril_indices(shape[0])
        factor = jnp.linalg.cholesky(jnp.zeros(shape).at[row, column].set(reported).at[column, row].set(reported))
        return jnp.where(row == column, jnp.log(factor[row, row]), factor[row, column] / factor[row, row])
