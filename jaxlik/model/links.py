"""Maps between the unconstrained values that the solver moves and a parameter's natural values.

All methods act on the trailing axes of NumPy or JAX arrays. Where the array module `xp` is not given, it is that of
the argument.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy

from jaxlik.engine.arrays import Array, namespace

Shape = tuple[int, ...]


def special(xp: Any) -> Any:
    """The special functions that go with the array module `xp`."""
    return scipy.special if xp is np else jax.scipy.special


@dataclass(frozen=True)
class _Curve:
    inverse: Callable[[Array, Any], Array]
    link: Callable[[Array, Any], Array]
    slope: Callable[[Array, Any], Array]  # of `inverse`


_CURVES = {
    "identity": _Curve(lambda x, xp: x, lambda x, xp: x, lambda x, xp: xp.ones_like(x)),
    "log": _Curve(lambda x, xp: xp.exp(x), lambda x, xp: xp.log(x), lambda x, xp: xp.exp(x)),
    "softplus": _Curve(
        lambda x, xp: xp.logaddexp(x, 0.0), lambda x, xp: x + xp.log(-xp.expm1(-x)), lambda x, xp: special(xp).expit(x)
    ),
    "logit": _Curve(
        lambda x, xp: special(xp).expit(x),
        lambda x, xp: special(xp).logit(x),
        lambda x, xp: special(xp).expit(x) * special(xp).expit(-x),
    ),
    "probit": _Curve(
        lambda x, xp: special(xp).ndtr(x),
        lambda x, xp: special(xp).ndtri(x),
        lambda x, xp: xp.exp(-x * x / 2) / math.sqrt(2 * math.pi),
    ),
    "cloglog": _Curve(
        lambda x, xp: -xp.expm1(-xp.exp(x)), lambda x, xp: xp.log(-xp.log1p(-x)), lambda x, xp: xp.exp(x - xp.exp(x))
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

    def to_natural(self, free: Array, shape: Shape, xp: Any = None) -> Array:
        raise NotImplementedError

    def to_free(self, natural: Array, shape: Shape) -> Array:
        """The inverse of `to_natural`; not finite outside the domain."""
        raise NotImplementedError

    def reported(self, free: Array, shape: Shape, xp: Any = None) -> Array:
        """The natural values of `entries`, (..., size)."""
        flat = self.to_natural(free, shape, xp).reshape(*free.shape[:-1], math.prod(shape))
        return flat[..., np.ravel_multi_index(tuple(np.transpose(self.entries(shape))), shape)]

    def from_reported(self, reported: Array, shape: Shape) -> Array:
        """The inverse of `reported` for one vector, in JAX. If every entry is reported, that is `to_free`."""
        return self.to_free(reported, shape)

    def jacobian(self, free: Array, shape: Shape) -> Array:
        """d reported / d free, (..., size, size), exact to rounding."""
        if namespace(free) is jnp:
            return jnp.vectorize(jax.jacfwd(lambda one: self.reported(one, shape)), signature="(n)->(n,n)")(free)
        step = 1e-30  # a complex step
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

    def to_natural(self, free: Array, shape: Shape, xp: Any = None) -> Array:
        return self.reported(free, shape, xp).reshape((*free.shape[:-1], *shape))

    def to_free(self, natural: Array, shape: Shape) -> Array:
        natural = natural.reshape((*natural.shape[: natural.ndim - len(shape)], math.prod(shape)))
        if math.isfinite(self.low):
            natural = namespace(natural).where((natural > self.low) & (natural < self.high), natural, np.nan)
        return self.from_reported(natural, shape)

    def from_reported(self, reported: Array, shape: Shape) -> Array:
        share = (reported - self.low) / (self.high - self.low) if self._is_rescaled else reported
        return _CURVES[self.name].link(share, namespace(share))

    def reported(self, free: Array, shape: Shape, xp: Any = None) -> Array:
        value = _CURVES[self.name].inverse(free, xp or namespace(free))
        return self.low + (self.high - self.low) * value if self._is_rescaled else value

    def slope(self, free: Array) -> Array:
        """d natural / d free, entry by entry."""
        return _CURVES[self.name].slope(free, namespace(free)) * (self.high - self.low if self._is_rescaled else 1.0)

    def jacobian(self, free: Array, shape: Shape) -> Array:
        return namespace(free).where(np.eye(free.shape[-1], dtype=bool), self.slope(free)[..., None], 0.0)


@dataclass(frozen=True)
class Simplex(Link):
    """Log-odds of each entry against the last."""

    def entries(self, shape: Shape) -> list[tuple[int, ...]]:
        return [(i,) for i in range(shape[0] - 1)]

    def to_natural(self, free: Array, shape: Shape, xp: Any = None) -> Array:
        xp = xp or namespace(free)
        logits = xp.concatenate([free, xp.zeros_like(free[..., :1])], axis=-1)
        if xp is not np:
            return jax.nn.softmax(logits)
        weights = np.exp(logits - logits.real.max(axis=-1, keepdims=True))
        return weights / weights.sum(axis=-1, keepdims=True)

    def to_free(self, natural: Array, shape: Shape) -> Array:
        xp, sums_to_one = namespace(natural), abs(natural.sum(axis=-1, keepdims=True) - 1) < 1e-6
        return xp.where(sums_to_one, xp.log(natural[..., :-1]) - xp.log(natural[..., -1:]), np.nan)

    def from_reported(self, reported: Array, shape: Shape) -> Array:
        return jnp.log(reported) - jnp.log1p(-reported.sum())


@dataclass(frozen=True)
class Ordered(Link):
    """The first entry, then the logs of the gaps."""

    def saturates(self, shape: Shape) -> tuple[bool, ...]:
        return (False,) + (True,) * (shape[0] - 1)

    def to_natural(self, free: Array, shape: Shape, xp: Any = None) -> Array:
        xp = xp or namespace(free)
        return xp.cumsum(xp.concatenate([free[..., :1], xp.exp(free[..., 1:])], axis=-1), axis=-1)

    def to_free(self, natural: Array, shape: Shape) -> Array:
        xp = namespace(natural)
        return xp.concatenate([natural[..., :1], xp.log(xp.diff(natural, axis=-1))], axis=-1)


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

    def to_natural(self, free: Array, shape: Shape, xp: Any = None) -> Array:
        factor = self.factor(free, shape, xp or namespace(free))
        return factor @ factor.mT

    def to_free(self, natural: Array, shape: Shape) -> Array:
        xp, identity = namespace(natural), np.eye(shape[0])
        spread = xp.sqrt(xp.diagonal(natural, axis1=-2, axis2=-1))[..., None]
        correlation = xp.nan_to_num(natural / spread / spread.mT, posinf=0, neginf=0)
        is_valid = (xp.linalg.eigvalsh(correlation)[..., :1] > 1e-13)[..., None]
        factor = spread * xp.linalg.cholesky(xp.where(is_valid, correlation, identity))
        diagonal = xp.diagonal(factor, axis1=-2, axis2=-1)[..., None]
        free = xp.where(is_valid, xp.where(identity == 1, xp.log(diagonal), factor / diagonal), np.nan)
        return free[(..., *np.tril_indices(shape[0]))]

    def from_reported(self, reported: Array, shape: Shape) -> Array:
        row, column = np.tril_indices(shape[0])
        factor = jnp.linalg.cholesky(jnp.zeros(shape).at[row, column].set(reported).at[column, row].set(reported))
        return jnp.where(row == column, jnp.log(factor[row, row]), factor[row, column] / factor[row, row])
