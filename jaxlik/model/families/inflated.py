"""Count families with extra zeros."""

from dataclasses import replace
from functools import cache, partial

from jaxlik.engine.arrays import Array, namespace
from jaxlik.model.families.assembly import Option, family
from jaxlik.model.families.counts import negative_binomial, poisson
from jaxlik.model.families.starts import Regress, Start, average, count_mean, count_size
from jaxlik.model.model import Model
from jaxlik.model.wrappers import zero_inflated


def zero_inflated_poisson(formula: str, **options: Option) -> Model:
    """0 with probability `zero`, and otherwise `poisson`. `mean` is that of the Poisson part."""
    inflated = _inflated(has_size=False)
    return family(inflated.density, formula, options, **inflated.parameters)


def zero_inflated_negative_binomial(formula: str, **options: Option) -> Model:
    """0 with probability `zero`, and otherwise `negative_binomial`. `mean` is that of the count part."""
    inflated = _inflated(has_size=True)
    return family(inflated.density, formula, options, **inflated.parameters)


@cache
def _inflated(has_size: bool) -> Model:
    model = zero_inflated(negative_binomial("y") if has_size else poisson("y"))
    return Model(replace(model.density, start=partial(_start, has_size)), **model.declared)


def _start(has_size: bool, y: Array, regress: Regress) -> Start:
    """A few rough EM steps. They begin with most zeros as extra ones, since the likelihood is flat at zero = 0."""
    xp = namespace(y)
    is_zero = y == 0
    extra = 0.8 * is_zero
    mean = count_mean(y, regress) / (1 - average(extra))
    for _ in range(3):
        mean = count_mean(y + extra * mean, regress)
        size: Array = count_size(y, mean, 1 - extra) if has_size else 1e6
        zero = xp.clip(average(extra), 0.01, 0.99)
        extra = is_zero * zero / (zero + (1 - zero) * xp.exp(-size * xp.log1p(mean / size)))
    start = {"mean": mean, "zero": xp.clip(average(extra), 0.01, 0.99)[:, 0]}
    return start | {"size": size[:, 0]} if has_size else start
