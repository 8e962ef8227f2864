"""Starting a density on some of the rows. Everything here is NumPy, on (members, rows) arrays."""

import numpy as np

from jaxlik.model.wrappers.part import Part, Values


def trend(part: Part, y: np.ndarray, values: Values) -> np.ndarray:
    """The part of y that the covariates explain, by least squares."""
    if part.trend is None or "regress" not in values:
        return np.zeros(y.shape)
    return np.broadcast_to(values["regress"](part.trend, y.astype(float)), y.shape)


def start_on(part: Part, keep: np.ndarray, order: np.ndarray, y: np.ndarray, values: Values) -> dict[str, np.ndarray]:
    """The part's start if only the rows in `keep` were seen.

    `regress` needs every row, so each takes the data of the kept row that has the same rank in `order`. That preserves
    the distribution of the kept responses, and their trend if `order` follows it.
    """
    keep = keep | ~keep.any(axis=1, keepdims=True)
    rows = keep.shape[1]
    rank = np.argsort(np.argsort(order, axis=1, kind="stable"), axis=1)
    kept = np.argsort(np.where(keep, order, np.inf), axis=1, kind="stable")
    donor = np.take_along_axis(kept, rank * keep.sum(axis=1, keepdims=True) // rows, axis=1)

    def borrowed(column: np.ndarray) -> np.ndarray:
        if np.ndim(column) < 2 or np.shape(column)[1] != rows:
            return column
        return np.broadcast_to(column, keep.shape + column.shape[2:])[np.arange(len(keep))[:, None], donor]

    return part.start(borrowed(y), {name: borrowed(column) for name, column in values.items()})
