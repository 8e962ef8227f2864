"""Tests of a restriction on the parameters, and of the model itself."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.passes.sums import Order
from jaxlik.errors import FitWarning, InputError, check_choice, listing, warn
from jaxlik.fitting.maxima import Maxima
from jaxlik.fitting.results.answers import Hypothesis
from jaxlik.fitting.results.covariances import Meat, model_meat, need_likelihood, ratios
from jaxlik.fitting.results.intervals import Function, numbers
from jaxlik.fitting.results.per_member import gather
from jaxlik.fitting.results.quantities import Quantities, positions_of
from jaxlik.fitting.results.resampling import Resampler
from jaxlik.fitting.results.restricted import Refits
from jaxlik.inference import information, significance
from jaxlik.inference.meat import whitener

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
            a sum of χ² weighted by the result's `eigenvalues`. The last two fit the null model themselves.
        kind: The covariance, as in `cov`. "model" gives the classical tests.
    """
    check_choice("test", method, _METHODS)
    meat, degrees = results._meat(kind), results._degrees(kind)
    if method == "lr" or (method == "score" and results._batch.penalty is not None):
        need_likelihood(results._batch, f"a {_METHODS[method].lower()} test")
    if method == "score" and kind in ("opg", "jackknife"):
        raise InputError(f"The score test cannot use the {kind!r} covariance. Use the default, or method='wald'.")
    quantities, nulls = _restriction(results, hypothesis, value)
    targets, count, size = quantities.working(nulls), len(quantities), results._layout.size
    run = lambda one: _test(one, quantities, targets[one.index], method, meat, degrees[one.index])
    found = results._gather(run, 3 + count, work=8 * (size + count + 2) ** 2)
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
    return Hypothesis(description, *map(results._out, parts))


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
    elif size > _MOST_FOR_WHITE or results.default_kind != "sandwich":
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


def _test(
    maxima: Maxima, quantities: Quantities, targets: np.ndarray, method: str, meat: Meat, degrees: np.ndarray
) -> np.ndarray:
    """(m, 3 + r): the statistic, its degrees of freedom, the p-value and the eigenvalues."""
    values, slopes = quantities.at(maxima)
    is_void = np.isnan(slopes).any(axis=2)
    # A level that a member lacks drops out of its term. Anything else without a standard error leaves no test.
    is_spoilt = is_void if quantities.positions is None else maxima.maximum.at_edge[:, quantities.positions]
    is_void |= is_spoilt.any(axis=1, keepdims=True)
    values, slopes = np.where(is_void, targets, values), np.where(is_void[:, :, None], 0.0, slopes)
    white, df = whitener(slopes @ linalg.transpose(slopes))
    spread = linalg.congruence(white @ slopes, meat(maxima))
    weights = np.maximum(np.linalg.eigvalsh(np.nan_to_num(spread))[:, ::-1], 0.0)
    statistic, tested = np.full(len(maxima), np.nan), np.flatnonzero(df)
    if method == "wald":
        statistic = significance.quadratic_form(linalg.apply(white, values - targets), spread, df)
    elif len(tested):
        chosen = np.broadcast_to(np.arange(len(quantities)), (len(tested), len(quantities)))
        beta, loglik = Refits(maxima, quantities, tested, chosen, values[tested], slopes[tested]).at(targets[tested])
        statistic[tested] = np.maximum(2 * (maxima.maximum.value[tested] - loglik), 0.0)
        if method == "score" and len(solved := np.flatnonzero(np.isfinite(loglik))):
            members = tested[solved]
            statistic[members] = _score(maxima.take(members), quantities, beta[solved], meat)
    statistic[df == 0] = np.nan
    if method == "lr":
        pvalue = significance.ratio_tail(statistic, weights, df, degrees)
    else:
        # The score's variance is estimated under the null, which bounds the statistic much as F would.
        pvalue = significance.chi2_tail(statistic, df, degrees if method == "wald" else degrees + np.inf)
    return np.column_stack([statistic, df, pvalue, np.where(np.arange(len(quantities)) < df[:, None], weights, np.nan)])


def _score(maxima: Maxima, quantities: Quantities, beta: np.ndarray, meat: Meat) -> np.ndarray:
    """The score statistic at the restricted maxima `beta`, in the unrestricted maximum's standard coordinates."""
    phi, back = maxima.coordinates.phi(beta), linalg.transpose(maxima.root)
    problem = replace(maxima.problem, members=maxima.problem.members._replace(free=maxima.is_moving))
    sums, slopes = problem.sums(phi, Order.MEAT), np.nan_to_num(quantities.at(maxima, beta)[1])
    white, df = whitener(slopes @ linalg.transpose(slopes))
    curvature = linalg.congruence(back, sums.information) + np.eye(phi.shape[1]) * ~maxima.is_moving[:, None]
    rows = significance.efficient_rows(white @ slopes, curvature)
    null = replace(maxima, maximum=maxima.maximum._replace(position=phi, meat=sums.meat))
    spread = linalg.congruence(rows, curvature if meat is model_meat else meat(null))
    return significance.quadratic_form(linalg.apply(rows, linalg.apply(back, sums.gradient)), spread, df)
