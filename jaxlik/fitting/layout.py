"""A bound model's coordinates β, their names, and the likelihood that the engine sees.

β holds link-scale values: the coefficients of a parameter with a formula, and the unconstrained values of one without.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlik.data.binding import Binding, Inputs
from jaxlik.data.encoders import Design
from jaxlik.engine.arrays import Array, namespace, put, widened
from jaxlik.engine.passes.likelihood import Block, Likelihood
from jaxlik.engine.passes.rows import Sample
from jaxlik.fitting.programs import Programs
from jaxlik.fitting.tracing import Query, RowSpec, Traced, traced
from jaxlik.model.links import Elementwise, Link, Shape
from jaxlik.model.model import Model

_IDENTITY = Elementwise("identity")


@dataclass(frozen=True)
class Links:
    """From β to what is reported. Parameters without a formula are reported on their natural scale."""

    spans: tuple[tuple[Link, Shape, int, int], ...]  # of those parameters

    def __iter__(self) -> Iterator[tuple[Any, Shape, slice]]:
        return ((link, shape, slice(start, stop)) for link, shape, start, stop in self.spans if link != _IDENTITY)

    def reported(self, beta: Array) -> Array:
        """(m, P)"""
        estimate = namespace(beta).copy(beta)
        for link, shape, where in self:
            estimate = put(estimate, np.s_[:, where], link.reported(beta[:, where], shape))
        return estimate

    def to_reported(self, beta: Array, changes: Array) -> Array:
        """Columns of small changes in β, (m or 1, P, ·), as changes in what is reported."""
        xp = namespace(beta)
        result = xp.copy(xp.broadcast_to(changes, (len(beta), *changes.shape[1:])))
        for link, shape, where in self:
            if isinstance(link, Elementwise):
                moved = link.slope(beta[:, where])[:, :, None] * result[:, where]
            else:
                moved = link.jacobian(beta[:, where], shape) @ result[:, where]
            result = put(result, np.s_[:, where], moved)
        return result

    def slopes_to_reported(self, beta: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """Columns of derivatives in β, (m or 1, P, ·), as derivatives in what is reported."""
        result = np.array(np.broadcast_to(slopes, (len(beta), *slopes.shape[1:])))
        for link, shape, where in self:
            if isinstance(link, Elementwise):
                result[:, where] /= link.slope(beta[:, where])[:, :, None]
            else:
                jacobian = np.swapaxes(link.jacobian(beta[:, where], shape), 1, 2)
                is_sound = (np.abs(np.linalg.slogdet(jacobian)[1]) < np.inf)[:, None, None]
                result[:, where] = np.linalg.solve(np.where(is_sound, jacobian, np.nan), result[:, where])
        return result

    def gradients(self, beta: np.ndarray, positions: Sequence[int]) -> np.ndarray:
        """(positions, P): the gradients in β of some reported coordinates, for one member."""
        gradients = np.zeros((len(positions), len(beta)))
        gradients[np.arange(len(positions)), positions] = 1
        for link, shape, where in self:
            if isinstance(link, Elementwise):
                gradients[:, where] *= link.slope(beta[where])
            else:
                gradients[:, where] = gradients[:, where] @ link.jacobian(beta[where], shape)
        return gradients


class Reading(NamedTuple):
    """The inputs in the order that the likelihood reads them."""

    response: str
    columns: tuple[str, ...]
    offsets: tuple[str, ...]
    designs: tuple[int | str, ...]  # a position among the inputs' designs, or a column whose rows are vectors

    def sample(self, inputs: Inputs, leading: Sequence[Array] = ()) -> Sample:
        part, xp = inputs.part, namespace(inputs.part.lengths)
        columns = [*(inputs.columns[name] for name in self.columns), *(inputs.offsets[name] for name in self.offsets)]
        designs = [
            list(xp.moveaxis(inputs.columns[x], 2, 0)) if isinstance(x, str) else inputs.designs[x]
            for x in self.designs
        ]
        count = xp.broadcast_to(True, (1, part.length)) if part.count is None else part.count
        return Sample([*columns, *map(part.from_dense, leading)], designs, count, part.weight, part.cluster)


@dataclass(frozen=True, eq=False)
class Layout:
    binding: Binding
    query: Query | None = None  # in place of the log-density
    programs: Programs = field(default_factory=Programs)  # every layout that follows from this one shares them
    is_edited: bool = True  # False where the edits have proved to change the function
    whitens: bool = True  # False where a far row would spoil that

    def __getstate__(self) -> dict[str, Any]:
        return {one.name: getattr(self, one.name) for one in fields(self)}

    @property
    def model(self) -> Model:
        return self.binding.model

    @cached_property
    def widths(self) -> dict[str, int]:
        """For each parameter, the number of coefficients of each of its local values."""
        designs = self.binding.designs
        return {name: len(designs[name].names) if name in designs else 1 for name in self.model.parameters}

    @cached_property
    def slices(self) -> dict[str, slice]:
        """Where each parameter lies in β."""
        ends = np.cumsum([0, *(one.size * self.widths[name] for name, one in self.model.parameters.items())]).tolist()
        return dict(zip(self.model.parameters, map(slice, ends[:-1], ends[1:])))

    @cached_property
    def names(self) -> tuple[str, ...]:
        found = []
        for name, parameter in self.model.parameters.items():
            for entry in parameter.link.entries(parameter.shape):
                label = f"{name}[{','.join(map(str, entry))}]" if entry else name
                design = self.binding.designs.get(name)
                found += [label] if design is None else [f"{label}.{column}" for column in design.names]
        return tuple(found)

    @property
    def size(self) -> int:
        return len(self.names)

    def columns_to_coordinates(self, name: str, flags: np.ndarray) -> np.ndarray:
        """(..., width) flags of one parameter's design as (..., P) flags of β, False for the other parameters."""
        spread = np.zeros((*flags.shape[:-1], self.size), bool)
        spread[..., self.slices[name]] = np.tile(flags, self.model.parameters[name].size)
        return spread

    @cached_property
    def links(self) -> Links:
        spans = [(one, self.slices[name]) for name, one in self.model.parameters.items() if one.formula is None]
        return Links(tuple((one.link, one.shape, where.start, where.stop) for one, where in spans))

    def params(self, beta: Any, xp: Any = np) -> dict[str, Any]:
        """(..., P) to each parameter's natural value, or to its coefficients, (..., *shape, width)."""
        found = {}
        for name, parameter in self.model.parameters.items():
            values = beta[..., self.slices[name]]
            if parameter.formula is None:
                found[name] = parameter.link.to_natural(values, parameter.shape, xp)
            else:
                found[name] = values.reshape(*beta.shape[:-1], *parameter.shape, self.widths[name])
        return found

    @property
    def traced(self) -> Traced:
        return self._traced[0]

    @cached_property
    def _traced(self) -> tuple[Traced, tuple[np.ndarray, ...]]:
        binding, density = self.binding, self.model.density
        empty = frozenset(name for name, width in self.widths.items() if width == 0)
        length = None if density.rowwise else binding.dataset.length
        spec = RowSpec(tuple(binding.row_types.items()), tuple(binding.offsets), empty, length)
        query = self.query or Query(density.logpdf)
        with jax.enable_x64(True):
            return traced(self.model, query, spec, self.programs, finds_products=self.query is None)

    @cached_property
    def design_of(self) -> dict[str, Design | str]:
        """For each parameter that the engine treats as a linear predictor: its design, or the argument that is one."""
        designs: dict[str, Design | str] = {x: one for x, one in self.binding.designs.items() if self.widths[x]}
        return {**designs, **self.traced.products}

    @cached_property
    def designs(self) -> list[Design | str]:
        return list(dict.fromkeys(self.design_of.values()))

    @cached_property
    def blocks(self) -> dict[str, Block]:
        found = {}
        for name, parameter in self.model.parameters.items():
            saturates = parameter.link.saturates(parameter.shape)
            design = self.designs.index(self.design_of[name]) if name in self.design_of else None
            if name in self.traced.products:
                found[name] = Block((False,), design, parameter.size)
            elif self.widths[name]:
                found[name] = Block(saturates, design, self.widths[name])
        return found

    @cached_property
    def likelihood(self) -> Likelihood:
        program = self.traced.edits[0] if self.is_edited else self.traced.program
        curves = tuple(tuple(i for i, name in enumerate(self.blocks) if name in one) for one in self.traced.curves)
        return Likelihood(program, tuple(self.blocks.values()), self.model.density.rowwise, curves)

    def constants(self, changes: Mapping[str, np.ndarray]) -> tuple[np.ndarray, ...]:
        """The fixed values, (m or 1, ...), with `changes` for those that differ by member; then the function's own."""
        fixed = (
            changes[name] if name in changes else widened(np.asarray(self.model.fixed[name].argument()))[None]
            for name in self.traced.constants
        )
        return *fixed, *(one[None] for one in self._traced[1])

    @cached_property
    def reading(self) -> Reading:
        designs = tuple(x if isinstance(x, str) else self.binding.distinct_designs.index(x) for x in self.designs)
        return Reading(self.model.response, self.traced.columns, tuple(self.binding.offsets), designs)

    def inputs(self, binding: Binding, sources: np.ndarray, is_ragged: bool, **options: Any) -> Inputs:
        """Those of this binding or of one like it, with the checks that the traced function calls for."""
        return binding.inputs(sources, is_ragged, self.traced.products.values(), **options)
