"""Finite mixtures."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.engine.arrays import namespace
from jaxlik.engine.special.elementary import log_add
from jaxlik.errors import InputError, did_you_mean, listing
from jaxlik.model.density import SUPPORTS, Density, Function, Support, call
from jaxlik.model.links import Array, Simplex
from jaxlik.model.model import Argument, Model
from jaxlik.model.parameters import Fixed, Parameter, simplex
from jaxlik.model.wrappers.censoring import censored, uncensored
from jaxlik.model.wrappers.part import Part, Values
from jaxlik.model.wrappers.starts import ranks, start_on, trend
from jaxlik.model.wrappers.wrapper import Rule, Wrapper, fresh, need_model


def mixture(
    models: Model | Sequence[Model],
    k: int | None = None,
    *,
    shared: str | Iterable[str] = (),
    weights: Fixed | Parameter | None = None,
    starts: int = 8,
) -> Model:
    """Each response comes from one of `models`, or from one of `k` copies of a model, with unknown probabilities.

    The parameters of component j end in `_j`, counting from 1. Those named in `shared` are common to the components
    that have them, and keep their name and their first declaration. The probabilities are the simplex `weights`, which
    `fixed([...])` holds still. A fit tries `starts` starts by default.
    """
    components, censoring = zip(*map(uncensored, _components(models, k)))
    if any(one != censoring[0] for one in censoring):
        raise InputError("The components of a mixture must be censored alike. Write jl.censored(jl.mixture(...), ...).")
    if not isinstance(starts, int | np.integer) or starts < 1:
        raise InputError(f"starts must be a whole number, 1 or above, not {starts!r}.")
    if not isinstance(weights, Fixed | Parameter | None):
        raise InputError(f"A mixture's weights are left free or given as jl.fixed([...]), not as {weights!r}.")
    if isinstance(weights, Parameter) and weights.declared_shape != (len(components),):
        raise InputError(f"This mixture has {len(components)} weights, so they are a jl.simplex({len(components)}).")
    renamings, arguments = _names(components, [shared] if isinstance(shared, str) else list(shared))
    name = fresh("weights", {components[0].response}.union(*(one.values() for one in renamings)))
    parts = tuple(Part.of(model, "mixture", renamed) for model, renamed in zip(components, renamings))
    support = _union(components)
    title = "_".join(dict.fromkeys(model.name for model in components))
    wrapper = _Mixture(f"{title}_mixture", parts, (name,), support or SUPPORTS["real"])
    density = Density(
        **wrapper.functions(has_mean=wrapper.all_have("mean"), has_sample=wrapper.all_have("sample")),
        support=support,
        start=wrapper.start_function(),
        requires=wrapper.requires(),
        **wrapper.inherited(starts=int(starts)),
    )
    model = Model(density, **arguments | {name: simplex(len(parts), link_scale=True)}).update(**{name: weights})
    return censored(model, **censoring[0]) if censoring[0] else model


def _components(models: Any, k: int | None) -> list[Model]:
    if isinstance(models, list | tuple):
        if k is not None and k != len(models):
            raise InputError(f"mixture takes a list of models, or one model and k, but got {len(models)} and k={k!r}.")
        found = list(models)
    else:
        need_model(models, "mixture")
        if not isinstance(k, int | np.integer):
            raise InputError(f"A mixture of copies of one model needs their number, such as k=2, not k={k!r}.")
        found = [models] * k
    if len(found) < 2:
        raise InputError("A mixture needs at least two components.")
    for model in found:
        need_model(model, "mixture")
    responses = dict.fromkeys(model.columns[model.response] for model in found)
    if len(responses) > 1:
        raise InputError(f"The components of a mixture need one response, not {listing(map(repr, responses))}.")
    return found


def _names(models: Sequence[Model], shared: list[str]) -> tuple[list[dict[str, str]], dict[str, Argument]]:
    """Each component's names for its arguments in the mixture, and the mixture's declarations."""
    parameters = {name: None for model in models for name in (*model.parameters, *model.fixed)}
    for name in shared:
        if name not in parameters:
            raise InputError(f"No component has a parameter {name!r} to share. {did_you_mean(name, parameters)}")
        if len({_form(model.arguments[name]) for model in models if name in model.arguments}) > 1:
            raise InputError(f"{name} cannot be shared: the components differ in its domain, link or shape.")

    def keeps_name(model: Model, name: str) -> bool:
        # An optional column is found by its argument's name, so it cannot be numbered.
        is_common = name in model.columns and len({one.arguments[name] for one in models if name in one.arguments}) == 1
        return name in shared or name in model.optional or is_common

    response = models[0].response
    taken = {name for model in models for name in model.arguments}
    renamings: list[dict[str, str]] = []
    arguments = {response: models[0].arguments[response]}
    for number, model in enumerate(models, 1):
        renamings.append({})
        for name in list(model.arguments)[1:]:
            new = name if name != response and keeps_name(model, name) else fresh(f"{name}_{number}", taken)
            taken.add(new)
            renamings[-1][name] = new
            if name not in model.optional:
                arguments.setdefault(new, model.arguments[name])
    return renamings, arguments


def _form(argument: Argument) -> Any:
    """What decides the value that a density receives for this argument."""
    declared = argument.declared if isinstance(argument, Fixed) else argument
    return (declared.link, declared.link_scale, declared.declared_shape) if isinstance(declared, Parameter) else None


def _union(models: Sequence[Model]) -> Support | None:
    domains = [model.density.domain for model in models if model.density.domain is not None]
    if len({(one.kind, one.has_levels) for one in domains}) > 1:
        kinds = listing(f"{model.name} is {model.density.domain.kind}" for model in models if model.density.domain)
        raise InputError(f"A mixture cannot add probabilities to densities: {kinds}. For extra zeros, see jl.hurdle.")
    if len(domains) < len(models):
        return domains[0] if domains and domains[0].kind == "discrete" and len(set(domains)) == 1 else None
    low, high = min(one.low for one in domains), max(one.high for one in domains)
    widest = [one for one in domains if (one.low, one.high) == (low, high)]
    hull = Support(f"between {low} and {high}", low, high, domains[0].kind, any(one.closed for one in domains))
    return max(widest, key=lambda one: one.closed, default=hull)


@dataclass(frozen=True)
class _Mixture(Wrapper):
    def _weights(self, values: Values) -> Array:
        return Simplex().to_natural(values[self.added[0]], (len(self.parts),), jnp)

    def _log_average(self, terms: Iterable[Array], values: Values) -> Array:
        # Against the last weight, each term depends on one log-odds alone, which keeps derivatives short.
        odds = [*(values[self.added[0]][j] for j in range(len(self.parts) - 1)), 0.0]
        return reduce(log_add, [one + term for one, term in zip(odds, terms)]) - reduce(log_add, odds)

    def logpdf(self, y: Array, values: Values) -> Array:
        def is_possible(part: Part) -> Array:
            return True if part.domain == self.domain else jnp.all(part.domain.contains(jnp.asarray(y)))

        return self._log_average([part.logpdf(y, values, is_possible(part)) for part in self.parts], values)

    def log_tail(self, x: Array, values: Values, *, is_upper: bool) -> Array:
        return self._log_average([part.log_tail(x, values, is_upper=is_upper) for part in self.parts], values)

    def mean(self, values: Values) -> Array:
        return sum(weight * part.mean(values) for weight, part in zip(self._weights(values), self.parts))

    def sample(self, key: Array, values: Values) -> Array:
        if not self.all_have("sample"):
            return super().sample(key, values)
        choice, draw = jax.random.split(key)
        draws = jnp.stack([part.sample(draw, values) for part in self.parts])
        return draws[jax.random.categorical(choice, jnp.log(self._weights(values)))]

    def start(self, y: Array, values: Values) -> dict[str, Array]:
        """Component j starts on the j-th of k slices of the residuals."""
        xp = namespace(y)
        count, position = len(self.parts), _position(y)
        fitted = trend(self.part, position, values)
        group = _groups(position - fitted, count)
        found: dict[str, Array] = {}
        for j, part in enumerate(self.parts):
            is_possible = part.domain.contains(y).reshape(*group.shape, -1).all(axis=-1)
            keep = (group == j) & is_possible
            keep = xp.where(keep.sum(axis=1, keepdims=True) > 1, keep, is_possible)
            found = start_on(part, keep, fitted, y, values) | found
        sizes = xp.stack([(group == j).sum(axis=1) + 1 for j in range(count)], axis=-1)
        return found | {self.added[0]: sizes / sizes.sum(axis=-1, keepdims=True)}

    def requires(self) -> Mapping[str, Function]:
        """A row has to be possible for one component only."""
        if not all(part.density.requires for part in self.parts):
            return {}
        sentence = ", or ".join(dict.fromkeys(" and ".join(part.density.requires) for part in self.parts))
        tests = [(part, test) for part in self.parts for test in part.density.requires.values()]
        arguments = {name: default for part, test in tests for name, default in part.arguments(test).items()}
        return {sentence: Rule(self, "_suits_any", arguments)}

    def _suits_any(self, y: Array, values: Values) -> Array:
        xp = namespace(y)

        def suits(part: Part) -> Array:
            return reduce(xp.logical_and, [call(test, part.own(values), y) for test in part.density.requires.values()])

        return reduce(xp.logical_or, map(suits, self.parts))


def _position(y: Array) -> Array:
    """(members, rows): the response, or its first principal component if it is a vector."""
    if y.ndim == 2:
        return y.astype(float)
    xp, centred = namespace(y), (y - y.mean(axis=1, keepdims=True)).reshape(*y.shape[:2], -1)
    spread = centred.std(axis=1, keepdims=True)
    z = xp.nan_to_num(centred / xp.where(spread > 0, spread, 1))
    direction = xp.linalg.eigh(z.mT @ z)[1][..., -1:]
    # Libraries differ in the sign of an eigenvector, and that would change the order of the components.
    return (z @ xp.where(direction[:, :1] < 0, -direction, direction))[..., 0]


def _groups(residual: Array, count: int) -> Array:
    """Labels 0 to count − 1 in increasing order of the residual: equal slices, refined by k-means."""
    xp = namespace(residual)
    rows = residual.shape[1]
    group = ranks(residual) * count // rows
    for _ in range(10):
        centres = [
            (residual * (group == j)).sum(axis=1) / xp.maximum((group == j).sum(axis=1), 1) for j in range(count)
        ]
        moved = sum((residual > (low + high)[:, None] / 2).astype(int) for low, high in zip(centres, centres[1:]))
        # k-means would give a few outliers a component of their own, where the likelihood is unbounded.
        smallest = reduce(xp.minimum, [xp.sum(moved == j, axis=1) for j in range(count)])
        group = xp.where(smallest[:, None] >= max(rows / (10 * count), 5), moved, group)
    return group
