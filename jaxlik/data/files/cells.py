"""Decide what each column of a file holds (numbers, true and false, or text) and convert it."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxlik.data.files.grids import Grid
from jaxlik.errors import InputError

# Among text these must match exactly: "Na" is sodium and "null" a genotype. Among numbers any case will do.
_MISSING_TEXT = ["NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", r"\N", "."]
_MISSING_NUMBER = [*(word.lower() for word in _MISSING_TEXT), "n.a.", "#na"]
_NOT_CODES = ["YES", "MALE", "LOW", "HIGH"]

_SPACERS = " \u00a0\u2009\u202f'’"  # these group thousands with either decimal mark
_OTHER_MARK = {".": ",", ",": "."}
_SAMPLE_ROWS = 1000


def _number_pattern(decimal: str) -> str:
    group = f"[{_OTHER_MARK[decimal]}{_SPACERS}]"
    lakhs = rf"[1-9]\d?({group}\d\d)+{group}\d{{3}}"  # 12,34,567
    whole = rf"\d+|[1-9]\d{{0,2}}({group}\d{{3}})+|{lakhs}"
    return rf"(?i)^[-+−]?((({whole})([{decimal}]\d*)?|[{decimal}]\d+)(e[-+−]?\d+)?|inf|infinity)$"


_NUMBER = {decimal: _number_pattern(decimal) for decimal in ".,"}
_AMBIGUOUS = r"^[-+−]?[1-9]\d{0,2}[.,]\d{3}$"
# Amounts such as $1,200, 15% or (3.5), which no one means as the levels of a factor.
_DRESSING = r"[-+−()<>%\p{Sc}\p{Zs}]*"
_AMOUNT = rf"^{_DRESSING}(\p{{Nd}}*|\d{{1,3}}([.,{_SPACERS}]\d{{3}})+)[.,]?\p{{Nd}}+{_DRESSING}$"
_TOTAL = re.compile(r"((grand |sub)?totals?|totale|totaal|sum|summe|suma|somme|gesamt|mean|average)\W*", re.IGNORECASE)


def to_table(
    grid: Grid, wanted: list[str], decimal: str | None, missing: list[str], factors: list[str], spare: list[str]
) -> pa.Table:
    """The wanted columns of `grid`, each with its proper type. Those that are `spare` stay text if in doubt."""
    places = {name: place for place, name in enumerate(grid.names)}

    def convert(name: str) -> pa.ChunkedArray:
        if name in factors:
            return _factor(_tidy(grid.columns[places[name]], missing))
        raw = grid.columns[places[name]]
        if name in spare and pc.any(_matches(raw, r"^\s*0\d")).as_py():
            return raw
        try:
            return _without(_convert(grid, places[name], decimal, missing), missing, decimal)
        except InputError:
            if name not in spare:
                raise
            return raw

    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return pa.table(dict(zip(wanted, pool.map(convert, wanted))))


def from_typed(column: pa.ChunkedArray, missing: list[str], is_factor: bool) -> pa.ChunkedArray:
    """A column whose file states its type, after `missing` and `factors`."""
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.string()).cast(pa.float64())  # the direct cast does not round correctly
    column = _without(column, missing, ".")
    if missing and (column.type in (pa.string(), pa.large_string()) or pa.types.is_dictionary(column.type)):
        is_missing = _among(column.cast(pa.string()), missing)
        column = _blank(column.cast(pa.string()), is_missing) if pc.any(is_missing).as_py() else column
    return column.cast(pa.string()) if is_factor else column


def refuse_totals(grid: Grid, table: pa.Table) -> None:
    """Refuse a table that ends in a row of totals, which would be fitted as one more observation."""

    def refuse(index: int, reason: str) -> None:
        raise InputError(
            f"row {grid.rows[index]} looks like a summary of the rows above it: {reason}. Set `last_row` to "
            f"{grid.rows[index] - 1} to leave it out, or to {grid.rows[-1]} to keep it."
        )

    count = len(grid.rows)
    for index in range(max(count - 5, 2), count):
        column = next((column for column in grid.columns if column[index].is_valid), None)
        if column is None:
            continue
        label = column[index].as_py()
        if _TOTAL.fullmatch(label.strip()) and not pc.any(pc.equal(column[:index], label)).as_py():
            refuse(index, f"it begins with {label!r}")

    numeric = [column for column in table.columns if _is_numeric(column) and column[-1].is_valid]
    if numeric and all(map(_ends_in_its_sum, numeric)):
        refuse(count - 1, "its numbers are their sums")


def _ends_in_its_sum(column: pa.ChunkedArray) -> bool:
    last, values = column[-1].as_py(), column[:-1].drop_null().to_numpy()
    if not 0 < abs(last) < np.inf or np.count_nonzero(values) < 5 or not np.isfinite(values).all():
        return False
    # With both signs a sum is no larger than a typical value, and could match by chance.
    return bool(abs(last) > np.abs(values).max() and np.isclose(values.sum(), last, rtol=1e-9, atol=0))


def _convert(grid: Grid, place: int, decimal: str | None, missing: list[str]) -> pa.ChunkedArray:
    raw = grid.columns[place]
    if (numbers := _plain_numbers(grid, place, raw, decimal)) is not None:
        return numbers
    text = _tidy(raw, missing)
    lower = pc.ascii_lower(text)
    values = _blank(text, _among(lower, _MISSING_NUMBER))
    if (numbers := _plain_numbers(grid, place, values, decimal)) is not None:
        return numbers
    if pc.all(pc.or_(_among(lower, ["true", "false"]), values.is_null())).as_py():
        return pc.equal(pc.ascii_lower(values), "true")
    if not _is_mostly_numbers(values):
        return _blank(text, _among(text, _missing_levels(text)))

    written = _written(grid, place, values)
    decimal = decimal or _find_decimal(grid, place, written)
    _refuse_strays(grid, place, written, decimal)
    written = pc.replace_substring(pc.replace_substring(written, _OTHER_MARK[decimal], ""), decimal, ".")
    if pc.any(_matches(written, f"[−{_SPACERS}]")).as_py():
        written = pc.replace_substring(pc.replace_substring_regex(written, f"[{_SPACERS}]", ""), "−", "-")
    return _parse_numbers(grid, place, pc.coalesce(written, values))


def _plain_numbers(grid: Grid, place: int, text: pa.ChunkedArray, decimal: str | None) -> pa.ChunkedArray | None:
    """The quick way, for a column that holds only numbers with a decimal point."""
    try:
        text[:20].cast(pa.float64())  # a cast is slow to fail on a long column
        numbers = _parse_numbers(grid, place, text)
    except pa.ArrowInvalid:
        return None
    if pa.types.is_integer(numbers.type) or decimal == ".":
        return numbers
    written = _written(grid, place, text)
    if decimal is None and (_shows_point(written[:20]) or _find_decimal(grid, place, written) == "."):
        return numbers
    return None if pc.any(pc.match_substring(written, ".")).as_py() else numbers


def _shows_point(plain: pa.ChunkedArray) -> bool:
    """Whether some point cannot be grouping thousands. This spares most columns a slower test."""
    return any("." in cell[:-4] + cell[-3:] or cell.startswith("0.") for cell in plain.drop_null().to_pylist())


def _parse_numbers(grid: Grid, place: int, text: pa.ChunkedArray) -> pa.ChunkedArray:
    numbers = text.cast(pa.float64())
    if not pc.all(pc.equal(pc.floor(numbers), numbers)).as_py():
        return numbers
    if not text.null_count:
        with suppress(pa.ArrowInvalid):
            text[:20].cast(pa.int64())
            return text.cast(pa.int64())
    is_rounded = pc.greater(pc.abs(numbers), 2.0**53 - 1)
    if pc.any(is_rounded).as_py() and pc.all(pc.ascii_is_decimal(text)).as_py():
        where, _ = _first(grid, place, text, is_rounded)
        raise InputError(f"{where} has too many digits for a number. If it is a label, add the column to `factors`.")
    return numbers


def _written(grid: Grid, place: int, text: pa.ChunkedArray) -> pa.ChunkedArray:
    """The cells that are spelled out, to which a decimal mark applies; a worksheet's own numbers have none."""
    return text if grid.stored is None else _blank(text, grid.stored[place][: len(text)])


def _find_decimal(grid: Grid, place: int, text: pa.ChunkedArray) -> str:
    """The column's decimal mark. Where every number is like 1,234 the other columns decide."""
    marks = _shown_marks(text[:_SAMPLE_ROWS]) or _shown_marks(text)
    if len(marks) == 1:
        return marks.pop()
    if marks:  # the rarer spelling is refused later
        return max(".,", key=lambda mark: pc.sum(_matches(text, _NUMBER[mark])).as_py())
    is_ambiguous = _matches(text, _AMBIGUOUS)
    if not pc.any(is_ambiguous).as_py():
        return "."
    for other, column in enumerate(grid.columns):
        sample = _tidy(_written(grid, other, column[:_SAMPLE_ROWS]), _MISSING_TEXT)
        if (shown := _shown_marks(sample)) and _is_mostly_numbers(sample):
            marks |= shown
    where, cell = _first(grid, place, text, is_ambiguous)
    mark = "." if "." in cell else ","
    # Codes such as "1,2" pass for decimals, so other columns alone never overrule the separator's custom.
    is_customary = (grid.separator, mark) in ((",", "."), (";", ","))
    if marks == {mark} or (marks == {_OTHER_MARK[mark]} and not is_customary):
        return marks.pop()
    if mark == "." and not marks and grid.separator not in (";", None):
        return "."
    raise InputError(
        f"{where} is ambiguous. Set `decimal` to {mark!r} if it means {cell.replace(',', '.')}, "
        f"or to {_OTHER_MARK[mark]!r} if it means {cell.replace(mark, '')}."
    )


def _shown_marks(text: pa.ChunkedArray) -> set[str]:
    """The decimal marks without which some cell is not a number."""
    point, comma = (_matches(text, _NUMBER[mark]) for mark in ".,")
    only = {".": pc.and_not(point, comma), ",": pc.and_not(comma, point)}
    return {mark for mark, cells in only.items() if pc.any(cells).as_py()}


def _is_mostly_numbers(text: pa.ChunkedArray) -> bool:
    """Whether half of the cells, or half of their distinct values, look like numbers."""
    pattern = "|".join(f"({each})" for each in (*_NUMBER.values(), _AMOUNT))
    if len(text) > _SAMPLE_ROWS and pc.all(_matches(text[:_SAMPLE_ROWS], pattern), min_count=100).as_py():
        return True
    values, counts = pc.value_counts(text.drop_null()).flatten()
    is_number = _matches(values, pattern).to_numpy(zero_copy_only=False)
    return bool(len(values)) and max(is_number.mean(), np.average(is_number, weights=counts.to_numpy())) >= 0.5


def _refuse_strays(grid: Grid, place: int, text: pa.ChunkedArray, decimal: str) -> None:
    is_stray = pc.invert(_matches(text, _NUMBER[decimal]))
    count = pc.sum(is_stray).as_py()
    if not count:
        return
    where, cell = _first(grid, place, text, is_stray)
    others = f" ({count:,} such cells)" if count > 1 else ""
    if _matches(pa.array([cell]), _NUMBER[_OTHER_MARK[decimal]])[0].as_py():
        raise InputError(
            f"{where} is not a number with {decimal!r} as the decimal mark{others}. "
            "Write the column's numbers one way, and set `decimal` to their mark."
        )
    advice = "Write it as a plain number, add it to `missing` if it means no value, or add the column to `factors`."
    if count == 1 and is_stray[0].as_py():
        advice += " If the row holds units, delete it; if it holds the names, set `header_row`."
    elif count == 1 and is_stray[-1].as_py():
        advice += f" If the row is a footer, set `last_row` to {grid.rows[-1] - 1}."
    raise InputError(f"{where} is not a number{others}, in a column of numbers. {advice}")


def _first(grid: Grid, place: int, text: pa.ChunkedArray, mask: pa.ChunkedArray) -> tuple[str, str]:
    """Words that point at the first cell under `mask`, and that cell."""
    index = pc.index(mask, True).as_py()
    cell = text[index].as_py()
    return f"{cell[:60]!r} in column {grid.names[place]!r}, row {grid.rows[index]},", cell


def _missing_levels(text: pa.ChunkedArray) -> list[str]:
    """The words for a missing value among text. Beside codes such as EU or APAC, NA is a place."""
    others = pc.unique(text).drop_null()
    others = others.filter(pc.invert(_among(others, _MISSING_TEXT)))
    are_codes = pc.all(pc.and_not(_matches(others, "^[A-Z]{2,5}$"), _among(others, _NOT_CODES))).as_py()
    return [word for word in _MISSING_TEXT if word != "NA" or not are_codes]


def _factor(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """A column that the user calls a factor keeps every word, unless its levels are numbers."""
    values = _blank(text, _among(pc.ascii_lower(text), _MISSING_NUMBER))
    return values if _is_mostly_numbers(values) else text


def _tidy(text: pa.ChunkedArray, missing: list[str]) -> pa.ChunkedArray:
    if pc.any(pc.starts_with(text, ' "')).as_py():  # after a space, the parser takes quotes as text
        text = pc.replace_substring_regex(text, r'^ "(.*)"\s*$', r"\1")
    text = pc.utf8_trim(text, " \t\r\n\0\u00a0\u2009\u202f\u3000")
    return _blank(text, _among(text, ["", *missing]))


def _without(column: pa.ChunkedArray, missing: list[str], decimal: str | None) -> pa.ChunkedArray:
    """Blank the numbers in `missing`, however the file spells them: -999 or -999.0."""
    for cell in missing if _is_numeric(column) else ():
        with suppress(ValueError):
            code = float(cell.replace(decimal or ".", "."))
            column = _blank(column, pc.equal(column.cast(pa.float64(), safe=False), code).fill_null(False))
    return column


def _is_numeric(column: pa.ChunkedArray) -> bool:
    return pa.types.is_integer(column.type) or pa.types.is_floating(column.type)


def _blank(column: pa.ChunkedArray, mask: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.if_else(mask, pa.scalar(None, column.type), column) if pc.any(mask).as_py() else column


def _among(text: pa.ChunkedArray, words: list[str]) -> pa.ChunkedArray:
    return pc.is_in(text, pa.array(words, pa.string()))


def _matches(text: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(text, pattern)
