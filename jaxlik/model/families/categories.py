"""Families for a response with levels. The functions receive its code: 0 for the first level, then 1, 2, ..."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import accumulate

import jax
import jax.numpy as jnp

from jaxlik.engine.arrays import namespace
from jaxlik.engine.special import log_inverse_cloglog, log_ndtr, log_sigmoid
from jaxlik.engine.special.elementary import log_between
from jaxlik.engine.special.jets import Array, as_float
from jaxlik.model.density import Density
from jaxlik.model.families.assembly import Option, Tails, density, family, split_formula
from jaxlik.model.families.binary import checked_link, log_chances, with_link
from jaxlik.model.families.starts import Regress, Start, average, average_product
from jaxlik.model.links import Shape, special
from jaxlik.model.model import Model
from jaxlik.model.parameters import fixed, ordered, real


def _all_but_one(levels: int) -> int:
    return levels - 1


_MOST_UNROLLED = 8  # levels. Scalars are quicker to run, but take ever longer to compile


def _pick(values: Sequence[Array], position: Array) -> Array:
    """values[position], or 0 if there is none."""
    if len(values) > _MOST_UNROLLED:
        return jnp.where(jnp.arange(len(values)) == position, jnp.asarray(values), 0.0).sum()
    found: Array = 0.0
    for index, value in enumerate(values):
        found = jnp.where(position == index, value, found)
    return found


def _shares(y: Array, levels: int) -> Array:
    """Each level's share of the rows, (members, levels). None is 0."""
    counts = namespace(y).stack([(y == level).sum(axis=1) for level in range(levels)], axis=-1).clip(min=0.5)
    return counts / counts.sum(axis=-1, keepdims=True)


def categorical(formula: str, **options: Option) -> Model:
    """Multinomial logit. `log_odds[j]` compares level j + 1 with the first, and each has its own coefficients.

    Its mean is the vector of the levels' probabilities.
    """
    return family(_CATEGORICAL, formula, options, log_odds=real(shape=_all_but_one))


def _with_baseline(log_odds: Array) -> Array:
    return jnp.concatenate([jnp.zeros(1), log_odds])


def _categorical(y: Array, log_odds: Array) -> Array:
    if len(log_odds) > _MOST_UNROLLED:
        every = _with_baseline(log_odds)
        is_top = jnp.arange(len(every)) == every.argmax()
        every -= jnp.where(is_top, every, 0.0).sum()
        return _pick(every, y) - jnp.log1p(jnp.where(is_top, 0.0, jnp.exp(every)).sum())
    scores = [0.0, *log_odds]
    top, best = jnp.asarray(0), scores[0]
    for level, score in enumerate(scores[1:], 1):
        top, best = jnp.where(score > best, level, top), jnp.where(score > best, score, best)
    # Leaving the likeliest level out of the sum keeps a probability near 1 exact, which detects separation.
    others = sum(
        jnp.exp(jnp.where(level < top, scores[level], scores[level + 1]) - best) for level in range(len(log_odds))
    )
    return _pick(scores, y) - best - jnp.log1p(others)


def _categorical_mean(log_odds: Array) -> Array:
    return jax.nn.softmax(_with_baseline(log_odds))


def _categorical_sample(key: Array, log_odds: Array) -> Array:
    return as_float(jax.random.categorical(key, _with_baseline(log_odds)))


def _categorical_start(y: Array, regress: Regress, shapes: Mapping[str, Shape]) -> Start:
    """One Newton step from the model without covariates."""
    xp = namespace(y)
    shares = _shares(y, shapes["log_odds"][0] + 1)[:, None]
    centre = xp.log(shares[..., 1:] / shares[..., :1])
    baseline = (y == 0) / shares[..., 0]
    fitted = [
        regress("log_odds", centre[..., level - 1] + (y == level) / shares[..., level] - baseline)
        for level in range(1, shares.shape[-1])
    ]
    return {"log_odds": xp.clip(xp.stack(fitted, axis=-1), centre - 6, centre + 6)} if fitted else {}


_CATEGORICAL = density(
    _categorical, "categories", mean=_categorical_mean, sample=_categorical_sample, start=_categorical_start
)


def ordinal(formula: str, *, link: str = "logit", **options: Option) -> Model:
    """Cumulative link model: P(Y ≤ level j) is the inverse link of `cuts[j]` − `loc`.

    The cuts play the part of the intercept, so `loc` has none. `link` is "logit" (proportional odds), "probit" or
    "cloglog" (proportional hazards). Its mean is the vector of the levels' probabilities.
    """
    cuts = ordered(_all_but_one, link_scale=True)
    model = family(_ordinal_density(checked_link(link)), formula, options, loc=real(intercept=False), cuts=cuts)
    is_bare = split_formula(formula)[1] is None and options.get("loc") is None
    return model.update(loc=fixed(0.0)) if is_bare else model


# Below, `cuts` holds the first cut and then the logs of the gaps.


def _points(cuts: Array) -> Array:
    gaps = jnp.exp(cuts[1:])
    return jnp.cumsum(jnp.append(cuts[0], gaps)) if len(cuts) > _MOST_UNROLLED else list(accumulate([cuts[0], *gaps]))


def _ordinal(link: str, y: Array, loc: Array, cuts: Array) -> Array:
    is_first, is_last = y == 0, y == len(cuts)
    points = _points(cuts)
    low, high = _pick(points, y - 1) - loc, _pick(points, y) - loc
    within = _pick(log_inverse_cloglog(cuts[1:]), y - 1)  # log(1 − exp(low − high)), or 0 for the outer levels
    # For two links, the difference between two distribution functions is a product.
    if link == "logit":
        return jnp.where(is_last, 0.0, log_sigmoid(high)) + jnp.where(is_first, 0.0, log_sigmoid(-low)) + within
    if link == "cloglog":
        return jnp.where(is_last, 0.0, log_inverse_cloglog(high + within)) - jnp.exp(jnp.where(is_first, -jnp.inf, low))
    return log_between(
        (jnp.where(is_first, -jnp.inf, log_ndtr(low)), jnp.where(is_first, 0.0, log_ndtr(-low))),
        (jnp.where(is_last, 0.0, log_ndtr(high)), jnp.where(is_last, -jnp.inf, log_ndtr(-high))),
    )


def _ordinal_tails(link: str, y: Array, loc: Array, cuts: Array) -> Tails:
    lower, upper = log_chances(link, _pick(_points(cuts), y) - loc)
    return jnp.where(y >= len(cuts), 0.0, lower), jnp.where(y >= len(cuts), -jnp.inf, upper)


def _ordinal_mean(link: str, loc: Array, cuts: Array) -> Array:
    return jnp.exp(jax.vmap(lambda level: _ordinal(link, level, loc, cuts))(jnp.arange(len(cuts) + 1)))


def _ordinal_quantile(link: str, p: Array, loc: Array, cuts: Array) -> Array:
    return as_float((log_chances(link, jnp.asarray(_points(cuts)) - loc)[0] < jnp.log(p)).sum())


def _ordinal_start(link: str, y: Array, regress: Regress, shapes: Mapping[str, Shape]) -> Start:
    """Least squares on normal scores, rescaled to the link."""
    xp = namespace(y)
    shares = _shares(y, shapes["cuts"][0] + 1)
    below = xp.cumsum(shares[:, :-1], axis=-1)
    heights = xp.pad(xp.exp(-(special(xp).ndtri(below) ** 2) / 2) / math.sqrt(2 * math.pi), ((0, 0), (1, 1)))
    scores = -xp.diff(heights) / shares  # the mean of a standard normal variable within each level
    reliability = (shares * scores**2).sum(axis=-1, keepdims=True)
    level = xp.minimum(y.astype(int), below.shape[1])
    fitted = regress("loc", xp.take_along_axis(scores / reliability, level, axis=1))
    change = fitted - average(fitted)
    stretch = 1 / xp.sqrt(1 - xp.minimum(average_product(change, change), 0.9))
    spread, points = {
        "logit": (1.75, special(xp).logit(below)),
        "probit": (1.0, special(xp).ndtri(below)),
        "cloglog": (1.1, xp.log(-xp.log1p(-below))),
    }[link]
    loc = spread * stretch * fitted
    return {"loc": loc, "cuts": stretch * points + average(loc)}


@cache
def _ordinal_density(link: str) -> Density:
    return density(
        with_link(_ordinal, link),
        "categories",
        with_link(_ordinal_tails, link),
        mean=with_link(_ordinal_mean, link),
        quantile=with_link(_ordinal_quantile, link),
        start=with_link(_ordinal_start, link),
    )
