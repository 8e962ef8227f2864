"""Edits that make a log-density quicker, or exact in its tails. Each holds on its operation's whole domain."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlik.engine import special
from jaxlik.engine.special.elementary import logistic_tails
from jaxlik.engine.special.gamma import MIRRORED, positive_gammaln
from jaxlik.engine.special.jets import polynomial
from jaxlik.engine.special.vectorised import logarithm
from jaxlik.engine.trace.patterns import name_of
from jaxlik.engine.trace.program import Array, Node, Program, narrow, trace

_RESHAPES = ("reshape", "squeeze", "slice", "broadcast_in_dim", "copy")
_EDITED = {"log", "log1p", "pow", "lgamma", "digamma", "rem"}


def improved(program: Program, parameters: int | None = None) -> Program:
    """The same function. Its first `parameters` inputs are differentiated; all of them by default."""
    return edited(program, parameters)[0]


def edited(program: Program, parameters: int | None = None) -> tuple[Program, set[int]]:
    """`improved`, and the program's values that it computes in another way."""
    if program.operations.isdisjoint(_EDITED):
        return program, set()
    editor = _Editor(program, program.reached_from(program.inputs[:parameters]))
    better = trace(partial(program, run=editor), program.input_types)
    return better if editor.changed else program, editor.changed


def quickened(derivatives: Program, by_row: Sequence[int], *, in_float32: bool) -> Callable[..., list[Array]]:
    """A value and its derivatives, for a pass. The inputs `by_row` vary by row. It cannot be differentiated further.

    With `in_float32`, only the work by row is in float32, since an error in the rest would add up over the rows.
    """
    varying = derivatives.reached_from(derivatives.inputs[i] for i in by_row)
    in_value = {node.outputs for node in derivatives.cut(derivatives.inputs, derivatives.outputs[:1]).nodes}
    rounded = narrow if in_float32 else lambda array: array

    def run(node: Node, *operands: Array) -> Array:
        if varying.isdisjoint(node.inputs) or derivatives.is_typed(node):
            dtypes = (derivatives.types[i].dtype for i in node.inputs)
            return node(*(one if one.dtype == dtype else one.astype(dtype) for one, dtype in zip(operands, dtypes)))
        if node.name in ("log", "log1p") and not in_float32:
            return logarithm(*operands, plus_one=node.name == "log1p")
        if node.name == "log1p":  # XLA's takes three times as long as its log
            x = narrow(*operands)
            return jnp.where(abs(x) < 1 / 16, x * polynomial(x, [1, -1 / 2, 1 / 3, -1 / 4, 1 / 5]), jnp.log(1 + x))
        is_division = node.name == "div" or (node.name == "integer_pow" and node.params["y"] < 0)
        if is_division and node.outputs not in in_value and operands[0].dtype.kind == "f":
            # Autodiff divides by one number many times over. XLA computes its reciprocal once.
            reciprocal = rounded(lax.div(operands[-1].dtype.type(1), operands[-1]))
            return rounded(operands[0]) * reciprocal if node.name == "div" else reciprocal ** -node.params["y"]
        return node.in_float32(*operands) if in_float32 else node(*operands)

    return lambda *arguments: list(map(rounded, derivatives(*arguments, run=run)))


def without_data_terms(program: Program, parameters: int) -> Program:
    """Its first result less the terms, such as log y!, that its first `parameters` inputs do not move."""
    moving = program.reached_from(program.inputs[:parameters])
    uses = Counter([*program.outputs, *(value for node in program.nodes for value in node.inputs)])
    zero, nodes, terms = len(program.types), [], {program.outputs[0]}
    for node in reversed(program.nodes):
        # Each of `terms` reaches the result only as a term of a sum, in rows that the parameters do not choose.
        if len(node.outputs) == 1 and node.outputs[0] in terms and uses[node.outputs[0]] == 1:
            if node.name in ("add", "sub") and node.outputs[0] in moving and not program.types[node.outputs[0]].shape:
                node = node._replace(inputs=tuple(one if one in moving else zero for one in node.inputs))
            is_choice = node.name == "select_n" and node.inputs[0] not in moving
            terms.update(node.inputs if is_choice or node.name in ("add", "sub", "neg", *_RESHAPES) else ())
        nodes.append(node)
    types, constants = [*program.types, program.types[program.outputs[0]]], {**program.constants, zero: np.zeros(())}
    edited = Program(program.inputs, program.outputs, tuple(nodes[::-1]), constants, types)
    return edited.cut(program.inputs, program.outputs)


def without_mirrors(program: Program) -> Program:
    """With the gamma functions right only above 0, which halves their work. That will do to approach a maximum."""
    marks = {
        i for i, one in program.constants.items() if np.shape(one) == () and one.dtype == float and one == MIRRORED
    }
    tests = {node.outputs[0] for node in program.nodes if node.name == "le" and node.inputs[1] in marks}
    never = {i: np.zeros(program.types[i].shape, bool) for i in tests}
    nodes = tuple(node for node in program.nodes if tests.isdisjoint(node.outputs))
    return replace(program, nodes=nodes, constants={**program.constants, **never})


@dataclass
class _Editor:
    """Runs a program's nodes in order, some of them in a better form. Integers stand for the program's values."""

    program: Program
    moving: set[int]  # the values that depend on parameters
    changed: set[int] = field(default_factory=set)
    values: dict[int, Array] = field(default_factory=dict)
    chances: dict[int, tuple[Array, Array]] = field(default_factory=dict)

    def __call__(self, node: Node, *operands: Array) -> Array:
        self.values.update(zip(node.inputs, operands))
        kind = self.program.types[node.outputs[0]] if node.outputs else None
        better = self.edited(node, *operands) if getattr(kind, "dtype", None) == np.float64 else None
        if better is None:
            if (other := node.with_bodies(improved)) is not node:
                self.changed.update(node.outputs)
            return other(*operands)
        self.changed.update(node.outputs)
        better = jnp.broadcast_to(better, kind.shape)  # type: ignore[union-attr]
        return [better] if node.primitive.multiple_results else better

    def edited(self, node: Node, *operands: Array) -> Array | None:
        name, inputs = name_of(self.program, node), node.inputs
        if name == "lgamma":
            return (positive_gammaln if self.is_positive(inputs[0]) else special.gammaln)(*operands)
        if name == "digamma":
            return special.digamma(*operands)
        if name == "logaddexp" and any(self.equals(one, 0) for one in inputs):
            return special.softplus(operands[self.equals(inputs[0], 0)])
        if name == "logaddexp":
            return jnp.where((operands[0] == np.inf) & (operands[1] == np.inf), np.inf, special.log_add(*operands))
        if name == "rem" and self.equals(inputs[1], 1):  # how jax.scipy.stats tests for a whole number
            return operands[0] - jnp.where(operands[0] < 0, jnp.ceil(operands[0]), jnp.floor(operands[0]))
        if name == "pow" and self.is_positive(inputs[1]) and inputs[1] in self.moving:
            log = self.log(inputs[0])
            # The base may be 0, where the power and its derivatives are 0.
            safe = None if log is None else jnp.exp(operands[1] * jnp.where(log == -np.inf, 0.0, log))
            return None if safe is None else jnp.where(log == -np.inf, 0.0, safe)
        if name in ("log", "log1p", "xlogy", "xlog1py"):
            log = self.log1p(inputs[-1]) if "1p" in name else self.log(inputs[-1])
            if log is None or len(inputs) == 1:
                return log
            return operands[0] * jnp.where((operands[0] == 0) & ~jnp.isfinite(log), 0.0, log)
        return None

    def equals(self, value: int, number: float) -> bool:
        return value in self.program.constants and bool(np.all(self.program.constants[value] == number))

    def made_by(self, value: int) -> tuple[str, tuple[int, ...]]:
        node = self.program.makers.get(value)
        return ("", ()) if node is None else (node.name, node.inputs)

    def is_positive(self, value: int) -> bool:
        """Whether it is built from exponentials and positive constants alone."""
        name, inputs = self.made_by(value)
        if value in self.program.constants:
            return bool(np.all(self.program.constants[value] > 0))
        if name in ("pow", "integer_pow", "square", "sqrt", *_RESHAPES):
            return self.is_positive(inputs[0])
        return name in ("exp", "logistic") or (name in ("mul", "div", "add") and all(map(self.is_positive, inputs)))

    def log(self, value: int) -> Array | None:
        """Its log by a shorter way, if there is one. log(y / eᵘ) is log y − u, whose derivatives cannot overflow."""
        return self.shaped(self.short_log(value), value)

    def shaped(self, result: Array | None, value: int) -> Array | None:
        """An operation may have broadcast what a shorter way leaves out."""
        return None if result is None else jnp.broadcast_to(result, self.program.types[value].shape)

    def any_log(self, value: int) -> Array:
        return jnp.log(self.values[value]) if (log := self.log(value)) is None else log

    def short_log(self, value: int) -> Array | None:
        (name, inputs), of = self.made_by(value), self.any_log
        if value not in self.moving or not inputs:
            return None
        if name == "exp":
            return self.values[inputs[0]]
        if (chances := self.log_chances(value)) is not None:
            return chances[0]
        if name == "sub" and self.equals(inputs[0], 1):
            return self.log_complement(inputs[1])
        if name in _RESHAPES:
            return None if (log := self.log(inputs[0])) is None else self.program.makers[value](log)
        if name == "select_n":  # how jax.scipy.stats guards an argument
            is_simple = all(one not in self.moving or self.log(one) is not None for one in inputs[1:])
            return self.program.makers[value](self.values[inputs[0]], *map(of, inputs[1:])) if is_simple else None
        if name in ("mul", "div"):
            is_simple = all(self.is_positive(one) or one not in self.moving for one in inputs)
            return (jnp.add if name == "mul" else jnp.subtract)(*map(of, inputs)) if is_simple else None
        if name == "add" or not self.is_positive(value):
            return None
        powers: dict[str, Any] = {"square": 2, "sqrt": 0.5, "integer_pow": self.program.makers[value].params.get("y")}
        return of(inputs[0]) * (self.values[inputs[1]] if name == "pow" else powers[name])

    def log1p(self, value: int) -> Array | None:
        name, inputs = self.made_by(value)
        if name == "exp":
            return special.softplus(self.values[inputs[0]])
        return self.log_complement(inputs[0]) if name == "neg" else None

    def log_complement(self, value: int) -> Array | None:
        """log(1 − p), where p would round to 1."""
        name, inputs = self.made_by(value)
        if name in _RESHAPES:
            return None if (log := self.log_complement(inputs[0])) is None else self.program.makers[value](log)
        if name == "exp":
            return special.log1mexp(self.values[inputs[0]])
        return None if (chances := self.log_chances(value)) is None else self.shaped(chances[1], value)

    def log_chances(self, value: int) -> tuple[Array, Array] | None:
        """log p and log(1 − p), if p is a logistic function, or a / (a + b) for positive a and b."""
        name, inputs = self.made_by(value)
        if value not in self.chances and name == "logistic":
            self.chances[value] = logistic_tails(self.values[inputs[0]])
        elif value not in self.chances and name == "div":
            total, terms = self.made_by(inputs[1])
            if total == "add" and inputs[0] in terms and all(map(self.is_positive, terms)):
                other = terms[terms[0] == inputs[0]]
                self.chances[value] = logistic_tails(self.any_log(inputs[0]) - self.any_log(other))
        return self.chances.get(value)


def linear_predictors(program: Program, vectors: list[int], columns: list[int]) -> tuple[Program, dict[int, int]]:
    """Find vector inputs that are used only as `x @ beta`, with x a column of data.

    `vectors` and `columns` are positions among the inputs. Returns a program that takes the product, of shape (1,), in
    place of each such vector, and a map from the vector's position to its column's.
    """
    column_of = {program.inputs[position]: position for position in columns}
    for node in program.nodes:
        is_widening = node.name == "convert_element_type" and node.params["new_dtype"] == np.float64
        if is_widening and node.inputs[0] in column_of:
            column_of[node.outputs[0]] = column_of[node.inputs[0]]

    inputs, found = list(program.inputs), {}
    for position in vectors:
        product = _inner_product(program, inputs[position], column_of)
        if product is not None:
            inputs[position], found[position] = product
    if not found:
        return program, {}
    rest = program.cut(inputs, program.outputs)

    def with_products(*arguments: Array) -> list[Array]:
        return rest(*(lax.squeeze(one, [0]) if i in found else one for i, one in enumerate(arguments)))

    one = jax.ShapeDtypeStruct((1,), jnp.float64)
    return trace(with_products, [one if i in found else kind for i, kind in enumerate(program.input_types)]), found


def _inner_product(program: Program, vector: int, column_of: Mapping[int, int]) -> tuple[int, int] | None:
    node = _only_use(program, vector)
    if node is None or node.name not in ("dot_general", "mul"):
        return None
    other = node.inputs[0] if node.inputs[1] == vector else node.inputs[1]
    if other not in column_of or program.types[other].shape != program.types[vector].shape:
        return None
    if node.name == "mul" or program.types[node.outputs[0]].shape == program.types[vector].shape:
        node = _only_use(program, node.outputs[0])
        if node is None or node.name != "reduce_sum":
            return None
    return (node.outputs[0], column_of[other]) if program.types[node.outputs[0]].shape == () else None


def _only_use(program: Program, value: int) -> Node | None:
    users = [node for node in program.nodes if value in node.inputs]
    return users[0] if len(users) == 1 and value not in program.outputs else None
