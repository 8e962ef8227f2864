"""`study`: fit candidates to many samples of a known truth."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxlik.data.sampling import Sampling
from jaxlik.engine.runtime.backend import DeviceChoice
from jaxlik.engine.runtime.memory import require_memory
from jaxlik.engine.runtime.progress import Progress
from jaxlik.errors import FitWarning, InputError, check_choice, check_probability, check_whole, warn
from jaxlik.fitting.api import Options
from jaxlik.fitting.results.covariances import KINDS
from jaxlik.selection.criteria import CRITERIA
from jaxlik.study.population import Limit, find_limits
from jaxlik.study.replicates import Cell, Plan, run
from jaxlik.study.results import Study
from jaxlik.study.truth import Truth

DESIGNS = ("redrawn", "fixed")


def study(
    truth: Callable[..., Any],
    candidates: Any,
    *,
    sizes: int | Sequence[int],
    replicates: int = 1000,
    seed: int = 0,
    regressors: Callable[..., Any] | None = None,
    designs: str | Sequence[str] = "redrawn",
    kinds: str | Sequence[str] | None = None,
    criteria: str | Sequence[str] | None = None,
    level: float = 0.95,
    population: int | None = None,
    cluster: str | None = None,
    lags: int | None = None,
    init: Mapping[str, Any] | None = None,
    starts: int | None = None,
    device: DeviceChoice = None,
    penalty: Callable[..., Any] | None = None,
) -> Study:
    """Fit `candidates` to many samples from `truth`, and compare what the fits say with what is true.

    Warns once, with a `FitWarning`, if any replicate fails.

    Args:
        truth: `truth(rng, n)` returns a dict of columns with n rows, from a NumPy generator. With `regressors` it is
            `truth(rng, x)`, and returns the responses at the columns `x`.
        candidates: A model, or anything that `select` takes.
        sizes: The numbers of rows in a sample.
        regressors: `regressors(rng, n)` returns a dict of columns. In-sample losses and fixed designs need it.
        designs: "redrawn" regressors, "fixed" ones (one draw for each size), or both.
        kinds: The covariances whose intervals are tried. By default all that apply; "conditional" only if fixed.
        criteria: Names that `select` takes. By default all that apply, but for "cv".
        level: Of the intervals.
        population: The rows from which targets are found. By default 2¹⁹, or 256 samples if that is more.
        cluster, lags: As in `fit`. With either, rows may depend on each other: each sample is one call of `truth`.
        init, starts, device, penalty: As in `fit`.

    >>> import jaxlik as jl
    >>> truth = lambda rng, n: {"y": rng.exponential(size=n)}
    >>> result = jl.study(truth, jl.families.normal("y"), sizes=100, replicates=200)
    >>> result.targets["target"].round(1).tolist()
    [1.0, 1.0]
    """
    if not callable(truth) or not (regressors is None or callable(regressors)):
        raise InputError("truth and regressors are functions, such as lambda rng, n: {'y': rng.normal(size=n)}.")
    for size in (given := np.ravel(np.array(sizes, object))):
        check_whole("A size", size, 1)
    lengths = list(dict.fromkeys(map(int, given)))
    designs = _names("design", designs, DESIGNS)
    if not lengths or not designs:
        raise InputError("A study needs at least one size and one design.")
    if "fixed" in designs and regressors is None:
        raise InputError("A fixed design needs regressors=, a function (rng, n). truth is then a function (rng, x).")
    check_probability("level", level)
    check_whole("replicates", replicates, 2)
    if not (cluster is None or isinstance(cluster, str)):
        raise InputError("In a study, cluster is the name of a column that the truth returns.")
    options = Options(init=init, missing="raise", starts=starts, seed=seed, device=device, penalty=penalty)
    Sampling(cluster=cluster, lags=lags)  # checks them
    rows = max(2**19, 256 * max(lengths)) if population is None else population
    check_whole("population", rows, 1000)
    source = Truth(truth, regressors, is_dependent=cluster is not None or lags is not None)
    kinds = None if kinds is None else _names("covariance", kinds, KINDS)
    criteria = None if criteria is None else _names("criterion", criteria, CRITERIA)
    plan = Plan(source, int(replicates), kinds, criteria, level, cluster, lags)

    cells: list[Cell] = []
    shared: list[Limit] | None = None
    with Progress(plan.replicates * len(lengths) * len(designs), "Simulating") as progress:
        for design in designs:
            for n in lengths:
                # Each cell has its own streams, so that its samples do not depend on which others are run.
                first, second, third = np.random.default_rng([seed, DESIGNS.index(design), n]).spawn(3)
                fixed = source.design(first, 1, n) if design == "fixed" else None
                if fixed is not None or source.is_dependent:
                    limits = find_limits(source, candidates, second, rows, n, fixed, options)
                else:
                    rng = np.random.default_rng([seed, len(DESIGNS)])
                    limits = shared = shared or find_limits(source, candidates, rng, rows, 1, None, options)
                numbers = sum(one.beta.size * (2 + len(KINDS)) + 16 * len(one.beta) for one in limits)
                require_memory(16.0 * plan.replicates * numbers, f"The results of {plan.replicates:,} replicates")
                cells.append(run(plan, limits, third, n, fixed, progress))
    result = Study(cells, plan.replicates, level, seed)
    if not result.ok:
        warn(result.verdict, FitWarning)
    return result


def _names(what: str, given: str | Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys([given] if isinstance(given, str) else given))
    for name in names:
        check_choice(what, name, known)
    return names
