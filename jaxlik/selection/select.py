"""`select`: fit every candidate on the same rows, and rank them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxlik.data.binding import prepare
from jaxlik.errors import FitWarning, InputError, did_you_mean, warn
from jaxlik.fitting.api import Options
from jaxlik.fitting.progress import Progress
from jaxlik.fitting.solve import solve
from jaxlik.model.model import Model
from jaxlik.selection.candidates import named_sets
from jaxlik.selection.comparable import check_comparable
from jaxlik.selection.ranking import Selection

CRITERIA = ("auto", "tic", "loo", "aic", "bic")
_KEPT_CELLS = 2**20  # members × rows, over all candidates, up to which tiles are kept for later questions


def select(
    candidates: Any,
    data: Any,
    *,
    criterion: str = "auto",
    by: Any = None,
    over: Mapping[str, Any] | None = None,
    **options: Any,
) -> Selection:
    """Fit every candidate on the rows that are complete for all of them, and rank them.

    Args:
        candidates: A dict or list of models and candidate sets, or one set such as `subsets(model)`.
        criterion: "auto" is TIC, or one-step leave-one-out ("loo") where some row or cluster has high leverage.
        by, over: As in `fit_many`; each key has its own ranking.
        options: Those of `fit`.
    """
    settings, sets = Options.of(options), named_sets(candidates)
    if criterion not in CRITERIA:
        raise InputError(f"There is no criterion {criterion!r}. {did_you_mean(criterion, CRITERIA)}")
    if criterion in ("aic", "bic") and settings.weights is not None:
        raise InputError(f"With sampling weights {criterion.upper()} is not valid. Use TIC.")
    models, dataset = prepare([one.model for one in sets.values()], data, settings.sampling(by, over))
    for name in settings.init or ():
        if not any(_has(model, name) for model in models):
            raise InputError(f"init names {name!r}, which is not a parameter of any candidate.")

    lineups, bindings = [], {}
    for (name, one), model in zip(sets.items(), models):
        init = {key: value for key, value in (settings.init or {}).items() if _has(model, key)}
        for lineup in one.lineups(model, dataset, replace(settings, init=init)):
            labels = lineup.labels if not name else [f"{name}: {x}" if x else name for x in lineup.labels]
            batch = replace(lineup.batch, checks_leverage=criterion == "auto")
            lineups.append(replace(lineup, labels=lineup.labels.copy(), batch=batch))
            lineups[-1].labels[:] = labels
            bindings[name] = batch.layout.binding
    check_comparable(bindings)

    is_small = sum(lineup.batch.lengths.sum() for lineup in lineups) <= _KEPT_CELLS
    with Progress(sum(len(lineup.batch) for lineup in lineups)) as progress:
        solutions = [solve(lineup.batch, progress, keep=is_small or len(lineups) == 1) for lineup in lineups]
    selection = Selection(lineups, solutions, criterion)
    if doubts := selection.doubts():
        warn(doubts, FitWarning)
    return selection


def _has(model: Model, name: str) -> bool:
    return name.partition(".")[0].partition("[")[0] in model.parameters
