"""The commands, their exit codes, and how mistakes and warnings are shown."""

import contextvars
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxlik.cli import about
from jaxlik.cli.config import Config, read_config, validated
from jaxlik.cli.flags import AS_FLAGS, FLAGS, as_keys, with_flags
from jaxlik.cli.job import carry_out
from jaxlik.cli.output import check_files, deliver
from jaxlik.cli.terminal import SPELLINGS, note, say
from jaxlik.cli.usercode import UserCode
from jaxlik.engine.runtime.cache import use_cache
from jaxlik.errors import DataWarning, FitWarning, InputError

SUCCESS, BAD_INPUT, UNTRUSTWORTHY = 0, 2, 3

app = typer.Typer(
    help="Maximum likelihood from a data file. Exit codes: 0 success, 2 bad input, 3 a fit not to be trusted.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

File = Annotated[str, typer.Argument(help="A .csv, .tsv, .txt, .parquet or .xlsx file, or a folder of Parquet files.")]
Formula = Annotated[str | None, typer.Argument(help="Such as 'y ~ x + z', 'y ~ .' or a column's name. It is code.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, not tables.", rich_help_panel="Output")]
NoCache = Annotated[bool, typer.Option("--no-cache", help="Keep no compiled code.", rich_help_panel="Computing")]


def fit(file: File, formula: Formula = None, json: Json = False, no_cache: NoCache = False, **flags: Any) -> int:
    """Fit one model, to all rows or to each group."""
    return _from_flags("fit", file, formula, flags, json, no_cache)


def select(file: File, formula: Formula = None, json: Json = False, no_cache: NoCache = False, **flags: Any) -> int:
    """Rank families, or subsets of the terms. With no --family, try each one whose support fits."""
    return _from_flags("select", file, formula, flags, json, no_cache)


def run(
    config: Annotated[Path, typer.Argument(help="A TOML file. It is code, as are the files that it names.")],
    json: Json = False,
    no_cache: NoCache = False,
    **flags: Any,
) -> int:
    """Do what a config file says: a fit, a selection, a certificate or a study."""
    changes = validated({"data": "", **as_keys(flags)}).given(*flags)  # these paths are from the current folder
    return _execute(read_config(config).model_copy(update=changes), json, no_cache)


app.command()(with_flags(fit, [name for name, (group, _) in FLAGS.items() if group != "Selection"]))
app.command()(with_flags(select, FLAGS))
app.command()(with_flags(run, ["out", "ranking", "report", "top", "device", "seed"]))


@app.command()
def families(json: Json = False) -> None:
    """List the families, with their supports and parameters."""
    about.families(json)


@app.command()
def info(json: Json = False) -> None:
    """Show versions, devices and the compilation cache."""
    about.info(json)


def _from_flags(task: str, file: str, formula: str | None, flags: dict[str, Any], json: bool, no_cache: bool) -> int:
    SPELLINGS.set(AS_FLAGS)
    return _execute(validated({"task": task, "data": file, "formula": formula, **as_keys(flags)}), json, no_cache)


def _execute(config: Config, json: bool, no_cache: bool) -> int:
    check_files(config)
    if not no_cache:
        try:
            use_cache()
        except InputError as error:
            note(f"Compiled code will not be kept. {error}")
    seen: dict[str, type[Warning]] = {}

    def show(message: Warning | str, category: type[Warning], *place: Any, **rest: Any) -> None:
        if str(message) not in seen:
            seen[str(message)] = category
            say(f"warning: {message}")

    with warnings.catch_warnings(), UserCode() as code:
        warnings.simplefilter("always", FitWarning)
        warnings.simplefilter("always", DataWarning)
        warnings.showwarning = show  # type: ignore[assignment]
        outcome = carry_out(config, code)
        deliver(outcome, config, json, [text for text, kind in seen.items() if kind in (FitWarning, DataWarning)])
    return UNTRUSTWORTHY if FitWarning in seen.values() else SUCCESS


def dispatch(arguments: Sequence[str] | None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    return contextvars.copy_context().run(_guarded, words)


def _guarded(words: list[str]) -> int:
    try:
        return app(words, prog_name="jaxlik", standalone_mode=False) or SUCCESS
    except (InputError, MemoryError) as error:
        say(f"error: {str(error) or 'Out of memory.'}")
    except Exception as error:
        # Typer's usage errors have no public base class in every version.
        if not hasattr(error, "format_message"):
            raise
        say(f"error: {error.format_message()}")
    return BAD_INPUT
