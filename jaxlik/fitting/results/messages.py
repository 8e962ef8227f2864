"""What went wrong with a fit, and the next thing to try."""

from collections import Counter

import numpy as np

from jaxlik.engine.solve.driver import Status
from jaxlik.errors import listing
from jaxlik.fitting.evaluate import evaluate
from jaxlik.fitting.solve import Solution
from jaxlik.fitting.tracing import Query

STATUS_NAMES = np.array([status.name.lower() for status in Status])


def message(solution: Solution, member: int, *, name_rows: bool) -> str:
    """With `name_rows`, an invalid start is evaluated again to find the rows at fault."""
    outcome, layout = solution.outcome, solution.batch.layout
    status, blame, names = outcome.status[member], outcome.blame[member], np.array(layout.names, dtype=object)
    blamed = listing(names[blame != 0], 8) or "the parameters"
    if status == Status.CONVERGED:
        return "Converged to a verified maximum." + _notes(solution, member)
    if outcome.limits[member]:
        lost = listing((_course(solution, member, j) for j in np.flatnonzero(outcome.is_lost[member]).tolist()), 8)
        cause = "The maximum is on the edge of the domain in some rows"
        if status == Status.DIVERGED:
            cause = "There is no finite maximum, as with separation or a level that has only zeros"
        return (
            f"{cause}: {lost}. The other estimates and errors are those of that limit. For what has run off, use "
            "likelihood-ratio tests and profile intervals." + _notes(solution, member)
        )
    if status == Status.BOUNDARY:
        edges = [_course(solution, member, j) for j in np.flatnonzero(outcome.at_edge[member]).tolist()]
        return (
            f"The maximum is on the edge of the domain: {listing(edges)}. The other estimates and errors hold it "
            "there. The simpler model that this limit equals fits as well; use that." + _notes(solution, member)
        )
    if status == Status.DIVERGED:
        courses = listing((_course(solution, member, j) for j in np.flatnonzero(blame).tolist()), 8)
        if np.isnan(outcome.loglik[member]):
            return (
                f"The likelihood grows without bound as {courses}. The model can fit some rows exactly, as with "
                "constant data or too few rows. Fix that parameter, simplify the model, or add a penalty."
            )
        return (
            f"There is no finite maximum: the likelihood keeps rising as {courses}. The usual cause is separation: a "
            "term predicts some responses perfectly, such as a level with only zeros. Drop the term, merge levels, or "
            "add a penalty."
        )
    if status == Status.SINGULAR:
        with solution.batch.backend.computing():
            unused = [name for name in layout.slices if name in layout.traced.unused]
        if unused:
            return f"{layout.model.name} never uses {listing(unused)}. Remove the declaration, or use the parameter."
        if outcome.is_aliased[member].any():
            aliased, rows = listing(names[outcome.is_aliased[member]]), outcome.n[member]
            if rows < outcome.is_active[member].sum():
                return f"{rows:g} rows cannot identify {outcome.is_active[member].sum()} parameters. Use fewer terms."
            if (blame != 0).sum() == outcome.is_aliased[member].sum():
                return f"The column of {aliased} is all zeros, so it is not identified. Drop that term or level."
            return f"The columns of {blamed} are collinear, so they are not identified. Drop {aliased}."
        return (
            f"The likelihood is flat along {blamed}, which the data do not identify. Fix one with jl.fixed, or drop it."
        )
    if status == Status.STALLED:
        return (
            f"The solver stopped short of a verified maximum, with the likelihood still sloping in {blamed}. It may "
            "have a kink, an edge of its support, or a value that rounds to 0 or 1 there. Try init= or starts=, or "
            "write the density smoothly and on the link scale."
        )
    fault = solution.faults.get(int(solution.batch.source[member]))
    return fault or _invalid_start(solution, member, name_rows)


def _course(solution: Solution, member: int, coordinate: int) -> str:
    layout, outcome = solution.batch.layout, solution.outcome
    name = next(name for name, where in layout.slices.items() if where.start <= coordinate < where.stop)
    parameter = layout.model.parameters[name]
    is_rising = (outcome.blame[member, coordinate] or outcome.beta[member, coordinate]) > 0
    end, endless = ("high", np.inf) if is_rising else ("low", -np.inf)
    limit = getattr(parameter.link, end, np.nan) if parameter.formula is None else endless
    target = "its limit" if np.isnan(limit) else f"{limit:g}".replace("inf", "infinity")
    return f"{layout.names[coordinate]} runs to {target}"


def _notes(solution: Solution, member: int) -> str:
    batch, outcome, notes = solution.batch, solution.outcome, ""
    if batch.effort.starts > 1:
        count, starts = outcome.maxima[member], batch.effort.starts
        notes += f" {starts} starts met {count} distinct maxim{'a; this is the highest' if count > 1 else 'um'}."
    if outcome.trace_error[member] > 0:
        notes += f" effective_params is a Monte Carlo estimate, with standard error {outcome.trace_error[member]:.2g}."
    if batch.keep is None and not outcome.is_active[member].all():
        absent = np.array(batch.layout.names, dtype=object)[~outcome.is_active[member]]
        notes += f" No estimate for {listing(absent)}: these rows lack that level, or it stands in for the baseline."
    return notes


def _invalid_start(solution: Solution, member: int, name_rows: bool) -> str:
    advice = "Check the data against the density's support, or give init=."
    if not name_rows or solution.batch.layout.binding.sample is not None:
        return f"No start has a finite likelihood and gradient. {advice}"
    one = solution.take(np.array([member]))
    batch, dataset = one.batch, one.batch.dataset
    beta, logpdf = np.nan_to_num(one.outcome.beta), Query(batch.layout.model.density.logpdf)
    values, slopes = (array[0] for array in evaluate(batch, logpdf, beta, slopes=True))
    part = dataset.part(batch.source)
    position, is_counted = dataset.position(part.rows), True if part.count is None else part.count[0] > 0
    if (is_wrong := ~np.isfinite(values) & is_counted).any():
        rows = f"{is_wrong.sum():,} of {len(values):,} rows ({listing(position[is_wrong])}, counting from 0)"
        return f"No start has a finite likelihood: the log-density is not finite in {rows}. {advice}"
    is_wrong = ~np.isfinite(slopes) & np.reshape(is_counted, (-1, 1))
    names = listing(np.array(batch.layout.names, dtype=object)[is_wrong.any(axis=0)])
    where = f" in {names} for rows {listing(position[is_wrong.any(axis=1)])} (counting from 0)" if names else ""
    return (
        f"At every start the log-density is finite but its gradient or curvature is not{where}. The usual cause is a "
        "log, root or power at 0, perhaps in the branch of a jnp.where that is not taken: guard its input too, as in "
        "jnp.log(jnp.where(y > 0, y, 1)). Or give init=."
    )


def batch_message(solution: Solution, keys: np.ndarray) -> str:
    """Counts of the members that did not converge or are on a boundary, and the first one's message."""
    troubled = np.flatnonzero(solution.outcome.status)
    troubled = troubled[np.argsort(solution.outcome.status[troubled] == Status.BOUNDARY, kind="stable")]
    counts = Counter(STATUS_NAMES[np.sort(solution.outcome.status[troubled])].tolist())
    key = keys[troubled[:1]].tolist()[0]
    edges, parts = counts.pop("boundary", 0), []
    if counts:
        kinds = ", ".join(f"{count:,} {name}" for name, count in counts.items())
        parts.append(f"{counts.total():,} of {len(solution):,} fits did not converge: {kinds}.")
    if edges:
        parts.append(f"{edges:,} of {len(solution):,} fits have their maximum on a boundary.")
    return (
        f"{' '.join(parts)} See .status and .message. "
        f"The first is {key!r}: {message(solution, troubled[0], name_rows=False)}"
    )
