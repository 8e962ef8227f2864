"""A fit as a readable report, and as a tidy table."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlik.errors import listing
from jaxlik.fitting.results.covariances import plain_kind, unseen_share, why_model_fails
from jaxlik.fitting.results.intervals import wald_intervals
from jaxlik.fitting.results.messages import STATUS_NAMES, batch_message
from jaxlik.fitting.results.per_member import criterion
from jaxlik.fitting.results.scales import reported_scales
from jaxlik.inference.significance import chi2_tail
from jaxlik.render import Displayed, Note, Report, Rounded, Table

if TYPE_CHECKING:
    from jaxlik.fitting.results.fits import Results
_UNSEEN = 0.5  # the share of a variance beyond which it is said to be the model's
_MOST_SHOWN = 10_000  # a notebook shows a larger batch without another pass over its data


def _coefficients(results: "Results", level: float, kind: str | None) -> dict[str, np.ndarray]:
    """(m, k) arrays. A test against 0 is left out where 0 is not inside the domain."""
    se, ends = wald_intervals(results, level, kind)
    is_testable = np.array([one.low < 0 < one.high for one in reported_scales(results._layout)], bool)
    with np.errstate(all="ignore"):
        statistic = np.where(is_testable, results._outcome.estimate / se, np.nan)
    model_se = results._outcome.model_se * (np.nan if why_model_fails(results._batch) else 1)
    pvalue = chi2_tail(statistic**2, np.ones(1), df := results._df(kind))
    columns = {
        "estimate": results._outcome.estimate,
        "se": se,
        "model_se": model_se,
        "statistic": statistic,
        "pvalue": pvalue,
    }
    return columns | {"lower": ends[..., 0], "upper": ends[..., 1], "df": df}


def to_frame(results: "Results", level: float = 0.95, *, kind: str | None = None) -> Any:
    """A pandas table with a row for each parameter; for `Fits`, for each member's, with its `key` and `status`.

    `statistic` is estimate / se, `pvalue` tests it against 0, and `lower` and `upper` are the Wald interval. Both use
    t with `df` degrees of freedom.
    """
    import pandas as pd

    size, members = results._layout.size, len(results._solution)
    columns = {"name": np.tile(np.array(results.names, object), members)}
    columns |= {name: values.flatten() for name, values in _coefficients(results, level, kind).items()}
    if not results._is_single:
        status = STATUS_NAMES.astype(object)[results._outcome.status]
        columns = {"key": np.repeat(results.keys, size), **columns, "status": np.repeat(status, size)}
    return pd.DataFrame(columns, copy=False)


def summary(results: "Results", level: float = 0.95, *, kind: str | None = None) -> Report:
    """The verdict, then the estimates with robust errors beside model-based ones. It prints, and shows as HTML."""
    return _report(results, level, kind, checks_support=True)


def _repr_html_(results: "Results") -> str:
    return _report(results, 0.95, None, checks_support=len(results._solution) <= _MOST_SHOWN).html()


def _report(results: "Results", level: float, kind: str | None, *, checks_support: bool) -> Report:
    tables = (_one if results._is_single else _many)(results, level, kind)
    notes = _unseen_notes(results, kind) if checks_support and not results._batch.is_matrix_free else []
    if results._solution.is_selected:
        notes.append(Note("This model was selected on the same data, which its errors and p-values ignore."))
    is_wrong = bool(results._outcome.status.any())
    if results._is_single:
        verdict = Note(f"{results.status.upper()}. {results.message}" if is_wrong else results.message, is_wrong)
        return Report(repr(results.model), [verdict, *notes, *tables])
    words = batch_message(results._solution, results.keys) if is_wrong else "All converged to verified maxima."
    title = f"{len(results._solution):,} fits of {results.model!r}"
    return Report(title, [Note(words, is_wrong), *notes, *tables])


def _unseen_notes(results: "Results", kind: str | None) -> list[Note]:
    is_unseen = results._gather(unseen_share, results._layout.size, work=results._layout.size**2) > _UNSEEN
    if not is_unseen.any() or kind == "model":
        return []
    names, members = listing(np.array(results.names, object)[is_unseen.any(axis=0)], 8), is_unseen.any(axis=1)
    where = "" if results._is_single else f"In {members.sum():,} of the fits ({listing(results.keys[members])}): "
    unit = "row" if results._batch.dataset.cluster is None else "cluster"
    effect = "are the model's own, and hold only if it does" if results._is_robust(kind) else "are too small"
    cause = f"The scores do not show the variance of {names}, as when a level rests on a single {unit}."
    return [Note(f"{where}{cause} Those errors {effect}.", is_alarm=True)]


def alarms(results: "Results") -> list[Note]:
    """The bad news about a single fit."""
    verdict = [Note(f"{results.status.upper()}. {results.message}", True)] * (not results.ok)
    return verdict + ([] if results._batch.is_matrix_free else _unseen_notes(results, None))


def _one(results: "Results", level: float, kind: str | None) -> list[Displayed]:
    columns, label = _coefficients(results, level, kind), f"{kind or results.default_kind} se"
    is_normal, percent = not np.isfinite(df := columns.pop("df")[0]).any(), f"{100 * level:g}%"
    header = ["parameter", "estimate", label, "model se", "z" if is_normal else "t", "p"]
    header += [f"{percent} lower", f"{percent} upper", *["df"] * (not is_normal)]
    rows = list(zip(results.names, *(x[0] for x in columns.values()), *[[Rounded(x, 1) for x in df]] * (not is_normal)))
    criteria = [
        Rounded(one) for one in (results.loglik, results.effective_params, results.tic, results.aic, results.bic)
    ]
    sizes = Table(["n", "k", "loglik", "effective params", "tic", "aic", "bic"], [[results.n, results.k, *criteria]])
    return [Table(header, rows), sizes, *_notes(results)]


def _notes(results: "Results") -> list[Note]:
    notes, dataset = [], results._batch.dataset
    if np.isfinite(clusters := results._outcome.clusters[0]):
        notes.append(f"The default errors and TIC allow for dependence within {clusters:,.0f} clusters.")
    if dataset.lags is not None:
        notes.append(f"The default errors and TIC allow for serial dependence over {dataset.lags:,} lags.")
    if results._batch.is_matrix_free:
        notes.append("With so many parameters, errors are computed on request: se(names=[...]).")
    elif reason := why_model_fails(results._batch):
        notes.append(f"With {reason}, model-based errors, AIC and BIC are not valid.")
    elif not results._outcome.limits[0] and len(found := results.information_ratios):
        low, high = np.sqrt([np.fmin.reduce(found), np.fmax.reduce(found)])
        notes += [
            f"Over all combinations of the estimates, {plain_kind(results._batch)} errors are {low:.2f} to {high:.2f} "
            "times the model-based ones. If the model is right these are near 1, and effective params is near k."
        ] * bool(np.isfinite(high))
    return [Note(text) for text in notes]


def _many(results: "Results", level: float, kind: str | None) -> list[Displayed]:
    columns, label = _coefficients(results, level, kind), f"{kind or results.default_kind} se"
    is_ranked, outcome = results._outcome.is_ranked, results._outcome

    def spread(values: np.ndarray) -> list[float]:
        known = values[is_ranked & ~np.isnan(values)]
        return np.quantile(known, [0.5, 0.05, 0.95], method="nearest").tolist() if len(known) else [np.nan] * 3

    rows = [
        [name, *spread(columns["estimate"][:, j]), *(spread(columns[one][:, j])[0] for one in ("se", "model_se"))]
        for j, name in enumerate(results.names)
    ]
    sizes = {"n": outcome.n, "k": results.k * 1.0, "effective params": outcome.trace, "loglik": outcome.loglik}
    sizes["tic"] = criterion(results._solution, "tic")
    caption = f"Over the {is_ranked.sum():,} fits that have a maximum"
    return [
        Table(["parameter", "median", "5%", "95%", f"median {label}", "median model se"], rows, caption),
        Table(["", "median", "5%", "95%"], [[name, *spread(values)] for name, values in sizes.items()]),
    ]
