"""Plots of results. Each draws on `ax`, or on a new pyplot figure, and returns the matplotlib axes."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import betaincinv, ndtri

from jaxlik.errors import InputError, check_choice, did_you_mean
from jaxlik.fitting.results.fits import Fit, Fits
from jaxlik.fitting.results.observed import Observed, marginal_density, observed
from jaxlik.inference.intervals import critical_value
from jaxlik.render import cell
from jaxlik.selection.display import beside_first
from jaxlik.selection.result import Selection
from jaxlik.study.results import Study

try:
    from matplotlib.axes import Axes
    from matplotlib.text import Text
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError("Plots need matplotlib: install jaxlik with its `plots` extra.") from error

__all__ = ["coefficients", "densities", "estimates", "influence", "profile", "ranking", "residuals", "study"]

# Okabe and Ito's colours, which people with any common colour blindness can tell apart.
COLOURS = BLUE, ORANGE, *_ = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"
GREY, PALE = "#666666", "#d9d9d9"
WIDTH = 7.0  # inches
FITTED = "jaxlik"  # the label of axes whose figure may change its height to suit the rows
_MOST_POINTS = 2000
_MOST_BARS = 60


def ranking(selection: Selection, *, top: int = 10, level: float = 0.95, ax: Axes | None = None) -> Axes:
    """Each candidate's distance from the winner, with an interval. With `by` or `over`, how often each one wins."""
    _need(selection, Selection, "ranking")
    if not isinstance(selection.criterion, str):
        return _wins(selection, top, ax)
    table = selection.differences(top)
    if table.empty:
        raise InputError("No candidate is ranked, so there is no ranking to draw.")
    names = table["candidate"].tolist()
    labels, margin = beside_first(names), _quantile(level) * table["se"].to_numpy()
    ax, rows = _rows(ax, labels)
    delta = table["delta"].to_numpy()
    ax.axvline(0, color=GREY, linewidth=0.8)
    ax.hlines(rows, delta - margin, delta + margin, color=BLUE)
    ax.scatter(delta, rows, color=[ORANGE] + [BLUE] * (len(rows) - 1), zorder=3)
    if len(delta) > 2 and delta[-1] > 50 * max(delta[1], 2):
        ax.set_xscale("symlog", linthresh=10)
        ax.xaxis.set_major_formatter(lambda value, _: cell(value))
    _margin_notes(ax, [f"{weight:.2f}" for weight in selection.table["weight"][: len(rows)]], "weight")
    if labels[0] != names[0]:
        best = textwrap.fill(cell(f"best = {names[0].split(': ', 1)[-1]}"), 60, max_lines=4)
        ax.set_title(best.replace("$", r"\$"), loc="left", fontsize="medium")
    return _finished(ax, f"{selection.criterion.upper()} above the best, with a {_percent(level)} interval")


def _wins(selection: Selection, top: int, ax: Axes | None) -> Axes:
    counts = selection.winners.fillna("(no winner)").value_counts()
    counts = counts.reindex(list(dict.fromkeys([*counts.index, *list(selection.fits)[:top]]))[:top], fill_value=0)
    ax, rows = _rows(ax, counts.index)
    ax.bar_label(ax.barh(rows, counts.to_numpy(), color=BLUE), fmt="{:,.0f}", padding=3)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _finished(ax, f"wins, among {len(selection.winners):,} keys")


def densities(result: Fit | Selection | Mapping[str, Fit], *, top: int = 3, ax: Axes | None = None) -> Axes:
    """The data, under each fit's density averaged over the rows. Of a selection, the best of its `top` families."""
    if isinstance(result, Selection):
        leaders: dict[str, str] = {}
        for label in result.table.dropna(subset="delta")["candidate"]:
            leaders.setdefault(label.partition(": ")[0], label)
        result = {name: result.fits[label] for name, label in list(leaders.items())[:top]}
    fits = dict(result) if isinstance(result, Mapping) else {_need(result, Fit, "densities").model.name: result}
    if not fits:
        raise InputError("There is no fitted density to draw.")
    first = [_need(one, Fit, "densities") for one in fits.values()][0]
    rows, support = observed(first), first.model.density.domain
    y = rows.response
    is_discrete = support.kind == "discrete" if support else bool((y == np.floor(y)).all())
    # A point mass at 0 has no density, and far tails would squeeze everything else into one bar.
    is_shown = y != 0 if support and support.kind == "mixed" else np.ones(y.shape, bool)
    edges = _edges(y[is_shown], is_discrete)
    has_bars = is_discrete and bool(edges[1] - edges[0] == 1)
    points = edges[:-1] + 0.5 if has_bars else np.linspace(edges[0], edges[-1], 257)[1:]
    points = np.unique(np.round(points)) if is_discrete else points
    curves = [marginal_density(fit, rows if fit is first else observed(fit), points) for fit in fits.values()]

    ax = _axes(ax)
    heights = np.histogram(y[is_shown], edges, weights=rows.share[is_shown])[0] / np.diff(edges)
    handles: list[Any] = [ax.bar(edges[:-1], heights, np.diff(edges), align="edge", color=PALE, edgecolor="white")]
    for j, curve in enumerate(curves):
        style = "o" * has_bars + ("-", "--", ":")[j % 3]
        handles += ax.plot(points, curve, style, color=COLOURS[j % len(COLOURS)], markersize=3.5)
    ax.set_ylim(0, min(ax.get_ylim()[1], 1.6 * heights.max()))
    _response_ticks(ax, rows, points, is_discrete)
    outside = 1 - heights @ np.diff(edges)
    label = _short(rows.label) + f"  ({outside:.1%} of the rows are not shown)" * bool(outside > 5e-4)
    ax.legend(handles, ["data", *map(_short, fits)], frameon=False)
    return _finished(ax, label, "share of rows" if has_bars else "density")


def _edges(y: np.ndarray, is_discrete: bool) -> np.ndarray:
    """Bins over the bulk of the values."""
    low, first, third, high = np.quantile(y, [0.005, 0.25, 0.75, 0.995], method="nearest")
    reach = 6 * (third - first) or np.inf
    low, high = max(low, first - reach), min(high, third + reach)
    near = (high - low) / 10
    low, high = (y.min() if low - y.min() < near else low), (y.max() if y.max() - high < near else high)
    bins = int(np.clip(2 * len(y) ** (1 / 3) + 8, 10, _MOST_BARS))
    if is_discrete:
        low, high = (y.min(), y.max()) if np.ptp(y) < 20 else (low, high)
        width = 1 if high - low < _MOST_BARS else np.ceil((high - low + 1) / bins)
        return np.arange(low, high + width + 1, width) - 0.5
    return np.histogram_bin_edges([low, high], bins)


def _response_ticks(ax: Axes, rows: Observed, points: np.ndarray, is_discrete: bool) -> None:
    if rows.levels is not None:
        ax.set_xticks(points, [_short(rows.levels[int(code)], 16) for code in points])
    elif is_discrete:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))


def residuals(fit: Fit, *, against: str | None = None, seed: int = 0, ax: Axes | None = None) -> Axes:
    """Quantile residuals against normal quantiles, or `against` "fitted" means or a column that the model uses."""
    values = _need(fit, Fit, "residuals").residuals(seed=seed)
    if not np.isfinite(values).any():
        raise InputError(f"A fit that is {fit.status} has no residuals.")
    if against is not None:
        return _residuals_against(fit, values, against, ax)
    values, ax = np.sort(values[~np.isnan(values)]), _axes(ax)
    count = len(values)
    # Every point in the tails, and an even spread between them.
    ends = np.geomspace(1, (count + 1) / 2, _MOST_POINTS // 2).round().astype(int)
    ranks = np.unique(np.concatenate([ends, count + 1 - ends])) if count > _MOST_POINTS else np.arange(count) + 1
    low, middle, high = (ndtri(betaincinv(ranks, count + 1 - ranks, p)) for p in (0.025, 0.5, 0.975))
    ax.fill_between(middle, low, high, color=PALE, label="95% of each point, if the model is right")
    ax.plot(middle, middle, color=GREY, linewidth=0.8)
    ax.scatter(middle, values[ranks - 1], 8, BLUE, zorder=3, rasterized=True)
    ax.legend(frameon=False, loc="upper left")
    return _finished(ax, "normal quantile", "quantile residual")


def _residuals_against(fit: Fit, values: np.ndarray, against: str, ax: Axes | None) -> Axes:
    columns = observed(fit).columns
    if against not in ("fitted", *columns):
        raise InputError(f"The fit has no column {against!r}. {did_you_mean(against, ['fitted', *columns])}")
    x = columns[against] if against in columns else fit.predict(what="mean")
    if x.ndim > 1 or x.dtype.kind not in "biuf" or not np.isfinite(x).any():
        raise InputError(f"Residuals are drawn against one finite number for each row, which {against!r} is not.")
    ax, order = _axes(ax), np.argsort(x, kind="stable")
    shown = np.random.default_rng(0).permutation(len(x))[: 5 * _MOST_POINTS]
    ax.scatter(x[shown], values[shown], 6, BLUE, alpha=0.3, linewidths=0, rasterized=True)
    bins = np.array_split(order, min(len(x), int(np.clip(len(x) // 150, 3, 15))))
    quantiles = [np.nanquantile(values[one], [0.1, 0.5, 0.9], method="nearest") for one in bins]
    lines = ax.plot([np.median(x[one]) for one in bins], quantiles, color=ORANGE)
    expected = [ax.axhline(ndtri(p), color=GREY, linewidth=0.8, linestyle="--") for p in (0.1, 0.5, 0.9)]
    _legend_above(ax, [lines[0], expected[0]], ["10%, 50% and 90% points", "if the model is right"])
    return _finished(ax, _short(against if against in columns else "fitted mean"), "quantile residual")


def coefficients(
    fit: Fit, names: Sequence[str] | None = None, *, level: float = 0.95, common: bool = False, ax: Axes | None = None
) -> Axes:
    """Robust intervals beside model-based ones. Each row has its own scale, with 0 in common, unless `common`."""
    _need(fit, Fit, "coefficients")
    chosen = [_position(fit, name) for name in names or fit.names[:_MOST_BARS]]
    intervals = {fit.default_kind: fit.confint(level)[chosen]}
    if not np.isfinite(intervals[fit.default_kind]).any():
        raise InputError(f"A fit that is {fit.status} has no intervals.")
    if not np.isnan(fit.aic):
        intervals["model-based"] = fit.confint(level, kind="model")[chosen]
    estimate = fit.estimate[chosen]
    reach = np.fmax.reduce(np.abs(np.hstack(list(intervals.values()))), axis=1)
    scale = np.where(np.isnan(reach), np.nan, 1.0 if common else reach)
    ax, rows = _rows(ax, [fit.names[j] for j in chosen])
    ax.axvline(0, color=GREY, linewidth=0.8)
    handles = []
    for ends, colour, shift in zip(intervals.values(), (BLUE, ORANGE), (-0.14, 0.14)):
        place = rows + shift * (len(intervals) > 1)
        handles.append(ax.hlines(place, *(ends.T / scale), color=colour, linewidth=2))
        ax.scatter(estimate / scale, place, 14, colour, zorder=3)
    _legend_above(ax, handles, list(intervals))
    robust = intervals[fit.default_kind]
    _margin_notes(ax, [f"{cell(x, 3)} ({cell(a, 3)}, {cell(b, 3)})" for x, (a, b) in zip(estimate, robust)])
    if not common:
        ax.set_xticks([0])
    return _finished(ax, f"{_percent(level)} intervals" + ", each row on its own scale" * (not common))


def estimates(fits: Fits, name: str, *, level: float = 0.95, ax: Axes | None = None) -> Axes:
    """One parameter's estimate and interval in each fit of a batch, in order of size."""
    column = _position(_need(fits, Fits, "estimates"), name)
    estimate, ends = fits.estimate[:, column], fits.confint(level)[:, column]
    known = np.flatnonzero(np.isfinite(ends).all(axis=1))
    if not len(known):
        raise InputError(f"No fit has an interval for {name}.")
    places = np.unique(np.linspace(0, len(known) - 1, _MOST_POINTS).round().astype(int))
    order, is_few = known[np.argsort(estimate[known])][places], len(known) <= 30
    ax = _rows(ax, fits.keys[order])[0] if is_few else _axes(ax)
    ax.hlines(places, *ends[order].T, color=BLUE, alpha=1 if is_few else 0.25, rasterized=not is_few)
    ax.scatter(
        estimate[order], places, 20 if is_few else 3, BLUE if is_few else ORANGE, zorder=3, rasterized=not is_few
    )
    label = f"{_short(name)}, with {_percent(level)} intervals"
    label += f" ({len(fits) - len(known):,} of {len(fits):,} fits have none)" * (len(known) < len(fits))
    return _finished(ax, label, "" if is_few else "fits, in order of their estimates")


def influence(fit: Fit, *, labelled: int = 3, ax: Axes | None = None) -> Axes:
    """The most that dropping a row, or a cluster, would move any estimate, against its leverage."""
    is_clustered = _need(fit, Fit, "influence")._batch.dataset.cluster is not None
    if not (is_known := fit.se() > 0).any():
        raise InputError(f"A fit that is {fit.status} has no influence values.")
    rows, leverage = observed(fit), fit.leverage(clusters=is_clustered)
    shift = np.abs(fit.influence(clusters=is_clustered)[:, is_known] / fit.se()[is_known]).max(axis=1) / fit.n
    order, ax = np.argsort(-shift), _axes(ax)
    # Rows that are low on both axes hide each other, so a large sample keeps those that are not.
    shown = np.union1d(order[: 5 * _MOST_POINTS], np.argsort(-leverage)[: 5 * _MOST_POINTS])
    ax.scatter(leverage[shown], shift[shown], 10, BLUE, alpha=0.5, linewidths=0, rasterized=True)
    names = rows.clusters if rows.clusters is not None else rows.position
    for place, j in enumerate(order[:labelled]):
        name, point = _short(names[j], 20), (leverage[j], shift[j])
        offset, side = ((-5, 0), "right") if place % 2 == 0 else ((5, 0), "left")
        ax.scatter(*point, 18, ORANGE)
        ax.annotate(name, point, offset, textcoords="offset points", ha=side, va="center", size="small")
    ax.margins(0.08)
    ax.set_xlim(left=0)
    ax.set_ylim(bottom=0)
    unit = "cluster" if is_clustered else "row (numbered from 0)"
    return _finished(ax, f"leverage of each {unit}", "largest shift of an estimate,\nin standard errors")


def profile(fit: Fit, name: str, *, level: float = 0.95, ax: Axes | None = None) -> Axes:
    """A parameter's profile likelihood, adjusted for misspecification and as the model has it."""
    _position(_need(fit, Fit, "profile"), name)
    found = fit.profile(name, level=level, points=61)
    if not np.isfinite(found.statistic).any():
        raise InputError(f"{name} has no profile in a fit that is {fit.status}.")
    ax = _axes(ax)
    ax.plot(found.values, found.statistic, color=BLUE, label=f"adjusted by the {fit.default_kind} variance")
    if not np.isnan(fit.aic):
        ax.plot(found.values, found.statistic * found.adjustment, "--", color=ORANGE, label="model-based")
    ax.axhline(found.cutoff, color=GREY, linewidth=0.8, label=f"{_percent(level)} cutoff")
    ax.set_ylim(0, 2.2 * found.cutoff)
    _legend_above(ax, *ax.get_legend_handles_labels())
    return _finished(ax, _short(name), "twice the fall in log-likelihood")


# For each table of a study: the column drawn, what colours the points, what a row is, and the axis label.
_STUDY_TABLES = {
    "coverage": ("coverage", "kind", ["candidate", "parameter"], "coverage of the intervals"),
    "criteria": ("bias", "criterion", ["candidate", "loss"], "bias of criterion / 2n, in nats"),
    "regret": ("regret", "criterion", [], "regret, in nats"),
}


def study(result: Study, table: str = "coverage", *, ax: Axes | None = None) -> Axes:
    """A study's "coverage", its "criteria" or their "regret", with 95% Monte Carlo intervals."""
    check_choice("plot of", table, _STUDY_TABLES)
    (column, series, keys, label), frame = _STUDY_TABLES[table], getattr(_need(result, Study, "study"), table)
    if frame.empty:
        raise InputError(f"This study has no {table}.")
    frame = frame.assign(n="n = " + frame["n"].map(cell))
    keys = [key for key in (*keys, "design", "n") if frame[key].nunique() > 1] or ["n"]
    place, labels = frame[keys].agg(", ".join, axis=1).factorize()
    count = frame[series].nunique()
    ax, handles = _rows(ax, labels[: _MOST_BARS // 2], 0.1 * max(count, 3))[0], {}
    ax.axvline(result.level if table == "coverage" else 0, color=GREY, linewidth=0.8)
    shown = frame.assign(place=place)[place < _MOST_BARS // 2]
    for j, (name, some) in enumerate(shown.groupby(series, sort=False)):
        height, margin = some["place"] + 0.7 * (j - (count - 1) / 2) / count, _quantile(0.95) * some[f"{column}_mcse"]
        style: dict[str, Any] = {"color": COLOURS[j % len(COLOURS)], "fmt": "osD^v<>"[j % 7], "markersize": 4}
        handles[name] = ax.errorbar(some[column], height, xerr=margin, **style)
    if table == "coverage":
        ax.xaxis.set_major_formatter(lambda value, _: _percent(round(value, 6)))
    _legend_above(ax, list(handles.values()), list(handles))
    return _finished(ax, label)


def _need(result: Any, kind: type, plot: str) -> Any:
    if not isinstance(result, kind):
        hint = " Pick one fit, such as selection.best or fits[0]." * (kind is Fit)
        raise InputError(f"plots.{plot} takes a {kind.__name__}, not a {type(result).__name__}.{hint}")
    return result


def _position(fit: Fit | Fits, name: str) -> int:
    check_choice("parameter", name, fit.names)
    return fit.names.index(name)


def _quantile(level: float) -> float:
    return critical_value(level, np.array([np.inf]))[0]


def _percent(level: float) -> str:
    return f"{100 * level:g}%"


def _short(label: Any, most: int = 48) -> str:
    """A label from the data as plain text: matplotlib would read what lies between two $ as mathematics."""
    text = cell(str(label))
    return (text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}").replace("$", r"\$")


def _axes(ax: Axes | None) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(figsize=(WIDTH, 3.6), layout="constrained").add_subplot(label=FITTED)
    return ax


def _rows(ax: Axes | None, labels: Any, pitch: float = 0.3) -> tuple[Axes, np.ndarray]:
    """Axes with a labelled row for each item, from the top."""
    ax, rows = _axes(ax), np.arange(len(labels))
    if ax.get_label() == FITTED:
        ax.figure.set_figheight(1.3 + pitch * len(rows))  # type: ignore[union-attr]
    ax.set_yticks(rows, [_short(label) for label in labels])
    ax.set_ylim(len(rows) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    ax.grid(axis="y", color=PALE, linewidth=0.5)
    ax.set_axisbelow(True)
    return ax, rows


def _margin_notes(ax: Axes, notes: Sequence[str], heading: str = "") -> None:
    """A column of text to the right of the rows."""
    ax.text(1.02, 1, heading, transform=ax.transAxes, va="bottom", size="small", color=GREY)
    for row, note in enumerate(notes):
        ax.text(1.02, row, note, transform=ax.get_yaxis_transform(), va="center", size="small", color=GREY)


def _legend_above(ax: Axes, handles: Sequence[Any], labels: Sequence[str]) -> None:
    ax.legend(handles, labels, loc="lower left", bbox_to_anchor=(0, 1), ncols=min(len(labels), 4), frameon=False)


def _finished(ax: Axes, xlabel: str, ylabel: str = "") -> Axes:
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.spines[["top", "right"]].set_visible(False)
    for text in ax.findobj(Text):
        text.set(usetex=False, parse_math=True)
    return ax
