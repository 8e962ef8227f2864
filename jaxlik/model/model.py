"""A density, with each of its arguments tied to a parameter, a column or a fixed value."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from jaxlik.errors import InputError, did_you_mean
from jaxlik.model.density import Density, Function, arguments_of
from jaxlik.model.parameters import Fixed, Parameter

Argument = Parameter | Fixed | str


class Model:
    """`Model(density, **arguments)`: each keyword is a parameter declaration, a column name or `fixed(value)`.

    The density's first argument is the response. An argument that no keyword names is read from the column of its
    name; if it has a default value and the data have no such column, it keeps the default.
    """

    def __init__(self, density: Density | Function, /, **arguments: Argument) -> None:
        self.density = density if isinstance(density, Density) else Density(density)
        signature = arguments_of(self.density.logpdf)
        for name, argument in arguments.items():
            if name not in signature:
                raise InputError(f"The density has no argument {name!r}. {did_you_mean(name, signature)}")
            if not isinstance(argument, Parameter | Fixed | str):
                raise InputError(
                    f"{name}={argument!r} is not a declaration such as jl.real(), a column name, or jl.fixed(value)."
                )
        self.response = next(iter(signature))
        self.arguments: Mapping[str, Argument] = MappingProxyType(
            {name: arguments.get(name, name) for name in signature}
        )
        self.optional = frozenset(
            name for name, one in signature.items() if one.default is not one.empty and name not in arguments
        )
        if not isinstance(self.arguments[self.response], str):
            raise InputError(f"The density's first argument, {self.response!r}, is the response: it must be a column.")
        self.parameters = {name: one for name, one in self.arguments.items() if isinstance(one, Parameter)}
        self.columns = {name: one for name, one in self.arguments.items() if isinstance(one, str)}
        self.fixed = {name: one for name, one in self.arguments.items() if isinstance(one, Fixed)}

    @property
    def name(self) -> str:
        """The name of the log-density function."""
        return getattr(self.density.logpdf, "__name__", "density").strip("_")

    @property
    def declared(self) -> dict[str, Argument]:
        """The keywords that would build this model again."""
        return {name: one for name, one in self.arguments.items() if name not in self.optional}

    def update(self, **changes: Argument | None) -> "Model":
        """A copy with some arguments changed.

        For a parameter, text is a new formula, None removes its formula, and `fixed(value)` holds it at a
        natural-scale value; its link stays. Anything else replaces the argument.
        """
        arguments = self.declared
        for name, change in changes.items():
            if name not in self.arguments:
                raise InputError(f"{self.name} has no argument {name!r}. {did_you_mean(name, self.arguments)}")
            arguments[name] = _changed(name, self.arguments[name], change)
        return Model(self.density, **arguments)

    def sized(self, response_size: int) -> "Model":
        """A copy in which shapes that depend on the response are settled."""
        changes: dict[str, Argument] = {}
        for name, one in self.arguments.items():
            declared = one.declared if isinstance(one, Fixed) else one
            if isinstance(declared, Parameter) and callable(declared.declared_shape):
                shape = declared.declared_shape(response_size)
                declared = replace(declared, declared_shape=(shape,) if isinstance(shape, int) else tuple(shape))
                changes[name] = replace(one, declared=declared) if isinstance(one, Fixed) else declared
        return Model(self.density, **self.declared | changes) if changes else self

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.density, self.declared)

    def __repr__(self) -> str:
        parts = [self.columns[self.response]]
        for name, one in list(self.declared.items())[1:]:
            if isinstance(one, Parameter):
                parts.append(name if one.formula is None else f"{name} ~ {one.formula}")
            else:
                parts.append(f"{name}={one.value if isinstance(one, Fixed) else one}")
        return f"{self.name}({', '.join(parts)})"


def _rebuild(density: Density, arguments: dict[str, Argument]) -> Model:
    return Model(density, **arguments)


def _changed(name: str, old: Argument, change: Any) -> Argument:
    declared = old.declared if isinstance(old, Fixed) else old
    if not isinstance(declared, Parameter):
        return change
    if isinstance(change, Fixed):
        if not callable(declared.declared_shape):
            declared.to_free(change.value, name)
        return Fixed(change.value, declared)
    if change is None or isinstance(change, str):
        return replace(declared, formula=change)
    if isinstance(change, Parameter):
        if declared.link_scale and change.link != declared.link:
            raise InputError(f"This density works on the link scale of {name}, so its domain and link cannot change.")
        return replace(change, link_scale=declared.link_scale or change.link_scale)
    raise InputError(f"{name}={change!r} is not a formula. To hold it there, write {name}=jl.fixed({change!r}).")
