"""A selection as tables and words."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxlik.errors import check_whole
from jaxlik.fitting.results.display import alarms
from jaxlik.fitting.results.fits import Fit, Fits
from jaxlik.fitting.results.messages import STATUS_NAMES
from jaxlik.render import Displayed, Note, Report, Rounded, Table
from jaxlik.selection.criteria import TITLES
from jaxlik.selection.ranking import Ranking

IGNORES_SELECTION = (
    "The standard errors ignore the selection: they treat the winner as if it had been chosen in advance."
)
_CLOSE = 2.0  # a smaller difference in the criterion says little
_LONG = 40
_COMMA = re.compile(r", (?![^(]*\))")
_PLUS = re.compile(r" \+ (?![^(]*\))")


def estimates(ranking: Ranking) -> Any:
    fitted, winners = ranking.fitted, ranking.first[ranking.has_winner]
    parts: list[tuple[Any, ...]] = []
    for candidates, where, members in fitted.split(winners):
        fits = Fits(candidates.solution.take(members))
        row, column = np.nonzero(candidates.is_kept(members))
        names = np.array(fits.names, object)[column]
        parts.append((winners[where][row], names, fits.estimate[row, column], fits.se()[row, column]))
    # A key with no winner, or whose winner estimates nothing, still gets a row.
    bare = np.setdiff1d(ranking.first, np.concatenate([winners[:0], *(one[0] for one in parts)]))
    parts.append((bare, np.full(len(bare), None), *np.full((2, len(bare)), np.nan)))
    columns = list(map(np.concatenate, zip(*parts)))
    entries, names, estimate, se = (one[np.argsort(fitted.source[columns[0]], kind="stable")] for one in columns)
    status, n = STATUS_NAMES[fitted.status[entries]], np.rint(fitted.outcome("n")[entries]).astype(np.int64)
    frame = ranking.frame(entries, status=status, n=n, weight=ranking.weight[entries], name=names)
    frame = frame.assign(estimate=estimate, se=se)
    frame["candidate"] = frame["candidate"].where(ranking.has_winner[fitted.source[entries]], None)
    frame.attrs["note"] = IGNORES_SELECTION
    return frame


def summary(ranking: Ranking, top: int) -> Report:
    check_whole("top", top, 1)
    fitted, keys, doubts = ranking.fitted, ranking.fitted.dataset.keys, ranking.doubts()
    verdict, *rest = _of_one(ranking, top) if keys is None else _of_many(ranking, top)
    scope = f"on {fitted.outcome('n').max():,.0f} rows" if keys is None else f"for each of {len(keys):,} keys"
    title = f"Selection among {len(fitted.labels):,} candidates, {scope}"
    return Report(title, [verdict, *([Note(doubts, is_alarm=True)] if doubts else []), *rest])


def _of_one(ranking: Ranking, top: int) -> list[Displayed]:
    fitted, name, shown = ranking.fitted, ranking.names[0], ranking.order[:top]
    labels = fitted.labels[fitted.candidate[shown]]
    columns = [labels, STATUS_NAMES[fitted.status[shown]], fitted.k[shown], fitted.outcome("trace")[shown]]
    columns += [map(Rounded, one[shown]) for one in (fitted.loglik, ranking.values, ranking.delta)]
    columns.append([Rounded(one, 3) for one in ranking.weight[shown]])
    header = ["candidate", "status", "k", "effective", "loglik", name, "delta", "weight"]
    table = Table(header, list(zip(*columns)), f"The first {top}" * (len(ranking.order) > top), digits=3)
    if not ranking.has_winner[0]:
        return [Note("There is no winner.", is_alarm=True), table]
    words = f"The best by {TITLES[name]} is {labels[0]!r}, with weight {ranking.weight[shown[0]]:.2f}."
    if rivals := int((ranking.delta < _CLOSE).sum()) - 1:
        words += f" It is a close call: {rivals:,} more {'is' if rivals == 1 else 'are'} within {_CLOSE:g} of it."
    if name == "auto":
        words += " Some row or cluster has high leverage, where TIC would charge too little."
    winner = Table.of(estimates(ranking)[["name", "estimate", "se"]], "The winner's estimates")
    return [Note(words), *alarms(Fit(fitted.own(shown[:1]))), table, winner, Note(IGNORES_SELECTION)]


def _of_many(ranking: Ranking, top: int) -> list[Displayed]:
    fitted, has_winner, count = ranking.fitted, ranking.has_winner, len(ranking.fitted.labels)
    criteria = ", ".join(f"{TITLES[name]} for {n:,}" for name, n in Counter(ranking.names[has_winner]).most_common())
    words = f"{has_winner.sum():,} of {len(has_winner):,} keys have a winner" + f", by {criteria}" * bool(criteria)
    close = np.bincount(fitted.source[ranking.delta < _CLOSE], minlength=len(has_winner)) > 1
    words += f". For {close.sum():,} it is a close call, with a rival within {_CLOSE:g}."
    wins = np.bincount(fitted.candidate[ranking.first[has_winner]], minlength=count)
    weight = np.bincount(fitted.candidate, ranking.weight, count) / max(has_winner.sum(), 1)
    statuses = {
        int(x): np.bincount(fitted.candidate[fitted.status == x], minlength=count) for x in np.unique(fitted.status)
    }
    rows = [
        [fitted.labels[c], wins[c], Rounded(weight[c], 3), *(one[c] for one in statuses.values())]
        for c in np.lexsort((-weight, -wins))[:top]
    ]
    header = ["candidate", "wins", "mean weight", *STATUS_NAMES[list(statuses)]]
    table = Table(header, rows, f"The {top} that win most often" * (count > top))
    return [Note(words, is_alarm=not has_winner.all()), table]


def beside_first(labels: Sequence[str]) -> list[str]:
    """If some are long, spell each by how it differs from the first, which is "best": "poisson: best - age + sex"."""
    if max(map(len, labels), default=0) <= _LONG:
        return list(labels)
    parts = [label.split(": ", 1) if ": " in label else ["", label] for label in labels]
    best, short = _terms(parts[0][1]), []
    for label, (name, rest) in zip(labels, parts):
        terms = _terms(rest)
        changes = [f"- {x}" for x in best if x not in terms] + [f"+ {x}" for x in terms if x not in best]
        relative = " ".join([f"{name}:"] * bool(name) + ["best", *changes])
        short.append(min(label, relative, key=len) if len(best) > 1 else label)
    return short


def _terms(label: str) -> list[str]:
    """The parts of "a + b, scale ~ a" are a, b and scale.a."""
    found = []
    for part in _COMMA.split(label):
        parameter, _, terms = part.rpartition(" ~ ")
        found += [f"{parameter}.{x}" if parameter else x for x in _PLUS.split(terms) if x != "1"]
    return found
