"""What a job prints and writes."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from jaxlik.cli.config import Config
from jaxlik.cli.job import Outcome
from jaxlik.cli.terminal import note, print_json, say, show
from jaxlik.data.export import TABLE_EXTENSIONS, check_writable, write_table
from jaxlik.data.tables import is_pandas
from jaxlik.errors import InputError
from jaxlik.fitting.results.fits import Fit, Fits
from jaxlik.render import Note, Report
from jaxlik.report import EXTENSIONS, NO_PLOTS, Sections, can_plot, head, illustrated, sections_of, write_page
from jaxlik.selection.oracle.certificate import Certificate
from jaxlik.selection.result import Selection, has_winner
from jaxlik.study.results import Study

_OF_A_FIT = "status ok message n k names estimate params loglik effective_params tic aic bic cross_entropy"
_MOST_COLUMNS = 4  # of the second file, shown beside its predictions


def check_files(config: Config) -> None:
    """Refuse, before any fitting, a file that could not be written or that the job needs for something else."""
    taken = [Path(name).resolve() for name in (config.data, config.predict and config.predict.file) if name]
    for name in config.outputs:
        file = check_writable(name, EXTENSIONS if name is config.report else TABLE_EXTENSIONS).resolve()
        if any(file == other or (file.exists() and other.exists() and file.samefile(other)) for other in taken):
            raise InputError(f"Cannot write {name}: this job also reads it, or writes something else to it.")
        taken.append(file)
    if config.report is not None and not can_plot():
        note(NO_PLOTS)


def deliver(outcome: Outcome, config: Config, as_json: bool, warnings: Sequence[str]) -> None:
    if config.out is not None:
        write_table(_main_table(outcome), config.out)
    if config.ranking is not None:
        write_table(outcome.result.table, config.ranking)
    for table, options in ((outcome.tests, config.test), (outcome.predictions, config.predict)):
        if table is not None and options is not None and options.out is not None:
            write_table(table, options.out)
    if config.report is not None:
        source = [Note(f"Data: {Path(config.data).name}")] if config.data else []
        sections = _sections(outcome, config, illustrated)
        write_page(config.report, config.title, [*source, *map(Note, warnings)], sections)
    if as_json:
        print_json(_record(outcome) | {"warnings": list(warnings)})
    else:
        sections = _sections(outcome, config, sections_of)
        headed = [Report(f"== {name} ==" * (len(sections) > 1), blocks) for name, blocks in sections.items()]
        show(Report(config.title or "", headed))
    if outcome.problem is not None:
        raise InputError(outcome.problem)
    if config.outputs:
        say(f"Wrote {', '.join(config.outputs)}.")
    if config.predict is not None and config.predict.out is None and not as_json:
        note("To keep the predictions, set `predict.out` to a file's name.")


def _sections(outcome: Outcome, config: Config, of: Callable[[Any, int], Sections]) -> Sections:
    sections = {} if outcome.result is None else of(outcome.result, config.top)
    if outcome.certificate is not None:
        sections |= of(outcome.certificate, config.top)
    if outcome.tests is not None:
        sections["Tests"] = [*_discoveries(outcome.tests), head(outcome.tests, config.top)]
        if "candidate" in outcome.tests:
            sections["Tests"] += [Note("These tests ignore the selection, so the p-values may be too small.")]
    if outcome.predictions is not None:
        added = outcome.predictions.attrs["added"]
        columns = [name for name in outcome.predictions if name not in added][:_MOST_COLUMNS] + added
        sections["Predictions"] = [head(outcome.predictions[columns], config.top)]
        if any("_lower" in name for name in added):
            sections["Predictions"] += [Note("The intervals are for the predicted value, not for a new response.")]
    for heading, study in outcome.studies.items():
        sections[heading] = [block for blocks in of(study, config.top).values() for block in blocks]
    return sections


def _discoveries(tests: Any) -> list[Note]:
    if "adjusted" not in tests:
        return []
    return [
        Note(f"{term}: {(one < 0.05).sum():,} of {one.count():,} adjusted p-values are below 0.05.")
        for term, one in tests.groupby("term", sort=False)["adjusted"]
    ]


def _main_table(outcome: Outcome) -> Any:
    import pandas as pd

    if outcome.result is not None:
        return _estimates_of(outcome.result)
    tables: dict[tuple[str, str], Any] = {}
    for heading, one in outcome.studies.items():
        if isinstance(one, Study):
            tables |= {(heading, name): getattr(one, name) for name in Study.TABLES}
        else:
            tables[heading, ""] = one if is_pandas(one, "DataFrame") else _estimates_of(one)
    stacked = pd.concat(tables, names=["study", "table"]).reset_index(["study", "table"], allow_duplicates=True)
    return stacked.reset_index(drop=True)


def _record(outcome: Outcome) -> dict[str, Any]:
    record = {} if outcome.result is None else _record_of(outcome.result)
    extras = {"test": outcome.tests, "predict": outcome.predictions, "certificate": outcome.certificate}
    record |= {name: _record_of(one) for name, one in extras.items() if one is not None}
    if outcome.studies:
        record["study"] = {heading: _record_of(one) for heading, one in outcome.studies.items()}
    return record


def _estimates_of(result: Any) -> Any:
    """The table that `out` holds."""
    if not isinstance(result, Selection):
        return result.to_frame()
    if not isinstance(result.criterion, str) or not has_winner(result):
        return result.estimates
    frame = result.best.to_frame()
    frame.insert(0, "candidate", result.table["candidate"].iloc[0])
    return frame


def _record_of(result: Any) -> Any:
    """The result's attributes, by their names in Python."""
    if isinstance(result, Fit | Fits):
        record = {"model": repr(result.model)} | ({"keys": result.keys} if isinstance(result, Fits) else {})
        return record | {name: getattr(result, name) for name in _OF_A_FIT.split()} | {"se": result.se()}
    if isinstance(result, Selection):
        if isinstance(result.criterion, str):
            winners = {"best": _record_of(result.best) if has_winner(result) else None}
        else:
            winners = {"winners": result.winners, "estimates": result.estimates}
        return {"criterion": result.criterion, **winners, "table": result.table}
    if isinstance(result, Study):
        return {name: getattr(result, name) for name in ("ok", "verdict", "replicates", *Study.TABLES)}
    if isinstance(result, Certificate):
        names = ["ok", "ruled_out", *(one.name for one in fields(result))]
        return {name: _record_of(getattr(result, name)) for name in names}
    return result
