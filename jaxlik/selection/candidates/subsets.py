"""Subsets of a formula's terms, or of a vector's entries."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations
from typing import Any

import numpy as np

from jaxlik.data import formulas
from jaxlik.data.encoders import Design, Term
from jaxlik.errors import InputError, check_whole, did_you_mean
from jaxlik.fitting.batch import Batch
from jaxlik.fitting.layout import Layout
from jaxlik.model.links import Elementwise
from jaxlik.model.model import Model
from jaxlik.model.parameters import Parameter
from jaxlik.selection.candidates.sets import MOST_CANDIDATES, CandidateSet, Choices, each_of


def subsets(model: Any, *, of: str | None = None, keep: Any = (), max_terms: int | None = None) -> Any:
    """Every subset of a parameter's terms, as candidates for `select`.

    A factor's columns move together, an interaction needs its main effects, and the intercept and offsets stay.

    Args:
        model: A model or a candidate set. A dict or list of them gives a dict or list of sets.
        of: The parameter; by default the first with a formula, or else the first real vector. A vector's terms are its
            entries, which are 0 when left out.
        keep: Terms, or a vector's positions, that are in every subset. They count towards `max_terms`.
    """
    return each_of(model, "subsets", lambda one: one.crossed(Subsets.of(one, of, keep, max_terms)))


def _is_vector(parameter: Parameter) -> bool:
    return parameter.formula is None and parameter.link == Elementwise("identity") and parameter.declared_shape != ()


@dataclass(frozen=True, eq=False)
class Subsets:
    parameter: str
    keep: tuple[Any, ...]
    max_terms: int | None

    @classmethod
    def of(cls, given: CandidateSet, name: str | None, keep: Any, max_terms: int | None) -> "Subsets":
        parameters = given.model.parameters
        eligible = [x for x, one in parameters.items() if one.formula is not None]
        eligible += [x for x, one in parameters.items() if _is_vector(one)]
        if not eligible:
            raise InputError(f"Subsets vary the terms of a formula or a real vector, and {given.model!r} has neither.")
        if name is not None and name not in eligible:
            raise InputError(f"of={name!r} is no parameter with a formula or entries. {did_you_mean(name, eligible)}")
        if max_terms is not None:
            check_whole("max_terms", max_terms, 0)
        return cls(name or eligible[0], (keep,) if isinstance(keep, str | int) else tuple(keep), max_terms)

    @property
    def subject(self) -> str:
        return self.parameter

    def optional_terms(self, layout: Layout) -> "OptionalTerms":
        name, design = self.parameter, layout.binding.designs.get(self.parameter)
        if design is None:
            entries = layout.names[layout.slices[name]]
            terms = [Term(entry, frozenset([entry]), (j,)) for j, entry in enumerate(entries)]
            is_kept, has_intercept = self._kept_entries(entries), False
        else:
            terms = [term for term in design.terms if term.factors]
            has_intercept = len(terms) < len(design.terms) or not layout.model.parameters[name].intercept
            is_kept = self._kept_terms(terms)
        most = len(terms) if self.max_terms is None else self.max_terms
        if is_kept.sum() > most:
            raise InputError(f"keep holds {is_kept.sum()} terms, with their main effects, and max_terms is {most}.")
        return OptionalTerms(layout, name, terms, is_kept, most, has_intercept)

    def choices(self, batch: Batch) -> Choices:
        optional = self.optional_terms(batch.layout)
        return optional.choices(*_enumerate(optional))

    def _kept_entries(self, entries: Sequence[str]) -> np.ndarray:
        wanted = [one if isinstance(one, str) else f"{self.parameter}[{one}]" for one in self.keep]
        for text in set(wanted) - set(entries):
            raise InputError(f"keep names {text!r}, which is not an entry. {did_you_mean(text, entries)}")
        return np.isin(entries, wanted)

    def _kept_terms(self, terms: Sequence[Term]) -> np.ndarray:
        by_label, wanted = {term.label: term.factors for term in terms}, []
        for text in map(str, self.keep):
            if text in by_label or frozenset([text]) in by_label.values():
                wanted.append(by_label.get(text, frozenset([text])))
                continue
            for term in formulas.terms_of(text):
                factors = frozenset(one.expr for one in term.factors if one.eval_method.name != "LITERAL")
                if factors and factors not in by_label.values():
                    raise InputError(f"keep names {str(term)!r}, which is not a term. {did_you_mean(term, by_label)}")
                wanted.append(factors)
        return np.array([any(term.factors <= factors for factors in wanted) for term in terms], bool)


@dataclass(frozen=True, eq=False)
class OptionalTerms:
    """The T terms of one parameter that may come and go, in order of degree."""

    layout: Layout
    parameter: str
    terms: Sequence[Term]
    is_kept: np.ndarray  # (T,)
    most: int
    has_intercept: bool

    @property
    def design(self) -> Design | None:
        return self.layout.binding.designs.get(self.parameter)

    @cached_property
    def needs(self) -> np.ndarray:
        """(T, T): whether the row's term needs the column's."""
        pairs = [[other.factors < term.factors for other in self.terms] for term in self.terms]
        return np.array(pairs, bool).reshape(len(self.terms), len(self.terms))

    @property
    def is_maskable(self) -> bool:
        """Whether every subset's own design is some columns of the full one.

        A term's factors lose their baselines where another term spans its margin. That is the same in every subset if
        the margin is a term itself, since the term then needs it.
        """
        factors = set() if self.design is None else set(self.design.levels)
        present: set[frozenset[str]] = {frozenset()} if self.has_intercept else set()
        present |= {term.factors for term in self.terms}
        for term in (term for term in self.terms if term.factors & factors):
            categorical, numeric = term.factors & factors, term.factors - factors
            rivals = [one.factors for one in self.terms if one.factors - factors == numeric]
            rivals = [one for one in rivals if not (one <= term.factors or one >= term.factors)]
            for size in range(len(categorical)):
                for margin in (numeric | set(some) for some in combinations(categorical, size)):
                    if margin not in present and any(margin <= rival for rival in rivals):
                        return False
        return True

    def choices(self, chosen: np.ndarray, sums: np.ndarray | None = None) -> Choices:
        """The subsets with the (C, T) `chosen` terms. `sums` are those terms joined by +, if already known."""
        layout, name, design = self.layout, self.parameter, self.design
        if sums is None:
            names = np.array([term.label for term in self.terms], object)
            sums = np.array([" + ".join(names[row]) for row in chosen], object)
        sums[sums == ""] = "1" if self.has_intercept else "0"
        is_main = name == next(iter(layout.model.parameters)) or design is None
        labels = sums if is_main else f"{name} ~ " + sums
        keep = np.ones((len(chosen), layout.size), bool)
        for term, is_chosen in zip(self.terms, chosen.T):
            keep[:, coordinates_of(layout, name, term)] = is_chosen[:, None]
        if design is None:
            return Choices(labels, keep=keep)
        offsets = [f"offset({one})" for one in formulas.parse(layout.model.parameters[name].formula or "").offsets]
        lead = ["0"] * (not self.has_intercept)
        return Choices(labels, partial(_with_terms, name, lead, sums, offsets), keep, is_batched=self.is_maskable)


def _with_terms(name: str, lead: list[str], sums: np.ndarray, offsets: list[str], model: Model, choice: int) -> Model:
    return model.update(**{name: " + ".join(dict.fromkeys([*lead, sums[choice], *offsets]))})


def coordinates_of(layout: Layout, name: str, term: Term) -> np.ndarray:
    """Where a parameter's term lies in β."""
    where = layout.slices[name]
    if name not in layout.binding.designs:
        return where.start + np.array(term.columns, int)
    return (np.arange(where.start, where.stop, layout.widths[name])[:, None] + np.array(term.columns, int)).ravel()


def _enumerate(optional: OptionalTerms) -> tuple[np.ndarray, np.ndarray]:
    """(C, T): which terms each subset has; and those terms joined by +."""
    terms, is_kept, needs = optional.terms, optional.is_kept, optional.needs
    # A subset is its parent and one more term, so the count is known to be too large before anything wide is built.
    is_margin, sizes, parents = needs.any(axis=0), np.array([is_kept.sum()], np.int16), []
    margins = is_kept[None, is_margin]
    for j in range(len(terms)):
        parent = np.flatnonzero(margins[:, needs[j, is_margin]].all(axis=1) & (sizes < optional.most) & ~is_kept[j])
        if len(sizes) + len(parent) > MOST_CANDIDATES:
            raise InputError(
                f"{len(terms)} terms have more than {MOST_CANDIDATES:,} subsets, which is the limit. Set max_terms or "
                "keep, or search with jl.stepwise (width= makes it a beam search)."
            )
        parents.append(parent)
        margins = np.concatenate([margins, margins[parent] | (np.flatnonzero(is_margin) == j)])
        sizes = np.concatenate([sizes, sizes[parent] + 1])
    chosen, sums = np.tile(is_kept, (len(sizes), 1)), np.array([""], object)
    for j, (term, parent) in enumerate(zip(terms, parents)):
        children = slice(len(sums), len(sums) + len(parent))
        chosen[children] = chosen[parent]
        chosen[children, j] = True
        stems = sums if is_kept[j] else sums[parent]
        grown = np.where(stems == "", term.label, stems + f" + {term.label}")
        sums = grown if is_kept[j] else np.concatenate([sums, grown])
    return chosen, sums
