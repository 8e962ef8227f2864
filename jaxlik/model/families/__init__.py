"""Ready-made models. Each takes a formula for its first parameter, and keywords for the others."""

from jaxlik.model.families.binary import bernoulli, binomial
from jaxlik.model.families.categories import categorical, ordinal
from jaxlik.model.families.counts import negative_binomial, poisson
from jaxlik.model.families.extremes import generalized_pareto, gev, gumbel
from jaxlik.model.families.gamma_like import exponential, gamma, inverse_gamma, inverse_gaussian
from jaxlik.model.families.inflated import zero_inflated_negative_binomial, zero_inflated_poisson
from jaxlik.model.families.lifetimes import burr, loglogistic, lognormal, pareto, weibull
from jaxlik.model.families.multivariate import multivariate_normal
from jaxlik.model.families.proportions import beta, beta_binomial
from jaxlik.model.families.skewed import skew_normal
from jaxlik.model.families.symmetric import cauchy, logistic, normal, student_t

__all__ = [
    "bernoulli",
    "beta",
    "beta_binomial",
    "binomial",
    "burr",
    "categorical",
    "cauchy",
    "exponential",
    "gamma",
    "generalized_pareto",
    "gev",
    "gumbel",
    "inverse_gamma",
    "inverse_gaussian",
    "logistic",
    "loglogistic",
    "lognormal",
    "multivariate_normal",
    "negative_binomial",
    "normal",
    "ordinal",
    "pareto",
    "poisson",
    "skew_normal",
    "student_t",
    "weibull",
    "zero_inflated_negative_binomial",
    "zero_inflated_poisson",
]
