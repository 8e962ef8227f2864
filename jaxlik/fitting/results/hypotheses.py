"""Tests of a restriction on the parameters, and of the model itself."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlik.errors import FitWarning, InputError, check_choice, listing, warn
from jaxlik.fitting.maxima import Maxima
from jaxlik.fitting.results.answers import Hypothesis
from jaxlik.fitting.results.covariances import checked_kind, need_likelihood, plain_kind, ratios
from jaxlik.fitting.results.intervals import Function, numbers
from jaxlik.fitting.results.per_member import gather
from jaxlik.fitting.results.quantities import Quantities, positions_of
from jaxlik.fitting.results.resampling import Resampler
from jaxlik.fitting.results.statistics import tested
from jaxlik.inference import information, significance

if TYPE_CHECKING:
    from jaxlik.fitting.results.fits import Results
_METHODS = {"wald": "Wald", "score": "Score", "lr": "Likelihood-ratio"}
_MOST_FOR_WHITE = 30  # its indicators number k (k + 1) / 2, and their covariance is inverted


def test(
    results: "Results",
    hypothesis: str | Sequence[str] | Mapping[str, Any] | Function,
    value: Any = 0.0,
    *,
    method: str = "wald",
    kind: str | None = None,
) -> Hypothesis:
    """Test that some quantities all equal `value`. The test stays valid if the model is wrong.

    Args:
        hypothesis: A flat name ("loc.x"); a term, in one formula ("loc.region") or in all ("region"); a whole
            parameter, less its intercept; a list of these; a dict from them to values; or a function of `params`.
        method: "wald"; "score"; or "lr", the likelihood ratio against its null distribution under a wrong model,
            a sum of χ² weighted by the result's `eigenvalues`. The last two fit the null model themselves. A null
            value on the edge of its domain, or an estimate that has run off, is tested by "lr" in place of "wald".
        kind: The covariance, as in `cov`. "model" gives the classical tests.
    """
    check_choice("test", method, _METHODS)
    checked_kind(results._batch, kind)
    quantities, nulls = _restriction(results, hypothesis, value)
    targets = quantities.working(nulls, with_edges=quantities.program is None)
    method = "lr" if np.isinf(targets).any() else method
    if method == "lr" or (method == "score" and results._batch.penalty is not None):
        need_likelihood(results._batch, f"a {_METHODS[method].lower()} test")
    if method == "score" and kind in ("opg", "jackknife"):
        raise InputError(f"The score test cannot use the {kind!r} covariance. Use the default, or method='wald'.")
    count, size = len(quantities), results._layout.size
    run = lambda one: tested(results, one, quantities, targets[one.index], method, kind)
    found = results._gather(run, 3 + count, work=8 * (size + count + 2) ** 2)
    if np.isinf(targets).any() and np.isnan(found[:, 0]).all():
        raise InputError(f"There is no fit with {quantities.label} on that edge of its domain, so it cannot be tested.")
    if failed := int((np.isnan(found[:, 0]) & (found[:, 1] > 0)).sum()):
        warn(
            f"The test has no result{f' for {failed:,} fits' * (not results._is_single)}: there are too few rows or "
            f"clusters for so many restrictions{', or the null has no regular maximum' * (method != 'wald')}.",
            FitWarning,
        )
    stated = f" = {nulls[0, 0]:g}" if (nulls == nulls[0, 0]).all() else " = the given values"
    description = f"{_METHODS[method]} test ({kind or results.default_kind}) of {quantities.label}{stated}"
    return _hypothesis(results, description, found)


def _hypothesis(results: "Results", description: str, found: np.ndarray) -> Hypothesis:
    parts = found[:, 0], np.nan_to_num(found[:, 1]).astype(int), found[:, 2], found[:, 3:]
    return Hypothesis(description, *[*map(results._out, parts), results._keys])


def _restriction(results: "Results", hypothesis: Any, value: Any) -> tuple[Quantities, np.ndarray]:
    """The quantities, and their (m, r) null values."""
    layout, members = results._layout, len(results._solution)
    if callable(hypothesis):
        quantities = Quantities.of_function(layout, hypothesis)
        value = np.ravel(value) if np.shape(value) == quantities.shape else value
        return quantities, numbers(value, (members, len(quantities)), "value")
    if not isinstance(hypothesis, Mapping):
        positions = positions_of(layout, hypothesis)
        label = hypothesis if isinstance(hypothesis, str) else listing(hypothesis)
        return Quantities.named(layout, positions, label), numbers(value, (members, len(positions)), "value")
    positions = positions_of(layout, hypothesis)
    nulls: dict[int, np.ndarray] = {}
    for name, one in hypothesis.items():
        own = positions_of(layout, name)
        nulls.update(zip(own, numbers(one, (members, len(own)), f"The value of {name}").T))
    return Quantities.named(layout, positions, listing(hypothesis)), np.stack([nulls[j] for j in positions], axis=1)


def information_test(
    results: "Results", method: str = "bootstrap", *, replicates: int = 499, seed: int = 0
) -> Hypothesis:
    """Is the model wrong? White's (1982) test that J = K. The result's `eigenvalues` are those of J⁻¹K.

    "bootstrap" compares n/2 Σ (λ − 1)² with refits to responses simulated from the fit. "asymptotic" compares the
    outer-product form of White's statistic with χ². It needs no `sample`, but rejects a right model far too often.
    """
    check_choice("information test", method, ("bootstrap", "asymptotic"))
    need_likelihood(results._batch, "the information test")
    size, plan = results._layout.size, None
    if not size:
        raise InputError("The information test needs a free parameter.")
    if method == "bootstrap":
        try:
            plan = Resampler.of(results._solution, "parametric", replicates, seed)
        except InputError as error:
            raise InputError(f"{error} method='asymptotic' does not simulate.") from None
    elif size > _MOST_FOR_WHITE or plain_kind(results._batch) != "sandwich":
        raise InputError(f"The asymptotic test needs independent rows and at most {_MOST_FOR_WHITE} parameters.")

    def run(maxima: Maxima) -> np.ndarray:
        if plan is None:
            totals = maxima.problem.total(information.indicator_totals, maxima.phi, maxima.root_theta)
            statistic, df, pvalue = information.outer_product_test(totals, size, maxima.is_moving.sum(axis=1))
        else:
            statistic, moving = _discrepancy(maxima), maxima.is_moving.sum(axis=1)
            null = plan.refit(maxima, lambda solution: gather(solution, _discrepancy))
            df, pvalue = moving * (moving + 1) / 2, significance.simulated_tail(statistic, null)
        return np.column_stack([statistic, df, pvalue, ratios(maxima, maxima.row_meat)])

    found = results._gather(run, 3 + size, work=(size + 2) ** 4 if plan is None else plan.work(size))
    if plan is not None:
        plan.warn()
    return _hypothesis(results, f"Information-matrix test ({method}) of J = K", found)


def _discrepancy(maxima: Maxima) -> np.ndarray:
    gap = maxima.row_meat - np.eye(maxima.phi.shape[1]) * maxima.is_moving[:, None]
    return maxima.sizes / 2 * (gap**2).sum(axis=(1, 2))
