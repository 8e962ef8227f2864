"""What one fit and a batch of fits have in common. Everything is computed with a leading axis of members."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.memory import require_memory
from jaxlik.engine.solver import Status
from jaxlik.errors import InputError, did_you_mean
from jaxlik.fitting.batch import computing
from jaxlik.fitting.messages import STATUS_NAMES, message
from jaxlik.fitting.solve import Solution
from jaxlik.fitting.summit import Summit
from jaxlik.model.model import Model

KINDS = ("sandwich", "model", "opg", "cluster", "hac", "conditional", "jackknife")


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

    def _gather(self, function: Callable[[Summit], np.ndarray], *shape: int) -> np.ndarray:
        """(m, *shape): a function of the maxima. It is NaN for unranked members, and where a result is shorter."""
        numbers = float(np.prod(shape, dtype=float))
        require_memory(16 * len(self._solution) * numbers, "This result")
        result = np.full((len(self._solution), *shape), np.nan)
        with computing(self._batch.backend):
            for summit in self._solution.summits():
                for _, piece in summit.pieces(numbers):
                    if piece.is_ranked.any():
                        values = function(piece)
                        result[(piece.index, *map(slice, values.shape[1:]))] = values
        result[self._outcome.status > Status.BOUNDARY] = np.nan
        return result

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
        for member in np.flatnonzero(~is_plain):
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

    def _matrix(self, function: Callable[[Summit], np.ndarray]) -> np.ndarray:
        return self._out(self._gather(function, self._layout.size, self._layout.size))

    @property
    def J(self) -> np.ndarray:
        """The mean observed information."""
        return self._matrix(lambda one: one.dual @ linalg.transpose(one.dual) / one.sizes[:, None, None])

    @property
    def K(self) -> np.ndarray:
        """The mean outer product of the rows' scores."""
        return self._matrix(lambda one: linalg.congruence(one.dual, one.row_meat) / one.sizes[:, None, None])

    @property
    def default_kind(self) -> str:
        """The kind of covariance that `cov` and `se` give unless told otherwise."""
        dataset = self._batch.dataset
        return "cluster" if dataset.cluster is not None else "sandwich" if dataset.lags is None else "hac"

    def _kind(self, kind: str | None) -> str:
        """The kind, once it is known to apply."""
        if kind is None:
            return self.default_kind
        if kind not in KINDS:
            raise InputError(f"There is no covariance {kind!r}. {did_you_mean(kind, KINDS)}")
        if kind in ("model", "opg") and self._batch.dataset.weights is not None:
            raise InputError(f"With sampling weights the {kind!r} covariance is not valid. Use the default.")
        if kind in ("cluster", "hac") and kind != self.default_kind:
            raise InputError(f"The {kind!r} covariance needs a fit with {'lags' if kind == 'hac' else 'cluster'}=.")
        return kind

    def _meat(self, summit: Summit, kind: str) -> np.ndarray:
        """The covariance in standard coordinates."""
        identity = np.eye(self._layout.size)
        if kind == "model":
            return identity[None]
        if kind == "opg":
            root = linalg.inverse_root(summit.row_meat + identity * ~summit.is_moving[:, None])
            return linalg.product(root, linalg.transpose(root))
        return summit.row_meat if kind == "sandwich" else summit.default_meat[0]

    def cov(self, kind: str | None = None) -> np.ndarray:
        """The estimate's covariance. The default is the sandwich, by cluster or with lags if the fit had those."""
        kind = self._kind(kind)
        return self._matrix(lambda summit: linalg.congruence(summit.spread, self._meat(summit, kind)))

    def _variance(self, kind: str | None) -> np.ndarray:
        kind = self._kind(kind)
        if kind in (self.default_kind, "model"):
            return self._outcome.model_variance if kind == "model" else self._outcome.variance
        variance = lambda one: (linalg.product(one.spread, self._meat(one, kind)) * one.spread).sum(axis=2)
        return np.maximum(self._gather(variance, self._layout.size), 0.0)

    def se(self, kind: str | None = None) -> np.ndarray:
        """Standard errors: the roots of the diagonal of `cov(kind)`."""
        return self._out(np.sqrt(self._variance(kind)))

    def _by_row(self, function: Callable[[Summit], np.ndarray], *shape: int) -> np.ndarray:
        """(n, *shape) for the rows that one fit used, or (m, n, *shape) with NaN in rows that a member did not."""
        values = self._gather(function, int(self._batch.lengths.max()), *shape)
        count = self._batch.dataset.part(self._batch.source).count if self._is_single else None
        return self._out(values if count is None else values[:, count[0] > 0])

    def _scores_through(self, matrix: Callable[[Summit], np.ndarray]) -> np.ndarray:
        def mapped(summit: Summit) -> np.ndarray:
            scores, count = summit.scores()
            return np.where(count[:, :, None] > 0, scores @ linalg.transpose(matrix(summit)), np.nan)

        return self._by_row(mapped, self._layout.size)

    def scores(self) -> np.ndarray:
        """(n, k): each row's score, times its sampling weight."""
        return self._scores_through(lambda summit: summit.dual)

    def influence(self) -> np.ndarray:
        """(n, k): J⁻¹ times each row's score. Dropping a row moves the estimate by about −influence / n."""
        return self._scores_through(lambda summit: summit.spread * summit.sizes[:, None, None])


def criterion(solution: Solution, name: str) -> np.ndarray:
    """(m,): "tic", "loo", "aic" or "bic". It is NaN for a member without a verified maximum."""
    outcome, batch = solution.outcome, solution.batch
    if name in ("tic", "loo"):
        return -2 * outcome.loglik + (2 * outcome.trace if name == "tic" else outcome.loo_charge)
    is_valid = (outcome.status <= Status.BOUNDARY) & (batch.dataset.weights is None and batch.penalty is None)
    cost = 2.0 if name == "aic" else np.log(np.maximum(outcome.n, 1))
    return np.where(is_valid, -2 * outcome.loglik + cost * outcome.is_active.sum(axis=1), np.nan)
