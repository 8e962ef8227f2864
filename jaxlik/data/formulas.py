"""The text of a formula: its offsets, its terms and the columns that it reads."""

import ast
import keyword
import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from jaxlik.errors import InputError

_QUOTED = re.compile(r"""`[^`]*`|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
_NAME = re.compile(r"[^\W\d][\w.]*|`[^`]+`")
_DOT = re.compile(r"(?<![\w.)\]])\.(?![\w.])")
_MODULES = ("np", "contr")


class Formula(NamedTuple):
    """A right-hand side. If it only adds up columns, `plain` names them and formulaic may never be needed."""

    text: str  # without the offsets
    offsets: tuple[str, ...]
    plain: tuple[str, ...] | None
    has_intercept: bool


def quote(name: str) -> str:
    """A column's name as a formula must spell it. The name stays text, whatever it holds."""
    if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
        return name
    if not name or any(mark in name for mark in "`\\\n\r"):
        raise InputError(f"The column name {name!r} cannot stand in a formula. Rename the column.")
    return f"`{name}`"


def _masked(text: str) -> str:
    """The text with quoted parts blanked, at the same positions."""
    return _QUOTED.sub(lambda match: "_" * len(match[0]), text)


def _summands(text: str) -> Iterator[tuple[str, str]]:
    """The sign and text of each top-level summand."""
    depth, start, sign = 0, 0, "+"
    for position, mark in enumerate(_masked(text) + "+"):
        depth += (mark in "([{") - (mark in ")]}")
        if mark in "+-" and (depth == 0 or position == len(text)):
            if start or text[:position].strip() or position == len(text):
                yield sign, text[start:position].strip()
            start, sign = position + 1, mark


def _is_one_call(text: str) -> bool:
    masked = _masked(text)
    depths = [masked.count("(", 0, end) - masked.count(")", 0, end) for end in range(masked.index("(") + 1, len(text))]
    return text.endswith(")") and min(depths, default=1) > 0


@lru_cache(maxsize=1024)
def parse(text: str) -> Formula:
    if "~" in re.sub(r"\(.*\)|\{.*\}", "", _masked(text)):
        raise InputError(f"A parameter's formula is a right-hand side such as 'age + sex', not {text!r}.")
    offsets, rest = [], []
    for sign, part in _summands(text):
        if re.match(r"offset\s*\(", part) and _is_one_call(part):
            offsets.append(("-" if sign == "-" else "") + part[part.index("(") :])
        elif re.search(r"(?<![\w.])offset\s*\(", _masked(part)):
            raise InputError(f"offset(...) must be a term of its own, not a part of {part!r}.")
        else:
            rest.append((sign, part))
    names: dict[str, None] | None = {}
    has_intercept = True
    for sign, part in rest:
        if part == "1" or (sign, part) == ("+", "0"):
            has_intercept = (sign, part) == ("+", "1")
        elif names is not None and sign == "+" and _NAME.fullmatch(part):
            names[part.strip("`")] = None
        else:
            names = None
    without = " ".join(f"{sign} {part}" for sign, part in rest).removeprefix("+ ") if rest else "1"
    return Formula(without, tuple(offsets), None if names is None else tuple(names), has_intercept)


def with_dot_expanded(text: str, names: Iterable[str]) -> str:
    """Replace `.` by the sum of `names`."""
    match = _DOT.search(_masked(text))
    if match is None:
        return text
    terms = " + ".join(map(quote, names)) or "1"
    is_summand = ("+", ".") in _summands(text)
    return text[: match.start()] + (terms if is_summand else f"({terms})") + text[match.end() :]


@lru_cache(maxsize=1024)
def terms_of(text: str) -> Any:
    """Formulaic's parse of a right-hand side without offsets."""
    import formulaic

    try:
        terms = formulaic.Formula(text)
    except Exception as error:
        raise InputError(f"Cannot read the formula {text!r}: {str(error).splitlines()[0]}") from None
    if not isinstance(terms, formulaic.SimpleFormula):
        raise InputError(f"The formula {text!r} has several parts. Give each parameter its own formula.")
    return terms


def python_of(expression: str) -> tuple[ast.Expression, dict[str, str]]:
    """An expression's syntax tree, in which each `quoted` name is a placeholder, and the names that they stand for."""
    aliases: dict[str, str] = {}

    def placeholder(match: re.Match[str]) -> str:
        if not match[0].startswith("`"):
            return match[0]
        aliases[alias := f"_column_{len(aliases)}"] = match[0][1:-1]
        return alias

    try:
        return ast.parse(_QUOTED.sub(placeholder, expression).strip(), mode="eval"), aliases
    except SyntaxError:
        raise InputError(
            f"{expression!r} is neither a column nor an expression. Write `odd names` in backticks."
        ) from None


def expression_variables(expression: str, names: Collection[str], known: Collection[str]) -> list[str]:
    """The columns that a Python expression reads. A name that is `known`, and is not a column, is not one."""
    tree, aliases = python_of(expression)
    nodes = list(ast.walk(tree))
    skipped = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
    skipped |= {id(node.value) for node in nodes if isinstance(node, ast.Attribute) and _is_named(node.value, _MODULES)}
    bound = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    found = []
    for node in nodes:
        if isinstance(node, ast.Call) and _is_named(node.func, ("Q",)) and node.args:
            found.append(str(getattr(node.args[0], "value", "")))
        elif isinstance(node, ast.Name) and id(node) not in skipped and node.id not in bound:
            is_function = node.id in known or node.id in ("int", "float", "bool", "str")
            if node.id in aliases or node.id in names or not is_function:
                found.append(aliases.get(node.id, node.id))
    return found


def _is_named(node: ast.AST, names: Collection[str]) -> bool:
    return isinstance(node, ast.Name) and node.id in names


def factor_variables(factor: Any, names: Collection[str]) -> list[str]:
    """The columns that one of formulaic's factors reads."""
    from formulaic.transforms import TRANSFORMS

    if factor.eval_method.name == "PYTHON":
        return expression_variables(factor.expr, names, TRANSFORMS)
    return [factor.expr] if factor.eval_method.name == "LOOKUP" else []


def term_variables(formula: Formula, names: Collection[str]) -> list[str]:
    """The columns that the terms read."""
    if formula.plain is not None:
        return list(formula.plain)
    factors = (factor for term in terms_of(formula.text) for factor in term.factors)
    return list(dict.fromkeys(name for factor in factors for name in factor_variables(factor, names)))


def spelling(factor: Any) -> str:
    """One of formulaic's factors, as text that parses to it again."""
    if factor.eval_method.name == "LOOKUP":
        return quote(factor.expr)
    is_bare = factor.eval_method.name == "LITERAL" or (re.match(r"[\w.]+\(", factor.expr) and _is_one_call(factor.expr))
    return factor.expr if is_bare else f"{{{factor.expr}}}"
