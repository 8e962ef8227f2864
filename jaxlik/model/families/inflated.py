"""Count families with extra zeros."""

from functools import cache

from jaxlik.model.density import Function
from jaxlik.model.families.assembly import Option, family
from jaxlik.model.families.counts import negative_binomial, poisson
from jaxlik.model.model import Model
from jaxlik.model.wrappers import zero_inflated


def zero_inflated_poisson(formula: str, **options: Option) -> Model:
    """0 with probability `zero`, and otherwise `poisson`. `mean` is that of the Poisson part."""
    inflated = _inflated(poisson)
    return family(inflated.density, formula, options, **inflated.parameters)


def zero_inflated_negative_binomial(formula: str, **options: Option) -> Model:
    """0 with probability `zero`, and otherwise `negative_binomial`. `mean` is that of the count part."""
    inflated = _inflated(negative_binomial)
    return family(inflated.density, formula, options, **inflated.parameters)


@cache
def _inflated(counts: Function) -> Model:
    return zero_inflated(counts("y"))
