"""A model's columns and designs, evaluated and checked on a data set."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxlik.data import formulas
from jaxlik.data.dataset import Dataset, Part, Sampling, read_dataset
from jaxlik.data.encoders import Columns, Design, Encoded, Encoder, Expression
from jaxlik.data.files.reading import EXTENSIONS
from jaxlik.data.tables import Column, Table, as_factor, is_all_finite
from jaxlik.errors import InputError, did_you_mean, listing
from jaxlik.model.density import arguments_of, call
from jaxlik.model.model import Model
from jaxlik.model.parameters import Fixed


def settled(model: Model, names: Sequence[str], reserved: Collection[str] = ()) -> Model:
    """The model for a table with these columns: `.` spelt out, and default values where a column is lacking."""
    if not isinstance(model, Model):
        raise InputError(f"Expected a jl.Model, such as jl.families.normal('y ~ x'), not {type(model).__name__}.")
    signature = arguments_of(model.density.logpdf)
    changes: dict[str, Any] = {x: x if x in names else Fixed(signature[x].default) for x in model.optional}
    read = [text for name, text in model.columns.items() if name not in model.optional]
    for name, parameter in model.parameters.items():
        if parameter.formula is not None and "." in parameter.formula:
            offsets = formulas.parse(parameter.formula).offsets
            taken = {*reserved, *(x for text in [*read, *offsets] for x in Expression.of(text, names).variables)}
            others = (one for one in names if one not in taken)
            changes[name] = replace(parameter, formula=formulas.with_dot_expanded(parameter.formula, others))
    return Model(model.density, **model.declared | changes) if changes else model


def variables_of(model: Model, names: Collection[str]) -> list[str]:
    """The columns that a settled model reads."""
    texts, found = list(model.columns.values()), []
    for name, text in model.columns.items():
        if text == name and name not in names and name != model.response:
            raise InputError(
                f"The density's argument {name!r} is not a column of the data. If it is a parameter, declare it, as in "
                f"{name}=jl.real(). {did_you_mean(name, names)}".strip()
            )
    for parameter in model.parameters.values():
        if parameter.formula is not None:
            formula = formulas.parse(parameter.formula)
            for text in formula.offsets:
                if not re.search("[`'\"]", text) and not formulas.expression_variables(text, names, ()):
                    raise InputError(f"offset{text} reads no column. For a constant offset, make a column of it.")
            texts += formula.offsets
            found += formulas.term_variables(formula, names)
    return list(dict.fromkeys([*(x for text in texts for x in Expression.of(text, names).variables), *found]))


def prepare(models: Iterable[Model], data: Any, sampling: Sampling) -> tuple[list[Model], Dataset]:
    """The settled models, and the rows that are complete for all of them."""
    if isinstance(data, str | os.PathLike):
        from jaxlik.data.files import (
            parquet,
            stream,  # these load pyarrow
        )

        if not Path(data).expanduser().is_dir() and Path(data).suffix.lower() in set(EXTENSIONS) - {".parquet"}:
            raise InputError(f"Only Parquet is read in place. Pass jl.read_table({str(data)!r}) instead.")
        source = parquet.ParquetSource.open(data)
        stored, read = source.schema.names, partial(stream.read_parquet, source)
    else:
        table = Table(data)
        stored, read = table.names, partial(read_dataset, table)
    names = list(dict.fromkeys([*stored, *(sampling.over or ())]))
    models = [settled(model, names, sampling.names) for model in models]
    variables = [name for model in models for name in variables_of(model, names)]
    return models, read(variables, sampling, is_whole=not all(model.density.rowwise for model in models))


class Inputs(NamedTuple):
    """What the density reads for some sources. Arrays are laid out as in `part`."""

    part: Part
    columns: dict[str, np.ndarray]  # by argument
    offsets: dict[str, np.ndarray]  # by parameter
    designs: dict[Design, list[np.ndarray]]
    present: dict[tuple[Design, str], np.ndarray]  # (sources, levels), for each factor of which some level is lacking
    faults: dict[int, str]  # why a source cannot be used


@dataclass(frozen=True, eq=False)
class Binding:
    model: Model
    dataset: Dataset
    columns: Mapping[str, Expression]  # by argument
    offsets: Mapping[str, Expression]  # by parameter
    designs: Mapping[str, Design]  # by parameter
    shared: dict[Encoder, Encoded] = field(default_factory=dict)  # the values of those that do not read `over`
    sample: "Binding | None" = None  # of rows that are not in memory

    @classmethod
    def of(cls, model: Model, dataset: Dataset) -> "Binding":
        """Learn factor levels and the state of transforms from `dataset`."""
        if (rows := getattr(dataset, "sample", None)) is not None:
            sample = cls.of(model, rows)
            for one in sample.shared:
                if not one.is_rowwise or (isinstance(one, Design) and _learnt_transforms(one)):
                    raise InputError(
                        f"In {one.text!r} a transform depends on all rows, which are read a block at a time. Write it "
                        "with constants, as in I(x - 40)."
                    )
            return replace(sample, dataset=dataset, shared={}, sample=sample)
        names = [*dataset.columns, *dataset.over]
        shared: dict[Encoder, Encoded] = {}

        def source_of(variables: Iterable[str]) -> tuple[Columns, int]:
            # Whatever reads `over` learns from the first member.
            if _reads_over(dataset, variables):
                return _long(dataset, dataset.part(np.zeros(1, int)), variables)
            return dataset.columns, dataset.length

        def learnt(encoder: Any, encoded: Encoded) -> Any:
            if not _reads_over(dataset, encoder.variables):
                shared[encoder] = encoded
            elif (isinstance(encoder, Design) and _has_state_of_over(encoder, dataset)) or _mixes(encoder, dataset):
                raise InputError(f"In {encoder.text!r}, a column in over must be transformed row by row.")
            return encoder

        def expression(text: str, is_response: bool = False) -> Expression:
            one = Expression.of(text, names)
            columns, length = source_of(one.variables)
            one = replace(one, levels=_response_levels(model, one, dataset, columns, length)) if is_response else one
            encoded = one(columns, length)
            return learnt(one if one.is_name else one.probed(columns, encoded), encoded)

        columns = {name: expression(text, name == model.response) for name, text in model.columns.items()}
        offsets, designs, seen = {}, {}, {}
        for name, parameter in model.parameters.items():
            if parameter.formula is not None:
                formula = formulas.parse(parameter.formula)
                if (key := (formula.text, parameter.intercept)) not in seen:
                    source = source_of(formulas.term_variables(formula, names))
                    seen[key] = learnt(*Design.learn(formula.text, *source, intercept=parameter.intercept))
                designs[name] = seen[key]
                if formula.offsets:
                    offsets[name] = expression(" + ".join(formula.offsets))
        binding = cls(model, dataset, columns, offsets, designs, shared)
        levels, shape = columns[model.response].levels, binding.row_types[model.response][0]
        model = model.sized(len(levels) if levels is not None else shape[-1] if shape else 1)
        if shape == (1,) and model.density.start is not None and not any(x.shape for x in model.parameters.values()):
            raise InputError(f"The response {columns[model.response].text!r} is a matrix of one column. Flatten it.")
        return replace(binding, model=model)

    def on(self, data: Any, arguments: Collection[str], sampling: Sampling | None = None) -> "Binding":
        """The same encoding of new data, which must hold the formulas' variables and these column arguments."""
        columns = {name: one for name, one in self.columns.items() if name in arguments}
        encoders = [*columns.values(), *self.offsets.values(), *self.designs.values()]
        for encoder in encoders:
            if not encoder.is_rowwise:
                raise InputError(
                    f"In {encoder.text!r} a row's value depends on other rows, so it has no meaning for new data. "
                    "Use center() or scale(), or make the column before fitting."
                )
        variables = [name for encoder in encoders for name in encoder.variables]
        is_whole = not self.model.density.rowwise
        dataset = read_dataset(Table(data), variables, sampling or Sampling(), is_whole=is_whole)
        binding = replace(self, dataset=dataset, columns=columns, shared={}, sample=None)
        for name, (shape, _) in binding.row_types.items():
            if shape != (fitted := self.row_types[name][0]):
                raise InputError(f"A row of {columns[name].text!r} has shape {shape}, but in the fit it had {fitted}.")
        return binding

    @cached_property
    def row_types(self) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        """The shape and type of one row of each column argument."""
        if self.sample is not None:
            return self.sample.row_types
        part = self.dataset.part(np.zeros(1, int)) if self.dataset.over else None
        arrays = {}
        for name, one in self.columns.items():
            is_over = part is not None and _reads_over(self.dataset, one.variables)
            encoded = one(*_long(self.dataset, part, one.variables)) if is_over and part else self.encoded(one)
            arrays[name] = self._typed(name, encoded.arrays[0][:1])
        return {name: (array.shape[1:], array.dtype) for name, array in arrays.items()}

    def _typed(self, name: str, values: np.ndarray) -> np.ndarray:
        # Arithmetic on a boolean response would run in float32.
        return values.astype(np.int64) if values.dtype == bool and name == self.model.response else values

    def encoded(self, encoder: Encoder) -> Encoded:
        """The values, in every row, of an encoder that does not read `over`."""
        if encoder not in self.shared:
            self.shared[encoder] = encoder(self.dataset.columns, self.dataset.length)
        return self.shared[encoder]

    def _evaluate(self, encoder: Encoder, part: Part) -> Encoded:
        if _reads_over(self.dataset, encoder.variables):
            encoded = encoder(*_long(self.dataset, part, encoder.variables))
            shaped = lambda array: array.reshape(-1, self.dataset.length, *array.shape[1:])
        else:
            encoded, shaped = self.encoded(encoder), lambda array: array[part.rows][None]
        return Encoded(list(map(shaped, encoded.arrays)), {name: shaped(x) for name, x in encoded.codes.items()})

    def inputs(
        self,
        sources: np.ndarray,
        is_ragged: bool,
        finite: Collection[str] = (),
        ranges: Mapping[str, tuple[int, int]] | None = None,
    ) -> Inputs:
        """Evaluate and check some sources. Arguments in `finite` serve as designs, and in `ranges` as indices."""
        part = self.dataset.part(sources, is_ragged)
        columns = {name: self._typed(name, self._evaluate(x, part).arrays[0]) for name, x in self.columns.items()}
        offsets = {name: self._evaluate(one, part).arrays[0].astype(float) for name, one in self.offsets.items()}
        designs = {design: self._evaluate(design, part) for design in dict.fromkeys(self.designs.values())}
        checks = _Checks(self.dataset, part)
        for name, values in columns.items():
            if name == self.model.response or name in finite or not self.columns[name].is_name:
                columns[name] = checks.finite(self.columns[name], self.columns[name].text, values)
        for name, values in offsets.items():
            if values.ndim > 2:
                raise InputError(f"offset{self.offsets[name].text} must be one number for each row, not a matrix.")
            offsets[name] = checks.finite(self.offsets[name], f"offset{self.offsets[name].text}", values)
        for design, encoded in designs.items():
            if design.spec is not None or not self._is_finite(design):
                encoded.arrays[:] = [checks.finite(design, *one) for one in zip(design.names, encoded.arrays)]
        self._check_support(checks, columns)
        for name, (low, high) in (ranges or {}).items():
            one, values = self.columns[name], columns[name]
            complaint = f"{one.text!r} is an index that can reach {high} at most, but is out of range"
            checks.add([one], complaint, (values <= low - 1) | (values >= high + 1), values)
        if not self.dataset.is_block:
            checks.sizes()
        present = {
            (design, factor): found
            for design, encoded in designs.items()
            for factor, codes in encoded.codes.items()
            if (found := _levels_present(self.dataset, part, codes, len(design.levels[factor]))) is not None
        }
        return Inputs(part, columns, offsets, {one: x.arrays for one, x in designs.items()}, present, checks.faults)

    def _is_finite(self, encoder: Encoder) -> bool:
        """Whether the columns that it reads are known to be."""
        return all(name not in self.dataset.over and self.dataset.columns[name].is_finite for name in encoder.variables)

    def _check_support(self, checks: "_Checks", columns: Mapping[str, np.ndarray]) -> None:
        model, support = self.model, self.model.density.domain
        if model.response not in columns:
            return
        response = self.columns[model.response]
        if support is not None:
            complaint = f"For {model.name}, the response {response.text!r} must be {support.description}, but is not"
            checks.add([response], complaint, ~support.contains(columns[model.response]), columns[model.response])
        values = {name: one.argument() for name, one in model.fixed.items()} | dict(columns)
        for sentence, test in model.density.requires.items():
            named = [name for name in list(arguments_of(test))[1:] if name in columns]
            is_wrong = ~np.asarray(call(test, values, columns[model.response]), bool)
            encoders = [response, *(self.columns[name] for name in named)]
            complaint = f"{sentence.rstrip('.')}. That fails for {listing(repr(one.text) for one in encoders)}"
            checks.add(encoders, complaint[0].upper() + complaint[1:], is_wrong)


def _reads_over(dataset: Dataset, variables: Iterable[str]) -> bool:
    return any(name in dataset.over for name in variables)


def _learnt_transforms(design: Design) -> list[str]:
    """Those, such as center(x), that keep something of the data that they first met."""
    return [] if design.spec is None else [name for name, state in design.spec.transform_state.items() if state]


def _has_state_of_over(design: Design, dataset: Dataset) -> bool:
    """Whether the design learnt levels or a transform's state from a column that differs by member."""
    texts = [text for text in [*design.levels, *_learnt_transforms(design)] if text not in dataset.columns]
    return any(_reads_over(dataset, formulas.expression_variables(text, dataset.over, ())) for text in texts)


def _mixes(encoder: Encoder, dataset: Dataset) -> bool:
    """Whether members would affect each other. A few are tried, since one may be constant or missing."""
    if encoder.probe is None:
        return False
    members = np.unique(np.linspace(0, len(dataset.lengths) - 1, 4).astype(int))
    columns, length = _long(dataset, dataset.part(members), encoder.variables)
    return not encoder.probed(columns, encoder(columns, length)).is_rowwise


def require_no_order(binding: Binding) -> None:
    """A lag or a running sum would run on from one group into the next."""
    for one in binding.shared:
        if one.reads_order:
            raise InputError(
                f"In {one.text!r} a row's value depends on the rows before it, which with by= belong to other groups. "
                "Make that column before fitting."
            )


def _long(dataset: Dataset, part: Part, variables: Iterable[str]) -> tuple[Columns, int]:
    """The members' rows end to end."""
    members, columns = len(next(iter(part.over.values()))), {}
    for name in variables:
        if name in part.over:
            columns[name] = Column(part.over[name].reshape(-1, *part.over[name].shape[2:]))
        else:
            columns[name] = dataset.columns[name].take(np.tile(np.arange(dataset.length), members))
    return columns, members * dataset.length


def _response_levels(model: Model, response: Expression, dataset: Dataset, columns: Columns, length: int) -> Any:
    """The response's levels, if the density is to receive codes in place of its values."""
    support = model.density.domain
    if support is None or support.kind != "discrete" or not (support.has_levels or support.high == 1):
        return None
    if response.text in dataset.over:
        members = np.arange(len(dataset.lengths))
        return np.unique(dataset.part(members).over[response.text]) if support.has_levels else None
    column = response.column(columns, length)
    if support.has_levels:
        levels = as_factor(column).levels if column.levels is None else column.levels
        if levels is None or not 2 <= len(levels) <= 200:
            raise InputError(f"The response {response.text!r} must have 2 to 200 categories, not {len(levels)}.")  # type: ignore[arg-type]
        return levels
    return column.levels if column.levels is not None and len(column.levels) == 2 else None


def _levels_present(dataset: Dataset, part: Part, codes: np.ndarray, levels: int) -> np.ndarray | None:
    if dataset.is_block or (not dataset.is_grouped and part.count is None):
        return None
    is_present = np.zeros((len(part.lengths), levels), bool)
    source, codes, count = np.broadcast_arrays(
        part.spread(np.arange(len(part.lengths))), codes, 1 if part.count is None else part.count
    )
    is_present[source[count > 0], codes[count > 0]] = True
    return None if is_present.all() else is_present


@dataclass
class _Checks:
    """Wrong values are an error, unless they belong to only some members of a batch."""

    dataset: Dataset
    part: Part
    faults: dict[int, str] = field(default_factory=dict)

    def finite(self, encoder: Encoder, label: str, values: np.ndarray) -> np.ndarray:
        """The values, with a finite stand-in wherever that is a fault or the row does not count."""
        is_constant = values.strides[1] == 0
        if is_all_finite(values[:, :1] if is_constant else values[0] if len(values) == 1 else values):
            return values
        is_wrong = ~np.isfinite(values)
        self.add([encoder], f"{label} is not finite", is_wrong, values)
        return values if self.part.count is None else np.where(is_wrong, 1.0, values)

    def add(self, encoders: list[Any], complaint: str, is_wrong: np.ndarray, values: np.ndarray | None = None) -> None:
        if not is_wrong.any():
            return
        dataset, part = self.dataset, self.part
        is_wrong = np.asarray(is_wrong.reshape(*is_wrong.shape[:2], -1).any(axis=2))
        is_wrong = is_wrong if part.count is None else is_wrong & (part.count > 0)
        position, starts = dataset.position(part.rows), np.cumsum(part.lengths) - part.lengths
        is_own = dataset.is_grouped or any(_reads_over(dataset, one.variables) for one in encoders)
        for source in np.flatnonzero(part.total(is_wrong)).tolist():
            first, line = (starts[source], 0) if part.is_ragged else (0, min(source, len(is_wrong) - 1))
            rows = first + np.flatnonzero(is_wrong[line, first : first + part.lengths[source]])
            example = "" if values is None else f"; the first holds {values[min(line, len(values) - 1), rows[0]]}"
            where = listing(position[rows[:6]], 5).removesuffix(" and 1 more") + ", …" * (len(rows) > 5)
            text = f"{complaint} in {len(rows):,} row{'s' * (len(rows) > 1)} ({where}, counting from 0){example}."
            if not is_own:
                raise InputError(text)
            self.faults.setdefault(int(source), text)

    def sizes(self) -> None:
        part = self.part
        for source in np.flatnonzero(part.sizes == 0):
            self.faults[int(source)] = "It has no complete rows."
        if part.cluster is not None:
            top = part.total(part.cluster * (1.0 if part.count is None else part.count))
            squares = part.total(part.cluster.astype(float) ** 2 * (1.0 if part.count is None else part.count))
            for source in np.flatnonzero((squares * part.sizes <= top**2 * (1 + 1e-14)) & (part.sizes > 0)):
                if self.dataset.keys is None:
                    raise InputError("Clustered errors need at least 2 clusters, and all rows are in one.")
                self.faults.setdefault(int(source), "All its rows are in one cluster, and clustered errors need 2.")
