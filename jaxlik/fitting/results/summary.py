"""A fit as a readable report, and as a tidy table."""

from typing import Any

import numpy as np

from jaxlik.engine.solve.driver import Status
from jaxlik.errors import listing
from jaxlik.fitting.results.covariances import sole_support, why_model_fails
from jaxlik.fitting.results.fits_base import Results, criterion
from jaxlik.fitting.results.messages import STATUS_NAMES, batch_message
from jaxlik.fitting.results.scales import reported_scales, wald_by_column
from jaxlik.inference.intervals import critical_value
from jaxlik.inference.significance import chi2_tail
from jaxlik.render import Displayed, Note, Report, Rounded, Table

_SOLE = 0.5  # an error rests on one row or cluster if more than this share of the variance does
_FEW_CLUSTERS = 30
_MOST_SHOWN = 10_000  # a notebook shows a larger batch without another pass over its data


class Reporting(Results):
    keys: Any

    def _wald(self, level: float, kind: str | None) -> tuple[np.ndarray, np.ndarray]:
        """The (m, k) standard errors, and the (m, k, 2) intervals."""
        quantile, se = critical_value(level, self._degrees(kind)), np.sqrt(self._variance(kind))
        return se, wald_by_column(reported_scales(self._layout), self._estimate, se * quantile[:, None])

    def _coefficients(self, level: float, kind: str | None) -> dict[str, np.ndarray]:
        """(m, k) arrays. A test against 0 is left out where 0 is not inside the domain."""
        se, ends = self._wald(level, kind)
        is_testable = np.array([one.low < 0 < one.high for one in reported_scales(self._layout)], bool)
        with np.errstate(all="ignore"):
            statistic = np.where(is_testable, self._estimate / se, np.nan)
        model_se = np.sqrt(self._outcome.model_variance) * (np.nan if why_model_fails(self._batch) else 1)
        pvalue = chi2_tail(statistic**2, np.ones(1), self._degrees(kind)[:, None])
        columns = {"estimate": self._estimate, "se": se, "model_se": model_se, "statistic": statistic, "pvalue": pvalue}
        return columns | {"lower": ends[..., 0], "upper": ends[..., 1]}

    def to_frame(self, level: float = 0.95, *, kind: str | None = None) -> Any:
        """A pandas table with a row for each parameter; for `Fits`, for each member's, with its `key` and `status`.

        `statistic` is estimate / se, `pvalue` tests it against 0, and `lower` and `upper` are the Wald interval.
        """
        import pandas as pd

        size, members = self._layout.size, len(self._solution)
        columns = {"name": np.tile(np.array(self.names, object), members)}
        columns |= {name: values.flatten() for name, values in self._coefficients(level, kind).items()}
        if not self._is_single:
            status = STATUS_NAMES.astype(object)[self._outcome.status]
            columns = {"key": np.repeat(self.keys, size), **columns, "status": np.repeat(status, size)}
        return pd.DataFrame(columns, copy=False)

    def summary(self, level: float = 0.95, *, kind: str | None = None) -> Report:
        """The verdict, then the estimates with robust errors beside model-based ones. It prints, and shows as HTML."""
        return self._report(level, kind, checks_support=True)

    def _repr_html_(self) -> str:
        return self._report(0.95, None, checks_support=len(self._solution) <= _MOST_SHOWN).html()

    def _report(self, level: float, kind: str | None, *, checks_support: bool) -> Report:
        columns, label = self._coefficients(level, kind), f"{kind or self.default_kind} se"
        alarms = self._sole_notes() if checks_support and not self._batch.is_matrix_free else []
        if self._batch.is_selected:
            alarms.append(Note("This model was selected on the same data, which its errors and p-values ignore."))
        if self._is_single:
            return Report(repr(self.model), [self._verdict(), *alarms, *self._one(columns, label, level, kind)])
        return Report(
            f"{len(self._solution):,} fits of {self.model!r}", [self._verdict(), *alarms, *self._many(columns, label)]
        )

    def _verdict(self) -> Note:
        is_wrong = bool(self._outcome.status.any())
        if self._is_single:
            return Note(f"{self.status.upper()}. {self.message}" if is_wrong else self.message, is_wrong)
        return Note(
            batch_message(self._solution, self.keys) if is_wrong else "All converged to verified maxima.", is_wrong
        )

    def _sole_notes(self) -> list[Note]:
        unit = "row" if self._batch.dataset.cluster is None else "cluster"
        is_sole = self._gather(sole_support, self._layout.size, work=self._layout.size**2) > _SOLE
        if not is_sole.any():
            return []
        names, members = listing(np.array(self.names, object)[is_sole.any(axis=0)], 8), is_sole.any(axis=1)
        where = "" if self._is_single else f"In {members.sum():,} of the fits ({listing(self.keys[members])}): "
        text = (
            f"{where}The errors of {names} rest on a single {unit}, whose variance cannot be seen, so the robust "
            f"ones are too small. See leverage({'clusters=True' * (unit == 'cluster')}). Merge levels, or drop terms."
        )
        return [Note(text, is_alarm=True)]

    def _one(self, columns: dict[str, np.ndarray], label: str, level: float, kind: str | None) -> list[Displayed]:
        degrees, percent = self._degrees(kind)[0], f"{100 * level:g}%"
        header = ["parameter", "estimate", label, "model se", "z" if np.isinf(degrees) else "t", "p"]
        header += [f"{percent} lower", f"{percent} upper"]
        rows = list(zip(self.names, *(values[0] for values in columns.values())))
        criteria = [Rounded(one) for one in (self.loglik, self.effective_params, self.tic, self.aic, self.bic)]
        sizes = Table(["n", "k", "loglik", "effective params", "tic", "aic", "bic"], [[self.n, self.k, *criteria]])
        return [Table(header, rows), sizes, *self._notes(degrees)]

    def _notes(self, degrees: float) -> list[Note]:
        notes, dataset = [], self._batch.dataset
        if np.isfinite(degrees):
            text = f"Intervals and tests use t with {degrees:,.0f} degrees of freedom, for {degrees + 1:,.0f} clusters."
            notes.append(text + " With so few, kind='jackknife' is safer." * bool(degrees + 1 < _FEW_CLUSTERS))
        if dataset.lags is not None:
            notes.append(f"The default errors and TIC allow for serial dependence over {dataset.lags:,} lags.")
        if self._batch.is_matrix_free:
            notes.append("With so many parameters, errors are computed on request: se(names=[...]).")
        elif reason := why_model_fails(self._batch):
            notes.append(f"With {reason}, model-based errors, AIC and BIC are not valid.")
        elif self._outcome.status[0] <= Status.BOUNDARY and len(found := self.information_ratios):
            low, high = np.sqrt([np.fmin.reduce(found), np.fmax.reduce(found)])
            notes += [
                f"Over all combinations of the estimates, {self.default_kind} errors are {low:.2f} to {high:.2f} times "
                "the model-based ones. If the model is right these are near 1, and effective params is near k."
            ] * bool(np.isfinite(high))
        return [Note(text) for text in notes]

    def _many(self, columns: dict[str, np.ndarray], label: str) -> list[Displayed]:
        is_ranked, outcome = self._outcome.status <= Status.BOUNDARY, self._outcome

        def spread(values: np.ndarray) -> list[float]:
            known = values[is_ranked & ~np.isnan(values)]
            return np.quantile(known, [0.5, 0.05, 0.95], method="nearest").tolist() if len(known) else [np.nan] * 3

        rows = [
            [name, *spread(columns["estimate"][:, j]), *(spread(columns[one][:, j])[0] for one in ("se", "model_se"))]
            for j, name in enumerate(self.names)
        ]
        sizes = {"n": outcome.n, "k": self._k * 1.0, "effective params": outcome.trace, "loglik": outcome.loglik}
        sizes["tic"] = criterion(self._solution, "tic")
        caption = f"Over the {is_ranked.sum():,} fits that have a maximum"
        return [
            Table(["parameter", "median", "5%", "95%", f"median {label}", "median model se"], rows, caption),
            Table(["", "median", "5%", "95%"], [[name, *spread(values)] for name, values in sizes.items()]),
        ]
