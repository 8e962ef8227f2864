"""The beta and beta-binomial families. Inside the functions, `mean` and `prob` hold logits, and `precision` its log."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxlik.engine.arrays import namespace
from jaxlik.engine.special import expm1mx, log_add, log_rising_ratio, stirling_error
from jaxlik.engine.special.elementary import HALF_LOG_2PI
from jaxlik.engine.special.incomplete import beta_tails
from jaxlik.engine.special.jets import Array, as_float, forward_jet, from_jet
from jaxlik.model.families.assembly import LOG, Option, Tails, density, family
from jaxlik.model.families.binary import TRIALS_RULES, binomial_start, log_chances, log_choose, trials_argument
from jaxlik.model.families.draws import binomial_count, log_gamma_ratio
from jaxlik.model.families.starts import Regress, Start, average, average_product
from jaxlik.model.links import special
from jaxlik.model.model import Model
from jaxlik.model.parameters import Fixed, unit


def _log_shapes(logit: Array, log_precision: Array) -> tuple[Array, Array]:
    log_p, log_q = log_chances("logit", logit)
    return log_precision + log_p, log_precision + log_q


def _logit_draw(key: Array, logit: Array, log_precision: Array) -> Array:
    log_a, log_b = _log_shapes(logit, log_precision)
    return log_a - log_b + log_gamma_ratio(key, log_a) - log_gamma_ratio(key, log_b, 1)


def beta(formula: str, **options: Option) -> Model:
    """Beta, with shapes `mean` × `precision` and (1 − `mean`) × `precision`."""
    return family(_BETA, formula, options, mean=unit(link_scale=True), precision=LOG)


def _beta(y: Array, mean: Array, precision: Array) -> Array:
    log_y, log_rest = jnp.log(y), jnp.log1p(-y)
    log_p, log_q = log_chances("logit", mean)
    log_a, log_b = precision + log_p, precision + log_q
    # Stirling's formula takes the terms of order `precision` out of log B(a, b), and they join the deviance.
    deviance = jnp.exp(log_a) * expm1mx(log_y - log_p) + jnp.exp(log_b) * expm1mx(log_rest - log_q)
    errors = stirling_error(precision) - stirling_error(log_a) - stirling_error(log_b)
    return (log_a + log_q) / 2 - HALF_LOG_2PI + errors - deviance - (log_y + log_rest)


def _beta_tails(y: Array, mean: Array, precision: Array) -> Tails:
    return beta_tails(jnp.log(y) - jnp.log1p(-y), *_log_shapes(mean, precision))


def _beta_mean(mean: Array) -> Array:
    return jax.nn.sigmoid(mean)


def _beta_sample(key: Array, mean: Array, precision: Array) -> Array:
    return jax.nn.sigmoid(jnp.clip(_logit_draw(key, mean, precision), -708.0, 36.0))


def _beta_start(y: Array, regress: Regress) -> Start:
    xp = namespace(y)
    # Logits of values near the ends are wild, so they are first drawn in by an amount that follows the dispersion.
    overall = average(y)
    dispersion = average((y - overall) ** 2) / (overall * (1 - overall))
    pad = dispersion * xp.minimum(overall, 1 - overall)
    fitted = regress("mean", xp.log((y + pad) / (1 - y + pad)))
    mean = special(xp).expit(fitted)
    variance = mean * (1 - mean)
    mean = special(xp).expit(regress("mean", fitted + xp.clip((y - mean) / variance, -8, 8)))
    precision = average_product(mean, 1 - mean) / average((y - mean) ** 2) - 1
    return {"mean": mean, "precision": xp.maximum(precision, 0.01)[:, 0]}


_BETA = density(_beta, "unit", _beta_tails, mean=_beta_mean, sample=_beta_sample, start=_beta_start)


def beta_binomial(formula: str, *, trials: str | int | Fixed, **options: Option) -> Model:
    """Binomial, whose chance is drawn for each row from `beta` with mean `prob`. Its limit is `binomial`.

    `trials` is a column or a number. Two trials of one row have correlation 1 / (1 + `precision`).
    """
    parameters = {"prob": unit(link_scale=True), "precision": LOG}
    return family(_BETA_BINOMIAL, formula, options, trials=trials_argument(trials), **parameters)


def _beta_binomial(y: Array, prob: Array, precision: Array, trials: Array) -> Array:
    y, trials = as_float(y), as_float(trials)
    log_p, log_q = log_chances("logit", prob)
    # What is added to the binomial falls like 1 / precision, and so does each of its terms.
    spread = log_rising_ratio(y, precision + log_p) + log_rising_ratio(trials - y, precision + log_q)
    return y * log_p + (trials - y) * log_q + (spread - log_rising_ratio(trials, precision)) + log_choose(trials, y)


def _log_odds_up_to(y: Array, trials: Array, logit: Array, log_precision: Array) -> Array:
    """log(P(Y ≤ y) / P(Y > y)), from the ratio of each mass to the one before."""
    log_a, log_b = _log_shapes(logit, log_precision)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        k, mass, lower, upper = state
        rising = log_add(log_a, jnp.log(k)) - log_add(log_b, jnp.log(trials - k - 1))
        mass = mass + rising + jnp.log((trials - k) / (k + 1))
        total = log_add(jnp.where(k < y, lower, upper), mass)
        return k + 1, mass, jnp.where(k < y, total, lower), jnp.where(k < y, upper, total)

    zero = jnp.zeros_like(log_a)
    _, _, lower, upper = lax.while_loop(lambda state: state[0] < trials, step, (zero, zero, zero, zero - jnp.inf))
    return lower - upper


_tail_log_odds = from_jet(forward_jet(_log_odds_up_to, counts=2))


def _beta_binomial_tails(y: Array, prob: Array, precision: Array, trials: Array) -> Tails:
    is_all = y >= trials
    lower, upper = log_chances("logit", _tail_log_odds(y * ~is_all, jnp.where(is_all, 1, trials), prob, precision))
    return jnp.where(is_all, 0.0, lower), jnp.where(is_all, -jnp.inf, upper)


def _beta_binomial_mean(prob: Array, trials: Array) -> Array:
    return as_float(trials) * jax.nn.sigmoid(prob)


def _beta_binomial_sample(key: Array, prob: Array, precision: Array, trials: Array) -> Array:
    first, second = jax.random.split(key)
    return binomial_count(first, trials, *log_chances("logit", _logit_draw(second, prob, precision)))


def _beta_binomial_start(y: Array, trials: Array, regress: Regress) -> Start:
    xp = namespace(y)
    prob = binomial_start(y, trials, regress)["prob"]
    # The variance is n p q (1 + (n − 1) ρ), with ρ = 1 / (1 + precision).
    size, variance = xp.maximum(trials, 1), prob * (1 - prob)
    excess = average((y - trials * prob) ** 2 / size - variance) / average(variance * (size - 1))
    least = 0.05 / average(xp.broadcast_to(size, y.shape))
    return {"prob": prob, "precision": 1 / xp.clip(excess, least, 0.9)[:, 0] - 1}


_BETA_BINOMIAL = density(
    _beta_binomial,
    "counts",
    _beta_binomial_tails,
    mean=_beta_binomial_mean,
    sample=_beta_binomial_sample,
    start=_beta_binomial_start,
    requires=TRIALS_RULES,
)
