"""Do what a config says, with the library's public functions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jaxlik as jl
from jaxlik.cli import afterwards
from jaxlik.cli.config import Config, Entry, Study
from jaxlik.cli.models import Candidates, candidates_of, check_used, families_for, formula_of, model_of
from jaxlik.cli.sources import Source
from jaxlik.cli.terminal import note
from jaxlik.cli.usercode import UserCode, call
from jaxlik.data import formulas
from jaxlik.data.binding import settled
from jaxlik.data.tables import Table
from jaxlik.errors import FitWarning, InputError, warn
from jaxlik.model.families.assembly import split_formula
from jaxlik.selection.candidates.sets import MOST_CANDIDATES
from jaxlik.selection.candidates.subsets import Subsets

_LONG_JOB = 2**27  # subsets × rows
_SEARCH = "Set `search` to look for the best subset step by step, or `max_terms` to try only small ones."


@dataclass(frozen=True)
class Outcome:
    result: Any = None  # a Fit, Fits or Selection
    tests: Any = None
    predictions: Any = None
    certificate: Any = None
    studies: Mapping[str, Any] = field(default_factory=dict)  # by heading
    problem: str | None = None  # why there are no predictions; the rest is still worth having


def carry_out(config: Config, code: UserCode) -> Outcome:
    if config.study is not None:
        return Outcome(studies=_studies(config, config.study, code))
    source = Source(config, code)
    if config.certificate is not None and (config.by or source.over):
        raise InputError("A certificate is for one data set, so it cannot go with `by` or with matrices.")
    candidates = _candidates(config, code, source)
    models = [model_of(one) for one in candidates.values()]
    data = source.data_for(models)
    new = None if config.predict is None else source.new_rows(config.predict, models, data)
    if not source.is_large:
        _check_size(candidates, Table(data), source)
    result = _fitted(config, candidates, data, source.over)
    certificate = None
    if config.certificate is not None:
        options = config.options | config.given("criterion") | config.certificate.given()
        certificate = call(jl.oracle.certify, "certificate", _unnamed(candidates), data, **options)
        if not certificate.ok:
            warn(f"The certificate has no bound. {certificate.reason}", FitWarning)
    tests = None if config.test is None else afterwards.tests(result, config.test)
    outcome = Outcome(result, tests, certificate=certificate)
    if config.predict is None:
        return outcome
    try:
        return replace(outcome, predictions=afterwards.predictions(result, new, config.predict, config.by))
    except InputError as error:
        return replace(outcome, problem=f"Cannot predict {Path(config.predict.file).name}. {error}")


def _candidates(config: Config, code: UserCode, source: Source | None) -> Candidates:
    candidates: Candidates = {}
    entries = [_with_families(entry, config, source) for entry in config.entries]
    for entry in entries:
        keywords = {} if entry.subsets is None else entry.subsets.given()
        for name, one in candidates_of(entry, code):
            if name in candidates:
                raise InputError(f"Two models are called {name!r}. List it once, or give each a name in [[models]].")
            if config.search is not None:
                one = call(jl.stepwise, "search", one, **keywords | config.search.given())
            elif entry.subsets is not None:
                one = call(jl.subsets, "subsets", one, **keywords)
            candidates[name] = one
    check_used(entries, candidates)
    return candidates


def _with_families(entry: Entry, config: Config, source: Source | None) -> Entry:
    if entry.family or entry.model:
        return entry
    if config.task == "fit" or source is None:
        raise InputError("Give a `family` or a `model`. jaxlik families lists the first, and select tries them all.")
    response = source.response(split_formula(formula_of(entry))[0])
    families = families_for(entry, response)
    note(f"Trying the families whose support fits: {', '.join(families)}.")
    return entry.model_copy(update={"family": families})


def _unnamed(candidates: Candidates) -> Any:
    """A lone candidate set needs no name before each of its labels."""
    first, *others = candidates.values()
    return candidates if others or isinstance(first, jl.Model) else first


def _fitted(config: Config, candidates: Candidates, data: Any, over: Any) -> Any:
    groups = {"by": config.by[0] if len(config.by) == 1 else config.by or None, "over": over}
    first, *others = candidates.values()
    if others or not isinstance(first, jl.Model) or config.task == "select":
        if config.task == "fit":
            raise InputError("fit takes one model. To compare several, use select.")
        return jl.select(_unnamed(candidates), data, **config.given("criterion", "folds"), **groups, **config.options)
    if config.ranking is not None:
        raise InputError("`ranking` is for a selection, and there is only one model. Use `out` for its estimates.")
    if config.by or over:
        return jl.fit_many(first, data, **groups, **config.options)
    return jl.fit(first, data, **config.options)


def _check_size(candidates: Candidates, table: Table, source: Source) -> None:
    """Point to the search before an enumeration that is refused, or that would take long."""
    counts = []
    for one in candidates.values():
        for axis in getattr(one, "axes", ()):
            parameter = settled(model_of(one), table.names, source.roles).parameters.get(axis.subject)
            if not isinstance(axis, Subsets) or parameter is None or parameter.formula is None:
                continue
            formula = formulas.parse(parameter.formula)
            # Interactions need their main effects, so only the main effects are counted: a lower bound.
            terms = formula.plain or [term for term in formulas.terms_of(formula.text) if term.degree == 1]
            free, most = len(terms) - len(axis.keep), len(terms) if axis.max_terms is None else axis.max_terms
            counts.append(sum(math.comb(max(free, 0), size) for size in range(min(most - len(axis.keep), free) + 1)))
    if max(counts, default=0) > MOST_CANDIDATES:
        raise InputError(f"There are {max(counts):,} subsets, and the limit is {MOST_CANDIDATES:,}. {_SEARCH}")
    if max(counts, default=0) > 2**10 and sum(counts) * (table.any_length() or 0) > _LONG_JOB:
        note(f"Fitting {sum(counts):,} subsets may take long. {_SEARCH}")


def _studies(config: Config, study: Study, code: UserCode) -> dict[str, Any]:
    keywords = (study.model_extra or {}) | config.given("seed", "device")
    if study.function is not None:
        found = call(code.load(study.function), "study", **keywords)
    else:
        keywords = config.given("cluster", "lags", "init", "starts") | keywords
        functions = {key: code.load(reference) for key, reference in study.given("truth", "regressors").items()}
        candidates = _unnamed(_candidates(config, code, None))
        found = call(jl.study, "study", functions.pop("truth"), candidates, **keywords | functions)
    return {str(heading): one for heading, one in found.items()} if isinstance(found, Mapping) else {"Study": found}
