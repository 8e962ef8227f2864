"""What each row or cluster does to the estimate."""

from typing import Any

import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.runtime.memory import require_memory
from jaxlik.errors import InputError
from jaxlik.fitting.evaluate import evaluate
from jaxlik.fitting.maxima import Maxima
from jaxlik.fitting.results.covariances import dense_rows
from jaxlik.fitting.results.prediction import Prediction
from jaxlik.fitting.tracing import Query
from jaxlik.inference import leverage


def _to_influence(maxima: Maxima) -> np.ndarray:
    return maxima.spread * maxima.sizes[:, None, None]


class Influence(Prediction):
    def _by_unit(self, function: Any, *shape: int, clusters: bool) -> np.ndarray:
        """`function(maxima)` gives values for each row or cluster, and their counts."""

        def counted(maxima: Maxima) -> np.ndarray:
            values, count = function(maxima)
            return np.where(count.reshape(*count.shape, *[1] * len(shape)) > 0, values, np.nan)

        if not clusters:
            return self._by_row(counted, *shape)
        dataset = self._batch.dataset
        if dataset.cluster is None:
            raise InputError("clusters=True needs a fit with cluster=.")
        most = int(dataset.cluster[dataset.rows_of(np.unique(self._batch.source))].max(initial=0)) + 1
        return self._out(self._gather(counted, most, *shape, work=most * self._layout.size**2))

    def _scores_through(self, matrix: Any, clusters: bool) -> np.ndarray:
        def mapped(maxima: Maxima) -> tuple[np.ndarray, np.ndarray]:
            scores, count = maxima.scores(by_cluster=clusters)
            return scores @ linalg.transpose(matrix(maxima)), count

        return self._by_unit(mapped, self._layout.size, clusters=clusters)

    def scores(self, *, clusters: bool = False) -> np.ndarray:
        """(n, k): each row's score, times its sampling weight. With `clusters`, their sums, in sorted order."""
        return self._scores_through(lambda maxima: maxima.dual, clusters)

    def influence(self, data: Any = None, *, clusters: bool = False, weights: Any = None) -> np.ndarray:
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
            return self._reweighted(weights)
        if data is None:
            return self._scores_through(_to_influence, clusters)
        rows, size = self._rows(data, query := Query(self.model.density.logpdf)), self._layout.size

        def mapping(maxima: Maxima) -> np.ndarray:
            """From a score in β, with a last column for the mean score that a penalty leaves."""
            standard = np.concatenate([linalg.transpose(maxima.root_beta), -maxima.penalty[1][:, :, None]], axis=2)
            return linalg.transpose(_to_influence(maxima) @ standard)

        matrix = self._gather(mapping, size + 1, size)
        slopes = evaluate(rows.batch, query, self._point, slopes=True)[1]
        return self._out(rows.arranged(slopes @ matrix[:, :-1] + matrix[:, -1:]))

    def _reweighted(self, weights: Any) -> np.ndarray:
        dataset, values = self._batch.dataset, np.asarray(weights)
        shapes = (dataset.total_rows,), (len(self._solution), dataset.total_rows)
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

        size = self._layout.size
        return self._out(self._gather(change, size, work=float(self._batch.lengths.max()) * (size + 3)))

    def leverage(self, *, clusters: bool = False) -> np.ndarray:
        """(n,): the largest share of the information, in any direction, that one row holds; or one cluster.

        For least squares it is the diagonal of the hat matrix. At 1, some parameter rests on that row alone.
        """
        if not self._layout.size:
            raise InputError("A model without free parameters has no leverage.")

        def of_rows(maxima: Maxima) -> tuple[np.ndarray, np.ndarray]:
            return maxima.problem.collect(leverage.counted_leverages, maxima.phi, maxima.covariance_theta)

        def of_clusters(maxima: Maxima) -> tuple[np.ndarray, np.ndarray]:
            require_memory(32.0 * maxima.clusters * self._layout.size**2, "The information of every cluster")
            information = np.nan_to_num(maxima.cluster_information())
            return np.linalg.eigvalsh(information)[..., -1], maxima.scores(by_cluster=True)[1]

        return self._by_unit(of_clusters if clusters else of_rows, clusters=clusters)
