"""Parameter declarations."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from jaxlik.errors import InputError, did_you_mean
from jaxlik.model.links import Array, Covariance, Elementwise, Link, Ordered, Shape, Simplex

# A callable receives the size of the response: its number of levels, or the length of one row of it.
ShapeLike = int | Shape | Callable[[int], int | Shape]


@dataclass(frozen=True, eq=False)
class Parameter:
    """A free parameter. Made by `real`, `positive`, `unit`, `interval`, `simplex`, `ordered` or `covariance`."""

    link: Link
    declared_shape: Shape | Callable[[int], int | Shape] = ()
    formula: str | None = None
    init: Any = None
    link_scale: bool = False
    intercept: bool = True

    def __post_init__(self) -> None:
        if self.formula is not None and not isinstance(self.formula, str):
            raise InputError(f"A formula is text such as 'age + sex', not {self.formula!r}. A start goes in init=.")
        if self.formula is not None and not isinstance(self.link, Elementwise):
            raise InputError("A simplex, ordered or covariance parameter cannot have a formula.")
        if self.init is not None and not callable(self.declared_shape):
            self.to_free(self.init, "init")

    @property
    def shape(self) -> Shape:
        if callable(self.declared_shape):
            raise InputError("This parameter takes its shape from the response, so it has none until it meets data.")
        return self.declared_shape

    @property
    def size(self) -> int:
        """The number of unconstrained values in one row."""
        return self.link.size(self.shape)

    def natural(self, values: Any, label: str) -> np.ndarray:
        """`values` in float64, broadcast to (..., *shape). Whether they lie in the domain is not checked."""
        try:
            array = np.asarray(values, dtype=np.float64)
            return np.broadcast_to(array, np.broadcast_shapes(array.shape, self.shape))
        except (TypeError, ValueError):
            raise InputError(f"{label} must be numbers of shape {self.shape}, not {values!r}.") from None

    def to_free(self, natural: Any, label: str) -> np.ndarray:
        """Natural values, with or without a leading axis, as unconstrained values (..., size)."""
        with np.errstate(all="ignore"):
            free = self.link.to_free(self.natural(natural, label), self.shape)
        if not np.isfinite(free).all():
            raise InputError(f"{label} = {natural!r} is outside the parameter's domain. Give it on the natural scale.")
        return free

    def argument(self, free: Array, xp: Any) -> Array:
        """What the density receives for the unconstrained values (..., size)."""
        if not self.link_scale:
            return self.link.to_natural(free, self.shape, xp)
        return free.reshape((*free.shape[:-1], *self.shape)) if isinstance(self.link, Elementwise) else free


@dataclass(frozen=True, eq=False)
class Fixed:
    """A value that is not estimated. `declared` is the parameter that it holds still, if it replaced one."""

    value: Any
    declared: Parameter | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "value", _copied(self.value))

    def argument(self) -> Any:
        """What the density receives."""
        if self.declared is None:
            return self.value
        return self.declared.argument(self.declared.to_free(self.value, "The fixed value"), np)


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copied(one) for key, one in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def fixed(value: Any) -> Fixed:
    """Pass `value` to the density as it is now, instead of estimating it."""
    return Fixed(value)


def real(
    formula: str | None = None,
    *,
    shape: ShapeLike = (),
    init: Any = None,
    link: str = "identity",
    link_scale: bool = False,
    intercept: bool = True,
) -> Parameter:
    """A parameter on the real line.

    With a `formula` its value differs by row: the inverse link of a linear predictor, one for each entry of `shape`.
    `init` is a start on the natural scale. With `link_scale`, the density receives the value before the inverse link.
    With `intercept=False`, factors are coded as if there were an intercept, but another parameter plays its part.
    """
    curve = _link(link, ("identity",), -math.inf, math.inf)
    return Parameter(curve, _shape(shape), formula, init, link_scale, intercept)


def positive(
    formula: str | None = None, *, shape: ShapeLike = (), init: Any = None, link: str = "log", link_scale: bool = False
) -> Parameter:
    """A parameter above 0. `link` is "log", "softplus" or "identity". Other arguments as in `real`."""
    curve = _link(link, ("log", "softplus", "identity"), 0.0, math.inf)
    return Parameter(curve, _shape(shape), formula, init, link_scale)


def unit(
    formula: str | None = None,
    *,
    shape: ShapeLike = (),
    init: Any = None,
    link: str = "logit",
    link_scale: bool = False,
) -> Parameter:
    """A parameter in (0, 1). `link` is "logit", "probit", "cloglog", "log" or "identity". Others as in `real`."""
    return interval(0.0, 1.0, formula, shape=shape, init=init, link=link, link_scale=link_scale)


def interval(
    low: float,
    high: float,
    formula: str | None = None,
    *,
    shape: ShapeLike = (),
    init: Any = None,
    link: str = "logit",
    link_scale: bool = False,
) -> Parameter:
    """A parameter in (low, high), through a link of `unit` scaled to that range."""
    if not (math.isfinite(low) and math.isfinite(high) and low < high):
        raise InputError(f"interval needs finite bounds with low < high, not ({low}, {high}).")
    curve = _link(link, ("logit", "probit", "cloglog", "log", "identity"), float(low), float(high))
    return Parameter(curve, _shape(shape), formula, init, link_scale)


def simplex(k: int | Callable[[int], int], *, init: Any = None, link_scale: bool = False) -> Parameter:
    """k positive values that sum to 1. The first k − 1 are reported; `params` has all k.

    On the link scale they are the k − 1 log-odds against the last.
    """
    return Parameter(Simplex(), _square(k, 1, least=2), init=init, link_scale=link_scale)


def ordered(k: int | Callable[[int], int], *, init: Any = None, link_scale: bool = False) -> Parameter:
    """k increasing values. On the link scale: the first, then the logs of the gaps."""
    return Parameter(Ordered(), _square(k, 1), init=init, link_scale=link_scale)


def covariance(k: int | Callable[[int], int], *, init: Any = None, link_scale: bool = False) -> Parameter:
    """A k × k positive definite matrix. Its lower triangle is reported; `params` has all of it."""
    return Parameter(Covariance(), _square(k, 2), init=init, link_scale=link_scale)


def _link(name: str, choices: tuple[str, ...], low: float, high: float) -> Elementwise:
    if name not in choices:
        raise InputError(f"This parameter cannot have the link {name!r}. {did_you_mean(name, choices)}")
    return Elementwise(name, low, high)


def _shape(shape: ShapeLike, least: int = 1) -> Shape | Callable[[int], int | Shape]:
    if callable(shape):
        return shape
    lengths = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    if not all(isinstance(length, int | np.integer) and length >= least for length in lengths):
        raise InputError(f"A parameter's shape must be whole numbers of at least {least}, not {shape!r}.")
    return tuple(map(int, lengths))


def _square(k: int | Callable[[int], int], axes: int, least: int = 1) -> Shape | Callable[[int], int | Shape]:
    if callable(k):
        return partial(_repeated, k, axes)
    return _shape((k,) * axes, least)


def _repeated(k: Callable[[int], int], axes: int, size: int) -> Shape:
    return (k(size),) * axes
