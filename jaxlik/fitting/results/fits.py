"""`Fit` and `Fits`. Everything is computed with a leading axis of members, which a `Fit`, having one, drops."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.solve.driver import Status
from jaxlik.errors import check_choice
from jaxlik.fitting import robust
from jaxlik.fitting.large import chosen_variances
from jaxlik.fitting.maxima import Maxima
from jaxlik.fitting.outcome import known
from jaxlik.fitting.results import covariances, diagnostics, display, hypotheses, intervals, prediction
from jaxlik.fitting.results.messages import STATUS_NAMES, message
from jaxlik.fitting.results.per_member import criterion, fetched, gather, in_sample_criterion
from jaxlik.fitting.solve import Solution
from jaxlik.model.model import Model


class Results:
    """All that a `Fit` or `Fits` can be asked. The longer methods are functions in the module of their subject."""

    _is_single: bool
    keys: Any  # only `Fits` have them

    def __init__(self, solution: Solution) -> None:
        self._solution = solution
        self._outcome, self._batch, self._layout = solution.outcome, solution.batch, solution.batch.layout

    def _out(self, values: np.ndarray) -> Any:
        """A copy of (m, ...) values as the user sees them."""
        if not self._is_single:
            return np.array(values, order="C")
        return values[0].copy() if values.ndim > 1 else values[:1].tolist()[0]

    @property
    def _keys(self) -> Any:
        return None if self._is_single else self.keys

    def _gather(self, function: Callable[[Maxima], np.ndarray], *shape: int, work: float = 0) -> np.ndarray:
        return gather(self._solution, function, *shape, work=work)

    @property
    def model(self) -> Model:
        return self._layout.model

    @property
    def names(self) -> list[str]:
        """The flat names of the parameters."""
        return list(self._layout.names)

    @property
    def estimate(self) -> np.ndarray:
        """The values that go with `names`: natural values, or link-scale coefficients where there is a formula."""
        return self._out(self._outcome.estimate)

    @property
    def params(self) -> dict[str, Any]:
        """The estimate by parameter."""
        outcome = self._outcome
        beta = known(outcome.beta, outcome.is_active, outcome.is_aliased, outcome.status, self._batch.keep)
        with np.errstate(all="ignore"):
            return {name: self._out(values) for name, values in self._layout.params(beta).items()}

    @property
    def n(self) -> Any:
        """The number of rows used; with `frequency`, its sum."""
        return self._out(np.rint(self._outcome.n).astype(np.int64))

    @property
    def k(self) -> Any:
        """The number of free parameters."""
        return self._out(self._outcome.is_active.sum(axis=1))

    @property
    def loglik(self) -> Any:
        """The maximum of the log-likelihood, with all its constants and without any penalty."""
        return self._out(self._outcome.loglik)

    @property
    def status(self) -> Any:
        """ "converged", "boundary", "diverged", "singular", "stalled" or "invalid"."""
        return self._out(STATUS_NAMES[self._outcome.status])

    @property
    def ok(self) -> Any:
        """Whether the status is "converged"."""
        return self._out(self._outcome.status == Status.CONVERGED)

    @cached_property
    def message(self) -> Any:
        """The verdict in words: what is at fault, and the next thing to try."""
        outcome, texts = self._outcome, np.empty(len(self._solution), object)
        is_plain = (
            (outcome.status == Status.CONVERGED) & outcome.is_active.all(axis=1) & (self._batch.effort.starts == 1)
        )
        if is_plain.any():
            texts[is_plain] = message(self._solution, int(is_plain.argmax()), name_rows=False)
        for member in np.flatnonzero(~is_plain).tolist():
            texts[member] = message(self._solution, member, name_rows=self._is_single)
        return self._out(texts)

    @property
    def maxima(self) -> Any:
        """How many distinct maxima the starts met."""
        return self._out(self._outcome.maxima)

    @property
    def effective_params(self) -> Any:
        """tr(J⁻¹K), with K by cluster or with lags if the fit has them."""
        return self._out(self._outcome.trace)

    @property
    def effective_params_error(self) -> Any:
        """The Monte Carlo standard error of `effective_params`. It is 0 unless the model is too large for matrices."""
        return self._out(self._outcome.trace_error)

    @property
    def tic(self) -> Any:
        """Takeuchi's criterion, −2 loglik + 2 effective_params."""
        return self._out(criterion(self._solution, "tic"))

    @property
    def aic(self) -> Any:
        """−2 loglik + 2k. NaN with sampling weights or a penalty."""
        return self._out(criterion(self._solution, "aic"))

    @property
    def bic(self) -> Any:
        """−2 loglik + k log n. NaN with sampling weights or a penalty."""
        return self._out(criterion(self._solution, "bic"))

    @property
    def loo(self) -> Any:
        """The leave-one-out loss of rows or clusters, on the scale of `tic`: one step, or a refit at high leverage."""
        self._solution.with_leave_one_out(np.ones(len(self._solution), bool))
        return self._out(criterion(self._solution, "loo"))

    @property
    def cross_entropy(self) -> Any:
        """tic / 2n: the expected loss on a new row, in nats."""
        return self._out(criterion(self._solution, "tic") / (2 * np.maximum(self._outcome.n, 1)))

    @property
    def in_sample_cross_entropy(self) -> Any:
        """The expected loss on new responses at the sample's own regressors. NaN with clusters, lags or a recursion."""
        return self._out(in_sample_criterion(self._solution) / (2 * np.maximum(self._outcome.n, 1)))

    def _matrix(self, function: Callable[[Maxima], np.ndarray]) -> np.ndarray:
        return self._out(self._gather(function, self._layout.size, self._layout.size))

    def _mean_meat(self, meat: Callable[[Maxima], np.ndarray]) -> np.ndarray:
        return self._matrix(lambda one: linalg.congruence(one.dual, meat(one)) / one.sizes[:, None, None])

    @property
    def J(self) -> np.ndarray:
        """The mean observed information."""
        return self._matrix(lambda one: one.dual @ linalg.transpose(one.dual) / one.sizes[:, None, None])

    @property
    def K(self) -> np.ndarray:
        """The mean outer product of the rows' scores."""
        return self._mean_meat(lambda one: one.row_meat)

    @property
    def K_noise(self) -> np.ndarray:
        """E[Var(score | regressors)]: the part of K that comes from noise in the response."""
        return self._mean_meat(self._meat("conditional"))

    @property
    def K_misfit(self) -> np.ndarray:
        """Var(E[score | regressors]) = K − K_noise. It is near 0, on either side, if the regression is right."""
        noise = self._meat("conditional")
        return self._mean_meat(lambda one: one.row_meat - noise(one))

    @property
    def information_ratios(self) -> np.ndarray:
        """The eigenvalues of J⁻¹K, largest first, with K as in `effective_params`. All are 1 if the model is right.

        Each is the true variance of some combination of the estimates, over the variance that the model claims for it.
        """
        return self._out(self._gather(lambda one: covariances.ratios(one, one.default_meat[0]), self._layout.size))

    default_kind = "robust"

    def _meat(self, kind: str | None) -> covariances.Meat:
        return covariances.meat_of(self._batch, kind)

    def _is_robust(self, kind: str | None) -> bool:
        return covariances.checked_kind(self._batch, kind) == "robust" and not self._batch.is_matrix_free

    def _degrees(self, kind: str | None) -> covariances.Degrees:
        """For the t distribution that goes with a kind of covariance."""
        if self._is_robust(kind):
            return robust.degrees
        degrees = covariances.degrees(self._outcome.clusters, kind or "robust")
        return lambda maxima, slopes: np.broadcast_to(degrees[maxima.index, None], slopes.shape[:2])

    def _df(self, kind: str | None) -> np.ndarray:
        """(m, k): those of the parameters."""
        if self._is_robust(kind):
            return self._robust_df
        degrees = covariances.degrees(self._outcome.clusters, kind or "robust")
        return np.broadcast_to(degrees[:, None], self._outcome.beta.shape)

    @cached_property
    def _robust_df(self) -> np.ndarray:
        return fetched(self._solution, robust.own_degrees, needs_n=True)

    @cached_property
    def _robust_se(self) -> np.ndarray:
        return fetched(self._solution, robust.errors)

    @property
    def df(self) -> np.ndarray:
        """The degrees of freedom of each parameter's default interval and test: few, where few units carry it."""
        return self._out(self._df(None))

    def cov(self, kind: str | None = None) -> np.ndarray:
        """The estimate's covariance. The default, "robust", is the sandwich by row or cluster, corrected for leverage.

        The other kinds are the plain "sandwich", "cluster" and "hac", "model" (J⁻¹/n), "opg" (K⁻¹/n), "conditional"
        (regressors fixed) and "jackknife". One that does not apply is an `InputError`.
        """
        meat = self._meat(kind)
        return self._matrix(lambda maxima: linalg.congruence(maxima.spread, meat(maxima)))

    def _se(self, kind: str | None) -> np.ndarray:
        if self._is_robust(kind):
            return self._robust_se
        if kind in (None, "robust", covariances.plain_kind(self._batch), "model"):
            return self._outcome.model_se if kind == "model" else self._outcome.se
        meat = self._meat(kind)
        return np.sqrt(self._gather(lambda one: covariances.variances(one.spread, meat(one)), self._layout.size))

    def _chosen_se(self, kind: str | None, positions: Sequence[int]) -> np.ndarray:
        if not self._batch.is_matrix_free:
            return self._se(kind)[:, positions]
        found, kind = (
            np.full((len(self._solution), len(positions)), np.nan),
            covariances.checked_kind(self._batch, kind),
        )
        kind = covariances.plain_kind(self._batch) if kind == "robust" else kind
        with self._batch.backend.computing():
            for i in np.flatnonzero(self._outcome.status == Status.CONVERGED):
                found[i] = chosen_variances(self._batch.take(np.array([i])), self._outcome.beta[i], positions, kind)
        return np.sqrt(found)

    def se(self, kind: str | None = None, *, names: Sequence[str] | None = None) -> np.ndarray:
        """Standard errors: the roots of the diagonal of `cov(kind)`, for all parameters or for those in `names`."""
        if names is None:
            if self._batch.is_matrix_free:
                raise self._batch.no_matrices()
            return self._out(self._se(kind))
        known = {name: position for position, name in enumerate(self._layout.names)}
        names = [names] if isinstance(names, str) else list(names)
        for name in names:
            check_choice("parameter", name, known)
        return self._out(self._chosen_se(kind, [known[name] for name in names]))

    confint = intervals.confint
    derive = intervals.derive
    profile = intervals.profile
    bootstrap = intervals.bootstrap
    test = hypotheses.test
    information_test = hypotheses.information_test
    logpdf = prediction.logpdf
    predict = prediction.predict
    simulate = prediction.simulate
    residuals = prediction.residuals
    scores = diagnostics.scores
    influence = diagnostics.influence
    leverage = diagnostics.leverage
    to_frame = display.to_frame
    summary = display.summary
    _repr_html_ = display._repr_html_


class Fit(Results):
    """One maximum-likelihood fit. Look at `ok` or `status` first."""

    _is_single = True

    def __repr__(self) -> str:
        return f"<Fit of {self.model!r}: {self.status}, n={self.n:,}, loglik={self.loglik:.6g}>"


class Fits(Results):
    """Many fits of one model: the attributes and methods of `Fit`, with a leading axis."""

    _is_single = False

    @property
    def keys(self) -> np.ndarray:
        """The sorted labels of the groups, or the rows of `over`."""
        keys = self._batch.dataset.keys
        return self._batch.source.copy() if keys is None else keys[self._batch.source]

    def __len__(self) -> int:
        return len(self._solution)

    def __getitem__(self, index: Any) -> Any:
        """A position gives a `Fit`. A slice, a mask or an array of positions gives `Fits`."""
        if isinstance(index, str):
            raise TypeError(f"Fits are indexed by position. For a key, use fits[list(fits.keys).index({index!r})].")
        if isinstance(index, slice) or np.ndim(index):
            members = np.arange(len(self))[index]
            if not len(members):
                raise IndexError("That selects no fits.")
            return Fits(self._solution.take(members))
        return Fit(self._solution.take(np.array([range(len(self))[operator.index(index)]])))

    def __iter__(self) -> Iterator[Fit]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return f"<{len(self):,} Fits of {self.model!r}: {self.ok.sum():,} converged>"
