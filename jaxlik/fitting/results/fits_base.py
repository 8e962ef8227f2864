"""What one fit and a batch of fits have in common. Everything is computed with a leading axis of members."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.runtime.memory import require_memory
from jaxlik.engine.solve.driver import Status
from jaxlik.errors import check_choice
from jaxlik.fitting.batch import computing
from jaxlik.fitting.large import chosen_variances
from jaxlik.fitting.maxima import Maxima
from jaxlik.fitting.results.covariances import (
    Conditional,
    Meat,
    Regressors,
    checked_kind,
    default_kind,
    degrees,
    meat_of,
    ratios,
    regressors_of,
    variances,
    why_not,
)
from jaxlik.fitting.results.messages import STATUS_NAMES, message
from jaxlik.fitting.solve import Solution
from jaxlik.model.model import Model


class Results:
    """The estimates, criteria and covariances. Names are the same for a `Fit` and for `Fits`."""

    _is_single: bool

    def __init__(self, solution: Solution) -> None:
        self._solution = solution
        self._outcome, self._batch, self._layout = solution.outcome, solution.batch, solution.batch.layout

    def _out(self, values: np.ndarray) -> Any:
        """A copy of (m, ...) values as the user sees them."""
        if not self._is_single:
            return np.array(values, order="C")
        return values[0].copy() if values.ndim > 1 else values[:1].tolist()[0]

    def _gather(self, function: Callable[[Maxima], np.ndarray], *shape: int, work: float = 0) -> np.ndarray:
        return gather(self._solution, function, *shape, work=work)

    @property
    def model(self) -> Model:
        return self._layout.model

    @property
    def names(self) -> list[str]:
        """The flat names of the parameters."""
        return list(self._layout.names)

    @cached_property
    def _beta(self) -> np.ndarray:
        """β, with NaN where there is no estimate."""
        outcome, keep = self._outcome, self._batch.keep
        is_known = (outcome.is_active & ~outcome.is_aliased) | (False if keep is None else ~keep)
        return np.where(is_known & (outcome.status != Status.INVALID)[:, None], outcome.beta, np.nan)

    @cached_property
    def _estimate(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self._layout.reported(self._beta)

    @property
    def estimate(self) -> np.ndarray:
        """The values that go with `names`: natural values, or link-scale coefficients where there is a formula."""
        return self._out(self._estimate)

    @property
    def params(self) -> dict[str, Any]:
        """The estimate by parameter."""
        with np.errstate(all="ignore"):
            return {name: self._out(values) for name, values in self._layout.params(self._beta).items()}

    @property
    def n(self) -> Any:
        """The number of rows used; with `frequency`, its sum."""
        return self._out(np.rint(self._outcome.n).astype(np.int64))

    @cached_property
    def _k(self) -> np.ndarray:
        return self._outcome.is_active.sum(axis=1)

    @property
    def k(self) -> Any:
        """The number of free parameters."""
        return self._out(self._k)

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
        is_plain = (outcome.status == Status.CONVERGED) & outcome.is_active.all(axis=1) & (self._batch.starts == 1)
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
        """tr(J⁻¹K), with the K of the default covariance."""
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
        """The one-step leave-one-out loss, of rows or of clusters, on the scale of `tic`."""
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
        """The eigenvalues of J⁻¹K, largest first, with the default covariance's K. All are 1 if the model is right.

        Each is the true variance of some combination of the estimates, over the variance that the model claims for it.
        """
        return self._out(self._gather(lambda one: ratios(one, one.default_meat[0]), self._layout.size))

    @property
    def default_kind(self) -> str:
        """The kind of covariance that `cov` and `se` give unless told otherwise."""
        return default_kind(self._batch)

    def _meat(self, kind: str | None) -> Meat:
        return meat_of(self._batch, kind)

    def _degrees(self, kind: str | None) -> np.ndarray:
        """(m,): the degrees of freedom of the t distribution that goes with a kind of covariance."""
        return degrees(self._outcome.clusters, kind)

    def cov(self, kind: str | None = None) -> np.ndarray:
        """The estimate's covariance. The default is the sandwich, by cluster or with lags if the fit had those.

        `kind` is "sandwich", "cluster", "hac", "model" (J⁻¹/n), "opg" (K⁻¹/n), "conditional" (regressors fixed) or
        "jackknife" (one Newton step for each row or cluster left out). One that does not apply is an `InputError`.
        """
        meat = self._meat(kind)
        return self._matrix(lambda maxima: linalg.congruence(maxima.spread, meat(maxima)))

    def _variance(self, kind: str | None) -> np.ndarray:
        meat = self._meat(kind)
        if kind in (None, self.default_kind, "model"):
            return self._outcome.model_variance if kind == "model" else self._outcome.variance
        return self._gather(lambda one: variances(one.spread, meat(one)), self._layout.size)

    def se(self, kind: str | None = None, *, names: Sequence[str] | None = None) -> np.ndarray:
        """Standard errors: the roots of the diagonal of `cov(kind)`, for all parameters or for those in `names`."""
        if names is None:
            if self._batch.is_matrix_free:
                raise self._batch.no_matrices()
            return self._out(np.sqrt(self._variance(kind)))
        known = {name: position for position, name in enumerate(self._layout.names)}
        names = [names] if isinstance(names, str) else list(names)
        for name in names:
            check_choice("parameter", name, known)
        positions = [known[name] for name in names]
        if not self._batch.is_matrix_free:
            return self._out(np.sqrt(self._variance(kind)[:, positions]))
        variances, kind = np.full((len(self._solution), len(names)), np.nan), checked_kind(self._batch, kind)
        with computing(self._batch.backend):
            for i in np.flatnonzero(self._outcome.status == Status.CONVERGED):
                variances[i] = chosen_variances(self._batch.take(np.array([i])), self._outcome.beta[i], positions, kind)
        return self._out(np.sqrt(variances))

    def _used_rows(self, values: np.ndarray, axis: int = 1) -> np.ndarray:
        """For one fit, only the rows that it used. Members of a batch keep NaN in theirs."""
        count = self._batch.dataset.part(self._batch.source).count if self._is_single else None
        return values if count is None else np.compress(count[0] > 0, values, axis=axis)

    def _by_row(self, function: Callable[[Maxima], np.ndarray], *shape: int) -> np.ndarray:
        """(n, *shape) for the rows that one fit used, or (m, n, *shape) with NaN in rows that a member did not."""
        return self._out(self._used_rows(self._gather(function, int(self._batch.lengths.max()), *shape)))


def gather(solution: Solution, function: Callable[[Maxima], np.ndarray], *shape: int, work: float = 0) -> np.ndarray:
    """(m, *shape): a function of the ranked maxima. It is NaN for other members, and where a result is shorter.

    Members come a few at a time, if the result or the `work` for each takes many numbers.
    """
    numbers = float(np.prod(shape, dtype=float))
    require_memory(16 * len(solution) * numbers, "This result")
    result = np.full((len(solution), *shape), np.nan)
    if result.size == 0:
        return result
    with computing(solution.batch.backend):
        for maxima in solution.all_maxima():
            if maxima.is_ranked.any():
                ranked = maxima if maxima.is_ranked.all() else maxima.take(np.flatnonzero(maxima.is_ranked))
                for _, piece in ranked.pieces(max(numbers, work)):
                    values = function(piece)
                    where: Any = piece.index, *map(slice, values.shape[1:])
                    result[where] = values
    return result


def in_sample_criterion(solution: Solution, regressors: Regressors | None = None) -> np.ndarray:
    """(m,): −2 loglik + 2 tr(J⁻¹K_c). To compare candidates, give them all `regressors_of(*their bindings)`."""
    if why_not(solution.batch, "conditional"):
        return np.full(len(solution), np.nan)
    meat = Conditional(regressors_of(solution.batch.layout.binding) if regressors is None else regressors)
    trace = gather(solution, lambda one: linalg.diagonal(meat(one)).sum(axis=1) + one.maximum.at_edge.sum(axis=1))
    return 2 * (trace - solution.outcome.loglik)


def criterion(solution: Solution, name: str) -> np.ndarray:
    """(m,): "tic", "loo", "aic" or "bic". It is NaN for a member without a verified maximum."""
    outcome, batch = solution.outcome, solution.batch
    if name in ("tic", "loo"):
        return -2 * outcome.loglik + (2 * outcome.trace if name == "tic" else outcome.loo_charge)
    is_valid = (outcome.status <= Status.BOUNDARY) & (batch.dataset.weights is None and batch.penalty is None)
    cost = 2.0 if name == "aic" else np.log(np.maximum(outcome.n, 1))
    return np.where(is_valid, -2 * outcome.loglik + cost * outcome.is_active.sum(axis=1), np.nan)
