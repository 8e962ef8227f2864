"""Special functions whose first and second derivatives are as accurate as their values."""

from jaxlik.engine.special.elementary import (
    expm1_ratio,
    expm1mx,
    log1mexp,
    log1p_ratio,
    log1pmx,
    log_add,
    log_inverse_cloglog,
    log_sigmoid,
    log_subtract,
    softplus,
)
from jaxlik.engine.special.gamma import betaln, digamma, gammaln, log_rising_ratio, stirling_error, trigamma
from jaxlik.engine.special.incomplete import log_betainc, log_betaincc, log_gammainc, log_gammaincc
from jaxlik.engine.special.normal import log_mills_ratio, log_ndtr

__all__ = [
    "betaln",
    "digamma",
    "expm1_ratio",
    "expm1mx",
    "gammaln",
    "log1mexp",
    "log1p_ratio",
    "log1pmx",
    "log_add",
    "log_betainc",
    "log_betaincc",
    "log_gammainc",
    "log_gammaincc",
    "log_inverse_cloglog",
    "log_mills_ratio",
    "log_ndtr",
    "log_rising_ratio",
    "log_sigmoid",
    "log_subtract",
    "softplus",
    "stirling_error",
    "trigamma",
]
