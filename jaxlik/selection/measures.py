"""What a function that declares no support sums or integrates to, so that only like is compared with like."""

from collections.abc import Iterator
from math import inf

import numpy as np

from jaxlik.errors import InputError
from jaxlik.fitting.solve import Solution
from jaxlik.model.density import Support
from jaxlik.selection.batches import CandidateFits
from jaxlik.selection.comparable import MEASURES
from jaxlik.selection.normalisation import TOLERANCE, columns_of, obstacle, require_normalised, totals

_PROBES = 8


def require_comparable(fitted: CandidateFits) -> None:
    """Candidates that share one function need no check. Others must each add up to 1, or all to one other constant."""
    require_normalised(fitted)
    densities = [one.batch.layout.model.density for one in fitted.batches]
    by_function = {id(density.logpdf): (density, one) for density, one in zip(densities[::-1], fitted.batches[::-1])}
    is_open = lambda density, one: density.domain is None and not density.normalised and not obstacle(one.solution)
    unknown = [one for density, one in list(by_function.values())[::-1] if is_open(density, one)]
    if len(by_function) < 2 or not unknown:
        return
    declared = [density.domain.kind for density in densities if density.domain is not None]
    found = {}
    for kind in declared[:1] or ("continuous", "discrete"):
        found[kind] = np.array([_total(one.solution, kind) for one in unknown])
        is_constant = len(unknown) == len(by_function) and np.ptp(np.log(found[kind])) < 2 * TOLERANCE
        if (found[kind] == 1).all() or is_constant:
            return
    kind = max(found, key=lambda kind: (found[kind] == 1).sum())
    place = int((found[kind] != 1).argmax())
    verb, total = "sums" if kind == "discrete" else "integrates", found[kind][place]
    amount = f"to {total:.4g}" if np.isfinite(total) else "to no single finite total"
    raise InputError(
        f"The candidate {unknown[place].labels[0]!r} cannot be compared with the others: as {MEASURES[kind]} of the "
        f"response, it {verb} {amount}, not to 1. Has it dropped a constant or a Jacobian, or is it a density among "
        "mass functions? jl.Density(support=...) says where it holds, and normalised=True skips this check."
    )


def _supports(kind: str, y: np.ndarray) -> Iterator[Support]:
    """Those that the responses allow, widest first. A formula may give nonsense outside its own."""
    if kind == "discrete" and (y % 1 > 0).any():
        return
    for low, high in ((-inf, inf), (0, inf), (1, inf), (0, 1)):
        if low <= y.min() and y.max() <= high:
            yield Support("", low, high, kind, closed=True)  # type: ignore[arg-type]


def _total(solution: Solution, kind: str) -> float:
    """1 if that is its total in some row; or else the one that all rows share, or NaN.

    One row will do, since a function that does its own censoring is no density in the rows that are censored.
    """
    member = solution.outcome.status.argmin(keepdims=True)
    batch = solution.batch.take(member)
    columns = {name: one[0] for name, one in columns_of(batch).items()}
    is_known = np.isfinite(y := columns.pop(batch.layout.model.response).astype(float))
    flags = [one[is_known] for one in columns.values() if one.ndim == 1]
    rows = [*(pick(one) for one in flags for pick in (np.argmin, np.argmax)), *np.linspace(0, is_known.sum() - 1, 4)]
    rows = batch.dataset.starts[batch.source] + np.flatnonzero(is_known)[np.resize(rows, _PROBES).astype(int)]
    y, shared = y[is_known], np.nan
    window = Support("", y.min(), y.max(), kind, closed=True)  # type: ignore[arg-type]
    supports = list(_supports(kind, y))
    # It may hold only within a window, of which the responses' range misses a few rows' worth.
    for support in supports + [window] * bool(supports and y.min() < y.max()):
        try:
            low, total, high = totals(solution, np.repeat(member, _PROBES), rows, support)
        except (TypeError, IndexError):  # the response is an index, so it is not continuous
            return np.nan
        least = 1 - TOLERANCE - (support is window) * min(12 / len(y), 0.5)
        if ((low < 1 + TOLERANCE) & (high > least) & (high < 1.1)).any():
            return 1.0
        if (
            np.isnan(shared)
            and support is not window
            and high.max() < 1.1 * low.min()
            and low.max() < 1.001 * high.min()
        ):
            shared = float(np.median(total))
    return shared
