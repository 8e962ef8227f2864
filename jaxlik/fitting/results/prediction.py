"""The fitted distribution of each row, of new data or of the fit's own."""

from typing import TYPE_CHECKING, Any

import numpy as np
import scipy

from jaxlik.engine import linalg
from jaxlik.engine.runtime.memory import require_memory
from jaxlik.engine.solve.driver import Status
from jaxlik.errors import InputError, check_probability, check_whole, did_you_mean
from jaxlik.fitting.batch import Batch
from jaxlik.fitting.evaluate import evaluate, in_data_order, on_new_data, unknown_rows
from jaxlik.fitting.results import queries
from jaxlik.fitting.results.answers import Estimate
from jaxlik.fitting.results.scales import entry_scale, response_scale, wald_by_column
from jaxlik.fitting.support import require_declared_counts
from jaxlik.fitting.tracing import Query
from jaxlik.inference import draws
from jaxlik.inference.intervals import critical_value
from jaxlik.model.links import Elementwise
from jaxlik.model.parameters import Parameter

if TYPE_CHECKING:
    from jaxlik.fitting.results.fits import Results
_PREDICTIONS = ("mean", "parameters", "quantile")


def simulated(batch: Batch, beta: np.ndarray, streams: np.ndarray) -> np.ndarray:
    """(m, n, ...): a response for each row of each member, from its own stream."""
    bits = draws.bits(streams, int(batch.lengths.max()))
    return evaluate(batch, queries.sample(batch.layout.model.density), beta, [bits])


class AskedRows:
    """The members, reading the rows of new data, or their own if `data` is None, for the queries that it `needs`."""

    def __init__(self, results: "Results", data: Any, *needs: Query) -> None:
        if any(one.reads_tails for one in needs):
            require_declared_counts(results._batch, results._outcome, reads_tails=True)
        self.results, self.batch, self.beta = results, results._batch, np.nan_to_num(results._outcome.beta)
        # (m, n or 1): members with no estimate, and rows with a level that the member lacks
        self.is_void = (results._outcome.status == Status.INVALID)[:, None]
        if data is not None:
            self.batch = on_new_data(results._batch, data, *needs)
            is_unknown = unknown_rows(results._batch, self.batch.layout.binding, refuse=results._is_single)
            self.is_void = self.is_void | is_unknown

    def arranged(self, values: np.ndarray) -> np.ndarray:
        """(m, n, ...) values in the order that the user expects. It overwrites them."""
        values[np.broadcast_to(self.is_void, values.shape[:2])] = np.nan
        is_own = self.batch is self.results._batch
        return used_rows(self.results, values) if is_own else in_data_order(self.batch.layout.binding, values)


def used_rows(results: "Results", values: np.ndarray) -> np.ndarray:
    """Of (m, n, ...) values: for one fit, only the rows that it used. Members of a batch keep NaN in theirs."""
    count = results._batch.dataset.part(results._batch.source).count if results._is_single else None
    return values if count is None else np.compress(count[0] > 0, values, axis=1)


def logpdf(results: "Results", data: Any = None) -> np.ndarray:
    """The fitted log-density of each row of `data`, or of the fit's own rows."""
    rows = AskedRows(results, data, query := Query(results.model.density.logpdf))
    return results._out(rows.arranged(evaluate(rows.batch, query, rows.beta)))


def predict(
    results: "Results",
    data: Any = None,
    what: str | None = None,
    *,
    p: Any = None,
    level: float | None = None,
    kind: str | None = None,
) -> Any:
    """An array with a value for each row of `data`, or of the fit's own rows. It is NaN where a row is incomplete.

    Args:
        what: "mean"; "quantile"; or "parameters", which gives a dict of natural values. The default is the quantile
            if `p` is given, else the mean if the density has one, else the parameters.
        p: The quantile's probability. A list of them adds a last axis.
        level: Give an `Estimate`, with a confidence interval for the true value, in place of each array.
        kind: The covariance behind that interval.
    """
    density = results.model.density
    if what is None:
        what = "quantile" if p is not None else "parameters" if density.mean is None else "mean"
    if what not in _PREDICTIONS:
        raise InputError(f"predict cannot give {what!r}. {did_you_mean(what, _PREDICTIONS)}")
    if (what == "quantile") != (p is not None):
        raise InputError("what='quantile' and p= go together, as in predict(new, 'quantile', p=0.99).")
    if level is None and kind is not None:
        raise InputError("kind= chooses the covariance of an interval, so it needs level= too.")
    support = queries.uncensored(density).domain
    if what == "parameters":
        wanted = {name: _parameter(name, one) for name, one in results.model.parameters.items()}
    else:
        wanted = {what: (queries.mean(density) if p is None else queries.quantile(density), [response_scale(support)])}
    if p is not None:
        p = _probabilities(p)
        if level is not None and support is not None and support.kind == "discrete":
            raise InputError("A discrete quantile moves in jumps, so it has no standard error. Leave out level=.")
    rows = AskedRows(results, data, *(query for query, _ in wanted.values()))
    margins = None
    if level is not None:
        meat, size = results._meat(kind), results._layout.size
        covariance = results._gather(lambda maxima: linalg.congruence(maxima.root_beta, meat(maxima)), size, size)
        check_probability("level", level)
        margins = covariance, results._df(kind)
    found = {name: _predicted(rows, *one, p, level, margins) for name, one in wanted.items()}
    return found if what == "parameters" else found[what]


def _parameter(name: str, one: Parameter) -> tuple[Query, list[Elementwise]]:
    scales = [entry_scale(one, entry) for entry in np.ndindex(*one.shape)]
    return queries.natural(name, one.link, one.shape, one.link_scale), scales


def _predicted(rows: AskedRows, query: Query, scales: list[Elementwise], p: Any, level: Any, margins: Any) -> Any:
    results, length = rows.results, int(rows.batch.lengths.max())
    leading = [[]] if p is None else [[np.full((1, length), one)] for one in p.ravel()]

    def evaluated(covariance: np.ndarray | None) -> Any:
        parts = [evaluate(rows.batch, query, rows.beta, one, covariance=covariance) for one in leading]
        return np.stack(parts, axis=-1) if np.ndim(p) else parts[0]

    if margins is None:
        return results._out(rows.arranged(evaluated(None)))
    (covariance, df), found = margins, evaluated(margins[0])
    degrees = np.fmin.reduce(df, axis=1, initial=np.inf).reshape(-1, *[1] * (found[0].ndim - 1))
    if (df > degrees.reshape(-1, 1)).any():
        # Those of the coefficients, averaged by each one's part in the prediction.
        alone = np.nan_to_num(covariance * np.eye(df.shape[1]))
        whole, part = (rows.arranged(evaluated(one)[1]) for one in (alone, np.nan_to_num(alone / df[:, None])))
        degrees = np.divide(whole, part, out=np.full_like(whole, np.inf), where=part > 0)
    estimate, variance = map(rows.arranged, found)
    se = np.sqrt(np.maximum(variance, 0.0))
    se[(se == 0) & results._outcome.at_edge.any(axis=1).reshape(-1, *[1] * (se.ndim - 1))] = np.nan
    shape = len(se), -1, len(scales)
    ends = wald_by_column(scales, estimate.reshape(shape), (se * critical_value(level, degrees)).reshape(shape))
    estimate, se, lower, upper = map(results._out, (estimate, se, *np.moveaxis(ends.reshape(*se.shape, 2), -1, 0)))
    return Estimate(estimate, se, lower, upper, level, "wald", results._solution.is_selected, results._keys)


def simulate(results: "Results", data: Any = None, *, replicates: int | None = None, seed: int = 0) -> np.ndarray:
    """A response drawn from the fitted model for each row of `data`, or of the fit's own rows.

    With `replicates` the result is (replicates, n), ready for `fit_many(over=...)`. A category comes as its code.
    """
    check_whole("seed", seed, 0)
    check_whole("replicates", copies := 1 if replicates is None else replicates, 1)
    rows = AskedRows(results, data, queries.sample(results.model.density))
    members, length = len(rows.batch), int(rows.batch.lengths.max())
    require_memory(48.0 * members * copies * length, "These draws")
    owner, replicate = np.divmod(np.arange(members * copies), copies)
    streams = draws.streams(seed, results._batch.source[owner], replicate)
    values = simulated(rows.batch.take(owner), rows.beta[owner], streams)
    values = rows.arranged(values.reshape(members, copies, *values.shape[1:]).swapaxes(1, 2))
    return results._out(values[:, :, 0] if replicates is None else values.swapaxes(1, 2))


def residuals(results: "Results", data: Any = None, *, seed: int = 0) -> np.ndarray:
    """Quantile residuals Φ⁻¹(F(y)), which are standard normal if the model is right (Dunn and Smyth, 1996).

    A discrete or censored response is placed at random within the probability that it covers.
    """
    check_whole("seed", seed, 0)
    rows = AskedRows(results, data, query := queries.placement(results.model.density))
    below, mass, above = np.moveaxis(evaluate(rows.batch, query, rows.beta), -1, 0)
    with np.errstate(all="ignore"):
        if (mass > -np.inf).any():
            # A negative label keeps these streams apart from those that may have simulated the responses.
            share = draws.uniform(draws.streams(seed, results._batch.source, np.array([-1])), mass.shape[1])
            below, above = np.logaddexp(below, mass + np.log(share)), np.logaddexp(above, mass + np.log1p(-share))
        return results._out(
            rows.arranged(scipy.special.ndtri_exp(np.minimum(below, above)) * np.where(below < above, 1, -1))
        )


def _probabilities(p: Any) -> np.ndarray:
    values = np.asarray(p)
    if values.dtype.kind != "f" or values.ndim > 1 or not values.size or not ((values > 0) & (values < 1)).all():
        raise InputError(f"p must be a probability strictly between 0 and 1, or a list of them, not {p!r}.")
    return values.astype(float)
