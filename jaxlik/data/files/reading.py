"""Read a CSV, TSV, Parquet or xlsx file into a pandas table."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from jaxlik.errors import InputError, did_you_mean

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

Columns = Iterable[str] | Callable[[list[str]], Iterable[str]] | None

EXTENSIONS = (".csv", ".tsv", ".txt", ".parquet", ".xlsx")


def read_table(
    path: str | os.PathLike[str],
    *,
    columns: Columns = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    header_row: int | None = None,
    last_row: int | None = None,
    missing: Iterable[str | float] = (),
    factors: Columns = (),
    others: bool = False,
) -> pd.DataFrame:
    """Read a data file, or raise an `InputError` that names the option that settles a doubt.

    Args:
        path: A .csv, .tsv, .txt, .parquet or .xlsx file.
        columns: The names to read, or a function from the header's names to those.
            The cells of other columns cannot stop the read.
        separator: The character between cells, or "tab". Found from the file by default.
        decimal: "." or ","; the other then groups thousands. Found from the file by default.
        encoding: That of a text file without a byte-order mark. UTF-8 by default.
        sheet: A worksheet's name, or its position from 1.
        header_row: The row of column names, numbered from 1 as a spreadsheet shows it.
        last_row: The last row of data, numbered likewise.
        missing: More cells that stand for a missing value, such as "?" or -999.
        factors: Columns to keep as text, whatever they hold; or a function, as for `columns`.
        others: Also return the columns that are not asked for. One that is in doubt, or has leading zeros, stays text.
    """
    # Imported here to keep pandas and pyarrow out of `import jaxlik`.
    import pandas as pd
    import pyarrow as pa

    from jaxlik.data.files import cells, grids

    file = Path(path).expanduser()
    extension = file.suffix.lower()
    missing_cells = [str(cell).strip() for cell in _as_list(missing)]
    try:
        _check_options(file, decimal, header_row, last_row)
        if extension == ".parquet":
            table = _read_parquet(file, columns, missing_cells, factors, others)
        else:
            if extension == ".xlsx":
                grid = grids.read_sheet(file, sheet, header_row, last_row)
            else:
                grid = grids.read_delimited(file, separator, encoding, header_row, last_row)
            wanted, as_text, spare = _choose(grid.names, columns, factors, others)
            table = cells.to_table(grid, wanted, decimal, missing_cells, as_text, spare)
            if last_row is None:
                cells.refuse_totals(grid, table)
    except InputError as error:
        raise InputError(f"{file.name}: {error}") from None
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror or error}.") from error
    frame = table.to_pandas(ignore_metadata=True)
    for name, column in zip(table.column_names, table.columns):
        if column.type == pa.bool_() and column.null_count:
            frame[name] = frame[name].astype(pd.BooleanDtype())
    return frame


def _as_list(values: Iterable | float) -> list:
    return [values] if isinstance(values, str | int | float) else list(values)


def _check_options(file: Path, decimal: str | None, header_row: int | None, last_row: int | None) -> None:
    if not file.exists():
        neighbours = [other.name for other in file.parent.glob("*") if other.suffix.lower() in EXTENSIONS]
        raise InputError(f"no such file in {file.absolute().parent}. {did_you_mean(file.name, neighbours)}".strip())
    if file.suffix.lower() not in EXTENSIONS:
        raise InputError(f"a data file's name must end in one of {', '.join(EXTENSIONS)}.")
    if file.stat().st_size == 0:
        raise InputError("the file is empty.")
    if decimal not in (None, ".", ","):
        raise InputError(f"`decimal` must be '.' or ',', not {decimal!r}.")
    for option, row in (("header_row", header_row), ("last_row", last_row)):
        if row is not None and (not isinstance(row, int) or row < 1):
            raise InputError(f"`{option}` must be a row number, counted from 1, not {row!r}.")


def _choose(names: list[str], columns: Columns, factors: Columns, others: bool) -> tuple[list[str], ...]:
    """The names to read, each of which heads exactly one column; the factors; and the names that nobody asked for."""
    listed = lambda given: list(dict.fromkeys(_as_list(given(list(names)) if callable(given) else given)))
    wanted, as_text = listed(names if columns is None else columns), listed(() if factors is None else factors)
    for name in wanted + as_text:
        if name not in names:
            raise InputError(f"there is no column {name!r}. {did_you_mean(name, names)}")
    if len(set(names)) < len(names):
        for name in wanted:
            if names.count(name) > 1:
                raise InputError(f"{names.count(name)} columns are named {name!r}. Give each its own name.")
    if not others:
        return wanted, as_text, []
    every = [name for name, count in Counter(names).items() if count == 1]
    return every, as_text, [name for name in every if name not in wanted]


def _read_parquet(file: Path, columns: Columns, missing: list[str], factors: Columns, others: bool) -> pa.Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from jaxlik.data.files import cells

    try:
        with pq.ParquetFile(file) as source:
            wanted, as_text, _ = _choose(source.schema_arrow.names, columns, factors, others)
            table = source.read(wanted)
        return pa.table({name: cells.from_typed(table[name], missing, name in as_text) for name in wanted})
    except pa.ArrowException as error:
        raise InputError(f"cannot be read as Parquet: {error}") from None
