"""Do what a config says, with the library's public functions."""

from dataclasses import dataclass
from typing import Any

import jaxlik as jl
from jaxlik.cli.config import Config, Entry
from jaxlik.cli.models import Candidates, candidates_of, families_for, formula_of, model_of
from jaxlik.cli.sources import Source
from jaxlik.cli.usercode import UserCode, call
from jaxlik.errors import InputError
from jaxlik.model.families.assembly import split_formula


@dataclass(frozen=True)
class Outcome:
    result: Any = None  # a Fit, Fits or Selection


def carry_out(config: Config, code: UserCode) -> Outcome:
    source = Source(config, code)
    candidates: Candidates = {}
    for entry in config.entries:
        found = candidates_of([_with_families(entry, config, source)], code)
        if entry.subsets is not None:
            found = {name: call(jl.subsets, "subsets", x, **entry.subsets.given()) for name, x in found.items()}
        candidates |= found
    data = source.data_for([model_of(one) for one in candidates.values()])
    groups = {"by": config.by[0] if len(config.by) == 1 else config.by or None, "over": source.over}
    first, *others = candidates.values()
    is_single = isinstance(first, jl.Model) and not others
    if config.task == "fit" and not is_single:
        raise InputError("fit takes one model. To compare several, use select.")
    if config.task == "select" or not is_single:
        lone = first if not others and not is_single else candidates
        return Outcome(jl.select(lone, data, criterion=config.criterion, **groups, **config.options))
    if config.by or source.over:
        return Outcome(jl.fit_many(first, data, **groups, **config.options))
    return Outcome(jl.fit(first, data, **config.options))


def _with_families(entry: Entry, config: Config, source: Source) -> Entry:
    if entry.family or entry.model:
        return entry
    if config.task == "fit":
        raise InputError("fit needs a `family` or a `model`. `jaxlik families` lists them, and select tries them all.")
    response = source.response(split_formula(formula_of(entry))[0])
    return entry.model_copy(update={"family": families_for(entry, response)})
