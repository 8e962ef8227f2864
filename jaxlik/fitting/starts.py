"""Where the solver starts: from the user's values, from the density's own rule, or from a few generic guesses."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from jaxlik.data.dataset import Part
from jaxlik.engine import linalg
from jaxlik.engine.passes.whiten import pseudo_invert
from jaxlik.engine.runtime.backend import take
from jaxlik.errors import InputError, did_you_mean
from jaxlik.fitting.batch import Init
from jaxlik.fitting.layout import Layout
from jaxlik.fitting.objective import Ground
from jaxlik.model.density import arguments_of, call
from jaxlik.model.links import Covariance, Elementwise, Ordered
from jaxlik.model.parameters import Parameter

_SAMPLE = 2048  # rows of each source that a start looks at
_SORTED = 80  # about this many of them give quartiles
_GOLDEN = (5**0.5 - 1) / 2


def read_init(layout: Layout, init: Mapping[str, Any] | None, members: int) -> dict[str, Init]:
    """The starts in the declarations and in `init`, whose keys are parameters or flat names."""
    if init is not None and not isinstance(init, Mapping):
        raise InputError("init maps a parameter's name to its start, as in init={'scale': 2.0}.")
    parameters = layout.model.parameters
    given = {name: one.init for name, one in parameters.items() if one.init is not None} | dict(init or {})
    found = {name: _init(layout, name, value, members) for name, value in given.items() if name in parameters}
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
        coordinates[:, position - where.start] = _by_member(entry.to_free(given[label], label), label, members)[:, 0]
        found[name] = Init(level, coordinates)
    return found


def _init(layout: Layout, name: str, value: Any, members: int) -> Init:
    parameter, label = layout.model.parameters[name], f"init of {name}"
    if parameter.formula is None:
        return Init(coordinates=_by_member(parameter.to_free(value, label), label, members))
    shape = (*parameter.shape, layout.widths[name])
    is_by_member = members > 1 and np.shape(value) == (members, *parameter.shape)
    if np.shape(value)[-len(shape) :] == shape and not is_by_member:
        coefficients = Parameter(Elementwise("identity"), shape).to_free(value, label)
        return Init(coordinates=_by_member(coefficients, label, members))
    return Init(level=_by_member(parameter.to_free(value, label), label, members))


def _by_member(values: np.ndarray, label: str, members: int) -> np.ndarray:
    if values.shape[:-1] not in ((), (1,), (members,)):
        each = f", or one for each of the {members:,} members" * (members > 1)
        raise InputError(f"{label} must be one value of the parameter{each}, but it has {values.shape[:-1]} of them.")
    return values.reshape(-1, values.shape[-1])


def _picker(part: Part, is_whole: bool) -> Callable[[np.ndarray], np.ndarray]:
    """A function that draws (sources or 1, s, ...) evenly from the rows that count."""
    longest, sources = int(part.lengths.max()), len(part.lengths)
    is_even = part.count is None and part.weight is None and bool((part.lengths == longest).all())
    if is_whole or (is_even and longest <= _SAMPLE):
        return lambda x: x.reshape(sources, longest, *x.shape[2:]) if part.is_ragged else x
    # The irregular offsets keep the sample from falling in step with a pattern in the rows.
    size = min(longest if part.count is None else max(longest, int(part.sizes.max())), _SAMPLE)
    shares = (np.arange(size) + (0.5 + np.arange(size) * _GOLDEN) % 1) / size
    if is_even and not part.is_ragged:
        return lambda x: np.take(x, (shares * longest).astype(int), axis=1)
    if part.count is None and part.weight is None:
        index = (np.cumsum(part.lengths) - part.lengths)[:, None] + (shares * part.lengths[:, None]).astype(int)
        return lambda x: np.take(x[0], index, axis=0, mode="clip")
    mass: Any = (1.0 if part.count is None else part.count) * (1.0 if part.weight is None else part.weight)
    totals = part.total(mass) if part.is_ragged else mass.sum(axis=1)
    index = np.searchsorted(np.cumsum(mass), (np.cumsum(totals) - totals)[:, None] + shares * totals[:, None], "right")
    index = np.minimum(index, mass.size - 1) % mass.shape[1]
    return lambda x: x[0][index] if len(x) == 1 else x[np.arange(len(x))[:, None], index]


@dataclass(frozen=True, eq=False)
class Starts:
    """Guesses at θ, each (sources, P), from a sample of each source's rows."""

    ground: Ground

    @cached_property
    def _picker(self) -> Callable[[np.ndarray], np.ndarray]:
        return _picker(self.ground.inputs.part, not self.ground.layout.model.density.rowwise)

    def _column(self, name: str) -> np.ndarray:
        values = self._picker(self.ground.inputs.columns[name])
        return np.broadcast_to(values, (len(self.ground.sources), *values.shape[1:]))

    @cached_property
    def _regressors(self) -> list[tuple[np.ndarray, np.ndarray | None]]:
        """For each design, its whitened sample W, (sources or 1, p, s), and (WWᵀ/s)⁻¹ unless that is the identity."""
        pick, found = self._picker, []
        for columns, triangle in zip(self.ground.sample.designs, self.ground.triangles):
            x = np.stack(np.broadcast_arrays(*map(pick, columns)), axis=1)
            white = linalg.transpose(pseudo_invert(triangle)) @ np.where(np.isfinite(x), x, 0.0)
            # The ridge leaves a column that the sample misses at 0.
            gram = white @ linalg.transpose(white) / x.shape[2] + 1e-7 * np.eye(len(columns))
            is_white = np.abs(gram - np.eye(len(columns))).max() < 1e-6
            root = None if is_white else linalg.inverse_root(gram)
            found.append((white, None if root is None else linalg.product(root, linalg.transpose(root))))
        return found

    def _offset(self, name: str) -> np.ndarray | None:
        offsets = self.ground.inputs.offsets
        return self._picker(offsets[name]) if name in offsets else None

    def _fit(self, name: str, values: np.ndarray, *, net_of_offset: bool = True) -> np.ndarray:
        """(sources, width): the coordinates of one local value that come closest to (sources, s or 1) values."""
        offset, block = self._offset(name) if net_of_offset else None, self.ground.layout.blocks[name]
        if block.design is None:
            return values.mean(axis=1, keepdims=True)
        white, inverse = self._regressors[block.design]
        moments = values * white.mean(axis=2) if values.shape[1] == 1 else linalg.apply(white, values) / white.shape[2]
        if offset is not None:
            moments = moments - (white @ offset[:, :, None])[:, :, 0] / white.shape[2]
        return linalg.apply(inverse, moments)

    def _regress(self, name: str, values: np.ndarray) -> np.ndarray:
        block, offset = self.ground.layout.blocks.get(name), self._offset(name)
        if block is None or block.design is None or name in self.ground.layout.traced.products:
            level = values.mean(axis=1, keepdims=True) if offset is None else offset
            return level if self.ground.layout.model.density.portable else np.broadcast_to(level, values.shape)
        fitted = linalg.apply(linalg.transpose(self._regressors[block.design][0]), self._fit(name, values))
        return fitted if offset is None else fitted + offset

    def _coordinates(self, name: str, local: np.ndarray, **options: bool) -> np.ndarray:
        """Link-scale values, (sources, s or 1, size), as the parameter's part of θ."""
        return np.concatenate([self._fit(name, local[:, :, j], **options) for j in range(local.shape[2])], axis=1)

    @cached_property
    def own(self) -> np.ndarray | None:
        """The density's own start, if it has one. Where that says nothing, a coordinate is 0."""
        ground, layout = self.ground, self.ground.layout
        model, sources = layout.model, len(ground.sources)
        if model.density.start is None:
            return None
        wanted = arguments_of(model.density.start)
        declared = model.parameters | {name: one.declared for name, one in model.fixed.items() if one.declared}
        values: dict[str, Any] = {"shapes": {name: one.shape for name, one in declared.items()}}
        values |= {name: one.argument() for name, one in model.fixed.items()}
        values |= {name: self._column(name) for name in ground.inputs.columns if name in wanted}
        guesses = call(model.density.start, values | {"regress": self._regress}, self._column(model.response))
        theta = np.zeros((sources, layout.size))
        for name in layout.blocks.keys() & guesses.keys():
            parameter, natural = model.parameters[name], np.asarray(guesses[name], float)
            if natural.ndim > len(parameter.shape) > 0 and natural.shape[-1] != parameter.shape[-1]:
                natural = np.full(parameter.shape, np.nan)  # the sample lacks the response's last level
            natural = np.broadcast_to(natural, np.broadcast_shapes(natural.shape, parameter.shape))
            local = parameter.link.to_free(natural, parameter.shape)
            local = local if local.ndim == 3 else np.broadcast_to(local, (sources, parameter.size))[:, None]
            if name in layout.traced.products:
                part = linalg.apply(ground.triangles[layout.blocks[name].design], local.mean(axis=1))  # type: ignore[index]
            else:
                part = self._coordinates(name, local)
            theta[:, layout.slices[name]] = part
        return theta

    def generic(self, init: Mapping[str, Init]) -> Iterator[np.ndarray]:
        """Reals at 0 or the response's median; positives at 1, or at a robust or the plain spread of the response.

        A real may be the log of a mean. If there are only a few positives, one is often a scale, so each is also tried
        alone: at the response's mean, or beside a location at its spread, with the others at a moderate shape.
        """
        layout, sources = self.ground.layout, len(self.ground.sources)
        unset = [name for name in layout.blocks if name not in init or _is_partial(init[name])]
        kinds = {name: _kind(layout.model.parameters[name]) for name in unset}
        positives, one = [name for name in unset if kinds[name] == "positive"], np.ones(sources)
        centres, spreads, others = [0 * one], [dict.fromkeys(positives, one)], []
        if set(kinds.values()) - {"bounded"}:
            y = self._column(layout.model.response).reshape(sources, -1).astype(float, copy=False)
            few = np.sort(y[:, :: y.shape[1] // _SORTED | 1], axis=1)
            low, middle, high = few[:, (np.array([0.25, 0.5, 0.75]) * few.shape[1]).astype(int)].T
            mean = np.einsum("mr->m", y) / y.shape[1]
            if "real" in kinds.values():
                centres.append(middle)
                if (is_positive := (few[:, 0] >= 0) & (mean > 0)).any():
                    others.append((np.log(np.where(is_positive, mean, 1.0)), spreads[0]))
            if positives:
                y = y - mean[:, None]
                deviation = np.sqrt(np.einsum("mr,mr->m", y, y) / y.shape[1])
                spreads += [dict.fromkeys(positives, spread) for spread in ((high - low) / 2, deviation)]
                for name in positives if 2 <= len(positives) <= 3 else ():
                    if len(centres) == 1:
                        others.append((centres[0], spreads[0] | {name: np.abs(mean)}))
                    else:
                        others.append((middle, dict.fromkeys(positives, 4 * one) | {name: (high - low) / 1.5}))
        for centre, spread in [*product(centres, spreads), *others]:
            theta = np.zeros((sources, layout.size))
            for name in unset:
                local = _generic(layout.model.parameters[name], centre, spread.get(name, one))[:, None]
                local = local[:, :, :1] if name in layout.traced.products else local
                theta[:, layout.slices[name]] = self._coordinates(name, local)
            yield theta

    def for_members(self, theta: np.ndarray, source: np.ndarray, init: Mapping[str, Init]) -> np.ndarray:
        """(m, P): each member's θ, with the user's starts in place."""
        layout, theta = self.ground.layout, theta[source]
        for name in init.keys() & layout.blocks.keys():
            (level, coordinates), where, design = init[name], layout.slices[name], layout.blocks[name].design
            if level is not None:
                unit = self._fit(name, np.ones((len(self.ground.sources), 1)), net_of_offset=False)[source]
                theta[:, where] = (level[:, :, None] * unit[:, None]).reshape(len(theta), -1)
            if coordinates is not None:
                upper = None if design is None else take(self.ground.upper, source)[:, where, where]  # type: ignore[index]
                current = linalg.apply(None if upper is None else pseudo_invert(upper), theta[:, where])
                theta[:, where] = linalg.apply(upper, np.where(np.isnan(coordinates), current, coordinates))
        return theta


def _is_partial(init: Init) -> bool:
    return init.level is None and init.coordinates is not None and bool(np.isnan(init.coordinates).any())


def _kind(parameter: Parameter) -> str:
    link = parameter.link
    if isinstance(link, Elementwise):
        return "bounded" if np.isfinite(link.high) else "positive" if np.isfinite(link.low) else "real"
    return "real" if isinstance(link, Ordered) else "positive" if isinstance(link, Covariance) else "bounded"


def _generic(parameter: Parameter, centre: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """(sources, size) link-scale values."""
    link, kind = parameter.link, _kind(parameter)
    if isinstance(link, Elementwise):
        natural = (
            centre if kind == "real" else spread if kind == "positive" else centre * 0 + (link.low + link.high) / 2
        )
        return np.repeat(link.to_free(natural, ()), parameter.size, axis=1)
    saturates = np.array(link.saturates(parameter.shape))
    if kind == "bounded":
        return np.zeros((len(centre), len(saturates)))
    return np.where(saturates, np.log(spread)[:, None], centre[:, None] * (kind == "real"))
