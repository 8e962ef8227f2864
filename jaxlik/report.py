"""A result as headed sections, and the HTML report: one page that needs no other file, no network and no script."""

import base64
import importlib.util
import io
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from html import escape
from typing import Any

from jaxlik.data.export import check_writable, write_atomically
from jaxlik.data.tables import is_pandas
from jaxlik.errors import InputError
from jaxlik.fitting.results.fits import Fit, Fits
from jaxlik.render import Displayed, Note, Report, Table, cell
from jaxlik.selection.display import IGNORES_SELECTION, beside_first
from jaxlik.selection.oracle.certificate import Certificate
from jaxlik.selection.result import Selection, has_winner
from jaxlik.study.results import Study

Sections = dict[str, list[Displayed]]
EXTENSIONS = (".html", ".htm")
NO_PLOTS = "The report has no plots, since they need matplotlib: install jaxlik with its `plots` extra."

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 62rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.7rem; line-height: 1.25 }
h2 { font-size: 1.25rem; margin-top: 2.5rem; border-bottom: 1px solid #ccc }
h4 { font-size: 1rem; margin: 1rem 0 }
table { display: block; overflow-x: auto; border-collapse: collapse; margin: 1rem 0; font-size: .875rem;
        font-variant-numeric: tabular-nums }
caption { text-align: left; color: #555; white-space: nowrap }
th, td { padding: .2rem .6rem; border-bottom: 1px solid #e4e4e4 }
th { border-bottom-color: #777 }
td[style*=right] { white-space: nowrap }
figure { margin: 2rem 0; break-inside: avoid }
img { max-width: 100% }
figcaption, footer, dl { color: #555; font-size: .875rem }
dt { font-weight: bold; float: left; margin-right: .4em }
dd { margin: 0 0 .3rem }
footer { margin: 2rem 0 }
"""

_GLOSSARY = {
    "robust se": "A standard error that stays valid if the model is wrong. It allows for few rows or clusters.",
    "df": "The degrees of freedom of an interval. They are few where few rows or clusters carry the parameter.",
    "model se": "The usual standard error, which is valid only if the model is right.",
    "effective params": "How many parameters the fit really spends. It is near their count, k, if the model is right.",
    "tic": "Takeuchi's criterion: like AIC, an estimate of how badly a model predicts new rows, but valid for a "
    "wrong model. Lower is better, and only differences (delta) matter. loo is its leave-one-out form, and auto "
    "has that form where a row has high leverage.",
    "weight": "A candidate's share of the evidence, among those that were fitted.",
}


def report(result: Any, path: str | os.PathLike[str], *, title: str | None = None) -> None:
    """Write a `Fit`, `Fits`, `Selection`, `Study` or certificate as one HTML page, with its tables and plots."""
    check_writable(path, EXTENSIONS)
    write_page(path, title, [], illustrated(result))


def can_plot() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def write_page(path: str | os.PathLike[str], title: str | None, lead: Sequence[Displayed], sections: Sections) -> None:
    from importlib.metadata import version

    parts = [block.html() for block in [*lead, *([] if can_plot() else [Note(NO_PLOTS)])]]
    for heading, blocks in sections.items():
        parts += [f"<h2>{escape(cell(heading))}</h2>", *(block.html() for block in blocks)] * bool(blocks)
    body = "\n".join(parts)
    terms = [f"<dt>{term}</dt><dd>{escape(text)}</dd>" for term, text in _GLOSSARY.items() if f"{term}</th>" in body]
    glossary = f"<h2>Terms</h2>\n<dl>{''.join(terms)}</dl>" * bool(terms)
    title = escape(cell(title or "Maximum-likelihood report"))
    page = f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
<style>{_STYLE}</style>
</head>
<body>
<h1>{title}</h1>
{body}
{glossary}
<footer>Made with jaxlik {version("jaxlik")}.</footer>
</body>
</html>
"""
    write_atomically(path, page)


def sections_of(result: Any, top: int) -> Sections:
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


def _of_selection(selection: Selection, top: int) -> Sections:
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
    sections: Sections = {"Ranking": [Report(summary.title, [*summary.blocks[:end], table])]}
    if has_winner(selection):
        sections["Winner"] = [selection.best.summary()]
    return sections


def head(frame: Any, top: int, total: int | None = None) -> Table:
    """The first rows of a table, which may itself be the start of one with `total` rows."""
    total = len(frame) if total is None else total
    return Table.of(frame.head(top), f"The first {top:,} of {total:,} rows" * (total > top))


@dataclass(frozen=True, repr=False)
class Picture(Displayed):
    svg: bytes
    caption: str

    def text(self) -> str:
        return self.caption

    def html(self) -> str:
        source, caption = base64.b64encode(self.svg).decode(), escape(cell(self.caption))
        image = f'<img src="data:image/svg+xml;base64,{source}" alt="{caption.partition(". ")[0]}">'
        return f"<figure>{image}<figcaption>{caption}</figcaption></figure>"


def illustrated(result: Any, top: int = 10) -> Sections:
    """The result's sections, with the plots that belong to each."""
    sections = sections_of(result, top)
    headings = [*sections, "Checks"]
    for place, draw, caption in _plots(result, top) if can_plot() else ():
        sections.setdefault(headings[place], []).append(_picture(draw, caption))
    return sections


def _picture(draw: Any, caption: str) -> Displayed:
    from matplotlib import figure, rc_context

    from jaxlik import plots

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxlik"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        canvas, buffer = figure.Figure((plots.WIDTH + 1, 3.6), layout="constrained"), io.BytesIO()
        try:
            draw(ax=canvas.add_subplot(label=plots.FITTED))
        except InputError as error:
            return Note(f"Not drawn: {caption.partition('. ')[0].rstrip('.')}. {error}")
        canvas.savefig(buffer, format="svg", dpi=150, metadata={"Date": None})
    return Picture(buffer.getvalue(), caption)


def _plots(result: Any, top: int) -> Iterator[tuple[int, Any, str]]:
    """The place of each plot's section, the function that draws it, and how to read it. Checks come last, at -1."""
    from jaxlik import plots

    if isinstance(result, Study):
        yield 0, partial(plots.study, result), "How often intervals hold the target. The line is what they promise."
        yield 0, partial(plots.study, result, "criteria"), "Each criterion's bias for the true loss. 0 is right."
        if result.statuses["candidate"].nunique() > 1:
            yield 0, partial(plots.study, result, "regret"), "What choosing by each criterion costs. Less is better."
    elif isinstance(result, Fits):
        for name in result.names[:12]:
            yield 0, partial(plots.estimates, result, name), f"{name} in each fit."
    elif isinstance(result, Selection) and not isinstance(result.criterion, str):
        yield 0, partial(plots.ranking, result, top=top), "How often each candidate wins."
    elif isinstance(result, Selection):
        caption = "The ranking. Where an interval crosses 0, the data do not show that candidate to be the worse one."
        yield 0, partial(plots.ranking, result, top=top), caption
        yield from _fit_plots(result.best, result, 1)
    elif isinstance(result, Fit):
        yield from _fit_plots(result, result, 0)


def _fit_plots(fit: Fit, whole: Any, place: int) -> Iterator[tuple[int, Any, str]]:
    from jaxlik import plots

    if not fit._outcome.is_ranked[0]:
        return
    caption = (
        "The estimates. Where the two intervals clearly differ, either the model is wrong, or few rows or "
        "clusters carry the parameter (see df). The blue one allows for both, but with under 10 degrees of freedom "
        "neither is sure."
    )
    yield place, partial(plots.coefficients, fit), caption
    yield -1, partial(plots.densities, whole), "The data and the fitted density. It is averaged over the covariates."
    yield -1, partial(plots.residuals, fit), "Quantile residuals. They follow the line if the distribution is right."
    if any(one.formula for one in fit.model.parameters.values()):
        caption = "Residuals by fitted mean. A slope or a funnel points to a missing term or a changing spread."
        yield -1, partial(plots.residuals, fit, against="fitted"), caption
    yield -1, partial(plots.influence, fit), "Influence. Check any point that moves an estimate by a standard error."
    for name in [name for name, se in zip(fit.names, fit.se()) if name in fit.model.parameters and se > 0][-2:]:
        caption = f"The profile likelihood of {name}. Its interval is where the blue curve is below the cutoff."
        yield -1, partial(plots.profile, fit, name), caption
