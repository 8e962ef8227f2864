"""Candidate sets bound to data: fit them all, on those rows or on a resample of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxlik.data.binding import prepare
from jaxlik.data.dataset import Dataset
from jaxlik.engine.runtime.progress import Progress
from jaxlik.errors import InputError
from jaxlik.fitting.api import Options
from jaxlik.fitting.batch import Batch, Init
from jaxlik.fitting.solve import solve
from jaxlik.model.model import Model
from jaxlik.selection.batches import CandidateBatch, CandidateFits
from jaxlik.selection.candidates.sets import Choices, named_sets
from jaxlik.selection.comparable import check_comparable
from jaxlik.selection.criteria import Criterion
from jaxlik.selection.resampling import Resample

_KEPT_CELLS = 2**20  # members × rows, over all candidates, up to which tiles are kept for later questions


@dataclass(frozen=True, eq=False)
class Plan:
    """Candidates that can share a batch. `base` has one member for each source."""

    name: str
    base: Batch
    axes: Sequence[Choices]
    search: Any


@dataclass(frozen=True, eq=False)
class SelectionProblem:
    """The candidates and their data, before any fitting."""

    plans: Sequence[Plan]
    seed: int

    @classmethod
    def of(cls, candidates: Any, data: Any, options: Options, by: Any = None, over: Any = None) -> "SelectionProblem":
        sets = named_sets(candidates)
        models, dataset = prepare(
            [one.model for one in sets.values()], data, options.sampling(by, over), options.backend
        )
        if dataset.over and dataset.keys is not None and len(set(dataset.keys.tolist())) < len(dataset.keys):
            raise InputError("The index of a table in over gives the keys of the winners, so its labels must differ.")
        if options.init is not None and not isinstance(options.init, Mapping):
            raise InputError("init maps a parameter's name to its start, as in init={'scale': 2.0}.")
        for name in options.init or ():
            if not any(_has(model, name) for model in models):
                raise InputError(f"init names {name!r}, which is not a parameter of any candidate.")
        plans = []
        for (name, one), model in zip(sets.items(), models):
            own = replace(options, init={key: x for key, x in (options.init or {}).items() if _has(model, key)})
            plans += [Plan(name, *found, one.search) for found in _spelt_out(own.batch(model, dataset), one.axes, own)]
        check_comparable({plan.name: plan.base.layout.binding for plan in plans})
        return cls(plans, options.seed)

    @property
    def dataset(self) -> Dataset:
        return self.plans[0].base.dataset

    def criterion(self, given: Any, folds: int) -> Criterion:
        paths = [replace(plan.base, penalty=x.penalty) for plan in self.plans for x in plan.axes if x.penalty]
        return Criterion.of(given, [*(plan.base for plan in self.plans), *paths], folds, self.seed)

    def on(self, resample: Resample) -> "SelectionProblem":
        """The same candidates, with each of the resample's pieces as a source."""
        sources = np.arange(len(resample.parents))
        moved = lambda base: resample.moved(base.take(resample.parents), sources)
        return replace(self, plans=[replace(plan, base=moved(plan.base)) for plan in self.plans])

    def run(self, criterion: Criterion, progress: Progress | None = None) -> CandidateFits:
        """Fit everything. The criterion steers the searches."""
        steps: list[Any] = []
        for plan in self.plans:
            make = CandidateBatch.crossing if plan.search is None else plan.search.on
            steps.append(make(plan.name, replace(plan.base, checks_leverage=criterion.name == "auto"), plan.axes))
        listed = {place: one.batch for place, one in enumerate(steps) if isinstance(one, CandidateBatch)}
        keep = len(steps) == 1 or sum(batch.lengths.sum() for batch in listed.values()) <= _KEPT_CELLS
        with progress or Progress(sum(map(len, listed.values()))) as progress:
            for place, batch in listed.items():
                steps[place] = replace(steps[place], found=solve(batch, progress, keep=keep))
        return CandidateFits([one if isinstance(one, CandidateBatch) else one.run(criterion) for one in steps])


def _spelt_out(base: Batch, axes: Sequence[Any], options: Options) -> Iterator[tuple[Batch, list]]:
    """One batch and its choices, or several where an axis changes the likelihood itself."""
    choices = [one if isinstance(one, Choices) else one.choices(base) for one in axes]
    position = next((i for i, one in enumerate(choices) if not one.is_batched), None)
    if position is None:
        yield base, choices
        return
    labels, edit = choices[position].labels, choices[position].edit
    assert edit is not None
    for choice in range(len(labels)):
        settled = [*axes[:position], Choices(labels[choice : choice + 1]), *axes[position + 1 :]]
        yield from _spelt_out(_changed(base, edit(base.layout.model, choice), options), settled, options)


def _changed(base: Batch, model: Model, options: Options) -> Batch:
    """The batch of a model that is edited from `base`'s. It has the same starts, for the coordinates that it shares."""
    unstarted = {name: replace(one, init=None) for name, one in model.parameters.items() if one.init is not None}
    batch = replace(options, init=None).batch(Model(model.density, **model.declared | unstarted), base.dataset)
    init = {}
    for name in base.init.keys() & model.parameters.keys():
        level, coordinates = base.init[name]
        if coordinates is not None:
            old = {label: j for j, label in enumerate(base.layout.names[base.layout.slices[name]])}
            padded = np.pad(coordinates, [(0, 0), (0, 1)], constant_values=np.nan)
            coordinates = padded[:, [old.get(label, -1) for label in batch.layout.names[batch.layout.slices[name]]]]
        init[name] = Init(level, coordinates)
    return replace(batch, init=init)


def _has(model: Model, name: str) -> bool:
    return name.partition(".")[0].partition("[")[0] in model.parameters
