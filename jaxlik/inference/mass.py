"""The total mass of a density about which nothing is known but its support and a few draws.

Where a density is monotone between two points, its values there bound its mass between them. Points start at every
scale around a draw and the support's ends, and are added where those bounds are furthest apart and around each peak.
So the result does not depend on units, and a jump or a heavy tail widens the bounds instead of misleading them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

POINTS = 4096  # the most that the density is asked for at once
_ROUNDS, _CUTS = 10, 8
_LADDER = 2.0 ** np.arange(-660, 661, 1.5)
_LIGHTEST_TAIL = 1e-3  # beyond the last point, mass is taken to fall at least like this power of the distance


def total_mass(
    logpdf: Callable[[np.ndarray], np.ndarray], centre: np.ndarray, draws: np.ndarray, support: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A lower bound, an estimate and an upper bound, each (R,), for R densities.

    `logpdf` maps (R, ·) points to their values. `centre`, (R,), is a draw from each, and `draws`, (R, ·), are like it.
    """
    is_discrete, centre = support.kind == "discrete", centre[:, None]
    size = np.maximum(np.abs(draws).max(axis=1, keepdims=True), np.abs(centre))
    # Much further out, a log-density that is a difference of large terms is only rounding error.
    reach = np.minimum(1e6 * (size + 1), np.maximum(1e13, 4 * size)) if is_discrete else 1e12 * np.where(size, size, 1)
    first, last = np.maximum(support.low, -np.ceil(reach)), np.minimum(support.high, np.ceil(reach))
    if not is_discrete:
        first = np.maximum(first, np.maximum(np.nextafter(support.low, np.inf), support.low + _LADDER[0]))
        last = np.minimum(last, np.minimum(np.nextafter(support.high, -np.inf), support.high - _LADDER[0]))

    def at(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points = np.clip(np.round(points) if is_discrete else points, first, last)
        points = np.where(points == 0, _LADDER[0], points) if support.kind == "mixed" else points
        values = logpdf(points)
        return points, np.where(values < np.inf, np.minimum(values, 500.0), -np.inf)

    ladder = np.concatenate([np.arange(512.0), 2.0 ** np.arange(9, 53, 0.125)]) if is_discrete else _LADDER
    x, log = at(
        np.hstack([draws, centre, first, last, centre - ladder, centre + ladder, first + ladder, last - ladder])
    )
    for number in range(_ROUNDS + 1):
        order = np.argsort(x, axis=1, kind="stable")
        x, log = np.take_along_axis(x, order, axis=1), np.take_along_axis(log, order, axis=1)
        # A step holds its first integer exactly, so only those between the ends are in doubt.
        density, steps = np.exp(log), np.diff(x, axis=1)
        widths = np.maximum(steps - 1, 0) if is_discrete else steps
        doubt = widths * np.abs(np.diff(density, axis=1))
        if number == _ROUNDS or not widths.any():
            break
        urgency = np.where(_is_near_peak(x, log) & (widths > 0), np.inf, doubt)
        cut = np.argpartition(-urgency, POINTS // _CUTS, axis=1)[:, : POINTS // _CUTS]
        starts, spans = (np.take_along_axis(one, cut, axis=1)[:, :, None] for one in (x, steps))
        more = at((starts + spans * np.arange(1, _CUTS + 1) / (_CUTS + 1)).reshape(len(x), -1))
        x, log = np.hstack([x, more[0]]), np.hstack([log, more[1]])

    total, margin = (widths * (density[:, 1:] + density[:, :-1])).sum(axis=1) / 2, doubt.sum(axis=1) / 2
    if is_discrete:
        total += (density[:, :-1] * (steps > 0)).sum(axis=1) + density[:, -1]
        margin += 1e-14 * size[:, 0] * np.log(size[:, 0] + 2)  # the rounding of log y!
    if support.kind == "mixed":
        total += np.nan_to_num(np.exp(logpdf(np.zeros_like(centre))[:, 0]))
    unseen = sum(
        np.abs(x[:, end] - (bound if np.isfinite(bound) else centre[:, 0])) * density[:, end] / _LIGHTEST_TAIL
        for end, bound in ((0, support.low), (-1, support.high))
    )
    return total - margin, total, total + margin + unseen


def _is_near_peak(x: np.ndarray, log: np.ndarray) -> np.ndarray:
    """(R, N − 1): the steep steps beside a local maximum. On the log scale even a narrow, distant one shows."""
    is_near = np.zeros((len(x), x.shape[1] - 1), bool)
    for row, (points, values) in enumerate(zip(x, log)):
        real = np.flatnonzero(np.diff(points) > 0)
        rises = np.nan_to_num(np.diff(values)[real])
        peaks = np.flatnonzero((rises[:-1] >= 0) & (rises[1:] <= 0) & (rises[:-1] - rises[1:] > 0.01))
        peaks = peaks[np.argsort(-values[real[peaks + 1]])[:32]]
        is_near[row, real[peaks]] = is_near[row, real[peaks + 1]] = True
    return is_near
