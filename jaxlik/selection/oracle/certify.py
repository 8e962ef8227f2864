"""Fit on some rows, and choose on the rest with a penalty that is a simultaneous allowance."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from jaxlik.data.binding import Binding
from jaxlik.data.dataset import Dataset
from jaxlik.errors import InputError, check_probability, check_whole
from jaxlik.fitting.api import Options
from jaxlik.fitting.results.fits import Fit
from jaxlik.inference import allowances
from jaxlik.model.model import Model
from jaxlik.selection.batches import CandidateFits
from jaxlik.selection.criteria import by_candidate
from jaxlik.selection.lazy import OnDemand
from jaxlik.selection.losses import losses_of
from jaxlik.selection.measures import require_comparable
from jaxlik.selection.oracle.certificate import Certificate, Mixing
from jaxlik.selection.oracle.choice import check_method, checked_prior
from jaxlik.selection.problem import SelectionProblem
from jaxlik.selection.ranking import Ranking
from jaxlik.selection.resampling import Piece, Resample, need_rows, partition

_USUAL_MIX = 0.02
_FEWEST_UNITS = 30  # for the bootstrap
_DOMINANT = 0.8  # one unit's share of a variance that casts doubt on its being finite


def certify(
    candidates: Any,
    data: Any,
    *,
    alpha: float = 0.05,
    method: str = "bootstrap",
    holdout: float = 0.5,
    prior: Any = None,
    surcharge: Any = None,
    mix: float | None = None,
    outcomes: int | None = None,
    width: float | None = None,
    criterion: Any = "auto",
    draws: int = 2000,
    **options: Any,
) -> Certificate:
    """Choose a density, and bound how much further from the truth it is than each rival, with probability 1 − alpha.

    Where a condition of the bound fails, the certificate has none, and says which.

    Args:
        method: "bootstrap" is asymptotic. "bernstein" and "hoeffding" are exact, and need a bounded loss: a response
            with finitely many values, or `width`.
        holdout: The share of the rows, or of the clusters, that is kept for choosing. It is drawn with `seed`.
        prior: Weights that are fixed in advance; more weight earns a smaller allowance. "size" favours small models.
            A dict by candidate or a function of their table, as for `criterion` in `select`, is scaled to sum to 1.
        surcharge: Nats a row to add to each candidate's penalty, given in the same two ways.
        mix: The share of the uniform to mix into each density of a finite response; 0.02 for the exact methods.
        outcomes: Declares that a count is known in advance to lie in 0, …, outcomes − 1.
        width: The width of a range that is known in advance to hold each candidate's loss.
        criterion: On the fitting rows, it steers any search and picks the reference that losses are measured from.
        options: Those of `fit`.
    """
    check_method(method, alpha, draws)
    check_probability("holdout", holdout)
    if width is not None and not (isinstance(width, Real) and 0 < width < np.inf and method != "bootstrap"):
        raise InputError("width must be a finite number above 0, and goes with method='bernstein' or 'hoeffding'.")
    if isinstance(prior, str) and prior != "size":
        raise InputError(f"prior is 'size', a dict by candidate or a function of their table, not {prior!r}.")
    problem = SelectionProblem.of(candidates, data, Options.of(options))
    need_rows([plan.base for plan in problem.plans], "certify")
    dataset, bindings = problem.dataset, [plan.base.layout.binding for plan in problem.plans]
    mixing = _mixing(bindings, mix, outcomes, is_needed=method != "bootstrap" and width is None)
    bootstrap = allowances.Bootstrap(alpha, draws, problem.seed) if method == "bootstrap" else None
    shares = np.array([holdout, 1 - holdout])
    fitting, held = next(partition(Piece.whole(dataset, 0), shares, dataset.lags, problem.seed))
    if min(fitting.units, held.units) < 2:
        raise InputError(f"holdout={holdout:g} leaves fewer than 2 rows or clusters on one side.")
    training, test = (Resample.of(dataset, [piece], has_keys=False) for piece in (fitting, held))
    problem = problem.on(training)
    rule = problem.criterion(criterion, 10)
    ranking = Ranking.of(problem.run(rule), rule)
    fitted, entries = ranking.fitted, ranking.ranked
    require_comparable(fitted)

    weights = _prior(prior, fitted, entries)
    extra = np.zeros(len(entries)) if surcharge is None else by_candidate(surcharge, fitted, entries, "surcharge")
    if not (extra >= 0).all():
        raise InputError("A surcharge must be 0 or above, since a penalty below the allowance gives no oracle bound.")
    held_out = {binding.model: test.bound(binding) for binding in bindings}
    tally = _Tally.of(fitted, entries, held_out, mixing, method != "hoeffding", bootstrap, alpha * weights)
    span = width if mixing is None else mixing.width
    allowance, reason = np.full(len(entries), np.nan), _obstacle(dataset, held, tally, method, span)
    if not reason:
        allowance = tally.allowance(method, span, held.size, bootstrap, alpha * weights)
        reason = _unstable(ranking, tally, allowance, held) if bootstrap else ""
    allowance = np.where(np.isfinite(tally.loss) & (not reason), allowance, np.nan)
    table = _table(ranking, tally.loss, weights, allowance, allowance + extra)

    caveat, labels = _caveat(method, bindings), fitted.labels[fitted.candidate[ranking.order]].tolist()
    return Certificate(
        selected=table.candidate.iloc[0] if len(entries) else None,
        fits=OnDemand(labels, partial(_fit, ranking, training, dataset)),
        bound=np.nan if reason else float(table.within.max()),
        guarantee=None if reason else "asymptotic" if caveat else "exact",
        reason=reason or caveat,
        table=table,
        alpha=alpha,
        method=method,
        n_fit=fitting.size,
        n_held_out=held.size,
        mixing=mixing,
        unfitted=tuple(labels[len(entries) :]),
    )


def _fit(ranking: Ranking, training: Resample, dataset: Dataset, place: int) -> Fit:
    # Its knots and levels must be those that the coefficients were fitted with.
    bind = lambda model: training.bound(Binding.of(model, dataset))
    return Fit(ranking.fitted.own(ranking.order[place : place + 1], bind))


@dataclass(frozen=True)
class _Tally:
    """A few numbers for each candidate, gathered a block at a time, so no candidates × rows array is held."""

    loss: np.ndarray  # the mean
    spread: np.ndarray  # from the least loss to the greatest
    squares: np.ndarray  # the variance of the summed loss, less the reference's if there is one
    dominance: np.ndarray  # the largest share of that in one row or cluster

    @classmethod
    def of(
        cls,
        fitted: CandidateFits,
        entries: np.ndarray,
        test: Mapping[Model, Binding],
        mixing: Mixing | None,
        has_reference: bool,
        bootstrap: allowances.Bootstrap | None,
        share: np.ndarray,
    ) -> "_Tally":
        """The reference is the first entry. The fitting rows alone chose it, so it too is fixed."""

        def scored(some: np.ndarray) -> Any:
            for candidates, where, members in fitted.split(some):
                layout = candidates.batch.layout
                batch = replace(candidates.batch.take(members), layout=replace(layout, binding=test[layout.model]))
                for index, losses in losses_of(batch, candidates.solution.outcome.beta[members]):
                    values = losses.values if mixing is None else -mixing.logpdf(-losses.values)
                    yield where[index], losses._replace(values=values)

        tally, reference = cls(*np.zeros((4, len(entries)))), 0.0
        with np.errstate(all="ignore"):
            for _, losses in scored(entries[: int(has_reference)]):
                reference = losses.values
            for where, losses in scored(entries):
                tally.loss[where], tally.spread[where] = losses.total / losses.mass.sum(), np.ptp(losses.values, axis=1)
                parts = losses._replace(values=losses.values - reference).deviations(None)
                parts[~np.isfinite(tally.loss[where])] = 0
                squares, copies = parts * parts, losses.count if losses.cluster is None else 1.0
                tally.squares[where] = squares.sum(axis=1)
                tally.dominance[where] = (squares / copies).max(axis=1) / tally.squares[where]
                if bootstrap is not None:
                    bootstrap.add(parts, share[where], losses.count[0] if losses.cluster is None else None)
        return tally

    def allowance(self, method: str, width: Any, n: int, bootstrap: Any, share: np.ndarray) -> np.ndarray:
        if method == "hoeffding":
            return allowances.hoeffding(width, n, share)
        if method == "bootstrap":
            found = bootstrap.multiple(share) * np.sqrt(self.squares / (n * (n - 1)))
        else:
            found = allowances.bernstein(self.squares / (n - 1), 2 * width, n, share)
        return np.where(np.arange(len(found)) > 0, found, 0.0)


def _mixing(bindings: list[Binding], mix: float | None, outcomes: int | None, *, is_needed: bool) -> Mixing | None:
    if mix is not None:
        check_probability("mix", mix)
    supports = [one.model.density.domain for one in bindings]
    binding = bindings[0]
    response = binding.columns[binding.model.response]
    is_countable = all(one is None or one.kind == "discrete" for one in supports)
    is_countable &= not binding.model.density.censoring and binding.row_types[binding.model.response][0] == ()
    if outcomes is not None:
        check_whole("outcomes", outcomes, 2)
        values = binding.values(response)
        if not is_countable or not ((values >= 0) & (values < outcomes) & (values % 1 == 0)).all():
            raise InputError(
                f"outcomes={outcomes} needs a mass function of uncensored counts from 0 to {outcomes - 1}."
            )
    elif is_countable and response.levels is not None:
        outcomes = len(response.levels)
    elif is_countable:
        outcomes = next((int(one.high - one.low) + 1 for one in supports if one and one.high - one.low < np.inf), None)
    if outcomes is None and mix is not None:
        raise InputError("mix needs a response with finitely many values. For a bounded count, give outcomes=.")
    return Mixing(mix or _USUAL_MIX, outcomes) if outcomes and (is_needed or mix) else None


def _prior(prior: Any, fitted: CandidateFits, entries: np.ndarray) -> np.ndarray:
    weights = np.ones(len(entries))
    if isinstance(prior, str):
        # The j-th smallest size has 1 / j(j + 1) of the weight, shared equally by its candidates.
        _, size, counts = np.unique(fitted.k[entries], return_inverse=True, return_counts=True)
        weights = 1 / ((size + 1) * (size + 2) * counts[size])
    elif prior is not None:
        weights = by_candidate(prior, fitted, entries, "prior")
    return checked_prior(weights / np.abs(weights).sum())


def _obstacle(dataset: Dataset, held: Piece, tally: _Tally, method: str, width: float | None) -> str:
    """The first condition of the bound that fails, or ""."""
    if not len(tally.loss):
        return "No candidate has a verified maximum on the fitting rows."
    if dataset.lags:
        return "The rows are a dependent series, so the held-out ones are not independent of the fits or of each other."
    if not np.isfinite(tally.loss[0]):
        return "The density that fitted best gives a held-out row no probability, so its loss is not finite."
    if method == "bootstrap":
        unit = "rows" if held.cluster is None else "clusters"
        few = f"The bootstrap needs {_FEWEST_UNITS} or more held-out {unit}, and there are {held.units}."
        return few * (held.units < _FEWEST_UNITS)
    if held.cluster is not None or held.weight is not None:
        return "An exact bound needs independent rows of equal weight. With clusters or weights, use the bootstrap."
    if width is None:
        return (
            "An exact bound needs a loss in a known range, and the sample's range is not one. Give outcomes= for a "
            "bounded count, or width=, or use method='bootstrap', which is asymptotic."
        )
    if not (tally.spread <= width * (1 + 1e-9)).all():
        return f"The held-out losses of one candidate span {np.nanmax(tally.spread):.4g}, which is more than width."
    return ""


def _unstable(ranking: Ranking, tally: _Tally, allowance: np.ndarray, held: Piece) -> str:
    """The bootstrap's condition of finite variances, judged on the candidates that are not ruled out."""
    is_open = np.isfinite(tally.loss) & (tally.loss - allowance <= np.min(tally.loss + np.nan_to_num(allowance)))
    doubtful = np.flatnonzero(is_open & (tally.dominance > _DOMINANT) & (tally.squares > 1))
    if not len(doubtful):
        return ""
    labels = ranking.fitted.labels[ranking.fitted.candidate[ranking.ranked[[doubtful[0], 0]]]]
    return (
        f"The bootstrap needs finite variances, and one held-out {'row' if held.cluster is None else 'cluster'} holds "
        f"{tally.dominance[doubtful[0]]:.0%} of that of the difference between {labels[0]!r} and {labels[1]!r}. "
        "Look for an outlier, or leave out the candidates whose tails are too light."
    )


def _caveat(method: str, bindings: list[Binding]) -> str:
    """Why a guarantee is only asymptotic, or ""."""
    if method == "bootstrap":
        return "It rests on a multiplier bootstrap, which needs many rows and finite variances."
    for binding in bindings:
        encoders = [*binding.columns.values(), *binding.offsets.values(), *binding.designs.values()]
        for one in encoders:
            spec = getattr(one, "spec", None)
            if not one.is_rowwise or (spec is not None and any(spec.transform_state.values())):
                return f"A transform in {one.text!r} learnt from the held-out rows too. Make that column beforehand."
    return ""


def _table(ranking: Ranking, loss: np.ndarray, prior: np.ndarray, allowance: np.ndarray, penalty: np.ndarray) -> Any:
    """The chosen candidate first, and then the others by their loss. Without a bound, every allowance is NaN."""
    order = np.argsort(loss + np.nan_to_num(penalty), kind="stable")
    # On the event that all allowances hold, each risk, less the reference's, is within its allowance of its loss.
    within = (loss + allowance)[order[:1]].sum() - (loss - allowance)
    if np.isfinite(allowance).any():
        within[order[:1]], within[~np.isfinite(loss)] = 0, -np.inf
    columns = {"k": ranking.fitted.k[ranking.ranked], "loss": loss, "prior": prior, "allowance": allowance}
    columns |= {"penalty": penalty, "within": within, "oracle_bound": allowance + penalty, "ruled_out": within < 0}
    order = np.concatenate([order[:1], order[1:][np.argsort(loss[order[1:]], kind="stable")]])
    return ranking.frame(ranking.ranked[order], **{name: one[order] for name, one in columns.items()})
