"""A model's columns and designs, evaluated and checked on a data set."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxlik.data import formulas
from jaxlik.data.checks import Census, Check, Faults, inspect, is_finite, passes
from jaxlik.data.copies import Copies, wide_type
from jaxlik.data.dataset import Dataset, Part, laid_out
from jaxlik.data.encoders import Columns, Design, Encoded, Encoder, Expression, plain_column
from jaxlik.data.files.reading import EXTENSIONS
from jaxlik.data.sampling import Sampling, read_dataset
from jaxlik.data.tables import Column, Table, as_factor, is_all_finite
from jaxlik.engine.arrays import Array, as_run, is_transformed, record, widened
from jaxlik.engine.runtime.backend import Backend
from jaxlik.errors import InputError, did_you_mean, listing, under_transformation
from jaxlik.model.density import Support, arguments_of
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


def prepare(models: Iterable[Model], data: Any, sampling: Sampling, backend: Backend) -> tuple[list[Model], Dataset]:
    """The settled models, and the rows that are complete for all of them."""
    if is_transformed():
        raise under_transformation("jaxlik was called within a trace")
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
        table = Table(data, is_lazy=backend.is_resident)
        stored, read = (
            table.names,
            partial(read_dataset, table, copies=Copies(backend) if backend.is_resident else None),
        )
    names = list(dict.fromkeys([*stored, *(sampling.over or ())]))
    models = [settled(model, names, sampling.names) for model in models]
    variables = [name for model in models for name in variables_of(model, names)]
    with backend.computing():
        return models, read(variables, sampling, is_whole=not all(model.density.rowwise for model in models))


@record(host="sizes present faults")
class Inputs:
    """What the density reads for some sources. Arrays are laid out as in `part`. A program takes them `opened`."""

    part: Part
    columns: dict[str, Array]  # by argument
    offsets: dict[str, Array]  # by parameter
    designs: list[list[Array]]  # in the order of `Binding.distinct_designs`
    sizes: Any = None  # (sources,) n
    present: Any = None  # by design and factor: (sources, levels), where some level is lacking
    faults: Any = None  # by source: why it cannot be used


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
                return _long(dataset, dataset.first, variables)
            return dataset.columns, dataset.length

        def learnt(encoder: Any, encoded: Encoded) -> Any:
            if not _reads_over(dataset, encoder.variables):
                shared[encoder] = encoded
            elif (isinstance(encoder, Design) and _has_state_of_over(encoder, dataset)) or _mixes(encoder, dataset):
                raise InputError(f"In {encoder.text!r}, a column in over must be transformed row by row.")
            return encoder

        def expression(text: str, is_response: bool = False, *, is_offset: bool = False) -> Expression:
            one = Expression.of(text, names)
            columns, length = source_of(one.variables)
            one = replace(one, levels=_response_levels(model, one, dataset, columns, length)) if is_response else one
            encoded = one(columns, length)
            if is_offset and encoded.arrays[0].ndim > 1:
                raise InputError(f"offset{one.text} must be one number for each row, not a matrix.")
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
                    offsets[name] = expression(" + ".join(formula.offsets), is_offset=True)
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
        types = {}
        for name, one in self.columns.items():
            is_over = _reads_over(dataset := self.dataset, one.variables)
            array = (one(*_long(dataset, dataset.first, one.variables)) if is_over else self.encoded(one)).arrays[0]
            # Arithmetic on a boolean response would run in float32.
            is_flag = array.dtype == bool and name == self.model.response
            types[name] = array.shape[1:], np.dtype(np.int64) if is_flag else wide_type(array)
        return types

    @cached_property
    def distinct_designs(self) -> list[Design]:
        return list(dict.fromkeys(self.designs.values()))

    def encoded(self, encoder: Encoder) -> Encoded:
        """The arrays, as they are stored, of an encoder that does not read `over`."""
        if encoder not in self.shared:
            self.shared[encoder] = encoder(self.dataset.columns, self.dataset.length)
        return self.shared[encoder]

    def values(self, expression: Expression) -> np.ndarray:
        """In every row, for one that does not read `over`."""
        return widened(np.asarray(self.encoded(expression).arrays[0]))

    def _evaluate(self, encoder: Encoder, part: Part, copies: Copies | None, dtype: Any = None) -> Encoded:
        dataset, shared = self.dataset, lambda array, dtype=None: laid_out(array, part.rows, copies, dtype)
        typed = lambda array: array.astype(dtype or array.dtype, copy=False)
        if not _reads_over(dataset, encoder.variables):
            arrays, codes = self.encoded(encoder)
            return Encoded([shared(one, dtype) for one in arrays], {name: shared(one) for name, one in codes.items()})
        if encoder.plain is not None:
            column = lambda name: plain_column(name, dataset.columns, dataset.length)
            return Encoded([typed(part.over[x]) if x in part.over else shared(column(x)) for x in encoder.plain])
        encoded = encoder(*_long(dataset, part, encoder.variables))
        shaped = lambda array: array.reshape(-1, dataset.length, *array.shape[1:])
        return Encoded(
            [typed(shaped(x)) for x in encoded.arrays], {name: shaped(x) for name, x in encoded.codes.items()}
        )

    def inputs(
        self,
        sources: np.ndarray,
        is_ragged: bool,
        finite: Collection[str] = (),
        *,
        backend: Backend | None = None,
        is_known: bool = False,
    ) -> Inputs:
        """Evaluate and check some sources. Arguments in `finite` serve as designs.

        The arrays stay on a resident `backend`, unless a check fails or something can be computed only in NumPy.
        With `is_known`, the sources have passed before.
        """
        dataset, density = self.dataset, self.model.density
        encoders = [*self.columns.values(), *self.offsets.values(), *self.distinct_designs]
        needs_numpy = any(one.plain is None and _reads_over(dataset, one.variables) for one in encoders)
        copies = None if needs_numpy or (density.requires and not density.portable) else dataset.copies(backend)
        part = dataset.part(sources, is_ragged, copies)
        columns = {
            x: self._evaluate(one, part, copies, self.row_types[x][1]).arrays[0] for x, one in self.columns.items()
        }
        offsets = {name: self._evaluate(one, part, copies, float).arrays[0] for name, one in self.offsets.items()}
        designs = [self._evaluate(design, part, copies) for design in self.distinct_designs]
        inputs, faults = Inputs(part, columns, offsets, [one.arrays for one in designs]), Faults(dataset, part)
        factors = {(design, x): one.codes[x] for design, one in zip(self.distinct_designs, designs) for x in one.codes}
        factors = factors if not dataset.is_block and (dataset.is_grouped or part.count is not None) else {}
        codes, levels = list(factors.values()), tuple(len(design.levels[factor]) for design, factor in factors)
        checks = self._checks(inputs, finite)
        if is_known and part.count is None and not factors:
            census = Census(None, None, [])
        elif copies is None:
            for check in checks:
                faults.look_for(check)
            census = Census.of(part, codes, levels)
        else:
            tests, arrays = zip(*found) if (found := [(check[:2], check.arrays) for check in checks]) else ((), ())
            failures, census = copies.backend.fetch(inspect, tests, levels, arrays, part, codes, static=2)
            if failures:
                return self.inputs(sources, is_ragged, finite)
        sizes = dataset.lengths[as_run(sources)].astype(float) if census.sizes is None else census.sizes
        if not dataset.is_block:
            faults.add_too_few(sizes, census.is_one_cluster)
        present = {key: one for key, one in zip(factors, census.present) if not one.all()}
        return replace(inputs, sizes=sizes, present=present, faults=faults.by_source)

    def _checks(self, inputs: Inputs, finite: Collection[str]) -> Iterator[Check]:
        """On the host, a value that is not finite gets a stand-in after its check, since its row may not count."""
        model, columns, dataset = self.model, inputs.columns, self.dataset
        is_own = lambda *encoders: any(_reads_over(dataset, one.variables) for one in encoders)
        places: list[tuple] = [
            (one, one.text, columns, name)
            for name, one in self.columns.items()
            if name == model.response or name in finite or not one.is_name
        ]
        places += [(one, f"offset{one.text}", inputs.offsets, name) for name, one in self.offsets.items()]
        for design, arrays in zip(self.distinct_designs, inputs.designs):
            places += [(design, label, arrays, j) for j, label in enumerate(design.names)]
        for encoder, label, arrays, key in places:
            is_known = encoder.plain is not None and not is_own(encoder)
            if is_known and all(name is None or dataset.columns[name].is_finite for name in encoder.plain):
                continue
            if not (on_host := isinstance(values := arrays[key], np.ndarray)) or not is_all_finite(values):
                yield Check(is_finite, (), (values,), f"{label} is not finite", is_own(encoder))
                if on_host and inputs.part.count is not None:
                    arrays[key] = np.where(np.isfinite(values), values, 1.0)
        if (response := self.columns.get(model.response)) is not None:
            if (support := model.density.domain) is not None:
                complaint = (
                    f"For {model.name}, the response {response.text!r} must be {support.description}, but is not"
                )
                yield Check(Support.contains, (support,), (columns[model.response],), complaint, is_own(response))
            values = {name: one.argument() for name, one in model.fixed.items()} | columns
            for sentence, test in model.density.requires.items():
                names = tuple(name for name in list(arguments_of(test))[1:] if name in values)
                encoders = [response, *(self.columns[name] for name in names if name in columns)]
                complaint = f"{sentence.rstrip('.')}. That fails for {listing(repr(one.text) for one in encoders)}"
                read, complaint = (
                    (columns[model.response], *map(values.get, names)),
                    complaint[0].upper() + complaint[1:],
                )
                yield Check(passes, (test, names), read, complaint, is_own(*encoders), shows_value=False)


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
