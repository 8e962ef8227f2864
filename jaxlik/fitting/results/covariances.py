"""Each kind of covariance as a meat in standard coordinates, and the fits to which it applies."""

from collections.abc import Callable, Mapping

import numpy as np

from jaxlik.data.binding import Binding
from jaxlik.data.tables import as_factor
from jaxlik.engine import entrywise, linalg
from jaxlik.engine.runtime.memory import require_memory
from jaxlik.errors import InputError, check_choice
from jaxlik.fitting.batch import Batch
from jaxlik.fitting.maxima import Maxima
from jaxlik.inference import leverage
from jaxlik.inference.matching import Matching, match

KINDS = ("sandwich", "model", "opg", "cluster", "hac", "conditional", "jackknife")
Meat = Callable[[Maxima], np.ndarray]  # (m or 1, P, P): the covariance of z
Regressors = Mapping[str, bool]  # columns of the data, and whether each is a factor


def default_kind(batch: Batch) -> str:
    dataset = batch.dataset
    return "cluster" if dataset.cluster is not None else "sandwich" if dataset.lags is None else "hac"


def why_model_fails(batch: Batch) -> str:
    """What makes the likelihood's own curvature and ratios meaningless, if anything."""
    return "sampling weights" if batch.dataset.weights is not None else "a penalty" * (batch.penalty is not None)


def need_likelihood(batch: Batch, what: str) -> None:
    if reason := why_model_fails(batch):
        raise InputError(f"With {reason}, {what} is not valid. Wald intervals and tests are.")


def why_rows_are_tied(batch: Batch) -> str:
    """What keeps rows from being left out, matched or resampled, if anything."""
    return "lags" if batch.dataset.lags is not None else "rowwise=False" * (not batch.layout.model.density.rowwise)


def why_not(batch: Batch, kind: str) -> str:
    """What a fit has that rules out this kind of covariance, if anything."""
    if kind in ("model", "opg"):
        return why_model_fails(batch)
    if kind == "conditional":
        return why_rows_are_tied(batch) or "clusters" * (batch.dataset.cluster is not None)
    return (why_rows_are_tied(batch) or "a penalty" * (batch.penalty is not None)) * (kind == "jackknife")


def checked_kind(batch: Batch, kind: str | None) -> str:
    """The kind, once it is known to apply."""
    kind = default_kind(batch) if kind is None else kind
    check_choice("covariance", kind, KINDS)
    if reason := why_not(batch, kind):
        raise InputError(f"With {reason} the {kind!r} covariance is not valid. Use the default.")
    if kind in ("cluster", "hac") and kind != default_kind(batch):
        raise InputError(f"The {kind!r} covariance needs a fit with {'lags' if kind == 'hac' else 'cluster'}=.")
    return kind


def meat_of(batch: Batch, kind: str | None) -> Meat:
    kind = checked_kind(batch, kind)
    if kind == "conditional":
        return Conditional(regressors_of(batch.layout.binding))
    meats = {"model": model_meat, "opg": _opg, "jackknife": _jackknife, "sandwich": lambda one: one.row_meat}
    return meats.get(kind, lambda one: one.default_meat[0])


def degrees(clusters: np.ndarray, kind: str | None) -> np.ndarray:
    """G − 1 where a covariance is made from G clusters, and otherwise infinity. `clusters` is NaN without any."""
    return np.where(np.isnan(clusters) | (kind not in (None, "cluster", "jackknife")), np.inf, clusters - 1)


def variances(slopes: np.ndarray, meat: np.ndarray) -> np.ndarray:
    """(m, r): of values whose derivatives in z are `slopes`, (m, r, P)."""
    return np.maximum((linalg.product(slopes, meat) * slopes).sum(axis=2), 0.0)


def ratios(maxima: Maxima, meat: np.ndarray) -> np.ndarray:
    """(m, P): a meat's eigenvalues, largest first, and then NaN for each coordinate that is not moving."""
    values = np.maximum(np.linalg.eigvalsh(np.nan_to_num(meat))[:, ::-1], 0.0)
    return np.where(np.arange(values.shape[1]) < maxima.is_moving.sum(axis=1, keepdims=True), values, np.nan)


def model_meat(maxima: Maxima) -> np.ndarray:
    return np.eye(maxima.phi.shape[1])[None]


def _opg(maxima: Maxima) -> np.ndarray:
    root = linalg.inverse_root(maxima.row_meat + model_meat(maxima) * ~maxima.is_moving[:, None])
    return linalg.product(root, linalg.transpose(root))


def _over_rows(maxima: Maxima, kernel: Callable) -> np.ndarray:
    totals = maxima.problem.total(kernel, maxima.phi, maxima.covariance_theta).reshape(maxima.root.shape)
    return linalg.congruence(linalg.transpose(maxima.root_theta), totals)


def _over_clusters(maxima: Maxima, vectors: Callable[[Maxima, np.ndarray], np.ndarray]) -> np.ndarray:
    """Σ v vᵀ over some vectors of each cluster, given the flat (m G, P, P) informations."""
    size = maxima.phi.shape[1]
    totals = np.empty((len(maxima), size, size))
    require_memory(32.0 * maxima.clusters * size**2, "The information of every cluster")
    for index, piece in maxima.pieces(maxima.clusters * size**2):
        found = vectors(piece, piece.cluster_information().reshape(-1, size, size)).reshape(len(index), -1, size)
        totals[index] = linalg.transpose(found) @ found
    return totals


def _jackknife(maxima: Maxima) -> np.ndarray:
    if maxima.batch.dataset.cluster is None:
        return _over_rows(maxima, leverage.jackknife_totals) * (1 - 1 / maxima.sizes)[:, None, None]

    def steps(piece: Maxima, information: np.ndarray) -> np.ndarray:
        scores, count = piece.scores(by_cluster=True)
        scores = scores * np.sqrt(1 - 1 / (count > 0).sum(axis=1))[:, None, None]
        return entrywise.stacked(leverage.Units.of(information, scores.reshape(len(information), -1)).deletion_step())

    return _over_clusters(maxima, steps)


def sole_support(maxima: Maxima) -> np.ndarray:
    """(m, P): the share of each estimate's model-based variance that rests on a single row or cluster."""
    if maxima.batch.dataset.cluster is None:
        part = _over_rows(maxima, leverage.sole_totals)
    else:
        directions = lambda _, information: entrywise.stacked(leverage.Units.of(information).sole_directions())
        part = _over_clusters(maxima, lambda *clusters: linalg.transpose(directions(*clusters)))
    return variances(maxima.spread, part) / variances(maxima.spread, model_meat(maxima))


def regressors_of(*bindings: Binding) -> Regressors:
    """The columns that any of these models is conditional on. Censoring is part of the response."""
    found: dict[str, bool] = {}
    for binding in bindings:
        outcomes = (binding.model.response, *binding.model.density.censoring)
        for encoder in [*(x for name, x in binding.columns.items() if name not in outcomes), *binding.offsets.values()]:
            found |= {name: found.get(name, False) for name in encoder.variables}
        for design in binding.designs.values():
            for name in design.variables:
                is_coded = any(x == name or x.startswith((f"C({name})", f"C({name},")) for x in design.levels)
                found[name] = found.get(name, False) or is_coded
    return found


def dense_rows(batch: Batch) -> np.ndarray:
    """(m or 1, n): the rows of the data set that each member reads, padded at the end with its last."""
    dataset, longest = batch.dataset, int(batch.lengths.max())
    if not batch.is_ragged:
        return dataset.starts[batch.source[:1], None] + np.arange(longest)
    return dataset.starts[batch.source, None] + np.minimum(np.arange(longest), batch.lengths[:, None] - 1)


class Conditional:
    """The meat with the regressors held fixed. Members that share their regressors share one matching."""

    def __init__(self, regressors: Regressors) -> None:
        self._regressors = regressors
        self._last: tuple[np.ndarray, np.ndarray, Matching] | None = None

    def __call__(self, maxima: Maxima) -> np.ndarray:
        size = maxima.phi.shape[1]
        if not self._regressors or not size:
            return maxima.row_meat
        result = np.empty((len(maxima), size, size))
        is_shared = not maxima.batch.is_ragged and not maxima.batch.dataset.over
        copies = 1 if is_shared else 4  # a matching of its own takes a member several times the room
        for index, piece in maxima.pieces(copies * maxima.longest * (size + len(self._regressors) + 2)):
            scores, count = piece.scores()
            result[index] = self._matching(self._values(piece.batch), count).meat(scores)
        return np.where(maxima.sizes[:, None, None] > 1, result, np.nan)

    def _values(self, batch: Batch) -> np.ndarray:
        """(m or 1, n, d), with a column for each level of a factor but the first."""
        dataset, rows, parts = batch.dataset, dense_rows(batch), []
        over = dataset.part(batch.source).over if dataset.over.keys() & self._regressors.keys() else {}
        for name, is_factor in self._regressors.items():
            if name in over:
                values = over[name]
            elif is_factor or dataset.columns[name].levels is not None:
                codes = as_factor(dataset.columns[name]).values
                require_memory(48.0 * rows.size * codes.max(), f"Matching on the levels of {name!r}")
                values = codes[rows][..., None] == np.arange(1, max(codes.max(), 1) + 1)
            else:
                values = dataset.columns[name].values[rows]
            parts.append(values.reshape(*values.shape[:2], -1))
        sources = max(map(len, parts))
        return np.concatenate([np.broadcast_to(x, (sources, *x.shape[1:])) for x in parts], axis=2, dtype=float)

    def _matching(self, values: np.ndarray, count: np.ndarray) -> Matching:
        if len(values) > 1 or not (count == count[0]).all():
            return match(np.broadcast_to(values, (len(count), *values.shape[1:])), count)
        if self._last is None or not all(map(np.array_equal, self._last[:2], (values, count[:1]))):
            self._last = values, count[:1], match(values, count[:1])
        return self._last[2]
