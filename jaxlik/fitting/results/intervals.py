"""Confidence intervals for parameters and for functions of them: Wald, profile and bootstrap."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlik.errors import InputError, check_choice, check_probability, check_whole
from jaxlik.fitting import robust
from jaxlik.fitting.maxima import Maxima
from jaxlik.fitting.results.answers import Bootstrap, Estimate, Profile
from jaxlik.fitting.results.covariances import checked_kind, need_likelihood, variances
from jaxlik.fitting.results.quantities import Quantities, positions_of
from jaxlik.fitting.results.resampling import Resampler
from jaxlik.fitting.results.restricted import Refits, one_sided_ends, profile_ends
from jaxlik.fitting.results.scales import IDENTITY, LOG, LOGIT, reported_scales, wald, wald_by_column
from jaxlik.inference.intervals import critical_value, percentiles, replicate_spread

if TYPE_CHECKING:
    from jaxlik.fitting.results.fits import Results
_METHODS = ("wald", "profile", "bootstrap")
_LINKS = {"identity": IDENTITY, "log": LOG, "logit": LOGIT}
Function = Callable[[dict[str, Any]], Any]


def wald_intervals(
    results: "Results", level: float, kind: str | None, positions: Sequence[int] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The (m, r) standard errors, and the (m, r, 2) intervals, of some parameters or of all."""
    check_probability("level", level)
    where: Any = slice(None) if positions is None else positions
    se = results._se(kind) if positions is None else results._chosen_se(kind, positions)
    scales = np.array(reported_scales(results._layout), object)[where].tolist()
    margin = se * critical_value(level, results._df(kind)[:, where])
    return se, wald_by_column(scales, results._outcome.estimate[:, where], margin)


def confint(
    results: "Results",
    level: float = 0.95,
    method: str = "wald",
    *,
    names: str | Sequence[str] | None = None,
    kind: str | None = None,
    replicates: int = 1000,
    seed: int = 0,
) -> np.ndarray:
    """(k, 2): confidence intervals, for all parameters or for the parameters and terms in `names`.

    Args:
        method: "wald" is formed on the link scale, so it respects the domain. "profile" follows the likelihood,
            scaled for misspecification; an end that the likelihood never rules out is the edge of the domain.
            "bootstrap" takes percentiles of refits.
        kind: The covariance, as in `cov`; "model" gives the classical profile. For the bootstrap, its kind.
    """
    check_choice("interval", method, _METHODS)
    layout = results._layout
    positions = list(range(layout.size)) if names is None else positions_of(layout, names)
    if method == "wald" or not positions:
        if names is None and results._batch.is_matrix_free:
            raise results._batch.no_matrices()
        return results._out(wald_intervals(results, level, kind, positions)[1])
    if method == "profile":
        return results._out(_with_errors(results, Quantities.named(layout, positions, ""), level, kind, True)[..., 2:])
    plan, chosen = (
        Resampler.of(results._solution, kind, replicates, seed),
        lambda one: one.outcome.estimate[:, positions],
    )
    return results._out(_percentiles(results, plan, chosen, len(positions), level)[..., 1:])


def _margins(
    results: "Results", maxima: Maxima, slopes: np.ndarray, level: float, kind: str | None
) -> tuple[np.ndarray, ...]:
    """For (m, r, P) slopes: the standard errors, the Wald margins, and the margins that a profile should reach."""
    se, own = np.sqrt(variances(slopes, results._meat(kind)(maxima))), (slopes**2).sum(axis=2)
    margin = se * critical_value(level, results._degrees(kind)(maxima, slopes[:, :, None]))
    if not results._is_robust(kind):
        return se, margin, margin
    flattening = np.maximum(robust.flattening(maxima, slopes[:, :, None]), 1e-12)
    return se, margin, np.sqrt(own * np.log1p(flattening * margin**2 / own) / flattening)


def _with_errors(
    results: "Results", quantities: Quantities, level: float, kind: str | None, is_profile: bool
) -> np.ndarray:
    """(m, r, 4): the working value, its standard error, and the profile's ends, or else the Wald margin twice."""
    checked_kind(results._batch, kind)
    check_probability("level", level)
    if is_profile:
        need_likelihood(results._batch, "a profile likelihood")

    def found(maxima: Maxima) -> np.ndarray:
        values, slopes = quantities.at(maxima)
        se, margin, reach = _margins(results, maxima, slopes, level, kind)
        if not is_profile:
            return np.stack([values, se, margin, margin], axis=2)
        ends = profile_ends(maxima, quantities, reach)
        if quantities.program is None and maxima.edges.any():
            # No score shows the variance of what has run off, so its limit is the model's own.
            fall = float(critical_value(level, np.array(np.inf))) ** 2
            ends = np.where(np.isnan(ends), one_sided_ends(maxima, np.asarray(quantities.positions), fall), ends)
        return np.concatenate([np.stack([values, se], axis=2), quantities.reported(ends)], axis=2)

    count, size = len(quantities), results._layout.size + 4
    return results._gather(found, count, 4, work=count * size * (2 * size + 24 if is_profile else 2))


def _percentiles(results: "Results", plan: Resampler, function: Callable, width: int, level: float) -> np.ndarray:
    """(m, width, 3): the standard deviation and the interval of a function of the replicates."""
    check_probability("level", level)
    degrees = plan.degrees(results._outcome.clusters)

    def reduced(maxima: Maxima) -> np.ndarray:
        values = plan.refit(maxima, function)
        ends = percentiles(values, level, degrees[maxima.index])
        return np.concatenate([replicate_spread(values)[:, :, None], ends], axis=2)

    result = results._gather(reduced, width, 3, work=plan.work(results._layout.size + width))
    plan.warn()
    return result


def derive(
    results: "Results",
    function: Function,
    level: float = 0.95,
    method: str = "wald",
    *,
    kind: str | None = None,
    link: str = "identity",
    replicates: int = 1000,
    seed: int = 0,
) -> Estimate:
    """The estimate, standard error and interval of `function(params)`, a smooth JAX function of one fit's `params`.

    It may return an array. `method` and `kind` are as in `confint`, and "wald" is the delta method. Its interval
    is symmetric on the scale of `link`: "identity", "log" or "logit". The other methods need no such choice.
    """
    check_choice("interval", method, _METHODS)
    check_choice("link", link, _LINKS)
    quantities, scale = Quantities.of_function(results._layout, function), _LINKS[link]
    if method == "bootstrap":
        plan = Resampler.of(results._solution, kind, replicates, seed)
        estimate = results._gather(lambda maxima: quantities.at(maxima)[0], len(quantities))[:, :, None]
        rest = _percentiles(results, plan, lambda one: quantities.values(one.outcome.beta), len(quantities), level)
        found = np.concatenate([estimate, np.where(np.isnan(estimate), np.nan, rest)], axis=2)
    else:
        found = _with_errors(results, quantities, level, kind, method == "profile")
    if link != "identity" and ((found[..., 0] < scale.low) | (found[..., 0] > scale.high)).any():
        raise InputError(f"link={link!r} needs values between {scale.low:g} and {scale.high:g}, and these are not.")
    if method == "wald":
        found[..., 2:] = wald(scale, found[..., 0], found[..., 2])
    found[..., 2:] = np.clip(found[..., 2:], scale.low, scale.high)
    estimate, se, lower, upper = (results._out(found[..., j].reshape(-1, *quantities.shape)) for j in range(4))
    return Estimate(estimate, se, lower, upper, level, method, results._solution.is_selected, results._keys)


def profile(
    results: "Results",
    name: str | Function,
    values: Any = None,
    *,
    level: float = 0.95,
    kind: str | None = None,
    points: int = 21,
) -> Profile:
    """The profile likelihood of one parameter, or of a function of `params`.

    It is found at `values`, or at `points` values that reach a little beyond the profile interval at `level`.
    """
    need_likelihood(results._batch, "a profile likelihood")
    check_whole("points", points, 3)
    layout, members = results._layout, len(results._solution)
    if callable(name):
        quantity = Quantities.of_function(layout, name)
    else:
        quantity = Quantities.named(layout, positions_of(layout, name), str(name))
    if len(quantity) != 1:
        raise InputError(f"A profile is of one number, but {quantity.label} has {len(quantity)}.")
    grid = None if values is None else quantity.working(numbers(values, (members, -1), "values")[:, None])[:, 0]
    points = points if grid is None else grid.shape[1]
    checked_kind(results._batch, kind)
    check_probability("level", level)

    def curve(maxima: Maxima) -> np.ndarray:
        """The values, their log-likelihoods, then the estimate, the adjustment and the cutoff."""
        centre, slopes = quantity.at(maxima)
        (se, _, margin), own = _margins(results, maxima, slopes, level, kind), (slopes**2).sum(axis=2)
        targets = _grid(maxima, quantity, centre, margin, points) if grid is None else grid[maxima.index]
        loglik, (owner, point) = np.full(targets.shape, np.nan), np.nonzero(np.isfinite(targets) & (own > 0))
        if len(owner):
            refits = Refits.of_each(maxima, quantity, owner, 0 * owner)
            loglik[owner, point] = refits.at(targets[owner, point, None])[1]
        targets, centre = (quantity.reported(one[:, None])[:, 0] for one in (targets, centre))
        return np.concatenate([targets, loglik, centre, se**2 / own, (margin / se) ** 2], axis=1)

    found = results._gather(curve, 2 * points + 3, work=points * (layout.size + 8) ** 2)
    where, loglik, (estimate, adjustment, cutoff) = found[:, :points], found[:, points:-3], found[:, -3:].T
    with np.errstate(all="ignore"):
        statistic = np.maximum(2 * (results._outcome.loglik[:, None] - loglik), 0.0) / adjustment[:, None]
    parts = where, loglik, statistic, estimate, adjustment, cutoff
    return Profile(quantity.label, *[*map(results._out, parts), results._keys])


def bootstrap(results: "Results", replicates: int = 1000, kind: str | None = None, *, seed: int = 0) -> Bootstrap:
    """Refit to redrawn data, all replicates as one batch. Warns once if some have no verified maximum.

    `kind` is "rows" or "clusters", drawn with replacement, which stay valid if the model is wrong; or "parametric",
    responses simulated from the fit. The default is "clusters" for a fit with `cluster`, and otherwise "rows".
    """
    plan, size = Resampler.of(results._solution, kind, replicates, seed), results._layout.size
    found = results._gather(
        lambda maxima: plan.refit(maxima, lambda one: one.outcome.estimate), replicates, size, work=plan.work(size)
    )
    plan.warn()
    parts = found, plan.failures, plan.degrees(results._outcome.clusters)
    return Bootstrap(results.names, plan.kind, *[*map(results._out, parts), results._keys])


def numbers(given: Any, shape: tuple[int, int], label: str) -> np.ndarray:
    """(members, r) from values for all members or for each. An r of −1 takes any length."""
    try:
        values = np.asarray(given, float)
        values = values[:, None] if shape[1] == 1 and values.ndim == 1 else np.atleast_2d(values)
        if values.size:
            return np.broadcast_to(values, (shape[0], values.shape[1] if shape[1] < 0 else shape[1]))
    except (TypeError, ValueError):
        pass
    count = "a list of numbers" if shape[1] < 0 else "a number" + f", or {shape[1]} of them" * (shape[1] > 1)
    raise InputError(f"{label} must be {count}{', for all members or for each' * (shape[0] > 1)}.")


def _grid(maxima: Maxima, quantity: Quantities, centre: np.ndarray, margin: np.ndarray, points: int) -> np.ndarray:
    """(m, points) working values, evenly spaced on each side of the estimate."""
    reach = np.abs(profile_ends(maxima, quantity, 1.25 * margin)[:, 0] - centre)
    reach, steps = np.where(np.isfinite(reach), reach, 3 * margin), np.linspace(-1, 1, points)
    return centre + steps * np.where(steps < 0, reach[:, :1], reach[:, 1:])
