"""`select`: fit every candidate on the same rows, and rank them."""

from collections.abc import Mapping
from typing import Any

from jaxlik.fitting.api import Options
from jaxlik.selection.measures import require_comparable
from jaxlik.selection.problem import SelectionProblem
from jaxlik.selection.result import Selection, ranked


def select(
    candidates: Any,
    data: Any,
    *,
    criterion: Any = "auto",
    by: Any = None,
    over: Mapping[str, Any] | None = None,
    folds: int = 10,
    **options: Any,
) -> Selection:
    """Fit every candidate on the rows that are complete for all of them, and rank them.

    Args:
        candidates: A dict or list of models and candidate sets, or one set such as `subsets(model)`.
        criterion: "auto" is "tic", or "loo" (one-step leave-one-out) where some row or cluster has high leverage. The
            others are "in_sample_tic", "aic", "aicc", "bic" and "cv". A dict from candidates to numbers, or a function
            from a table of them (candidate, k, n, loglik, effective_params) to numbers, is added to −2 loglik.
        by, over: As in `fit_many`; each key has its own ranking.
        folds: For "cv". They are drawn with `seed`.
        options: Those of `fit`.
    """
    problem = SelectionProblem.of(candidates, data, Options.of(options), by, over)
    rule = problem.criterion(criterion, folds)
    fitted = problem.run(rule)
    require_comparable(fitted)
    return ranked(problem, fitted, rule)
