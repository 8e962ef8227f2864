"""From a config's entries to named models."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

import jaxlik as jl
from jaxlik.cli.config import Entry
from jaxlik.cli.usercode import UserCode, call
from jaxlik.data.tables import Column
from jaxlik.errors import InputError, check_choice, did_you_mean, listing
from jaxlik.model.density import arguments_of
from jaxlik.model.families.assembly import split_formula, with_options
from jaxlik.model.model import Model
from jaxlik.selection.candidates.sets import CandidateSet, named_sets

Candidates = dict[str, Model | CandidateSet]
FAMILIES: dict[str, Callable[..., Model]] = {name: getattr(jl.families, name) for name in jl.families.__all__}


def example_of(family: str) -> Model:
    """A model of the family, to look at."""
    return FAMILIES[family]("y ~ x", **({"trials": "trials"} if _takes(family, "trials") else {}))


def _takes(family: str, option: str) -> bool:
    return option in arguments_of(FAMILIES[family])


def families_for(entry: Entry, response: Column) -> list[str]:
    """Every family whose support fits the response, and whose likelihoods are comparable."""
    values = response.values
    if entry.trials is not None:
        return [name for name in FAMILIES if _takes(name, "trials")]
    if response.levels is not None:
        return ["bernoulli" if len(response.levels) == 2 else "categorical"]
    if values.ndim > 1:
        return ["multivariate_normal"]
    values = values[~np.isnan(values)]
    if not len(values):
        raise InputError("The response has no values.")
    if np.isin(values, (0, 1)).all():
        return ["bernoulli"]
    fitting: dict[str, list[str]] = {"discrete": [], "continuous": []}
    for name in FAMILIES.keys() - {"multivariate_normal"}:
        support = example_of(name).density.domain
        if support and not (_takes(name, "trials") or support.has_levels) and support.contains(values).all():
            fitting.setdefault(support.kind, []).append(name)
    return sorted(fitting["discrete"] or fitting["continuous"])


def candidates_of(entry: Entry, code: UserCode) -> Iterator[tuple[str, Model | CandidateSet]]:
    """The entry's models, by name, with its parameters and wrappers applied."""
    bases = list(_bases(entry, code))
    for name, one in bases:
        label = name if entry.name is None else entry.name if len(bases) == 1 else f"{entry.name} {name}"
        finished = _finished(model_of(one), entry)
        yield label, finished if isinstance(one, Model) else replace(one, model=finished)


def _bases(entry: Entry, code: UserCode) -> Iterator[tuple[str, Model | CandidateSet]]:
    options = entry.given("link", "trials")
    for name in entry.family:
        check_choice("family", name, FAMILIES)
        if _takes(name, "trials") and entry.trials is None:
            raise InputError(f"The family {name!r} needs `trials`: a column or a number.")
        yield name, FAMILIES[name](formula_of(entry), **{key: x for key, x in options.items() if _takes(name, key)})
    for reference in entry.model:
        yield from _own(reference.rpartition(":")[2], code.load(reference), entry)


def formula_of(entry: Entry) -> str:
    if entry.formula is None:
        raise InputError("A family needs a formula such as 'y ~ x', or the name of a column.")
    return entry.formula


def _own(name: str, found: Any, entry: Entry) -> Iterator[tuple[str, Model | CandidateSet]]:
    """A user's model, several of them, or a function that makes them from a formula as a family does."""
    if callable(found) and list(arguments_of(found))[:1] == ["formula"]:
        found = call(found, name, formula_of(entry))
    elif isinstance(found, Model) and entry.formula is not None:
        response, terms = split_formula(entry.formula)
        found = with_options(found.update(**{found.response: response}), terms, {})
    if isinstance(found, Model | CandidateSet):
        yield name, found
    elif isinstance(found, Mapping | list | tuple):
        sets = named_sets(found)
        yield from zip(sets, found.values() if isinstance(found, Mapping) else found)
    else:
        raise InputError(
            f"{name} is a {type(found).__name__}, not a model. Declare a log-density's parameters in that file, as in "
            f"model = jl.Model({name}, loc=jl.real(), scale=jl.positive()), and name that model."
        )


def check_used(entries: list[Entry], candidates: Candidates) -> None:
    """A key is skipped by the models that have no use for it, so some model must have one."""
    models = [model_of(one) for one in candidates.values()]
    known = dict.fromkeys(name for model in models for name in [*model.parameters, *model.fixed])
    for entry in entries:
        for name in entry.parameters.keys() - known.keys():
            raise InputError(f"No model has a parameter {name!r}. {did_you_mean(name, known)}")
        for key in entry.given("link", "trials"):
            if not any(_takes(name, key) for one in entries for name in one.family):
                raise InputError(f"`{key}` applies only to {listing(name for name in FAMILIES if _takes(name, key))}.")


def _finished(model: Model, entry: Entry) -> Model:
    changes = {name: x for name, x in entry.parameters.items() if name in model.parameters or name in model.fixed}
    if changes:
        model = model.update(**{name: x if isinstance(x, str) else jl.fixed(x) for name, x in changes.items()})
    if entry.truncated is not None:
        model = jl.truncated(model, **entry.truncated.given())
    return model if entry.censored is None else jl.censored(model, **entry.censored.given())


def model_of(candidate: Model | CandidateSet) -> Model:
    """A model that reads every column that the candidate reads."""
    return candidate if isinstance(candidate, Model) else candidate.model
