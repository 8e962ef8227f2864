"""The flags of each command. A flag is another way to write one key of a config."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, NamedTuple

import typer

from jaxlik.errors import InputError
from jaxlik.selection.criteria import CRITERIA


class Flag(NamedTuple):
    name: str
    key: str  # its place in a config, with dots between the levels
    kind: Any
    metavar: str | None
    help: str


Many = list[str]

GROUPS = {
    "Model": [
        Flag("family", "family", Many, "NAME", "One of `jaxlik families`."),
        Flag("model", "model", Many, "FILE.py:NAME", "Your own jl.Model. The file is run as Python."),
        Flag("parameter", "parameters", Many, "NAME=VALUE", "Another parameter's formula or fixed value: df=4."),
        Flag("link", "link", str, "NAME", "logit, probit or cloglog."),
        Flag("trials", "trials", str, "COLUMN|N", "The number of trials of a binomial response."),
        Flag("censored-left", "censored.left", str, "COLUMN", "1 where the true value is at most the response."),
        Flag("censored-right", "censored.right", str, "COLUMN", "1 where the true value is at least the response."),
        Flag("truncated-lower", "truncated.lower", str, "COLUMN|X", "Values below this are never recorded."),
        Flag("truncated-upper", "truncated.upper", str, "COLUMN|X", "Values above this are never recorded."),
    ],
    "Selection": [
        Flag("subsets", "subsets", bool, None, "Try every subset of the formula's terms."),
        Flag("search", "search", bool, None, "Search the subsets stepwise, where there are too many to try."),
        Flag("keep", "subsets.keep", Many, "TERM", "A term that every subset has."),
        Flag("max-terms", "subsets.max_terms", int, "N", "The most terms in a subset."),
        Flag("criterion", "criterion", str, "NAME", f"One of {', '.join(CRITERIA)}. The default is auto."),
        Flag("certify", "certificate", bool, None, "Add a certificate: how far the choice can be from the best."),
        Flag("ranking", "ranking", str, "FILE", "Write every candidate's row to .csv, .parquet or .json."),
    ],
    "Rows": [
        Flag("by", "by", Many, "COLUMN", "One result for each group."),
        Flag("cluster", "cluster", str, "COLUMN", "Labels of independent groups of rows."),
        Flag("weights", "weights", str, "COLUMN", "Sampling weights."),
        Flag("frequency", "frequency", str, "COLUMN", "How often each row occurs."),
        Flag("lags", "lags", int, "N", "The Newey-West window, for rows in time order."),
    ],
    "Then": [
        Flag("test", "test.term", Many, "TERM", "Test that a coefficient or a term is zero."),
        Flag("tests", "test.out", str, "FILE", "Write those tests to .csv, .parquet or .json."),
        Flag("predict", "predict.file", str, "FILE", "Predict the response for the rows of a second file."),
        Flag("predictions", "predict.out", str, "FILE", "Write those predictions to .csv, .parquet or .json."),
    ],
    "Output": [
        Flag("out", "out", str, "FILE", "Write the estimates to .csv, .parquet or .json."),
        Flag("report", "report", str, "FILE.html", "Write a self-contained report, with plots."),
        Flag("top", "top", int, "N", "How many rows of a long table to print."),
    ],
    "Reading the file": [
        Flag("separator", "read.separator", str, "CHAR", "The character between cells, or 'tab'."),
        Flag("decimal", "read.decimal", str, ".|,", "The decimal mark."),
        Flag("encoding", "read.encoding", str, "NAME", "Such as cp1252. The default is UTF-8."),
        Flag("sheet", "read.sheet", str, "NAME|N", "The worksheet."),
        Flag("header-row", "read.header_row", int, "N", "The row of names, counted from 1."),
        Flag("last-row", "read.last_row", int, "N", "The last row of data."),
        Flag("missing", "read.missing", Many, "CELL", "A cell that means no value, such as ? or -999."),
        Flag("factors", "read.factors", Many, "COLUMN", "A column to read as labels, not numbers."),
    ],
    "Computing": [
        Flag("device", "device", str, "NAME", "cpu, gpu or gpu:1. The default is a GPU if JAX has one."),
        Flag("starts", "starts", int, "N", "How many starting points to try."),
        Flag("seed", "seed", int, "N", "The seed of anything random."),
    ],
}
FLAGS = {flag.name.replace("-", "_"): (group, flag) for group, flags in GROUPS.items() for flag in flags}
AS_FLAGS = {key: f"--{flag.name}" for name, (_, flag) in FLAGS.items() for key in (name, flag.key)}


def with_flags(function: Any, names: Iterable[str]) -> Any:
    """Show typer these flags in place of the function's `**flags`."""
    parameters = [one for one in inspect.signature(function).parameters.values() if one.kind is not one.VAR_KEYWORD]
    for name in names:
        group, flag = FLAGS[name]
        text = flag.help + " Repeatable." * (flag.kind is Many)
        option = typer.Option(f"--{flag.name}", metavar=flag.metavar, help=text, rich_help_panel=group)
        function.__annotations__[name] = annotation = Annotated[flag.kind | None, option]
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    function.__signature__ = inspect.Signature(parameters)
    return function


def as_keys(flags: Mapping[str, Any]) -> dict[str, Any]:
    """What a config would say."""
    keys: dict[str, Any] = {}
    for name, value in flags.items():
        if value is None or value is False or value in ([], ()):
            continue
        flag = FLAGS[name][1]
        if name == "parameter":
            value = dict(map(_assignment, value))
        elif flag.metavar and flag.metavar.endswith(("|N", "|X")):
            value = _number_or_text(value)
        section, _, key = flag.key.rpartition(".")
        table = keys.setdefault(section, {}) if section else keys
        table.setdefault(key, {} if value is True else value)
    if "out" in keys.get("predict", {}) and "file" not in keys["predict"]:
        raise InputError("--predictions names the file to write. Name the file to read with --predict.")
    if "out" in keys.get("test", {}) and "term" not in keys["test"]:
        raise InputError("--tests names the file to write. Name the term with --test.")
    return keys


def _assignment(text: str) -> tuple[str, str | float]:
    cut = min((text.index(mark) for mark in "=~" if mark in text), default=None)
    if cut is None:
        raise InputError(f"--parameter takes 'scale ~ x' or 'df=4', not {text!r}.")
    value = text[cut + 1 :].strip()
    return text[:cut].strip(), value if text[cut] == "~" else _number_or_text(value)


def _number_or_text(text: str) -> str | float:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text
