"""A result as headed sections for a reader, and as a record for a program."""

from dataclasses import fields, replace
from typing import Any

from jaxlik.data.tables import is_pandas
from jaxlik.errors import InputError
from jaxlik.fitting.results.fits import Fit, Fits
from jaxlik.render import Displayed, Note, Report, Table
from jaxlik.selection.display import IGNORES_SELECTION
from jaxlik.selection.labels import beside_first
from jaxlik.selection.oracle.certificate import Certificate
from jaxlik.selection.result import Selection
from jaxlik.study.results import Study

_OF_A_FIT = "status ok message n k names estimate params loglik effective_params tic aic bic cross_entropy"


def sections_of(result: Any, top: int) -> dict[str, list[Displayed]]:
    if isinstance(result, Selection):
        return _of_selection(result, top)
    if isinstance(result, Fits):
        shown = head(result[:top].to_frame(), top * len(result.names), len(result) * len(result.names))
        return {"Fits": [result.summary()], "Estimates": [shown]}
    if isinstance(result, Certificate):
        return {"Certificate": [result.summary(top)]}
    if is_pandas(result, "DataFrame"):
        return {"Table": [Table.of(result)]}
    if not isinstance(result, Displayed) and not hasattr(result, "summary"):
        raise InputError(
            f"Expected a fit, a selection, a study, a certificate or a table, not {type(result).__name__}."
        )
    return {type(result).__name__: [result.summary() if hasattr(result, "summary") else result]}


def _of_selection(selection: Selection, top: int) -> dict[str, list[Displayed]]:
    summary = selection.summary(top)
    if not isinstance(selection.criterion, str):
        winners = selection.estimates
        shown = winners[winners["key"].isin(selection.winners.index[:top])]
        return {"Ranking": [summary], "Winners": [head(shown, len(shown), len(winners)), Note(IGNORES_SELECTION)]}
    # The summary ends with the winner's estimates, which get a fuller section here.
    end = next(place for place, block in enumerate(summary.blocks) if isinstance(block, Table))
    table: Any = summary.blocks[end]
    labels = beside_first([row[0] for row in table.rows])
    table = replace(table, rows=[(label, *row[1:]) for label, row in zip(labels, table.rows)])
    sections: dict[str, list[Displayed]] = {"Ranking": [Report(summary.title, [*summary.blocks[:end], table])]}
    if has_winner(selection):
        sections["Winner"] = [selection.best.summary()]
    return sections


def has_winner(selection: Selection) -> bool:
    return bool(selection.table["weight"].any())


def head(frame: Any, top: int, total: int | None = None) -> Table:
    """The first rows of a table, which may itself be the start of one with `total` rows."""
    total = len(frame) if total is None else total
    return Table.of(frame.head(top), f"The first {top:,} of {total:,} rows" * (total > top))


def estimates_of(result: Any) -> Any:
    """The table that `out` holds."""
    if not isinstance(result, Selection):
        return result.to_frame()
    if not isinstance(result.criterion, str) or not has_winner(result):
        return result.estimates
    frame = result.best.to_frame()
    frame.insert(0, "candidate", result.table["candidate"].iloc[0])
    return frame


def record_of(result: Any) -> Any:
    """The result's attributes, by their names in Python."""
    if isinstance(result, Fit | Fits):
        record = {"model": repr(result.model)} | ({"keys": result.keys} if isinstance(result, Fits) else {})
        return record | {name: getattr(result, name) for name in _OF_A_FIT.split()} | {"se": result.se()}
    if isinstance(result, Selection):
        if isinstance(result.criterion, str):
            winners = {"best": record_of(result.best) if has_winner(result) else None}
        else:
            winners = {"winners": result.winners, "estimates": result.estimates}
        return {"criterion": result.criterion, **winners, "table": result.table}
    if isinstance(result, Study):
        return {name: getattr(result, name) for name in ("ok", "verdict", "replicates", *Study.TABLES)}
    if isinstance(result, Certificate):
        names = ["ok", "ruled_out", *(one.name for one in fields(result))]
        return {name: record_of(getattr(result, name)) for name in names}
    return result
