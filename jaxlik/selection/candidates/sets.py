"""Sets of candidates: a model, and the axes along which it varies."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from jaxlik.errors import InputError
from jaxlik.fitting.batch import Batch, Penalty
from jaxlik.model.model import Model

MOST_CANDIDATES = 2**21


@dataclass(frozen=True, eq=False)
class Choices:
    """The C values of one axis, once the data are known. Arrays have a leading axis of C."""

    labels: np.ndarray
    edit: Callable[[Model, int], Model] | None = None  # gives a choice's own model
    keep: np.ndarray | None = None
    constants: Mapping[str, np.ndarray] = field(default_factory=dict)
    penalty: Penalty | None = None
    is_batched: bool = True  # if not, each choice is fitted as its own model


class Axis(Protocol):
    @property
    def subject(self) -> str:
        """What it varies."""

    def choices(self, batch: Batch) -> Choices: ...


@dataclass(frozen=True, eq=False)
class CandidateSet:
    """Every combination of the choices of some axes. A `search` runs once for each combination."""

    model: Model  # it reads every column that any of the candidates reads
    axes: tuple[Axis, ...] = ()
    search: Any = None

    @classmethod
    def of(cls, given: Any, caller: str) -> "CandidateSet":
        if not isinstance(given, Model | CandidateSet):
            raise InputError(f"{caller} needs a jl.Model or a candidate set, not {type(given).__name__}.")
        return cls(given) if isinstance(given, Model) else given

    @property
    def subjects(self) -> list[str]:
        return [one.subject for one in (*self.axes, self.search) if one is not None]

    def crossed(self, axis: Any, *, is_search: bool = False) -> "CandidateSet":
        if axis.subject in self.subjects:
            raise InputError(f"These candidates already vary {axis.subject}.")
        if is_search and self.search is not None:
            raise InputError("Only one parameter's terms can be searched. Use jl.subsets for the other's.")
        return replace(self, search=axis) if is_search else replace(self, axes=(*self.axes, axis))

    def __repr__(self) -> str:
        return f"<Candidates of {self.model!r}, varying {' and '.join(self.subjects) or 'nothing'}>"


def each_of(given: Any, caller: str, change: Callable[[CandidateSet], CandidateSet]) -> Any:
    """Change a model or a candidate set, or each one in a dict or list."""
    if isinstance(given, Mapping):
        return {name: each_of(one, caller, change) for name, one in given.items()}
    if isinstance(given, list | tuple):
        return [each_of(one, caller, change) for one in given]
    return change(CandidateSet.of(given, caller))


def named_sets(candidates: Any) -> dict[str, CandidateSet]:
    """Each entry by its name, which is empty for a lone candidate set."""
    if isinstance(candidates, CandidateSet):
        return {"": candidates}
    if isinstance(candidates, Model):
        candidates = [candidates]
    if not isinstance(candidates, Mapping | Sequence) or isinstance(candidates, str) or not candidates:
        raise InputError("select needs a dict or list of models, or a candidate set such as jl.subsets(model).")
    entries = candidates.values() if isinstance(candidates, Mapping) else candidates
    sets = [CandidateSet.of(entry, "Each candidate") for entry in entries]
    choices = [
        *([[str(name) for name in candidates]] if isinstance(candidates, Mapping) else []),
        [one.model.name for one in sets],
        [repr(one.model) for one in sets],
        [f"{number}: {one.model!r}" for number, one in enumerate(sets)],
    ]
    return dict(zip(next(names for names in choices if len(set(names)) == len(names)), sets))
