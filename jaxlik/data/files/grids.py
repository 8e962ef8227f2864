"""Find the table in a text file or a worksheet: its separator, its header and its rows, as text."""

import codecs
import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import python_calamine as calamine
import webencodings

from jaxlik.errors import InputError, did_you_mean, listing

_TOP_ROWS = 200  # the layout is judged from this many rows
_SEPARATORS = "\t;|,"  # a tie goes to the first, as commas are common inside cells
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")


class Grid(NamedTuple):
    names: list[str]
    columns: list[pa.ChunkedArray]  # text; null where the cell is empty
    rows: np.ndarray  # (n,) row numbers as a spreadsheet shows them
    separator: str | None = None
    stored: list[pa.ChunkedArray] | None = None  # true where a worksheet holds a number, not text


def read_delimited(
    file: Path, separator: str | None, encoding: str | None, header_row: int | None, last_row: int | None
) -> Grid:
    """The table in a CSV or TSV file."""
    data = _utf8(file, encoding)
    lines = list(islice(_lines(data), (header_row or 0) + _TOP_ROWS))
    if declared := re.match(r'"?sep=([^\r\n])', "".join(lines[:1]), re.IGNORECASE):
        separator = separator or declared[1]
    separator = "\t" if separator in ("tab", r"\t") else separator or _find_separator(lines)
    if len(separator.encode()) != 1 or separator in '"\r\n':
        raise InputError(f"`separator` must be one character, such as ';', or 'tab', not {separator!r}.")

    records = _split(lines, separator)
    top = [cells for cells, _ in records[:last_row]]
    if declared:
        top[0] = []
    header_row = header_row or _find_header(top)
    header = _header(top, header_row)
    header_end = records[header_row - 1][1]
    body = pa.py_buffer(data).slice(len("".join(lines[:header_end]).encode()))

    # A separator may close the header alone, or the data rows alone.
    below = [row for row in top[header_row:] if any(row)]
    width = Counter(map(len, below)).most_common(1)[0][0] if below else len(header)
    if any(any(row[min(width, len(header)) :]) for row in [header, *below]):
        width = len(header)

    table, rows = _parse(body, separator, width, header_row, last_row)
    if b'"' in data and _count_lines(data) > header_end + len(rows):
        _refuse_open_quote(data, separator, last_row)
    return _trim(Grid(header[:width], table.columns, rows, separator), last_row)


def read_sheet(file: Path, sheet: str | int | None, header_row: int | None, last_row: int | None) -> Grid:
    """The table in a worksheet of an xlsx file."""
    try:
        with calamine.load_workbook(file) as book:
            worksheet = _choose_sheet(book, sheet)
            values: Sequence[list] = worksheet.to_python(skip_empty_area=False, preserve_errors=True)
    except calamine.CalamineError as error:
        raise InputError(f"cannot be read as an xlsx workbook: {error}") from None
    for (first, column), (last, _) in worksheet.merged_cell_ranges:
        for row in values[first + 1 : last + 1]:
            row[column : column + 1] = values[first][column : column + 1]
    top = [[_cell_text(value) for value in row] for row in values[: (header_row or 0) + _TOP_ROWS][:last_row]]
    header_row = header_row or _find_header(top)
    header = _header(top, header_row)
    body = list(zip(*values[header_row:]))
    columns = [pa.chunked_array([[_cell_text(value) or None for value in column]], pa.string()) for column in body]
    stored = [pa.chunked_array([[type(value) in (int, float) for value in column]]) for column in body]
    return _trim(Grid(header, columns, np.arange(header_row, len(values)) + 1, stored=stored), last_row)


def _utf8(file: Path, encoding: str | None) -> bytes:
    """The file's text, in the encoding that its byte-order mark or else `encoding` gives."""
    try:
        codec = codecs.lookup(encoding or "utf-8")
        text, _ = webencodings.decode(file.read_bytes(), webencodings.Encoding(codec.name, codec), errors="strict")
    except LookupError:
        raise InputError(f"`encoding` {encoding!r} is unknown. Common ones are 'utf-8', 'cp1252', 'gbk'.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"line {line} is not {encoding or 'UTF-8'} text. Set `encoding` to the file's own: "
            "Excel writes 'cp1252' in Western Europe and the Americas."
        ) from None
    return unicodedata.normalize("NFC", text).encode()


def _lines(data: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8", newline="")


def _count_lines(data: bytes) -> int:
    return (data.count(b"\n") or data.count(b"\r")) + (not data.endswith((b"\n", b"\r")))


def _split(lines: list[str], separator: str) -> list[tuple[list[str], int]]:
    """Each row's cells, and the number of lines up to its end."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
    try:
        return [([cell.strip() for cell in row], reader.line_num) for row in reader]
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} cannot be split into cells: {error}.") from None


def _find_separator(lines: list[str]) -> str:
    """The separator that cuts the most rows into the same number of cells."""
    filled = [line.strip() for line in lines if line.strip()]
    if filled and "," not in filled[0] and all(re.fullmatch(r"-?\d+(,\d+)?|[^,;|\t]*", line) for line in filled):
        return "\t"  # one column, perhaps with decimal commas

    def agreement(separator: str) -> int:
        if not any(separator in line for line in lines):
            return 0
        widths = Counter(len(row) for row, _ in _split(lines, separator) if len(row) > 1)
        return max(widths.values(), default=0)

    return max(_SEPARATORS, key=agreement)


def _find_header(top: list[list[str]]) -> int:
    """The first row with a cell above every well-filled column; titles and notes have fewer."""
    filled = [{place for place, cell in enumerate(row) if cell} for row in top]
    if not any(filled):
        raise InputError("there is no table in it.")
    fullest = max(map(len, filled))
    long_rows = [places for places in filled if 2 * len(places) > fullest]
    counts = Counter(place for places in long_rows for place in places)
    needed = sorted(place for place, count in counts.items() if 2 * count > len(long_rows))
    needed = needed[1:] or needed  # a first column of row labels often has no name
    number = next((number for number, places in enumerate(filled, 1) if places and places.issuperset(needed)), 1)
    for cell in top[number - 1]:
        if _NUMBER.fullmatch(cell):
            raise InputError(
                f"row {number} holds the number {cell}, and no row above it has a name for each of its "
                f"{len(top[number - 1])} cells. Add the names, or set `header_row` to the row that has them."
            )
    return number


def _header(top: list[list[str]], header_row: int) -> list[str]:
    if header_row > len(top) or not any(top[header_row - 1]):
        raise InputError(f"`header_row` is {header_row}, but that row is empty or below the last row.")
    if "\0" in "".join(top[header_row - 1]):
        raise InputError("the header is not plain text. If the file is UTF-16, set `encoding` to 'utf-16le'.")
    return [" ".join(name.split()) for name in top[header_row - 1]]


def _parse(
    body: pa.Buffer, separator: str, width: int, header_row: int, last_row: int | None
) -> tuple[pa.Table, np.ndarray]:
    """The cells below the header, and their row numbers."""
    if not body.size:
        raise InputError("there are no rows below the header.")
    names = [str(place) for place in range(width)]
    misfits: list[pyarrow.csv.InvalidRow] = []

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        misfits.append(row)
        return "skip"

    def read(careful: bool) -> pa.Table:
        block_size = min(body.size + 1, 2**30) if careful else 2**22
        return pyarrow.csv.read_csv(
            pa.BufferReader(body),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=not careful, block_size=block_size),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside if careful else None,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )

    try:
        table = read(careful=False)
    except pa.ArrowInvalid:
        try:
            table = read(careful=True)  # only one thread can number the rows
        except pa.ArrowInvalid as error:
            raise InputError(f"cannot be split into rows: {error}") from None
    for row in misfits:
        number = header_row + row.number
        if row.text.replace(separator, "").strip() and number <= (last_row or number):
            raise InputError(
                f"row {number} has {row.actual_columns} cell(s) where the header in row {header_row} has {width}: "
                f"{row.text[:60]!r}. Mend the row, set `last_row` to {number - 1} if it starts a footer, "
                f"or set `separator` if that is not {separator!r}."
            )
    rows = np.arange(table.num_rows + len(misfits)) + header_row + 1
    return table, np.delete(rows, [row.number - 1 for row in misfits])


def _refuse_open_quote(data: bytes, separator: str, last_row: int | None) -> None:
    """A stray quote would swallow the rows after it into one cell."""
    reader = csv.reader(_lines(data), delimiter=separator, strict=True)
    complete = 0
    try:
        for _ in islice(reader, last_row):
            complete += 1
    except csv.Error:
        raise InputError(f"row {complete + 1} opens a quote that does not close at the end of a cell.") from None


def _choose_sheet(book: calamine.CalamineWorkbook, sheet: str | int | None) -> calamine.CalamineSheet:
    names = book.sheet_names
    if sheet is not None:
        by_position = {str(position): name for position, name in enumerate(names, 1)}
        name = sheet if sheet in names else by_position.get(str(sheet))
        if name is None:
            raise InputError(f"there is no sheet {sheet!r}. {did_you_mean(sheet, names)}")
        return book.get_sheet_by_name(str(name), load_merged_cells=True)
    sheets = [
        book.get_sheet_by_name(about.name, load_merged_cells=True)
        for about in book.sheets_metadata
        if about.visible == calamine.SheetVisibleEnum.Visible and about.typ == calamine.SheetTypeEnum.WorkSheet
    ]
    if not sheets:
        raise InputError(f"no worksheet is visible. Set `sheet` to one of {listing(map(repr, names), 12)}.")
    # A few lines of notes in one column are no rival to a table.
    tallest = max(sheets, key=lambda each: each.height)
    tables = [each for each in sheets if each is tallest or _holds_table(each)]
    if len(tables) > 1:
        choices = listing((repr(each.name) for each in tables), 12)
        raise InputError(f"several sheets hold a table. Set `sheet` to one of {choices}.")
    return tallest


def _holds_table(sheet: calamine.CalamineSheet) -> bool:
    if sheet.height < 2:
        return False
    return sheet.width > 1 or any(type(row[0]) in (int, float) for row in sheet.to_python(nrows=_TOP_ROWS))


def _cell_text(value: object) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, calamine.CellError):
        return value.value
    return unicodedata.normalize("NFC", str(value)).strip()


def _trim(grid: Grid, last_row: int | None) -> Grid:
    """Leave out empty rows, rows after the last, and columns with neither a name nor a value."""
    names, places = [], []
    for place, (name, column) in enumerate(zip_longest(grid.names, grid.columns)):
        if column is not None and (name or _is_filled(column).any()):
            names.append(name or f"column_{place + 1}")
            places.append(place)
    keep = np.zeros(len(grid.rows), bool)
    for place in places:
        keep |= _is_filled(grid.columns[place])
        if keep.all():
            break
    if len(places) == 1:  # here an empty row among the data is a missing value
        keep = np.logical_or.accumulate(keep) & np.logical_or.accumulate(keep[::-1])[::-1]
    if last_row is not None:
        keep &= grid.rows <= last_row
    if not keep.any():
        raise InputError("there are no rows below the header.")

    def kept(columns: list[pa.ChunkedArray]) -> list[pa.ChunkedArray]:
        return [columns[place] if keep.all() else columns[place].filter(keep) for place in places]

    return Grid(names, kept(grid.columns), grid.rows[keep], grid.separator, grid.stored and kept(grid.stored))


def _is_filled(column: pa.ChunkedArray) -> np.ndarray:
    return ~pc.utf8_is_space(column).fill_null(True).to_numpy()
