"""The targets, from one very large sample. Its independent folds give their Monte Carlo errors."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxlik.data.dataset import Dataset
from jaxlik.engine.solve.driver import Status
from jaxlik.errors import InputError
from jaxlik.fitting.api import Options
from jaxlik.fitting.batch import Batch
from jaxlik.fitting.evaluate import evaluate
from jaxlik.fitting.layout import Layout
from jaxlik.fitting.results.messages import STATUS_NAMES, message
from jaxlik.fitting.tracing import Query
from jaxlik.selection.batches import CandidateBatch
from jaxlik.selection.candidates.sets import named_sets
from jaxlik.selection.normalisation import require_normalised
from jaxlik.selection.problem import SelectionProblem
from jaxlik.study.passes import Expansion, Losses, rebound
from jaxlik.study.truth import Columns, Truth

FOLDS = 32
_SCORES = 2**22  # how many row scores are held at once


@dataclass(frozen=True, eq=False)
class Limit:
    """What C candidates that share a likelihood tend to. Folds come first: (F, C, ...)."""

    candidates: CandidateBatch
    beta: np.ndarray  # (C, P) the target, on the link scale
    is_active: np.ndarray  # (C, P) the coordinates that a candidate estimates
    is_moving: np.ndarray  # those of them that are not on an edge
    expansion: Expansion  # of the cross-entropy at the target, (C, ...)
    spread: np.ndarray  # (C, P, P): J⁻¹, from a mean score in β to a change in the reported coordinates
    folds: dict[str, np.ndarray]  # each fold's "estimate", "loss", "J", "K" and perhaps "K_c", as they are reported

    @property
    def layout(self) -> Layout:
        return self.candidates.batch.layout

    @property
    def target(self) -> np.ndarray:
        return self.layout.links.reported(self.beta)

    def sandwich(self, meat: str = "K") -> tuple[np.ndarray, np.ndarray]:
        """Each fold's tr(J⁻¹K), and the diagonal of its J⁻¹KJ⁻¹."""
        bread = _inverse(self.folds["J"], self.is_moving)
        ratio = bread @ self.folds[meat]
        return np.einsum("...ii->...", ratio), np.where(self.is_moving, (ratio * bread).sum(axis=-1), np.nan)


def find_limits(
    truth: Truth,
    candidates: Any,
    rng: np.random.Generator,
    rows: int,
    n: int,
    design: Columns | None,
    options: Options,
) -> list[Limit]:
    """Fit the candidates to about `rows` rows: samples of n, at the regressors `design` if those are fixed."""
    for one in named_sets(candidates).values():
        if not one.model.density.rowwise:
            raise InputError(f"A study needs a density of one row, and {one.model.name} has rowwise=False.")
        if one.search is not None:
            raise InputError("A study needs the same candidates in every replicate, so it cannot take a search.")
    samples = truth.draw(rng, FOLDS * max(-(-rows // (FOLDS * n)), 2), n, design)
    problem = SelectionProblem.of(candidates, samples.long(), options)
    fitted = problem.run(problem.criterion("tic", folds=2))
    require_normalised(fitted)
    copies = [samples]
    if truth.regressors is not None:
        copies.append(truth.draw(rng, *samples.shape, samples.regressors))
    datasets = [one.regrouped(FOLDS).dataset(list(fitted.dataset.columns)) for one in copies]
    unit = n if truth.is_dependent else 1
    return [_limit(one, datasets, unit, is_fixed=design is not None) for one in fitted.batches]


def _limit(candidates: CandidateBatch, datasets: list[Dataset], unit: int, *, is_fixed: bool) -> Limit:
    outcome, layout = candidates.solution.outcome, candidates.batch.layout
    for candidate in np.flatnonzero(outcome.status > Status.BOUNDARY).tolist():
        label, status = candidates.labels[candidate], STATUS_NAMES[outcome.status[candidate]]
        raise InputError(
            f"{label!r} has no target: its fit to {outcome.n[candidate]:,.0f} rows of the truth is {status}. "
            + message(candidates.solution, candidate, name_rows=False)
        )
    binding = layout.binding
    binding.on({name: one.labels[:2] for name, one in binding.dataset.columns.items()}, binding.columns)  # or refuses
    beta, is_moving = outcome.beta, outcome.is_active & ~outcome.at_edge
    batches = [rebound(candidates.batch, dataset) for dataset in datasets]
    losses = Losses(batches[0])
    folds = losses.around(beta)
    expansion = Expansion(*(one.mean(axis=0) for one in folds))
    inverse = _inverse(expansion.information, is_moving)

    # Each fold's matrices are taken at its own estimate, so that their spread includes the target's error.
    own = beta + np.einsum("cij,fcj->fci", inverse, folds.score)
    flat = own.reshape(len(batches[0]), layout.size)
    matrices = {"J": losses.around(own).information, **_score_variances(batches, flat, unit)}
    if is_fixed:
        matrices["K"] = matrices["K_c"]
    found = {"loss": folds.loss, "estimate": layout.links.reported(flat).reshape(own.shape)}
    both = is_moving[:, :, None] & is_moving[:, None]
    with np.errstate(all="ignore"):
        for name, matrix in matrices.items():
            matrix = np.where(both, matrix.reshape(FOLDS, *both.shape), 0.0).reshape(len(flat), *both.shape[1:])
            matrix = layout.links.slopes_to_reported(flat, layout.links.slopes_to_reported(flat, matrix).swapaxes(1, 2))
            found[name] = np.where(both, matrix.reshape(FOLDS, *both.shape), 0.0)
    candidates = replace(candidates, batch=replace(candidates.batch, checks_leverage=True), found=None)
    return Limit(
        candidates, beta, outcome.is_active, is_moving, expansion, layout.links.to_reported(beta, inverse), found
    )


def _score_variances(batches: list[Batch], beta: np.ndarray, unit: int) -> dict[str, np.ndarray]:
    """K, per row, from the summed scores of each `unit` rows; and K_c, if a second batch redraws the responses."""
    layout, rows, size = batches[0].layout, int(batches[0].lengths[0]), beta.shape[1]
    found = {name: np.zeros((len(beta), size, size)) for name in ("K", "K_c")[: len(batches)]}
    query, step = Query(layout.model.density.logpdf), max(_SCORES // (rows * max(size, 1)), 1)
    for index in np.array_split(np.arange(len(beta)), -(-len(beta) // step)) if size else ():
        slopes = (evaluate(batch.take(index), query, beta[index], slopes=True)[1] for batch in batches)
        scores, *again = (one.reshape(len(index), -1, unit, size).sum(axis=2) for one in slopes)
        # The scores add up to zero at the fold's own estimate, which costs one unit.
        found["K"][index] = scores.swapaxes(1, 2) @ scores / (rows - unit)
        if again:
            gaps = scores - again[0]
            found["K_c"][index] = gaps.swapaxes(1, 2) @ gaps / (2 * rows)
    return found


def _inverse(matrix: np.ndarray, is_moving: np.ndarray) -> np.ndarray:
    """The inverse on the moving coordinates, and zero elsewhere."""
    both = is_moving[:, :, None] & is_moving[:, None]
    return np.linalg.inv(np.where(both, matrix, np.eye(both.shape[1]))) * both
