"""A bound model's coordinates β, their names, and the likelihood that the engine sees.

β holds link-scale values: the coefficients of a parameter with a formula, and the unconstrained values of one without.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxlik.data.binding import Binding, Inputs
from jaxlik.data.encoders import Design
from jaxlik.data.tables import widened
from jaxlik.engine.passes.likelihood import Block, Likelihood
from jaxlik.engine.passes.rows import Sample
from jaxlik.fitting.tracing import Query, RowSpec, Traced, traced
from jaxlik.model.links import Elementwise
from jaxlik.model.model import Model


@dataclass(frozen=True, eq=False)
class Layout:
    binding: Binding
    query: Query | None = None  # in place of the log-density
    is_fast: bool = True  # whether gammaln may assume a positive argument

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
    def _plain(self) -> list[tuple[Any, slice]]:
        """The parameters that are reported on their natural scale."""
        return [(one, self.slices[name]) for name, one in self.model.parameters.items() if one.formula is None]

    def reported(self, beta: np.ndarray) -> np.ndarray:
        """(m, P): β in the coordinates that are reported."""
        estimate = np.array(beta)
        for parameter, where in self._plain:
            estimate[:, where] = parameter.link.reported(beta[:, where], parameter.shape)
        return estimate

    def to_reported(self, beta: np.ndarray, changes: np.ndarray) -> np.ndarray:
        """Columns of small changes in β, (m or 1, P, ·), as changes in what is reported."""
        result = np.array(np.broadcast_to(changes, (len(beta), *changes.shape[1:])), order="K")
        for parameter, where in self._plain:
            if isinstance(parameter.link, Elementwise):
                result[:, where] *= parameter.link.slope(beta[:, where])[:, :, None]
            else:
                result[:, where] = parameter.link.jacobian(beta[:, where], parameter.shape) @ result[:, where]
        return result

    def slopes_to_reported(self, beta: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """Columns of derivatives in β, (m or 1, P, ·), as derivatives in what is reported."""
        result = np.array(np.broadcast_to(slopes, (len(beta), *slopes.shape[1:])))
        for parameter, where in self._plain:
            if isinstance(parameter.link, Elementwise):
                result[:, where] /= parameter.link.slope(beta[:, where])[:, :, None]
            else:
                jacobian = np.swapaxes(parameter.link.jacobian(beta[:, where], parameter.shape), 1, 2)
                is_sound = (np.abs(np.linalg.slogdet(jacobian)[1]) < np.inf)[:, None, None]
                result[:, where] = np.linalg.solve(np.where(is_sound, jacobian, np.nan), result[:, where])
        return result

    def gradients_of_reported(self, beta: np.ndarray, positions: Sequence[int]) -> np.ndarray:
        """(positions, P): the gradients in β of some reported coordinates, for one member."""
        gradients = np.zeros((len(positions), self.size))
        gradients[np.arange(len(positions)), positions] = 1
        for parameter, where in self._plain:
            if isinstance(parameter.link, Elementwise):
                gradients[:, where] *= parameter.link.slope(beta[where])
            else:
                gradients[:, where] = gradients[:, where] @ parameter.link.jacobian(beta[where], parameter.shape)
        return gradients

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

    @cached_property
    def traced(self) -> Traced:
        binding, density = self.binding, self.model.density
        empty = frozenset(name for name, width in self.widths.items() if width == 0)
        length = None if density.rowwise else binding.dataset.length
        spec = RowSpec(binding.row_types, tuple(binding.offsets), empty, length)
        with jax.enable_x64(True):
            return traced(self.model, self.query or Query(density.logpdf), spec, find_products=self.query is None)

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
        return Likelihood(self.traced.form(fast=self.is_fast), tuple(self.blocks.values()), self.model.density.rowwise)

    def constants(self, changes: Mapping[str, np.ndarray]) -> tuple[np.ndarray, ...]:
        """The fixed values, (m or 1, ...), with `changes` for those that differ by member."""
        return tuple(
            changes[name] if name in changes else widened(np.asarray(self.model.fixed[name].argument()))[None]
            for name in self.traced.constants
        )

    def sample(self, inputs: Inputs, leading: Sequence[np.ndarray] = ()) -> Sample:
        """The arrays in the order that the likelihood reads them."""
        columns = [*(inputs.columns[name] for name in self.traced.columns), *inputs.offsets.values(), *leading]
        designs = [
            list(np.moveaxis(inputs.columns[one], 2, 0)) if isinstance(one, str) else inputs.designs[one]
            for one in self.designs
        ]
        part = inputs.part
        return Sample(columns, designs, part.count, part.weight, part.cluster, part.lengths, part.is_ragged)
