"""Families for successes in trials. Inside the functions, `prob` holds the link-scale value."""

import math
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.engine.arrays import namespace
from jaxlik.engine.special import log_inverse_cloglog, log_ndtr, log_rising_ratio, log_sigmoid
from jaxlik.engine.special.elementary import logistic_tails
from jaxlik.engine.special.incomplete import beta_tails
from jaxlik.engine.special.jets import Array, as_float
from jaxlik.errors import InputError, did_you_mean
from jaxlik.model.density import Density, Function
from jaxlik.model.families.assembly import Option, Tails, density, family
from jaxlik.model.families.counts import log_factorial
from jaxlik.model.families.draws import binomial_count
from jaxlik.model.families.starts import Regress, Start, average, average_product
from jaxlik.model.links import special
from jaxlik.model.model import Model
from jaxlik.model.parameters import Fixed, fixed, unit

LINKS = ("logit", "probit", "cloglog")


def checked_link(link: str) -> str:
    if link not in LINKS:
        raise InputError(f"Unknown link {link!r}. {did_you_mean(link, LINKS)}")
    return link


def with_link(function: Function, link: str) -> Function:
    """`function` with its first argument bound. Unlike a closure, it can be pickled."""
    bound = partial(function, link)
    vars(bound)["__name__"] = function.__name__
    return bound


def log_chances(link: str, x: Array) -> Tails:
    """The logs of the inverse link at x, and of 1 minus it."""
    if link == "cloglog":
        return log_inverse_cloglog(x), -jnp.exp(x)
    if link == "probit":
        return log_ndtr(x), log_ndtr(-x)
    return logistic_tails(x)


def bernoulli(formula: str, *, link: str = "logit", **options: Option) -> Model:
    """A 0/1 response that is 1 with probability `prob`. `link` is "logit", "probit" or "cloglog"."""
    return family(_bernoulli_density(checked_link(link)), formula, options, prob=unit(link=link, link_scale=True))


def _bernoulli(link: str, y: Array, prob: Array) -> Array:
    if link == "cloglog":
        return jnp.where(y > 0, log_inverse_cloglog(prob), -jnp.exp(jnp.where(y > 0, 0.0, prob)))
    return (log_sigmoid if link == "logit" else log_ndtr)((2 * as_float(y) - 1) * prob)


def _bernoulli_tails(link: str, y: Array, prob: Array) -> Tails:
    return log_chances(link, prob)[::-1]


def _bernoulli_mean(link: str, prob: Array) -> Array:
    return jnp.exp(log_chances(link, prob)[0])


def _bernoulli_quantile(link: str, p: Array, prob: Array) -> Array:
    return as_float(jnp.log(p) > log_chances(link, prob)[1])


def _bernoulli_sample(link: str, key: Array, prob: Array) -> Array:
    return as_float(jax.random.uniform(key) < _bernoulli_mean(link, prob))


def _bernoulli_start(y: Array, regress: Regress) -> Start:
    """The linear discriminant, which is least squares rescaled, and is consistent for normal covariates."""
    xp = namespace(y)
    share = xp.clip(average(y), 0.5 / y.shape[1], 1 - 0.5 / y.shape[1])
    centre, variance = special(xp).logit(share), share * (1 - share)
    z = centre + (y - share) / variance
    fitted = regress("prob", z)
    if fitted.shape[1] == 1:
        return {"prob": share}
    residual = z - fitted
    explained = xp.clip(1 - variance * average_product(residual, residual), 0, 0.75)
    change = (fitted - (centre + explained * (0.5 - share) / variance)) / (1 - explained)
    return {"prob": 1 / (1 + xp.exp(-centre - xp.clip(change, -6, 6)))}


@cache
def _bernoulli_density(link: str) -> Density:
    return density(
        with_link(_bernoulli, link),
        "binary",
        with_link(_bernoulli_tails, link),
        mean=with_link(_bernoulli_mean, link),
        quantile=with_link(_bernoulli_quantile, link),
        sample=with_link(_bernoulli_sample, link),
        start=_bernoulli_start,
    )


def binomial(formula: str, *, trials: str | int | Fixed, link: str = "logit", **options: Option) -> Model:
    """The number of successes in `trials`, a column or a number, each with chance `prob`. `link` as in `bernoulli`."""
    law = _binomial_density(checked_link(link))
    return family(law, formula, options, prob=unit(link=link, link_scale=True), trials=trials_argument(trials))


def trials_argument(trials: str | int | Fixed) -> str | Fixed:
    if isinstance(trials, str):
        return trials
    number = trials.value if isinstance(trials, Fixed) else trials
    if not (isinstance(number, int | float | np.integer) and number >= 1 and float(number).is_integer()):
        raise InputError(f"trials must be a column name or a whole number above 0, not {number!r}.")
    return fixed(int(number))


def _is_whole(y: Array, trials: Array) -> Array:
    xp = namespace(y)
    return xp.broadcast_arrays(y, xp.floor(trials) == trials)[1]


def _is_within(y: Array, trials: Array) -> Array:
    return y <= trials


TRIALS_RULES = {"trials is a whole number": _is_whole, "the response is at most trials": _is_within}


def log_choose(trials: Array, y: Array) -> Array:
    """The log binomial coefficient. Three values of log Γ would cancel when there are many trials."""
    fewer = jnp.minimum(y, trials - y)
    log_first = jnp.log1p(trials - fewer)
    return log_rising_ratio(fewer, log_first) + fewer * log_first - log_factorial(fewer)


def _binomial(link: str, y: Array, prob: Array, trials: Array) -> Array:
    y, trials = as_float(y), as_float(trials)
    if link == "cloglog":
        prob = jnp.where((y == trials) & (prob > 700), 700.0, prob)  # or no failures would cost 0 × inf
    log_p, log_q = log_chances(link, prob)
    return y * log_p + (trials - y) * log_q + log_choose(trials, y)


def _binomial_tails(link: str, y: Array, prob: Array, trials: Array) -> Tails:
    is_all, (log_p, log_q) = y >= trials, log_chances(link, prob)
    lower, upper = beta_tails(log_q - log_p, jnp.log(jnp.where(is_all, 1.0, trials - y)), jnp.log1p(y))
    return jnp.where(is_all, 0.0, lower), jnp.where(is_all, -jnp.inf, upper)


def _binomial_mean(link: str, prob: Array, trials: Array) -> Array:
    return as_float(trials) * _bernoulli_mean(link, prob)


def _binomial_sample(link: str, key: Array, prob: Array, trials: Array) -> Array:
    return binomial_count(key, trials, *log_chances(link, prob))


def binomial_start(y: Array, trials: Array, regress: Regress) -> Start:
    """Least squares on the empirical logits, with their attenuation undone as in `count_mean`."""
    xp = namespace(y)
    size = average(xp.broadcast_to(xp.maximum(trials, 1), y.shape))
    share = xp.clip(average(y) / size, 0.1 / size / y.shape[1], 1 - 0.1 / size / y.shape[1])
    centre, z = special(xp).logit(share), xp.log((y + 0.5) / (trials - y + 0.5))
    # The slope is near 1 while both outcomes occur, and is p (1 − p) log 9 for a single trial.
    mixed = average((y > 0) & (y < trials))
    slope = xp.maximum(mixed + (1 - mixed) * math.log(9) * share * (1 - share) / size, 0.05)
    odds = xp.exp(xp.clip(regress("prob", centre + (z - average(z)) / slope), centre - 10, centre + 10))
    for _ in range(2):
        odds = odds * xp.exp(centre - special(xp).logit(average(trials * odds / (1 + odds)) / size))
    return {"prob": odds / (1 + odds)}


@cache
def _binomial_density(link: str) -> Density:
    return density(
        with_link(_binomial, link),
        "counts",
        with_link(_binomial_tails, link),
        mean=with_link(_binomial_mean, link),
        sample=with_link(_binomial_sample, link),
        start=binomial_start,
        requires=TRIALS_RULES,
    )
