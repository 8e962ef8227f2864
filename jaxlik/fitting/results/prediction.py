"""The fitted distribution of each row, of new data or of the fit's own."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtri_exp

from jaxlik.engine import linalg
from jaxlik.engine.runtime.memory import require_memory
from jaxlik.engine.solve.driver import Status
from jaxlik.errors import InputError, check_whole, did_you_mean
from jaxlik.fitting.batch import Batch
from jaxlik.fitting.evaluate import evaluate, in_data_order, on_new_data, unknown_rows
from jaxlik.fitting.results import queries
from jaxlik.fitting.results.answers import Estimate
from jaxlik.fitting.results.fits_base import Results
from jaxlik.fitting.results.scales import entry_scale, response_scale, wald_by_column
from jaxlik.fitting.tracing import Query
from jaxlik.inference import draws
from jaxlik.inference.intervals import critical_value
from jaxlik.model.links import Elementwise

_PREDICTIONS = ("mean", "parameters", "quantile")


def simulated(batch: Batch, beta: np.ndarray, streams: np.ndarray) -> np.ndarray:
    """(m, n, ...): a response for each row of each member, from its own stream."""
    bits = draws.bits(streams, int(batch.lengths.max()))
    return evaluate(batch, queries.sample(batch.layout.model.density), beta, [bits])


@dataclass(frozen=True)
class _Rows:
    """The members, reading the rows of new data or their own."""

    fit: "Prediction"
    batch: Batch
    is_void: np.ndarray  # (m, n or 1): rows with a level that the member lacks, and members with no estimate

    def arranged(self, values: np.ndarray) -> np.ndarray:
        """(m, n, ...) values in the order that the user expects. It overwrites them."""
        values[np.broadcast_to(self.is_void, values.shape[:2])] = np.nan
        is_own = self.batch is self.fit._batch
        return self.fit._used_rows(values) if is_own else in_data_order(self.batch.layout.binding, values)


class Prediction(Results):
    def _rows(self, data: Any, *needs: Query) -> _Rows:
        self._solution.require_same_density()
        is_void = (self._outcome.status == Status.INVALID)[:, None]
        if data is None:
            return _Rows(self, self._batch, is_void)
        batch = on_new_data(self._batch, data, *needs)
        return _Rows(self, batch, is_void | unknown_rows(self._batch, batch.layout.binding, refuse=self._is_single))

    @property
    def _point(self) -> np.ndarray:
        return np.nan_to_num(self._outcome.beta)

    def logpdf(self, data: Any = None) -> np.ndarray:
        """The fitted log-density of each row of `data`, or of the fit's own rows."""
        rows = self._rows(data, query := Query(self.model.density.logpdf))
        return self._out(rows.arranged(evaluate(rows.batch, query, self._point)))

    def predict(
        self,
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
        density = self.model.density
        if what is None:
            what = "quantile" if p is not None else "parameters" if density.mean is None else "mean"
        if what not in _PREDICTIONS:
            raise InputError(f"predict cannot give {what!r}. {did_you_mean(what, _PREDICTIONS)}")
        if (what == "quantile") != (p is not None):
            raise InputError("what='quantile' and p= go together, as in predict(new, 'quantile', p=0.99).")
        if level is None and kind is not None:
            raise InputError("kind= chooses the covariance of an interval, so it needs level= too.")
        support = getattr(density, "uncensored", density).domain
        if what == "parameters":
            wanted = {
                name: (
                    queries.natural(name, one.link, one.shape, one.link_scale),
                    [entry_scale(one, entry) for entry in np.ndindex(*one.shape)],
                )
                for name, one in self.model.parameters.items()
            }
        else:
            wanted = {
                what: (queries.mean(density) if p is None else queries.quantile(density), [response_scale(support)])
            }
        if p is not None:
            p = _probabilities(p)
            if level is not None and support is not None and support.kind == "discrete":
                raise InputError("A discrete quantile moves in jumps, so it has no standard error. Leave out level=.")
        rows = self._rows(data, *(query for query, _ in wanted.values()))
        margins = None if level is None else (self._covariance_beta(kind), critical_value(level, self._degrees(kind)))
        found = {name: self._predicted(rows, *one, p, level, margins) for name, one in wanted.items()}
        return found if what == "parameters" else found[what]

    def _covariance_beta(self, kind: str | None) -> np.ndarray:
        meat, size = self._meat(kind), self._layout.size
        return self._gather(lambda maxima: linalg.congruence(maxima.root_beta, meat(maxima)), size, size)

    def _predicted(self, rows: _Rows, query: Query, scales: list[Elementwise], p: Any, level: Any, margins: Any) -> Any:
        covariance, length = margins and margins[0], int(rows.batch.lengths.max())
        leading = [[]] if p is None else [[np.full((1, length), one)] for one in p.ravel()]
        parts = [evaluate(rows.batch, query, self._point, one, covariance=covariance) for one in leading]
        found = np.stack(parts, axis=-1) if np.ndim(p) else parts[0]
        if margins is None:
            return self._out(rows.arranged(found))
        estimate, variance = map(rows.arranged, found)
        se = np.sqrt(np.maximum(variance, 0.0))
        se[(se == 0) & self._outcome.at_edge.any(axis=1).reshape(-1, *[1] * (se.ndim - 1))] = np.nan
        shape = len(se), -1, len(scales)
        ends = wald_by_column(scales, estimate.reshape(shape), se.reshape(shape) * margins[1][:, None, None])
        lower, upper = map(self._out, np.moveaxis(ends.reshape(*se.shape, 2), -1, 0))
        return Estimate(self._out(estimate), self._out(se), lower, upper, level, is_selected=self._batch.is_selected)

    def simulate(self, data: Any = None, *, replicates: int | None = None, seed: int = 0) -> np.ndarray:
        """A response drawn from the fitted model for each row of `data`, or of the fit's own rows.

        With `replicates` the result is (replicates, n), ready for `fit_many(over=...)`. A category comes as its code.
        """
        check_whole("seed", seed, 0)
        check_whole("replicates", copies := 1 if replicates is None else replicates, 1)
        rows = self._rows(data, queries.sample(self.model.density))
        members, length = len(rows.batch), int(rows.batch.lengths.max())
        require_memory(48.0 * members * copies * length, "These draws")
        owner, replicate = np.divmod(np.arange(members * copies), copies)
        streams = draws.streams(seed, self._batch.source[owner], replicate)
        values = simulated(rows.batch.take(owner), self._point[owner], streams)
        values = rows.arranged(values.reshape(members, copies, *values.shape[1:]).swapaxes(1, 2))
        return self._out(values[:, :, 0] if replicates is None else values.swapaxes(1, 2))

    def residuals(self, data: Any = None, *, seed: int = 0) -> np.ndarray:
        """Quantile residuals Φ⁻¹(F(y)), which are standard normal if the model is right (Dunn and Smyth, 1996).

        A discrete or censored response is placed at random within the probability that it covers.
        """
        check_whole("seed", seed, 0)
        rows = self._rows(data, query := queries.placement(self.model.density))
        below, mass, above = np.moveaxis(evaluate(rows.batch, query, self._point), -1, 0)
        with np.errstate(all="ignore"):
            if (mass > -np.inf).any():
                # A negative label keeps these streams apart from those that may have simulated the responses.
                share = draws.uniform(draws.streams(seed, self._batch.source, np.array([-1])), mass.shape[1])
                below, above = np.logaddexp(below, mass + np.log(share)), np.logaddexp(above, mass + np.log1p(-share))
            return self._out(rows.arranged(ndtri_exp(np.minimum(below, above)) * np.where(below < above, 1, -1)))


def _probabilities(p: Any) -> np.ndarray:
    values = np.asarray(p)
    if values.dtype.kind != "f" or values.ndim > 1 or not values.size or not ((values > 0) & (values < 1)).all():
        raise InputError(f"p must be a probability strictly between 0 and 1, or a list of them, not {p!r}.")
    return values.astype(float)
