"""Every subset of a formula's terms."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from jaxlik.data import formulas
from jaxlik.data.dataset import Dataset
from jaxlik.data.encoders import Design, Term
from jaxlik.errors import InputError, did_you_mean
from jaxlik.fitting.api import Options
from jaxlik.model.model import Model
from jaxlik.selection.candidates import CandidateSet, Lineup

MOST_SUBSETS = 2**21


def subsets(model: Model, *, keep: str | Sequence[str] = (), max_terms: int | None = None) -> "Subsets":
    """Every subset of the terms of the model's first formula, as candidates for `select`.

    A factor's columns move together, an interaction needs its main effects, and the intercept and offsets stay. The
    terms in `keep` are in every subset, and count towards `max_terms`.
    """
    if not isinstance(model, Model):
        raise InputError(f"subsets needs a jl.Model, not {type(model).__name__}.")
    parameter = next((name for name, one in model.parameters.items() if one.formula is not None), None)
    if parameter is None:
        raise InputError(f"subsets varies the terms of a formula, and {model!r} has none.")
    if max_terms is not None and not (isinstance(max_terms, int | np.integer) and max_terms >= 0):
        raise InputError(f"max_terms must be a whole number, 0 or above, not {max_terms!r}.")
    return Subsets(model, parameter, (keep,) if isinstance(keep, str) else tuple(keep), max_terms)


@dataclass(frozen=True, eq=False)
class Subsets(CandidateSet):
    full: Model
    parameter: str
    keep: tuple[str, ...]
    max_terms: int | None

    @property
    def model(self) -> Model:
        return self.full

    def lineups(self, model: Model, dataset: Dataset, options: Options) -> Iterator[Lineup]:
        batch = options.batch(model, dataset)
        design = batch.layout.binding.designs[self.parameter]
        terms = [term for term in design.terms if term.factors]
        has_intercept = len(terms) < len(design.terms) or not model.parameters[self.parameter].intercept
        chosen, labels = _enumerate(terms, self._kept(terms), self.max_terms)
        labels[labels == ""] = "1" if has_intercept else "0"
        offsets = formulas.parse(model.parameters[self.parameter].formula or "").offsets

        def model_of(candidate: int) -> Model:
            parts = ["0"] * (not has_intercept) + [labels[candidate], *(f"offset({one})" for one in offsets)]
            return model.update(**{self.parameter: " + ".join(dict.fromkeys(parts))})

        if not _is_maskable(design, terms, has_intercept):
            for candidate in range(len(labels)):
                yield Lineup(labels[candidate : candidate + 1], options.batch(model_of(candidate), dataset))
            return
        is_dropped = np.zeros((len(chosen), len(design.names)), bool)
        for term, is_chosen in zip(terms, chosen.T):
            is_dropped[:, term.columns] = ~is_chosen[:, None]
        keep, sources = ~batch.layout.columns_to_coordinates(self.parameter, is_dropped), len(batch)
        batch = batch.take(np.repeat(np.arange(sources), len(keep)))
        yield Lineup(labels, replace(batch, keep=np.tile(keep, (sources, 1))), model_of)

    def _kept(self, terms: Sequence[Term]) -> np.ndarray:
        by_label, wanted = {term.label: term.factors for term in terms}, []
        for text in self.keep:
            if text in by_label or frozenset([text]) in by_label.values():
                wanted.append(by_label.get(text, frozenset([text])))
                continue
            for term in formulas.terms_of(text):
                factors = frozenset(one.expr for one in term.factors if one.eval_method.name != "LITERAL")
                if factors and factors not in by_label.values():
                    raise InputError(f"keep names {str(term)!r}, which is not a term. {did_you_mean(term, by_label)}")
                wanted.append(factors)
        return np.array([any(term.factors <= factors for factors in wanted) for term in terms], bool)


def _enumerate(terms: Sequence[Term], is_kept: np.ndarray, max_terms: int | None) -> tuple[np.ndarray, np.ndarray]:
    """(C, T): which terms each subset has; and its label. Terms come in order of degree."""
    most = len(terms) if max_terms is None else max_terms
    if is_kept.sum() > most:
        raise InputError(f"keep holds {is_kept.sum()} terms, with their main effects, and max_terms is {most}.")
    chosen, sizes, parents = is_kept[None].copy(), np.array([is_kept.sum()]), []
    for j, term in enumerate(terms):
        margins = [i for i, other in enumerate(terms) if other.factors < term.factors]
        parents.append(np.flatnonzero(chosen[:, margins].all(axis=1) & (sizes < most) & ~is_kept[j]))
        if len(chosen) + len(parents[j]) > MOST_SUBSETS:
            raise InputError(
                f"{len(terms)} terms have more than {MOST_SUBSETS:,} subsets, which is the limit. Set max_terms or "
                "keep, or use a stepwise or beam search."
            )
        chosen = np.concatenate([chosen, chosen[parents[j]] | (np.arange(len(terms)) == j)])
        sizes = np.concatenate([sizes, sizes[parents[j]] + 1])
    labels = np.array([""], object)
    for term, parent, is_always in zip(terms, parents, is_kept):
        stems = labels if is_always else labels[parent]
        grown = np.where(stems == "", term.label, stems + f" + {term.label}")
        labels = grown if is_always else np.concatenate([labels, grown])
    return chosen, labels


def _is_maskable(design: Design, terms: Sequence[Term], has_intercept: bool) -> bool:
    """Whether every subset's own design is some columns of the full one.

    A term's factors lose their baselines where another term spans its margin. That is the same in every subset if the
    margin is a term itself, since the term then needs it.
    """
    present = {term.factors for term in terms} | ({frozenset()} if has_intercept else set())
    for term in terms:
        categorical = term.factors & design.levels.keys()
        numeric = term.factors - categorical
        rivals = [one.factors for one in terms if one.factors - design.levels.keys() == numeric]
        rivals = [one for one in rivals if not (one <= term.factors or one >= term.factors)]
        for size in range(len(categorical)):
            for margin in (numeric | set(some) for some in combinations(categorical, size)):
                if margin not in present and any(margin <= rival for rival in rivals):
                    return False
    return True
