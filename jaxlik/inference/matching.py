"""The variance of the score given the regressors, from rows with like regressors (Abadie, Imbens and Zheng, 2014).

Rows with equal regressors form a *cell*, which gives its own variance. A lone row gives half the square of its
difference from the nearest other row in Mahalanobis distance, averaged over all that are equally near.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxlik.engine import linalg
from jaxlik.inference.draws import mixed
from jaxlik.inference.meat import whitener

_MOST_TIES = 64


class Matching(NamedTuple):
    """Sparse maps from the rows of all sources, end to end. Each source owns an equal run of the differences."""

    sources: int
    means: Any  # rows to cells
    differences: Any  # cells to the scaled differences between neighbours
    cell: np.ndarray  # of each row
    within: np.ndarray  # of each row: the root of the weight of its squared deviation from its cell's mean

    def meat(self, scores: np.ndarray) -> np.ndarray:
        """(m, P, P) from (m, n, P) scores. One source may serve all the members."""
        members, rows, size = scores.shape
        is_shared = self.sources == 1
        flat = scores.swapaxes(0, 1).reshape(rows, -1) if is_shared else scores.reshape(-1, size)

        def gram(values: np.ndarray) -> np.ndarray:
            values = (
                values.reshape(-1, members, size).swapaxes(0, 1) if is_shared else values.reshape(members, -1, size)
            )
            return linalg.transpose(values) @ values

        means = self.means @ flat
        between = gram(self.differences @ means)
        return between + gram((flat - means[self.cell]) * self.within[:, None]) if self.within.any() else between


def match(regressors: np.ndarray, count: np.ndarray) -> Matching:
    """From (sources, n, d) regressors, and how often each row occurs, (sources, n)."""
    from scipy.sparse import csr_array

    sources, rows, _ = regressors.shape
    used = np.flatnonzero(count > 0)
    copies = count.ravel()[used]
    first, cell = _cells(used // rows, regressors.reshape(sources * rows, -1)[used])
    source, mass = used[first] // rows, np.bincount(cell, copies)
    points = _whitened(regressors, count).reshape(sources * rows, -1)[used[first]]
    lone, neighbour = _neighbours(points, source, np.flatnonzero(mass < 1.5))

    # Over the rows j of a cell, the mean of (u − uⱼ)² is (u − their mean)² plus their own spread.
    weight = mass[neighbour] / np.bincount(lone, mass[neighbour], len(mass))[lone] / 2
    spread = (mass + np.bincount(neighbour, weight, len(mass)) * (mass - 1) / mass) / np.maximum(mass - 1, 1)
    cell_of_row, within = np.zeros(count.size, int), np.zeros(count.size)
    cell_of_row[used], within[used] = cell, np.sqrt(copies * (spread * (mass > 1.5))[cell])

    order = np.argsort(source[lone], kind="stable")
    lone, neighbour, root = lone[order], neighbour[order], np.sqrt(weight[order])
    pairs = np.bincount(source[lone], minlength=sources)
    run = max(int(pairs.max()), 1)
    slot = np.arange(len(lone)) + np.repeat(np.arange(sources) * run - np.cumsum(pairs) + pairs, pairs)
    entries = np.concatenate([root, -root]), (np.tile(slot, 2), np.concatenate([lone, neighbour]))
    means = csr_array((copies / mass[cell], (cell, used)), (len(mass), count.size))
    return Matching(sources, means, csr_array(entries, (sources * run, len(mass))), cell_of_row, within)


def _cells(source: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One row of each cell, and each row's cell. Sorting one hash is far quicker than sorting by every column."""
    key = source.astype(np.uint64)
    for column in values.T:
        key = mixed(key) ^ (column + 0.0).view(np.uint64)
    _, first, cell = np.unique(key, return_index=True, return_inverse=True)
    return first, cell


def _whitened(regressors: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Coordinates in which Mahalanobis distance is Euclidean. Constant and collinear directions become 0."""
    share = (count / np.maximum(count.sum(axis=1, keepdims=True), 1))[:, :, None]
    anchor = np.take_along_axis(regressors, count.argmax(axis=1)[:, None, None], axis=1)
    centred = np.where(share > 0, regressors - anchor, 0.0)
    centred -= linalg.transpose(share) @ centred
    return centred @ linalg.transpose(whitener(linalg.transpose(centred * share) @ centred)[0])


def _neighbours(points: np.ndarray, source: np.ndarray, lone: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of a lone cell and each of the nearest other cells of its source."""
    from scipy.spatial import KDTree

    if not len(lone) or len(points) < 2:
        return lone[:0], lone[:0]
    # An exact search in many dimensions visits nearly every leaf. Any near row serves the estimate.
    slack = 3.0 if points.shape[1] > 4 and np.bincount(source).max() > 20_000 else 0.0
    reach = np.sqrt(points.shape[1]) * np.ptp(points) + 1
    if source.any():  # one tree serves all sources, set far apart along a further axis
        points = np.column_stack([points, source * 8 * reach])
    tree = KDTree(points, balanced_tree=False, compact_nodes=True)
    is_lone = np.bincount(lone, minlength=len(points)) > 0
    pending, wanted, found = tree.indices[is_lone[tree.indices]], 3, []  # the tree's order keeps its nodes in cache
    while len(pending):
        options = {"eps": slack, "distance_upper_bound": 4 * reach, "workers": -1 if len(pending) > 10_000 else 1}
        distance, index = tree.query(points[pending], wanted, **options)
        distance[index == pending[:, None]] = np.inf
        is_nearest = np.isfinite(distance) & (distance <= distance.min(axis=1, keepdims=True) * (1 + 1e-7))
        is_done = ~is_nearest[:, -1] | (wanted > _MOST_TIES)
        row, column = np.nonzero(is_nearest & is_done[:, None])
        found.append((pending[row], index[row, column]))
        pending, wanted = pending[~is_done], 4 * wanted - 3
    return np.concatenate([one for one, _ in found]), np.concatenate([one for _, one in found])
