"""Likelihoods can be compared only if they are densities of the same thing, against the same measure."""

from collections.abc import Mapping

import numpy as np

from jaxlik.data.binding import Binding
from jaxlik.errors import InputError

MEASURES = {"continuous": "a density", "discrete": "a mass function", "mixed": "a density with a point mass at 0"}


def check_comparable(bindings: Mapping[str, Binding]) -> None:
    (first, one), *rest = bindings.items()
    for name, other in rest:
        texts = [binding.columns[binding.model.response].text for binding in (one, other)]
        if not _is_same(one, one.model.response, other, other.model.response):
            raise InputError(
                f"{first!r} models {texts[0]} and {name!r} models {texts[1]}, so their likelihoods are not comparable. "
                "Model the same response: lognormal('y') in place of normal('np.log(y)'), say."
            )
        mine, theirs = one.model.density.censoring, other.model.density.censoring
        if len(mine) != len(theirs) or not all(a == b and _is_same(one, a, other, b) for a, b in zip(mine, theirs)):
            raise InputError(
                f"{first!r} and {name!r} differ in their censoring, so their likelihoods are not comparable."
            )
    kinds = {x.model.density.domain.kind: name for name, x in bindings.items() if x.model.density.domain is not None}
    if len(kinds) > 1:
        described = " and ".join(f"{name!r} is {MEASURES[kind]}" for kind, name in kinds.items())
        raise InputError(f"{described}, so their likelihoods are not comparable.")


def _is_same(one: Binding, argument: str, other: Binding, counterpart: str) -> bool:
    if argument not in one.columns or counterpart not in other.columns:
        mine, theirs = one.model.fixed.get(argument), other.model.fixed.get(counterpart)
        return mine is not None and theirs is not None and np.array_equal(mine.value, theirs.value)
    if one.columns[argument].text == other.columns[counterpart].text:
        return True
    encoders = one.columns[argument], other.columns[counterpart]
    if any(name in one.dataset.over for encoder in encoders for name in encoder.variables):
        return False
    return np.array_equal(one.values(encoders[0]), other.values(encoders[1]))
