"""Where a job's rows come from: a file, of which only the used columns are read, or a user's function."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from jaxlik.cli.config import Config, Predict
from jaxlik.cli.usercode import UserCode, call
from jaxlik.data.binding import settled, variables_of
from jaxlik.data.encoders import Expression
from jaxlik.data.files.reading import read_table
from jaxlik.data.tables import Column, Table
from jaxlik.errors import InputError
from jaxlik.model.model import Model

_LARGE_FILE = 2**30  # bytes, above which a Parquet file is fitted without being loaded
_SAMPLE_ROWS = 100_000


class Source:
    def __init__(self, config: Config, code: UserCode) -> None:
        self.config, self.path = config, Path(config.data or "")
        self.generated: Any = None
        self.over: Mapping[str, Any] | None = None
        if self.path.name.rpartition(":")[0].endswith(".py"):
            made = call(code.load(str(self.path)), "arguments", **config.arguments)
            self.generated, self.over = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
            Table(self.generated)
        elif config.arguments:
            raise InputError("[arguments] are for data that a function makes, as in data = 'file.py:function'.")

    @cached_property
    def is_large(self) -> bool:
        if self.path.is_dir():
            is_large = any(self.path.rglob("*.parquet"))
        else:
            is_large = self.path.suffix.lower() == ".parquet" and self.path.exists()
            is_large = is_large and self.path.stat().st_size > _LARGE_FILE
        if is_large and (self.config.read.missing or self.config.read.factors):
            raise InputError("`missing` and `factors` do not apply to Parquet data that are read in pieces. Use C(x).")
        return is_large

    @property
    def roles(self) -> list[str]:
        """The columns that group or weight the rows."""
        return [*self.config.by, *self.config.given("weights", "frequency", "cluster").values()]

    def data_for(self, models: Sequence[Model]) -> Any:
        """What to hand to the library as `data`."""
        if self.is_large:
            return self.path

        def used(names: list[str]) -> list[str]:
            read = [variables_of(settled(model, names, self.roles), names) for model in models]
            return [*(name for some in read for name in some), *self.roles]

        return self._read(used)

    def new_rows(self, predict: Predict, models: Sequence[Model], data: Any) -> Any:
        """The file to predict, read as the first one was. Columns that no model uses come along, to label the rows."""
        table = Table(self._read(lambda names: names) if self.is_large else data)
        used = {name for one in models for name in variables_of(settled(one, table.names, self.roles), table.names)}
        used -= {name for one in models for name in Expression.of(one.columns[one.response], table.names).variables}
        used = (used | set(self.config.by)) & set(table.names)
        is_typed = Path(predict.file).suffix.lower() == ".parquet" and not self.config.read.factors
        texts = [name for name in used if not is_typed and table.column(name).is_text]
        options = self.config.read.given("separator", "decimal", "encoding", "missing") | predict.read.given()
        options.setdefault("factors", lambda names: [name for name in names if name in texts])
        new = read_table(predict.file, columns=used.intersection, others=True, **options)
        for name in set(self.config.by) - set(new.columns):
            raise InputError(
                f"{Path(predict.file).name} needs the column {name!r}, which says whose fit predicts a row."
            )
        return new

    def response(self, text: str) -> Column:
        """The response's values, or a sample of them."""
        if self.over is not None and text in self.over:
            return Column(np.asarray(self.over[text], float).ravel()[:: max(1, len(self.over[text]) // 1000)])
        table = Table(self._read(lambda names: list(Expression.of(text, names).variables)))
        expression = Expression.of(text, table.names)
        columns = {name: table.column(name) for name in expression.variables}
        gaps = [one.missing for one in columns.values() if one.missing is not None]
        rows = np.flatnonzero(~np.any([np.zeros(table.any_length() or 0, bool), *gaps], axis=0))
        return expression.column({name: x.take(rows).without_unused_levels() for name, x in columns.items()}, len(rows))

    def _read(self, columns: Callable[[list[str]], list[str]]) -> Any:
        if self.generated is not None:
            return self.generated
        if self.is_large:
            import pyarrow.dataset

            pieces = pyarrow.dataset.dataset(self.path, partitioning="hive")
            known = [name for name in columns(pieces.schema.names) if name in pieces.schema.names]
            return pieces.head(_SAMPLE_ROWS, columns=known or None)
        return read_table(self.path, columns=columns, **self.config.read.given())
