"""Plain tables and notes, as text or HTML. Every string is escaped here, so callers pass user text as it is."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from numbers import Integral, Real
from typing import Any

_WIDTH = 100
_ALARM = "border-left:4px solid #c0392b;padding-left:0.6em;font-weight:bold"


def cell(value: Any, digits: int = 4) -> str:
    """One value as one line of text. A missing value is a dash."""
    if value is None or (isinstance(value, Real) and math.isnan(value)):
        return "-"
    if _is_number(value):
        if isinstance(value, Integral):
            return f"{int(value):,}"
        return f"{value:,.0f}" if 10**digits - 0.5 <= abs(value) < 1e12 else f"{value:.{digits}g}"
    # A control character in a label could move a terminal's cursor.
    return "".join(one if one.isprintable() else repr(one)[1:-1] for one in str(value))


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


class Displayed:
    """Shows itself at a prompt and in a notebook, given `text` and `html`, or a block to be `_shown` as."""

    def _shown(self) -> "Displayed":
        raise NotImplementedError

    def text(self) -> str:
        return self._shown().text()

    def html(self) -> str:
        return self._shown().html()

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return self.html()


@dataclass(frozen=True, repr=False)
class Note(Displayed):
    """A paragraph. An alarm stands out."""

    words: str
    is_alarm: bool = False

    def text(self) -> str:
        indent = "! " * self.is_alarm
        return textwrap.fill(cell(self.words), _WIDTH, initial_indent=indent, subsequent_indent=indent)

    def html(self) -> str:
        style = f' class="alarm" style="{_ALARM}"' * self.is_alarm
        return f"<p{style}>{escape(cell(self.words))}</p>"


@dataclass(frozen=True, repr=False)
class Table(Displayed):
    """Rows of numbers or text. Columns of numbers are aligned right, and floats show `digits` significant digits."""

    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    caption: str = ""
    digits: int = 4

    @classmethod
    def of(cls, frame: Any, caption: str = "", digits: int = 4) -> "Table":
        """A pandas table, without its index."""
        return cls(list(map(str, frame.columns)), list(frame.itertuples(index=False, name=None)), caption, digits)

    def _cells(self) -> tuple[list[list[str]], list[bool]]:
        """The header and the rows as text, and which columns are aligned right."""
        lines = [[cell(value, self.digits) for value in row] for row in [self.header, *self.rows]]
        is_right = [
            all(row[j] is None or _is_number(row[j]) or isinstance(row[j], Rounded) for row in self.rows)
            for j in range(len(self.header))
        ]
        return lines, is_right

    def text(self) -> str:
        lines, is_right = self._cells()
        widths = [max(map(len, column)) for column in zip(*lines)]
        lines.insert(1, ["-" * width for width in widths])
        aligned = (
            "  ".join(one.rjust(width) if right else one.ljust(width) for one, width, right in zip(x, widths, is_right))
            for x in lines
        )
        return "\n".join([cell(self.caption)] * bool(self.caption) + [line.rstrip() for line in aligned])

    def html(self) -> str:
        (header, *rows), is_right = self._cells()

        def line(tag: str, cells: list[str]) -> str:
            sides = ("right" if right else "left" for right in is_right)
            parts = (f'<{tag} style="text-align:{side}">{escape(one)}</{tag}>' for one, side in zip(cells, sides))
            return f"<tr>{''.join(parts)}</tr>"

        caption = f"<caption>{escape(cell(self.caption))}</caption>" * bool(self.caption)
        body = "\n".join(line("td", row) for row in rows)
        return f"<table>{caption}\n<thead>{line('th', header)}</thead>\n<tbody>\n{body}\n</tbody></table>"


@dataclass(frozen=True)
class Rounded:
    """A number to show with a set count of decimals, such as a criterion, of which only differences matter."""

    value: float
    decimals: int = 2

    def __str__(self) -> str:
        return "-" if math.isnan(self.value) else f"{self.value:,.{self.decimals}f}"


@dataclass(frozen=True, repr=False)
class Report(Displayed):
    """A title, then notes, tables or other reports."""

    title: str
    blocks: Sequence[Displayed]

    def text(self) -> str:
        return "\n\n".join([cell(self.title)] * bool(self.title) + [block.text() for block in self.blocks])

    def html(self) -> str:
        title = [f"<h4>{escape(cell(self.title))}</h4>"] * bool(self.title)
        return "\n".join(['<div class="jaxlik">', *title, *(block.html() for block in self.blocks), "</div>"])
