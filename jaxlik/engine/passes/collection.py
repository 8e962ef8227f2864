"""Results by row, moved from tiles to each member's own rows or clusters."""

from collections.abc import Sequence

import numpy as np

from jaxlik.engine.runtime.backend import as_run


def deposit(
    totals: Sequence[np.ndarray],
    values: Sequence[np.ndarray],
    owner: np.ndarray,
    position: np.ndarray,
    is_counted: np.ndarray,
    *,
    is_summed: bool,
) -> None:
    """Write the counted rows of each of `values`, (entries or 1, T, ...), into its total, (members, length, ...).

    `owner`, (entries,), and `position`, (entries or 1, T), say where. With `is_summed`, positions may repeat.
    """
    shape = len(owner), position.shape[1]
    values = [np.broadcast_to(one, shape + one.shape[2:]) for one in values]
    if len(position) == 1:
        totals = [one[owner[0] : owner[-1] + 1] for one in totals]
    else:  # all the entries become one long row
        position = (owner[:, None] * totals[0].shape[1] + position).reshape(1, -1)
        is_counted = np.broadcast_to(is_counted, shape).reshape(1, -1)
        totals, values = ([one.reshape(1, -1, *one.shape[2:]) for one in some] for some in (totals, values))
    if not len(rows := np.flatnonzero(is_counted.any(axis=0))):
        return
    if is_summed:
        rows = rows[np.argsort(position[0, rows], kind="stable")]
    cells, chosen = position[0, rows], as_run(rows)
    starts, is_counted = np.flatnonzero(np.diff(cells, prepend=-1)), is_counted[:, chosen]
    for total, part in zip(totals, values):
        part = part[:, chosen] if isinstance(chosen, slice) else np.take(part, chosen, axis=1)
        if not is_counted.all():
            part = np.where(is_counted.reshape(is_counted.shape + (1,) * (part.ndim - 2)), part, part.dtype.type(0))
        if is_summed:
            total[:, cells[starts]] += np.add.reduceat(part, starts, axis=1)
        else:
            total[:, as_run(cells)] = part
