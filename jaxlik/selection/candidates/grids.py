"""Candidates that differ in a fixed value, or in the strength of a penalty."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from jaxlik.engine.arrays import widened
from jaxlik.errors import InputError
from jaxlik.fitting.batch import Batch
from jaxlik.fitting.penalties import as_penalty
from jaxlik.model.model import Model
from jaxlik.model.parameters import Fixed, Parameter
from jaxlik.selection.candidates.sets import CandidateSet, Choices, each_of


def grid(model: Any, /, **values: Iterable[Any]) -> Any:
    """One candidate for each combination of fixed values, as in `grid(student_t("y"), df=[2, 4, 8])`.

    Each keyword names a parameter, whose values are on its natural scale, or another argument of the density. `model`
    is a model or a candidate set; a dict or list of them gives a dict or list of sets.
    """
    if not values:
        raise InputError("grid needs values for an argument, as in jl.grid(model, df=[2, 4, 8]).")
    listed = {name: _listed(name, one) for name, one in values.items()}

    def crossed(given: CandidateSet) -> CandidateSet:
        for name, points in listed.items():
            axis = Grid(name, _typed(given.model.arguments.get(name), points))
            given = given.crossed(axis)
            # Holding the argument at each value in turn checks them all.
            models = [axis.edit(given.model, choice) for choice in range(len(points))]
            given = replace(given, model=models[0])
        return given

    return each_of(model, "grid", crossed)


def penalty_path(model: Any, penalty: Callable[..., Any], strengths: Iterable[float]) -> Any:
    """One candidate for each strength. It maximises the log-likelihood less `strength * penalty(params)`.

    `model` is a model or a candidate set; a dict or list of them gives a dict or list of sets.
    """
    points = _listed("strengths", strengths)
    if not all(isinstance(one, Real) and 0 <= float(one) < np.inf for one in points):
        raise InputError(f"strengths must be finite numbers, 0 or above, not {strengths!r}.")
    return each_of(model, "penalty_path", lambda one: one.crossed(Path(penalty, [float(x) for x in points])))


def _listed(name: str, values: Any) -> list[Any]:
    is_many = isinstance(values, Iterable) and not isinstance(values, str) and getattr(values, "ndim", 1) > 0
    if not is_many or not (points := list(values)):
        raise InputError(f"{name} must be a list of one or more values, not {values!r}.")
    return [one.value if isinstance(one, Fixed) else one for one in points]


def _typed(argument: Any, points: list[Any]) -> list[Any]:
    """Floats share compiled code. Whole numbers stay as they are where they may be a size or an order."""
    if all(isinstance(one, list | tuple) for one in points) and isinstance(argument, Parameter):
        return [np.asarray(one, float) for one in points]
    is_float = isinstance(argument, Parameter) or (
        isinstance(argument, Fixed) and (argument.declared is not None or isinstance(argument.value, float))
    )
    if all(isinstance(one, Real) for one in points) and (is_float or not all(isinstance(x, Integral) for x in points)):
        return [float(one) for one in points]
    return points


def _labels(name: str, points: Sequence[Any]) -> np.ndarray:
    """With as few digits as tell the values apart."""
    for digits in (6, 17):
        texts = [f"{one:.{digits}g}" if isinstance(one, float) else _text(one) for one in points]
        if len(set(texts)) == len(texts):
            return np.array([f"{name}={text}" for text in texts], object)
    if all(isinstance(one, Real) for one in points):
        raise InputError(f"The values of {name} must differ from each other.")
    return np.array([f"{name}=#{number}" for number in range(len(points))], object)


def _text(value: Any) -> str:
    text = getattr(value, "__name__", None) or str(value.tolist() if hasattr(value, "tolist") else value)
    return text[:40]


@dataclass(frozen=True, eq=False)
class Grid:
    subject: str
    points: Sequence[Any]

    def edit(self, model: Model, choice: int) -> Model:
        return model.update(**{self.subject: Fixed(self.points[choice])})

    def choices(self, batch: Batch) -> Choices:
        name, labels = self.subject, _labels(self.subject, self.points)
        if name in batch.layout.traced.constants:
            held = batch.layout.model.fixed[name]
            arrays = [widened(np.asarray(replace(held, value=one).argument())) for one in self.points]
            if len({(one.shape, one.dtype) for one in arrays}) == 1:
                return Choices(labels, self.edit, constants={name: np.array(arrays)})
        return Choices(labels, self.edit, is_batched=False)


@dataclass(frozen=True, eq=False)
class Path:
    function: Callable[..., Any]
    strengths: Sequence[float]
    subject: str = "the penalty's strength"

    def choices(self, batch: Batch) -> Choices:
        if batch.penalty is not None:
            raise InputError("Give a penalty to penalty_path or to select, not to both.")
        penalty = as_penalty(batch.layout, self.function, self.strengths)
        return Choices(_labels("strength", self.strengths), penalty=penalty)
