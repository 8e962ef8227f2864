"""The starting values that a user gives, on the link scale."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxlik.engine.arrays import Array, namespace
from jaxlik.engine.runtime.backend import Backend
from jaxlik.engine.runtime.transfer import Packed
from jaxlik.errors import InputError, did_you_mean
from jaxlik.fitting.batch import Init
from jaxlik.fitting.layout import Layout
from jaxlik.model.links import Elementwise
from jaxlik.model.parameters import Parameter

_MOST_ON_HOST = 2**16  # numbers


def read_init(layout: Layout, init: Mapping[str, Any] | None, members: int, backend: Backend) -> dict[str, Init]:
    """The starts in the declarations and in `init`, whose keys are parameters or flat names."""
    if init is not None and not isinstance(init, Mapping):
        raise InputError("init maps a parameter's name to its start, as in init={'scale': 2.0}.")
    parameters = layout.model.parameters
    given = {name: one.init for name, one in parameters.items() if one.init is not None} | dict(init or {})
    whole = {name: value for name, value in given.items() if name in parameters}
    found = _inits(layout, whole, members, backend if len(whole) == len(given) else backend.from_host)
    for label in (label for label in given if label not in parameters):
        if label not in layout.names:
            choices = [*parameters, *layout.names]
            raise InputError(f"init names {label!r}, which is not a parameter. {did_you_mean(label, choices)}")
        position = layout.names.index(label)
        name, where = next((name, x) for name, x in layout.slices.items() if x.start <= position < x.stop)
        if not isinstance(link := parameters[name].link, Elementwise):
            raise InputError(f"init must give {name} as a whole, not {label!r} alone.")
        entry = Parameter(link if parameters[name].formula is None else Elementwise("identity"))
        level, earlier = found.get(name, Init())
        coordinates = np.full((members, where.stop - where.start), np.nan if earlier is None else earlier)
        _check_members((values := entry.to_free(given[label], label)).shape[:-1], label, members)
        coordinates[:, position - where.start] = values[..., 0]
        found[name] = Init(level, coordinates)
    return found


def _inits(layout: Layout, given: Mapping[str, Any], members: int, backend: Backend) -> dict[str, Init]:
    """Starts for whole parameters: natural values, or the coefficients of one with a formula."""
    read_as, is_level = {}, {}
    for name, value in given.items():
        parameter = layout.model.parameters[name]
        shape, is_by_member = (*parameter.shape, layout.widths[name]), np.shape(value) == (members, *parameter.shape)
        has_coefficients = np.shape(value)[-len(shape) :] == shape and not (members > 1 and is_by_member)
        is_level[name] = parameter.formula is not None and not has_coefficients
        read_as[name] = (
            parameter if parameter.formula is None or is_level[name] else Parameter(Elementwise("identity"), shape)
        )
    natural, links = (
        [one.natural(given[x], f"init of {x}") for x, one in read_as.items()],
        tuple((x.link, x.shape) for x in read_as.values()),
    )
    backend = backend if sum(one.size for one in natural) > _MOST_ON_HOST else backend.from_host
    with backend.computing():
        free, is_inside = backend.run(_on_link_scale, links, natural, static=1)
    for name, values, is_valid in zip(given, natural, is_inside.read()):
        if not is_valid:
            read_as[name].to_free(given[name], f"init of {name}")  # raises
        _check_members(values.shape[: values.ndim - len(read_as[name].shape)], f"init of {name}", members)
    return {name: Init(level=one) if is_level[name] else Init(coordinates=one) for name, one in zip(given, free)}


def _on_link_scale(links: tuple, natural: list[Array]) -> tuple[list[Array], Packed]:
    free = [link.to_free(values, shape).reshape(-1, link.size(shape)) for (link, shape), values in zip(links, natural)]
    return free, Packed.of([namespace(one).isfinite(one).all() for one in free])


def _check_members(leading: tuple[int, ...], label: str, members: int) -> None:
    if leading not in ((), (1,), (members,)):
        each = f", or one for each of the {members:,} members" * (members > 1)
        raise InputError(f"{label} must be one value of the parameter{each}, but it has {leading} of them.")
