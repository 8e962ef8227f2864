"""Write tables and reports, so that a file is either complete or untouched."""

from __future__ import annotations

import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jaxlik.errors import InputError

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

TABLE_EXTENSIONS = (".csv", ".parquet", ".json")

_FORMULA_START = r"^( *[-=+@\t\r])"


def check_writable(path: str | os.PathLike[str], extensions: Sequence[str] = TABLE_EXTENSIONS) -> Path:
    """The file to write, or an `InputError` if that would fail. Empty `extensions` allow any name."""
    file = Path(path).expanduser()
    if extensions and file.suffix.lower() not in extensions:
        raise InputError(f"Cannot write {file}: its name must end in {' or '.join(extensions)}.")
    target = file.resolve()
    if not target.parent.is_dir():
        raise InputError(f"Cannot write {file}: there is no folder {target.parent}.")
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot write {file}: it is a folder or a device.")
    if not os.access(target.parent, os.W_OK) or (target.exists() and not os.access(target, os.W_OK)):
        raise InputError(f"Cannot write {file}: permission denied.")
    return file


def write_atomically(path: str | os.PathLike[str], content: str | bytes | memoryview) -> None:
    """Replace the file in one step. Text is written as UTF-8."""
    target = check_writable(path, ()).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as stream:
            stream.write(content.encode() if isinstance(content, str) else content)
            stream.flush()
            os.fsync(stream.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        draft.unlink(missing_ok=True)


def write_table(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write CSV, Parquet or JSON, as the extension says. An index that labels the rows becomes a column."""
    file = check_writable(path)
    encode = {".csv": _csv, ".parquet": _parquet, ".json": _json}[file.suffix.lower()]
    write_atomically(file, encode(_arrow_table(frame)))


def _arrow_table(frame: pd.DataFrame) -> pa.Table:
    import pyarrow as pa

    if frame.index.name is not None or frame.index.dtype.kind not in "iu":
        frame = frame.reset_index(allow_duplicates=True)
    names = [str(name) for name in frame.columns]
    if len(set(names)) < len(names):
        raise InputError(f"Cannot write two columns named {max(names, key=names.count)!r}.")
    return pa.table([_arrow_column(column) for _, column in frame.items()], names=names)


def _arrow_column(column: pd.Series) -> pa.Array:
    import pyarrow as pa

    try:
        array = pa.array(column, from_pandas=True)
        if pa.types.is_dictionary(array.type):
            array = array.cast(array.type.value_type)
        if not pa.types.is_nested(array.type) and not isinstance(array.type, pa.BaseExtensionType):
            return array
    except pa.ArrowException:
        pass
    # Tuples, intervals and mixed values, as group keys can be, are written as they print.
    return pa.array(column.astype(object).map(str, na_action="ignore"), pa.string(), from_pandas=True)


def _csv(table: pa.Table) -> memoryview:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv

    # A leading apostrophe keeps a spreadsheet from running text as a formula.
    names = [re.sub(_FORMULA_START, r"'\1", name) for name in table.column_names]
    columns = [
        pc.replace_substring_regex(column, _FORMULA_START, r"'\1")
        if column.type in (pa.string(), pa.large_string())
        else column
        for column in table.columns
    ]
    sink = pa.BufferOutputStream()
    pyarrow.csv.write_csv(pa.table(columns, names=names), sink)
    return memoryview(sink.getvalue())


def _parquet(table: pa.Table) -> memoryview:
    import pyarrow as pa
    import pyarrow.parquet as pq

    sink = pa.BufferOutputStream()
    pq.write_table(table, sink)
    return memoryview(sink.getvalue())


def _json(table: pa.Table) -> memoryview:
    records = [
        {name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in row.items()}
        for row in table.to_pylist()
    ]
    text = json.dumps(records, ensure_ascii=False, allow_nan=False, default=str)
    return memoryview(f"{text}\n".encode())
