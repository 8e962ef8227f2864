"""The tidy tables of a study. Each function yields blocks of rows for one cell, as dicts of columns."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxlik.engine.solve.driver import Status
from jaxlik.fitting.results.messages import STATUS_NAMES
from jaxlik.study.averages import Average, mean, share, variance
from jaxlik.study.population import Limit
from jaxlik.study.replicates import INSIDE, Cell, Record

Block = dict[str, Any]


def _block(where: Any = True, **columns: Any) -> Block:
    """Broadcast the columns together, and keep the rows `where`. An `Average` gives two columns."""
    flat: Block = {}
    for name, one in columns.items():
        flat |= {name: one.value, f"{name}_mcse": one.mcse} if isinstance(one, Average) else {name: one}
    where, *arrays = np.broadcast_arrays(where, *flat.values())
    return {name: array[where] for name, array in zip(flat, arrays)}


def _by_parameter(limit: Limit, **columns: Any) -> Block:
    names = np.array(limit.layout.names, object)
    return _block(limit.is_active, candidate=limit.candidates.labels[:, None], parameter=names, **columns)


def _counts(values: np.ndarray) -> Block:
    return {"used": (~np.isnan(values)).sum(axis=0), "failed": np.isnan(values).sum(axis=0)}


def _target(limit: Limit) -> Average:
    return Average(limit.target, np.where(limit.is_moving, mean(limit.folds["estimate"]).mcse, np.nan))


def _errors(limit: Limit, record: Record) -> np.ndarray:
    """θ̂ − θ*. A target on an edge has no value to compare with."""
    return record.estimate - np.where(limit.is_moving, limit.target, np.nan)


def targets(cell: Cell) -> Iterator[Block]:
    """By candidate and parameter: θ*, or θ*(P; X) in a fixed design."""
    for limit in cell.limits:
        yield _by_parameter(limit, target=_target(limit), at_edge=~limit.is_moving)


def matrices(cell: Cell) -> Iterator[Block]:
    """By candidate, `matrix`, `row` and `column`: the entries of J, K and, with regressors, K_c at the target."""
    for limit in cell.limits:
        names, both = np.array(limit.layout.names, object), limit.is_moving[:, :, None] & limit.is_moving[:, None]
        for name in (name for name in ("J", "K", "K_c") if name in limit.folds):
            labels, value = limit.candidates.labels[:, None, None], mean(limit.folds[name])
            yield _block(both, candidate=labels, matrix=name, row=names[:, None], column=names, value=value)


def estimates(cell: Cell) -> Iterator[Block]:
    """By candidate and parameter: `bias`, `variance`, and the `predicted_variance` J⁻¹KJ⁻¹/n."""
    for limit, record in zip(cell.limits, cell.records):
        yield _by_parameter(
            limit,
            target=_target(limit),
            bias=mean(_errors(limit, record), record.linear),
            variance=variance(record.estimate),
            predicted_variance=mean(limit.sandwich()[1] / cell.n),
            **_counts(record.estimate),
        )


def coverage(cell: Cell) -> Iterator[Block]:
    """By candidate, parameter and `kind`: the `coverage` of `confint`, and the mean `estimated_variance`."""
    for limit, record in zip(cell.limits, cell.records):
        errors = _errors(limit, record)
        for kind, se in record.se.items():
            se = np.where(np.isnan(record.estimate), np.nan, se)
            yield _by_parameter(
                limit,
                kind=kind,
                coverage=share(record.covers[kind], ~np.isnan(errors + se)),
                estimated_variance=mean(se**2),
                variance=variance(record.estimate),
                **_counts(se),
            )


def losses(cell: Cell) -> Iterator[Block]:
    """By candidate and `loss`: the fit's `true` cross-entropy, which is `at_target` plus `excess`.

    The training loss is `gain` below the target's, and `optimism` below the true one. `trace` is tr(J⁻¹K), with
    K_c for the in-sample loss: theory puts the optimism at trace / n.
    """
    for limit, record in zip(cell.limits, cell.records):
        floor = mean(limit.folds["loss"])
        for loss, excess in record.excess.items():
            training = np.where(np.isnan(excess), np.nan, record.training - floor.value)
            yield _block(
                candidate=limit.candidates.labels,
                loss=loss,
                true=floor + mean(excess),
                at_target=floor,
                excess=mean(excess),
                gain=mean(-training, -record.luck),
                optimism=mean(excess - training, -record.luck),
                trace=mean(limit.sandwich("K_c" if loss == INSIDE else "K")[0]),
                **_counts(excess),
            )


def criteria(cell: Cell) -> Iterator[Block]:
    """By candidate, `loss` and `criterion`: the `true` loss, the `estimate` (criterion / 2n) and its `bias`.

    `charge` is what the criterion adds to −loglik: k for AIC.
    """
    ends = np.cumsum([len(limit.beta) for limit in cell.limits])
    for limit, record, end in zip(cell.limits, cell.records, ends):
        floor = mean(limit.folds["loss"])
        for loss, excess in record.excess.items():
            for name, values in cell.ranks.value.items():
                value = np.where(np.isnan(excess), np.nan, values[:, end - len(limit.beta) : end])
                yield _block(
                    candidate=limit.candidates.labels,
                    loss=loss,
                    criterion=name,
                    true=floor + mean(np.where(np.isnan(value), np.nan, excess)),
                    estimate=floor + mean(value - floor.value, record.luck),
                    bias=mean(value - floor.value - excess, record.luck),
                    charge=mean((value - record.training) * cell.n),
                    **_counts(value),
                )


def regret(cell: Cell) -> Iterator[Block]:
    """By criterion: the true loss of the fit that it picks, less that of the replicate's best fit.

    `incomplete` counts the replicates in which it picked among fewer than all the candidates.
    """
    excess = np.hstack([record.excess[cell.loss] for record in cell.records])
    folds = np.hstack([limit.folds["loss"] for limit in cell.limits])
    floors = (folds.sum(axis=0) - folds) / (len(folds) - 1)

    def regrets(floor: np.ndarray, choice: np.ndarray) -> np.ndarray:
        true = floor + excess
        chosen = np.where(choice >= 0, true[np.arange(len(true)), choice], np.nan)
        best = np.fmin.reduce(true, axis=1)
        with np.errstate(invalid="ignore"):
            return np.where(chosen == best, 0.0, chosen - best)

    for name, choice in cell.ranks.choice.items():
        values = regrets(folds.mean(axis=0), choice)
        # The targets' cross-entropies are estimates too: a jackknife over the folds gives their share of the error.
        error = mean(np.array([mean(regrets(floor, choice)).value for floor in floors])).mcse * (len(folds) - 1)
        yield _block(
            criterion=[name],
            loss=cell.loss,
            regret=mean(values) + Average(np.zeros(()), error),
            **_counts(values),
            incomplete=(np.isnan(excess).any(axis=1) & ~np.isnan(values)).sum(),
        )


def choices(cell: Cell) -> Iterator[Block]:
    """By criterion and candidate: the `share` of replicates that it wins."""
    for name, choice in cell.ranks.choice.items():
        is_chosen = choice[:, None] == np.arange(len(cell.labels))
        yield _block(criterion=name, candidate=cell.labels, share=share(is_chosen, choice[:, None] >= 0))


def statuses(cell: Cell) -> Iterator[Block]:
    """By candidate: how many replicates `failed`, had each status, or lack a level of a factor."""
    for limit, record in zip(cell.limits, cell.records):
        counts = {str(name): (record.status == code).sum(axis=0) for code, name in enumerate(STATUS_NAMES)}
        is_failed = np.isnan(record.excess[cell.loss])
        lacking = (is_failed & (record.status <= Status.BOUNDARY)).sum(axis=0)
        yield _block(candidate=limit.candidates.labels, failed=is_failed.sum(axis=0), **counts, lacks_level=lacking)


def draws(cell: Cell) -> Iterator[Block]:
    """By candidate, parameter and replicate: the `estimate`, and `se_sandwich` and so on."""
    for limit, record in zip(cell.limits, cell.records):
        yield _by_parameter(
            limit,
            replicate=np.arange(len(record.status))[:, None, None],
            status=STATUS_NAMES[record.status][..., None],
            estimate=record.estimate,
            **{f"se_{kind}": se for kind, se in record.se.items()},
        )


def draw_losses(cell: Cell) -> Iterator[Block]:
    """By candidate and replicate: the `true` and `training` losses, and each criterion divided by 2n."""
    status = np.hstack([record.status for record in cell.records])
    pairs = zip(cell.limits, cell.records)
    yield _block(
        candidate=cell.labels,
        replicate=np.arange(len(status))[:, None],
        status=STATUS_NAMES[status],
        true=np.hstack([limit.expansion.loss + record.excess[cell.loss] for limit, record in pairs]),
        training=np.hstack([record.training for record in cell.records]),
        **cell.ranks.value,
    )
