"""`Study`: the tables of a Monte Carlo study, and its summary."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from jaxlik.errors import InputError, did_you_mean, listing
from jaxlik.render import Displayed, Note, Report, Table
from jaxlik.study import tables
from jaxlik.study.replicates import Cell

_SHOWN_ROWS = 60
_SUMMARY = {
    "estimates": "Estimates: parameter target bias variance predicted_variance failed",
    "coverage": "Intervals: parameter kind coverage estimated_variance failed",
    "losses": "Cross-entropy in nats: loss true excess optimism trace failed",
    "criteria": "Criteria, divided by 2n: loss criterion estimate bias charge failed",
    "regret": "Regret in nats: criterion loss regret failed incomplete",
}


def _table(blocks: Callable[[Cell], Iterator[tables.Block]]) -> cached_property[Any]:
    """A property that stacks the blocks of every cell, and has the docstring of their function."""

    def stacked(study: "Study") -> Any:
        import pandas as pd

        with np.errstate(all="ignore"):
            parts = [pd.DataFrame({"design": x.design, "n": x.n} | one) for x in study._cells for one in blocks(x)]
        return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=["design", "n"])

    stacked.__doc__ = blocks.__doc__
    return cached_property(stacked)


class Study:
    """Tidy pandas tables, each of which starts with `design` and `n`.

    A column `x_mcse` is the Monte Carlo standard error of `x`. `used` and `failed` count the replicates in a row.
    """

    TABLES = ("statuses", "targets", "matrices", *_SUMMARY, "choices")

    statuses = _table(tables.statuses)
    targets = _table(tables.targets)
    matrices = _table(tables.matrices)
    estimates = _table(tables.estimates)
    coverage = _table(tables.coverage)
    losses = _table(tables.losses)
    criteria = _table(tables.criteria)
    regret = _table(tables.regret)
    choices = _table(tables.choices)
    draws = _table(tables.draws)
    draw_losses = _table(tables.draw_losses)

    def __init__(self, cells: Sequence[Cell], replicates: int, level: float, seed: int) -> None:
        self._cells, self.replicates, self.level, self.seed = cells, replicates, level, seed

    def matrix(
        self, name: str, candidate: str | None = None, *, design: str | None = None, n: int | None = None
    ) -> Any:
        """The matrix "J", "K" or "K_c" as a square table. What is not named is the study's first."""
        rows = self.matrices
        for column, value in {"design": design, "n": n, "candidate": candidate, "matrix": name}.items():
            if value is not None and value not in set(rows[column]):
                raise InputError(f"The study has no {column} {value!r}. {did_you_mean(value, rows[column].unique())}")
            rows = rows[rows[column] == (rows[column].iloc[0] if value is None else value)]
        names = rows["row"].unique()
        return rows.pivot(index="row", columns="column", values="value").loc[names, names]

    @property
    def ok(self) -> bool:
        """Whether every candidate has a result in every replicate."""
        return not self.statuses["failed"].any()

    @property
    def verdict(self) -> str:
        """How many fits failed, and where."""
        table, total = self.statuses, len(self.statuses) * self.replicates
        edge = table["boundary"].sum()
        edges = f" {edge:,} are on a boundary, and count as failed for the parameter at its edge." if edge else ""
        if self.ok:
            return f"All {total:,} fits have a verified maximum.{edges}"
        causes = table[["diverged", "singular", "stalled", "invalid", "lacks_level"]].sum()
        counts = listing(f"{name.replace('_', ' a ')}: {count:,}" for name, count in causes.items() if count)
        worst = table.loc[table["failed"].idxmax()]
        return (
            f"{table['failed'].sum():,} of {total:,} fits failed ({counts}), most of all {worst['candidate']!r} at "
            f"n = {worst['n']:,} ({worst['failed']:,} of {self.replicates:,}). Averages describe only the replicates "
            f"that succeeded: see the `failed` columns and .statuses.{edges}"
        )

    def summary(self) -> Report:
        """The verdict, then the main tables."""
        blocks: list[Displayed] = [Note(self.verdict, is_alarm=not self.ok)]
        if np.isinf(self.losses["true"]).any():
            blocks.append(Note("Some fits give new rows no density, so their true loss is infinite.", is_alarm=True))
        if not self.ok:
            blocks.append(_shown(self.statuses[self.statuses["failed"] > 0], "Failures", "statuses"))
        for name, text in _SUMMARY.items():
            (caption, _, columns), table = text.partition(": "), getattr(self, name)
            if len(table) and (name != "regret" or len(self._cells[0].labels) > 1):
                keys = [key for key in ("design", "n", "candidate") if key in table and table[key].nunique() > 1]
                wanted = [one for one in columns.split() if one not in ("failed", "incomplete") or table[one].any()]
                wanted = [x for one in wanted for x in (one, f"{one}_mcse") if x in table]
                blocks.append(_shown(table[keys + wanted], caption, name))
        sizes = listing(dict.fromkeys(f"{cell.n:,}" for cell in self._cells))
        title = f"Study of {self.replicates:,} replicates at n = {sizes}, seed {self.seed}"
        return Report(title, [*blocks, Note(f"± is a Monte Carlo standard error. Intervals aim at {self.level:g}.")])

    def __repr__(self) -> str:
        return f"<Study of {self.replicates:,} replicates in {len(self._cells)} cells. {self.verdict}>"

    def _repr_html_(self) -> str:
        return self.summary().html()


def _shown(table: Any, caption: str, name: str) -> Table:
    if len(table) > _SHOWN_ROWS:
        caption += f" (the first {_SHOWN_ROWS} of {len(table):,} rows of .{name})"
    table = table.head(_SHOWN_ROWS)
    errors = [column for column in table.columns if column.endswith("_mcse")]
    rounded = table.assign(**{column: [float(f"{one:.1e}") for one in table[column]] for column in errors})
    return Table.of(rounded.rename(columns=dict.fromkeys(errors, "±")), caption)
