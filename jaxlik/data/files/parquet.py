"""A Parquet file or folder, read in blocks of rows. With several processes, each reads its own share."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from jaxlik.engine.runtime.processes import exchange
from jaxlik.errors import InputError

_READ = 2**17  # rows


class Piece(NamedTuple):
    """Some row groups of one file."""

    path: str
    row_groups: tuple[int, ...]
    constants: dict[str, Any]  # columns that the folder's name gives, as in region=north/
    first_row: int  # among the rows of all files


class _File(NamedTuple):
    identity: tuple[str, str]
    path: str
    row_groups: tuple[int, ...]  # their lengths
    constants: dict[str, Any]


@dataclass(frozen=True, eq=False)
class ParquetSource:
    schema: pa.Schema
    pieces: list[Piece]  # this process's
    rows: int  # of all processes

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "ParquetSource":
        listings = exchange(lambda: _list(Path(path).expanduser()))
        try:
            schema = pa.unify_schemas([one for _, some in listings for one in some], promote_options="permissive")
        except pa.ArrowException as error:
            raise InputError(f"The Parquet files in {path} disagree: {error}") from None
        # Hosts may share a folder, or each hold its own files. A file goes to the least busy process that has it.
        holders: dict[tuple[str, str], dict[int, _File]] = {}
        for process, (files, _) in enumerate(listings):
            for file in files:
                holders.setdefault(file.identity, {})[process] = file
        loads, pieces, rows = [0] * len(listings), [], 0
        for _, copies in sorted(holders.items()):
            lengths = next(iter(copies.values())).row_groups
            groups = tuple(range(len(lengths)))
            for share in [groups] if len(holders) >= len(listings) else [(group,) for group in groups]:
                process, length = min(copies, key=loads.__getitem__), sum(lengths[group] for group in share)
                if process == jax.process_index():
                    pieces.append(Piece(copies[process].path, share, copies[process].constants, rows))
                loads[process], rows = loads[process] + length, rows + length
        return cls(schema, pieces, rows)

    def blocks(self, names: Sequence[str], size: int) -> Iterator[tuple[pa.Table, int]]:
        """Runs of `size` rows, or fewer where this process's share breaks off, each with its first row's number."""
        held, start = self._only(names).empty_table(), 0
        for piece in self.pieces:
            if piece.first_row != start + len(held):
                if len(held):
                    yield held, start
                held, start = held.slice(0, 0), piece.first_row
            for table in self._read(piece, names):
                held = pa.concat_tables([held, table])
                while len(held) >= size:
                    yield held.slice(0, size), start
                    held, start = held.slice(size), start + size
        if len(held):
            yield held, start

    def _only(self, names: Sequence[str]) -> pa.Schema:
        return pa.schema([self.schema.field(name) for name in names])

    def _read(self, piece: Piece, names: Sequence[str]) -> Iterator[pa.Table]:
        schema = self._only(names)
        try:
            with pq.ParquetFile(piece.path, buffer_size=2**20, pre_buffer=False) as file:
                stored = [name for name in names if name in file.schema_arrow.names]
                for batch in file.iter_batches(_READ, piece.row_groups, stored):
                    columns = [
                        batch[name].cast(kind)
                        if name in stored
                        else pa.repeat(pa.scalar(piece.constants.get(name), kind), len(batch))
                        for name, kind in zip(names, schema.types)
                    ]
                    yield pa.table(columns, schema=schema)
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"Cannot read {piece.path}: {error}") from None


def _list(path: Path) -> tuple[list[_File], list[pa.Schema]]:
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    try:
        dataset = ds.dataset(path, format="parquet", partitioning="hive")
        files, schemas = [], [dataset.schema]
        for fragment in dataset.get_fragments():
            lengths = tuple(group.num_rows for group in fragment.row_groups)
            constants = ds.get_partition_keys(fragment.partition_expression)
            identity = os.path.relpath(fragment.path, path), _digest(fragment.path) if jax.process_count() > 1 else ""
            files.append(_File(identity, fragment.path, lengths, constants))
            schemas.append(fragment.physical_schema)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from None
    return files, list(dict.fromkeys(map(_plain, schemas)))


def _plain(schema: pa.Schema) -> pa.Schema:
    """Without dictionaries, whose codes differ from file to file."""
    kinds = (kind.value_type if pa.types.is_dictionary(kind) else kind for kind in schema.types)
    return pa.schema(zip(schema.names, kinds))


def _digest(path: str) -> str:
    """Tells files of the same name on different hosts apart, by their two ends. The last has every column's range."""
    with open(path, "rb") as file:
        head = file.read(2**16)
        file.seek(max(os.path.getsize(path) - 2**16, 0))
        return hashlib.sha256(head + file.read()).hexdigest()
