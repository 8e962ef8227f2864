"""A fit as a readable report, and as a tidy table."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlik.engine.solve.driver import Status
from jaxlik.errors import listing
from jaxlik.fitting.results.covariances import sole_support, why_model_fails
from jaxlik.fitting.results.intervals import wald_intervals
from jaxlik.fitting.results.messages import STATUS_NAMES, batch_message
from jaxlik.fitting.results.per_member import criterion
from jaxlik.fitting.results.scales import reported_scales
from jaxlik.inference.significance import chi2_tail
from jaxlik.render import Displayed, Note, Report, Rounded, Table

if TYPE_CHECKING:
    from jaxlik.fitting.results.fits import Results
_SOLE = 0.5  # an error rests on one row or cluster if more than this share of the variance does
_FEW_CLUSTERS = 30
_MOST_SHOWN = 10_000  # a notebook shows a larger batch without another pass over its data


def _coefficients(results: "Results", level: float, kind: str | None) -> dict[str, np.ndarray]:
    """(m, k) arrays. A test against 0 is left out where 0 is not inside the domain."""
    se, ends = wald_intervals(results, level, kind)
    is_testable = np.array([one.low < 0 < one.high for one in reported_scales(results._layout)], bool)
    with np.errstate(all="ignore"):
        statistic = np.where(is_testable, results._outcome.estimate / se, np.nan)
    model_se = results._outcome.model_se * (np.nan if why_model_fails(results._batch) else 1)
    pvalue = chi2_tail(statistic**2, np.ones(1), results._degrees(kind)[:, None])
    columns = {
        "estimate": results._outcome.estimate,
        "se": se,
        "model_se": model_se,
        "statistic": statistic,
        "pvalue": pvalue,
    }
    return columns | {"lower": ends[..., 0], "upper": ends[..., 1]}


def to_frame(results: "Results", level: float = 0.95, *, kind: str | None = None) -> Any:
    """A pandas table with a row for each parameter; for `Fits`, for each member's, with its `key` and `status`.

    `statistic` is estimate / se, `pvalue` tests it against 0, and `lower` and `upper` are the Wald interval.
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
    alarms = _sole_notes(results) if checks_support and not results._batch.is_matrix_free else []
    if results._solution.is_selected:
        alarms.append(Note("This model was selected on the same data, which its errors and p-values ignore."))
    is_wrong = bool(results._outcome.status.any())
    if results._is_single:
        verdict = Note(f"{results.status.upper()}. {results.message}" if is_wrong else results.message, is_wrong)
        return Report(repr(results.model), [verdict, *alarms, *tables])
    words = batch_message(results._solution, results.keys) if is_wrong else "All converged to verified maxima."
    title = f"{len(results._solution):,} fits of {results.model!r}"
    return Report(title, [Note(words, is_wrong), *alarms, *tables])


def _sole_notes(results: "Results") -> list[Note]:
    unit = "row" if results._batch.dataset.cluster is None else "cluster"
    is_sole = results._gather(sole_support, results._layout.size, work=results._layout.size**2) > _SOLE
    if not is_sole.any():
        return []
    names, members = listing(np.array(results.names, object)[is_sole.any(axis=0)], 8), is_sole.any(axis=1)
    where = "" if results._is_single else f"In {members.sum():,} of the fits ({listing(results.keys[members])}): "
    text = (
        f"{where}The errors of {names} rest on a single {unit}, whose variance cannot be seen, so the robust "
        f"ones are too small. See leverage({'clusters=True' * (unit == 'cluster')}). Merge levels, or drop terms."
    )
    return [Note(text, is_alarm=True)]


def _one(results: "Results", level: float, kind: str | None) -> list[Displayed]:
    columns, label = _coefficients(results, level, kind), f"{kind or results.default_kind} se"
    degrees, percent = results._degrees(kind)[0], f"{100 * level:g}%"
    header = ["parameter", "estimate", label, "model se", "z" if np.isinf(degrees) else "t", "p"]
    header += [f"{percent} lower", f"{percent} upper"]
    rows = list(zip(results.names, *(values[0] for values in columns.values())))
    criteria = [
        Rounded(one) for one in (results.loglik, results.effective_params, results.tic, results.aic, results.bic)
    ]
    sizes = Table(["n", "k", "loglik", "effective params", "tic", "aic", "bic"], [[results.n, results.k, *criteria]])
    return [Table(header, rows), sizes, *_notes(results, degrees)]


def _notes(results: "Results", degrees: float) -> list[Note]:
    notes, dataset = [], results._batch.dataset
    if np.isfinite(degrees):
        text = f"Intervals and tests use t with {degrees:,.0f} degrees of freedom, for {degrees + 1:,.0f} clusters."
        notes.append(text + " With so few, kind='jackknife' is safer." * bool(degrees + 1 < _FEW_CLUSTERS))
    if dataset.lags is not None:
        notes.append(f"The default errors and TIC allow for serial dependence over {dataset.lags:,} lags.")
    if results._batch.is_matrix_free:
        notes.append("With so many parameters, errors are computed on request: se(names=[...]).")
    elif reason := why_model_fails(results._batch):
        notes.append(f"With {reason}, model-based errors, AIC and BIC are not valid.")
    elif results._outcome.status[0] <= Status.BOUNDARY and len(found := results.information_ratios):
        low, high = np.sqrt([np.fmin.reduce(found), np.fmax.reduce(found)])
        notes += [
            f"Over all combinations of the estimates, {results.default_kind} errors are {low:.2f} to {high:.2f} times "
            "the model-based ones. If the model is right these are near 1, and effective params is near k."
        ] * bool(np.isfinite(high))
    return [Note(text) for text in notes]


def _many(results: "Results", level: float, kind: str | None) -> list[Displayed]:
    columns, label = _coefficients(results, level, kind), f"{kind or results.default_kind} se"
    is_ranked, outcome = results._outcome.status <= Status.BOUNDARY, results._outcome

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
