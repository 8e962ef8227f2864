"""Sets of candidate models, and the batches that fit them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxlik.data.dataset import Dataset
from jaxlik.errors import InputError
from jaxlik.fitting.api import Options
from jaxlik.fitting.batch import Batch
from jaxlik.fitting.solve import Outcome, Solution
from jaxlik.model.model import Model


@dataclass(frozen=True, eq=False)
class Lineup:
    """C candidates that share one likelihood. Member s·C + c of the batch is candidate c on source s."""

    labels: np.ndarray  # (C,)
    batch: Batch
    model_of: Callable[[int], Model] | None = None  # a candidate's own model, unless it is the batch's

    def own(self, solution: Solution, candidate: int, sources: np.ndarray) -> Solution:
        """One candidate's fits on some sources, as if it had been fitted alone."""
        found = solution.take(sources * len(self.labels) + candidate)
        if self.model_of is None:
            return found
        layout = Options().batch(self.model_of(candidate), self.batch.dataset).layout
        columns = [self.batch.layout.names.index(name) for name in layout.names]
        outcome = Outcome(*(one if one.ndim == 1 else one[:, columns] for one in found.outcome))
        batch = replace(found.batch, layout=layout, keep=None, held=None, constants={}, init={}, start=None)
        return Solution(batch, outcome, found.faults)


class CandidateSet:
    """Candidates that are spelt out once the data are known."""

    @property
    def model(self) -> Model:
        """A model that reads every column that any of the candidates reads."""
        raise NotImplementedError

    def lineups(self, model: Model, dataset: Dataset, options: Options) -> Iterator[Lineup]:
        """The candidates. `model` is `self.model`, settled for the data."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Single(CandidateSet):
    one: Model

    @property
    def model(self) -> Model:
        return self.one

    def lineups(self, model: Model, dataset: Dataset, options: Options) -> Iterator[Lineup]:
        yield Lineup(np.array([""], object), options.batch(model, dataset))


def named_sets(candidates: Any) -> dict[str, CandidateSet]:
    """Each entry by its name, which is empty for a lone candidate set."""
    if isinstance(candidates, CandidateSet):
        return {"": candidates}
    if isinstance(candidates, Model):
        candidates = [candidates]
    if not isinstance(candidates, Mapping | Sequence) or isinstance(candidates, str) or not candidates:
        raise InputError("select needs a dict or list of models, or a candidate set such as jl.subsets(model).")
    entries = list(candidates.values() if isinstance(candidates, Mapping) else candidates)
    for entry in entries:
        if not isinstance(entry, Model | CandidateSet):
            raise InputError(f"A candidate must be a jl.Model or a candidate set, not {type(entry).__name__}.")
    sets = [Single(entry) if isinstance(entry, Model) else entry for entry in entries]
    choices = [
        *([[str(name) for name in candidates]] if isinstance(candidates, Mapping) else []),
        [one.model.name for one in sets],
        [repr(one.model) for one in sets],
        [f"{number}: {one.model!r}" for number, one in enumerate(sets)],
    ]
    return dict(zip(next(names for names in choices if len(set(names)) == len(names)), sets))
