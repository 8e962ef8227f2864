"""What each row or cluster does to the estimate."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlik.engine import linalg
from jaxlik.errors import InputError
from jaxlik.fitting.evaluate import evaluate
from jaxlik.fitting.maxima import Maxima
from jaxlik.fitting.results.covariances import dense_rows
from jaxlik.fitting.results.prediction import AskedRows, used_rows
from jaxlik.fitting.tracing import Query
from jaxlik.inference.leverage import counted_leverages

if TYPE_CHECKING:
    from jaxlik.fitting.results.fits import Results


def _to_influence(maxima: Maxima) -> np.ndarray:
    return maxima.spread * maxima.sizes[:, None, None]


def _by_unit(results: "Results", function: Any, *shape: int, clusters: bool) -> np.ndarray:
    """`function(maxima)` gives values for each row or cluster, and their counts. Those that do not count are NaN."""

    def counted(maxima: Maxima) -> np.ndarray:
        values, count = function(maxima)
        return np.where(count.reshape(*count.shape, *[1] * len(shape)) > 0, values, np.nan)

    if not clusters:
        return results._out(used_rows(results, results._gather(counted, int(results._batch.lengths.max()), *shape)))
    dataset = results._batch.dataset
    if dataset.cluster is None:
        raise InputError("clusters=True needs a fit with cluster=.")
    most = int(np.asarray(dataset.cluster)[dataset.rows_of(np.unique(results._batch.source))].max(initial=0)) + 1
    return results._out(results._gather(counted, most, *shape, work=most * results._layout.size**2))


def _scores_through(results: "Results", matrix: Any, clusters: bool) -> np.ndarray:
    def mapped(maxima: Maxima) -> tuple[np.ndarray, np.ndarray]:
        scores, count = maxima.scores(by_cluster=clusters)
        return scores @ linalg.transpose(matrix(maxima)), count

    return _by_unit(results, mapped, results._layout.size, clusters=clusters)


def scores(results: "Results", *, clusters: bool = False) -> np.ndarray:
    """(n, k): each row's score, times its sampling weight. With `clusters`, their sums, in sorted order."""
    return _scores_through(results, lambda maxima: maxima.dual, clusters)


def influence(results: "Results", data: Any = None, *, clusters: bool = False, weights: Any = None) -> np.ndarray:
    """(n, k): J⁻¹ times each row's score. Dropping a row moves the estimate by about −influence / n.

    Args:
        data: New rows instead. Adding one would move the estimate by about influence / n.
        clusters: Give the sum for each cluster, in the order of the labels.
        weights: A factor for each row of the fit's data. Give (k,), the first-order change in the estimate if the
            rows were weighted by it.
    """
    if (data is not None) + bool(clusters) + (weights is not None) > 1:
        raise InputError("influence takes one of data, clusters=True and weights= at a time.")
    if weights is not None:
        return _reweighted(results, weights)
    if data is None:
        return _scores_through(results, _to_influence, clusters)
    rows, size = AskedRows(results, data, query := Query(results.model.density.logpdf)), results._layout.size

    def mapping(maxima: Maxima) -> np.ndarray:
        """From a score in β, with a last column for the mean score that a penalty leaves."""
        standard = np.concatenate([linalg.transpose(maxima.root_beta), -maxima.penalty[1][:, :, None]], axis=2)
        return linalg.transpose(_to_influence(maxima) @ standard)

    matrix = results._gather(mapping, size + 1, size)
    slopes = evaluate(rows.batch, query, rows.beta, slopes=True)[1]
    return results._out(rows.arranged(slopes @ matrix[:, :-1] + matrix[:, -1:]))


def _reweighted(results: "Results", weights: Any) -> np.ndarray:
    dataset, values = results._batch.dataset, np.asarray(weights)
    shapes = (dataset.total_rows,), (len(results._solution), dataset.total_rows)
    if values.shape not in shapes or values.dtype.kind not in "biuf":
        raise InputError(f"weights must hold a number for each of the data's {dataset.total_rows:,} rows.")
    values, position = np.atleast_2d(values), dataset.position(slice(None))

    def change(maxima: Maxima) -> np.ndarray:
        scores, count = maxima.scores()
        factor = values[maxima.index[:, None] % len(values), position[dense_rows(maxima.batch)]]
        mass = np.where(count > 0, count * factor, 0.0)
        if not (np.isfinite(mass) & (mass >= 0)).all():
            raise InputError("weights must be finite, and 0 or above.")
        return linalg.apply(_to_influence(maxima), (mass[:, None] @ scores)[:, 0]) / mass.sum(axis=1)[:, None]

    size = results._layout.size
    return results._out(results._gather(change, size, work=float(results._batch.lengths.max()) * (size + 3)))


def leverage(results: "Results", *, clusters: bool = False) -> np.ndarray:
    """(n,): the largest share of the information, in any direction, that one row holds; or one cluster.

    For least squares it is the diagonal of the hat matrix. At 1, some parameter rests on that row alone.
    """
    if not results._layout.size:
        raise InputError("A model without free parameters has no leverage.")

    def of_rows(maxima: Maxima) -> tuple[np.ndarray, np.ndarray]:
        return maxima.problem.collect(counted_leverages, maxima.phi, maxima.covariance_theta)

    def of_clusters(maxima: Maxima) -> tuple[np.ndarray, np.ndarray]:
        information = np.nan_to_num(maxima.cluster_information())
        return np.linalg.eigvalsh(information)[..., -1], maxima.scores(by_cluster=True)[1]

    # Where other rows have negative information, as outliers can, one row may hold more than the total.
    return np.clip(_by_unit(results, of_clusters if clusters else of_rows, clusters=clusters), 0.0, 1.0)
