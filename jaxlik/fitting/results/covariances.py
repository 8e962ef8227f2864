"""Each kind of covariance as a meat in standard coordinates, and the fits to which it applies."""

from collections.abc import Callable, Mapping

import numpy as np

from jaxlik.data.binding import Binding
from jaxlik.data.tables import as_factor
from jaxlik.engine import entrywise, linalg
from jaxlik.engine.runtime.memory import require_memory
from jaxlik.errors import InputError, check_choice
from jaxlik.fitting import robust
from jaxlik.fitting.batch import Batch
from jaxlik.fitting.deletion import deletions
from jaxlik.fitting.maxima import Maxima
from jaxlik.fitting.solve import solve
from jaxlik.inference import leverage
from jaxlik.inference.matching import Matching, match

KINDS = ("robust", "sandwich", "model", "opg", "cluster", "hac", "conditional", "jackknife")
Meat = Callable[[Maxima], np.ndarray]  # (m or 1, P, P): the covariance of z
Degrees = Callable[[Maxima, np.ndarray], np.ndarray]  # as `robust.degrees`
_ELSEWHERE = {"hc0": "sandwich", "cr0": "cluster", "cr1": "cluster", "hc3": "jackknife", "cr3": "jackknife"}
_ELSEWHERE |= dict.fromkeys(("hc1", "hc2", "cr2"), "robust")
Regressors = Mapping[str, bool]  # columns of the data, and whether each is a factor


def plain_kind(batch: Batch) -> str:
    """The sandwich that suits the data, without corrections."""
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
    kind = "robust" if kind is None else kind
    if isinstance(kind, str) and kind.lower() in _ELSEWHERE:
        raise InputError(f"There is no covariance {kind!r}. The nearest is {_ELSEWHERE[kind.lower()]!r}.")
    check_choice("covariance", kind, KINDS)
    if reason := why_not(batch, kind):
        raise InputError(f"With {reason} the {kind!r} covariance is not valid. Use the default.")
    if kind in ("cluster", "hac") and kind != plain_kind(batch):
        raise InputError(f"The {kind!r} covariance needs a fit with {'lags' if kind == 'hac' else 'cluster'}=.")
    return kind


def meat_of(batch: Batch, kind: str | None) -> Meat:
    kind = checked_kind(batch, kind)
    if kind == "conditional":
        return Conditional(regressors_of(batch.layout.binding))
    meats = {"model": model_meat, "opg": _opg, "jackknife": _jackknife, "sandwich": lambda one: one.row_meat}
    meats["robust"] = lambda maxima: maxima.by_pieces(robust.work(maxima), robust.meat)
    return meats.get(kind, lambda one: one.default_meat[0])


def degrees(clusters: np.ndarray, kind: str) -> np.ndarray:
    """G − 1 where a plain covariance is made from G clusters, and otherwise infinity. `clusters` is NaN without any."""
    return np.where(np.isnan(clusters) | (kind not in ("robust", "cluster", "jackknife")), np.inf, clusters - 1)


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


def _jackknife(maxima: Maxima) -> np.ndarray:
    return maxima.by_pieces((maxima.clusters * maxima.size + maxima.longest) * (maxima.size + 6), _jackknife_of_piece)


def _jackknife_of_piece(maxima: Maxima) -> np.ndarray:
    """From one Newton step for each unit, or from a refit where its leverage is high."""
    problem, arguments = maxima.problem, (maxima.phi, maxima.covariance_theta)
    if maxima.clusters:
        units, scores, count = maxima.cluster_units()
        steps, count = entrywise.stacked(units.deletion_step()).reshape(scores.shape), 1.0 * (count > 0)
        total, shares = linalg.transpose(steps) @ steps, entrywise.largest(units.shares).reshape(count.shape)
    else:
        totals = problem.total(leverage.jackknife_totals, *arguments).reshape(maxima.root.shape)
        total = linalg.congruence(linalg.transpose(maxima.root_theta), totals)
        if problem.rows.is_streamed or not (problem.total(leverage.row_totals, *arguments)[:, 0] > 0).any():
            return total * (1 - 1 / maxima.sizes)[:, None, None]
        shares, count = problem.collect(leverage.counted_leverages, *arguments)
        steps = problem.collect(leverage.deletion_scores, *arguments) @ maxima.root_theta
    found = deletions(maxima, shares, count, solve)
    owner, unit, phi = (one[found.is_interior] for one in found[:3])
    to_standard = linalg.transpose(maxima.root) @ maxima.maximum.information
    exact, step = linalg.apply(to_standard[owner], phi - maxima.phi[owner]), steps[owner, unit]
    np.add.at(total, owner, (linalg.outer(exact, exact) - linalg.outer(step, step)) * count[owner, unit, None, None])
    return total * (1 - 1 / count.sum(axis=1))[:, None, None]


def unseen_share(maxima: Maxima) -> np.ndarray:
    """(m, P): the share of each estimate's model-based variance that lies in directions that no score sees."""
    return variances(maxima.spread, robust.unseen(maxima)) / variances(maxima.spread, model_meat(maxima))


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
