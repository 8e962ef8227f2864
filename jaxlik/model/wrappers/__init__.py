"""Functions that turn one model into another. Each returns an ordinary `Model`."""

from jaxlik.model.wrappers.censoring import censored
from jaxlik.model.wrappers.mixtures import mixture
from jaxlik.model.wrappers.truncation import truncated
from jaxlik.model.wrappers.zeros import hurdle, zero_inflated

__all__ = ["censored", "hurdle", "mixture", "truncated", "zero_inflated"]
