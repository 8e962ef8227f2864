"""Wald intervals, formed on a scale that has no ends, so that they respect the domain."""

import math

import numpy as np

from jaxlik.fitting.layout import Layout
from jaxlik.model.density import Support
from jaxlik.model.links import Covariance, Elementwise, Simplex
from jaxlik.model.parameters import Parameter

IDENTITY, LOG, LOGIT = Elementwise("identity"), Elementwise("log", 0.0), Elementwise("logit", 0.0, 1.0)


def entry_scale(parameter: Parameter, entry: tuple[int, ...]) -> Elementwise:
    """The scale for one entry of a parameter's natural value."""
    link = parameter.link
    if isinstance(link, Elementwise):
        return link
    is_variance = isinstance(link, Covariance) and entry[0] == entry[1]
    return LOGIT if isinstance(link, Simplex) else LOG if is_variance else IDENTITY


def reported_scales(layout: Layout) -> list[Elementwise]:
    """The scale for each reported coordinate."""
    found = []
    for name, one in layout.model.parameters.items():
        for entry in one.link.entries(one.shape):
            found += [entry_scale(one, entry) if one.formula is None else IDENTITY] * layout.widths[name]
    return found


def response_scale(support: Support | None) -> Elementwise:
    """The scale for a mean or a quantile. The mean of a category is the probability of each level."""
    if support is None:
        return IDENTITY
    if support.has_levels:
        return LOGIT
    if math.isfinite(support.low) and math.isfinite(support.high):
        return Elementwise("logit", support.low, support.high)
    return LOG if support.low == 0 else Elementwise("identity", support.low, support.high)


def to_scale(scale: Elementwise, values: np.ndarray) -> np.ndarray:
    """NaN outside the domain."""
    return scale.to_free(np.asarray(values, float), ())[..., 0]


def wald(scale: Elementwise, estimate: np.ndarray, margin: np.ndarray) -> np.ndarray:
    """(..., 2): the interval whose half-width, to first order, is `margin`."""
    with np.errstate(all="ignore"):
        centre, margin = to_scale(scale, estimate)[..., None], margin[..., None] * np.array([-1.0, 1.0])
        ends = scale.reported(centre + margin / scale.slope(centre), ())
        # A value that has rounded to the edge of its domain has no place on the scale.
        return np.clip(np.where(np.isfinite(centre), ends, estimate[..., None] + margin), scale.low, scale.high)


def wald_by_column(scales: list[Elementwise], estimate: np.ndarray, margin: np.ndarray) -> np.ndarray:
    """(..., r, 2), with a scale for each entry of the last axis."""
    ends = np.empty((*estimate.shape, 2))
    for scale in set(scales):
        columns = [j for j, one in enumerate(scales) if one == scale]
        ends[..., columns, :] = wald(scale, estimate[..., columns], margin[..., columns])
    return ends
