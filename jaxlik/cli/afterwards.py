"""Tests and predictions from whatever was fitted: one fit, a batch, or the winners of a selection."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxlik.cli.config import Predict, Test
from jaxlik.cli.usercode import call
from jaxlik.errors import DataWarning, InputError, warn
from jaxlik.fitting.results.answers import Estimate
from jaxlik.fitting.results.fits import Fit, Fits
from jaxlik.fitting.results.observed import response_levels
from jaxlik.inference.significance import adjusted
from jaxlik.selection.result import Selection, has_winner

_CELLS = 2**21  # fits × rows in one call of `predict`


def _winners(result: Any) -> Iterator[tuple[dict[str, str], Fit | Fits]]:
    """The fits to question, in batches of one model. A selection's come with the name of their candidate."""
    if not isinstance(result, Selection):
        yield {}, result
    elif isinstance(result.criterion, str):
        if has_winner(result):
            yield {"candidate": result.table["candidate"].iloc[0]}, result.best
    else:
        winners = result.winners
        for label in winners.dropna().unique():
            fits = result.fits[label]
            yield {"candidate": label}, fits[winners.to_numpy()[_places(winners.index, fits.keys)] == label]


def _places(keys: Any, wanted: Any) -> np.ndarray:
    """Where each wanted label is among `keys`, or -1. Labels may be tuples."""
    import pandas as pd

    index = lambda labels: pd.Index(list(labels), dtype=object, tupleize_cols=False)
    return index(keys).get_indexer(index(wanted))


def tests(result: Any, test: Test) -> Any:
    """A row for each term, and for each key. A winner that lacks the term has no p-value."""
    import pandas as pd

    parts, options = [], test.model_extra or {}
    for term in test.term:
        found, refusals = [], []
        for lead, fits in _winners(result):
            keys = {"key": fits.keys} if isinstance(fits, Fits) else {}
            columns: dict[str, Any] = dict.fromkeys(("statistic", "df", "pvalue"), np.nan)
            try:
                hypothesis = call(fits.test, "test", term, **options)
                columns = {name: getattr(hypothesis, name) for name in columns}
            except InputError as error:
                refusals.append(error)
            rows = range(len(fits) if isinstance(fits, Fits) else 1)
            found.append(pd.DataFrame(keys | lead | {"term": term} | columns, index=rows))
        if refusals and len(refusals) == len(found):
            if not isinstance(result, Selection):
                raise refusals[0]
            warn(f"No winner can be tested for {term!r}. {refusals[0]}", DataWarning)
        if found:
            part = pd.concat(found, ignore_index=True)
            if "key" in part:
                part["adjusted"] = adjusted(part["pvalue"].to_numpy(float), test.adjust)
            parts.append(part.sort_values("pvalue", kind="stable"))
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=["term", "pvalue"])


def predictions(result: Any, new: Any, predict: Predict, by: Sequence[str]) -> Any:
    """The new rows with their predictions, each by its own group's fit. With `over`, every row for every member."""
    import pandas as pd

    options = dict(predict.model_extra or {})
    if "p" not in options:
        options.setdefault("level", 0.95)
    if predict.average:
        if not isinstance(result, Selection) or not isinstance(result.criterion, str) or predict.model_extra:
            raise InputError("predict.average gives the mean of a selection without `by`, and takes no other keys.")
        parts = [pd.DataFrame(_columns("prediction", result.predict(new)))]
    else:
        labels = new[by[0]] if len(by) == 1 else list(zip(*(new[name] for name in by)))
        parts = []
        for _, fits in _winners(result):
            parts += _by_group(fits, new, labels, options) if by else [_for_all_rows(fits, new, options)]
    found = pd.concat(parts) if parts else pd.DataFrame({"prediction": []})
    if by and (lacking := len(new) - len(found)):
        warn(f"{lacking:,} of the rows to predict are in a group that has no fit.", DataWarning)
    levels = next((response_levels(fits) for _, fits in _winners(result)), None) if "p" not in options else None
    found = found.rename(columns=lambda name: _unused(_by_level(name, levels), new.columns))
    table = new.join(found).reset_index(drop=True)
    table.attrs["added"] = list(found.columns)
    return table


def _by_level(name: str, levels: np.ndarray | None) -> str:
    """The mean of a category is the chance of each level, or of the second of two. Name that level."""
    if levels is None or not name.startswith("prediction"):
        return name
    stem, _, code = name.rstrip("]").partition("[")
    return f"{stem}[{levels[int(code or 1)]}]"


def _unused(name: str, taken: Any) -> str:
    return _unused(f"{name}_", taken) if name in taken else name


def _for_all_rows(fits: Fit | Fits, new: Any, options: dict[str, Any]) -> Any:
    import pandas as pd

    found = call(fits.predict, "predict", new, **options)
    if isinstance(fits, Fit):
        return pd.DataFrame(_columns("prediction", found))
    member, row = np.divmod(np.arange(len(fits) * len(new)), len(new))
    return pd.DataFrame({"key": fits.keys[member], **_columns("prediction", found, (member, row))}, index=row)


def _by_group(fits: Any, new: Any, labels: Any, options: dict[str, Any]) -> Iterator[Any]:
    import pandas as pd

    owner = _places(fits.keys, labels)
    rows = np.argsort(owner, kind="stable")[np.sum(owner < 0) :]
    # Every fit in a call predicts every row of it, so a call takes only a few groups and their rows.
    pending = [rows] * bool(len(rows))
    while pending:
        rows = pending.pop()
        members, member = np.unique(owner[rows], return_inverse=True)
        if len(members) > 1 and len(members) * len(rows) > _CELLS:
            pending += np.array_split(rows, 2)
            continue
        found = call(fits[members].predict, "predict", new.iloc[rows], **options)
        yield pd.DataFrame(_columns("prediction", found, (member, np.arange(len(rows)))), index=rows)


def _columns(name: str, found: Any, where: Any = ...) -> dict[str, np.ndarray]:
    """Whatever `predict` gave, as flat columns."""
    if isinstance(found, dict):
        parts = found
    elif isinstance(found, Estimate):
        parts = {name: found.estimate} | {f"{name}_{part}": getattr(found, part) for part in ("se", "lower", "upper")}
    else:
        values = found[where]
        suffix = lambda entry: f"[{', '.join(map(str, entry))}]" * bool(entry)
        return {name + suffix(entry): values[(slice(None), *entry)] for entry in np.ndindex(*values.shape[1:])}
    return {key: column for one, part in parts.items() for key, column in _columns(one, part, where).items()}
