"""Ready-made models. Each takes a formula for its first parameter, and keywords for the others."""

from jaxlik.model.families.binary import bernoulli
from jaxlik.model.families.counts import negative_binomial, poisson
from jaxlik.model.families.gamma_like import exponential, gamma
from jaxlik.model.families.lifetimes import lognormal, weibull
from jaxlik.model.families.symmetric import normal, student_t

__all__ = [
    "bernoulli",
    "exponential",
    "gamma",
    "lognormal",
    "negative_binomial",
    "normal",
    "poisson",
    "student_t",
    "weibull",
]
