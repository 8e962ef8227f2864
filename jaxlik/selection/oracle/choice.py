"""Penalised choice among fixed densities, from their losses: the basic inequality and the allowances."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxlik.errors import InputError, check_choice, check_probability, check_whole
from jaxlik.inference import allowances
from jaxlik.selection.losses import blocks


class Comparison(NamedTuple):
    """The terms of R(q̂) − R(q) ≤ (P − Pₙ)(ℓ_q̂ − ℓ_q) + pen(q) − pen(q̂) + δ, for the choice q̂ and a comparator q."""

    risk_difference: float  # R(q̂) − R(q)
    empirical_difference: float  # Pₙ(ℓ_q̂ − ℓ_q)
    fluctuation: float  # the first less the second
    penalty_difference: float  # pen(q) − pen(q̂)
    bound: float  # the right side


@dataclass(frozen=True, eq=False)
class Choice:
    selected: int
    empirical_risk: np.ndarray  # (M,) the mean losses
    penalty: np.ndarray
    delta: float

    def compare(self, risks: Any, comparator: int) -> Comparison:
        """The basic inequality, given the (M,) true risks. Any constant may be added to them all."""
        count = len(self.penalty)
        risks = _each("risks", risks, count)
        if isinstance(comparator, bool) or not isinstance(comparator, int | np.integer) or not 0 <= comparator < count:
            raise InputError(f"comparator must be a candidate's position, from 0 to {count - 1}, not {comparator!r}.")
        risk, empirical, penalty = (
            float(one[self.selected]) - float(one[comparator]) for one in (risks, self.empirical_risk, self.penalty)
        )
        fluctuation = risk - empirical
        return Comparison(risk, empirical, fluctuation, 0.0 - penalty, fluctuation - penalty + self.delta)


def choose(losses: Any, penalty: Any, delta: float = 0.0) -> Choice:
    """The candidate whose mean loss plus penalty is least, or the first that is within `delta` of that.

    Args:
        losses: (M, n), −log q(row) for M densities that were fixed before these rows were seen.
        penalty: (M,), in nats for each row.
    """
    losses = _losses(losses, least=1)
    penalty, means = _each("penalty", penalty, len(losses)), losses.mean(axis=1)
    if not isinstance(delta, int | float | np.number) or not 0 <= delta < np.inf:
        raise InputError(f"delta must be a finite number, 0 or above, not {delta!r}.")
    objective = means + penalty
    if not np.isfinite(objective.min()):
        raise InputError("No candidate has a finite mean loss and penalty.")
    return Choice(int(np.argmax(objective <= objective.min() + delta)), means, penalty, float(delta))


def allowance(
    losses: Any,
    method: str,
    *,
    alpha: float = 0.05,
    width: Any = None,
    prior: Any = None,
    draws: int = 2000,
    seed: int = 0,
) -> np.ndarray:
    """(M,): with probability 1 − alpha, every candidate's mean loss is within its allowance of its risk.

    Args:
        losses: (M, n), of independent rows under fixed densities. Subtracting a fixed reference's often helps.
        method: "hoeffding" and "bernstein" hold at any n. "bootstrap" is asymptotic, and needs finite variances.
        width: For the first two, the width of a range known to hold each candidate's loss. The sample's is not one.
        prior: Weights fixed in advance, whose sum is at most 1. By default they are equal.
        draws, seed: Of the bootstrap's resamples.
    """
    check_method(method, alpha, draws)
    losses = _losses(losses, least=1 if method == "hoeffding" else 2)
    if not np.isfinite(losses).all():
        raise InputError("A loss is infinite, so no allowance holds. Leave that candidate out, or mix it with another.")
    count, n = losses.shape
    share = alpha * checked_prior(np.full(count, 1 / count) if prior is None else _each("prior", prior, count))
    if method == "bootstrap":
        bootstrap, error = allowances.Bootstrap(alpha, draws, seed), np.empty(count)
        for some in blocks(np.full(count, n)):
            centred = losses[some] - losses[some].mean(axis=1, keepdims=True)
            error[some] = np.linalg.norm(centred, axis=1) / np.sqrt(n * (n - 1))
            bootstrap.add(centred, share[some])
        return bootstrap.multiple(share) * error
    if width is None:
        raise InputError(
            f"The {method} allowance needs width=, the width of a range that is known in advance to hold the loss. "
            "Without one, use 'bootstrap', which is asymptotic."
        )
    width, seen = _each("width", width, count), np.ptp(losses, axis=1)
    if (is_wider := seen > width * (1 + 1e-9)).any():
        first = int(is_wider.argmax())
        raise InputError(f"The losses of candidate {first} span {seen[first]:.6g}, but width is {width[first]:.6g}.")
    if method == "hoeffding":
        return allowances.hoeffding(width, n, share)
    return allowances.bernstein(losses.var(axis=1, ddof=1), width, n, share)


def check_method(method: str, alpha: float, draws: int) -> None:
    check_choice("allowance", method, ("hoeffding", "bernstein", "bootstrap"))
    check_probability("alpha", alpha)
    check_whole("draws", draws, 1)


def checked_prior(prior: np.ndarray) -> np.ndarray:
    if not (prior > 0).all() or prior.sum() > 1 + 1e-9:
        raise InputError(
            "prior weights must be above 0 and sum to at most 1. "
            f"The least is {prior.min():g}, and the sum {prior.sum():g}."
        )
    return prior


def _losses(losses: Any, least: int) -> np.ndarray:
    try:
        losses = np.asarray(losses, float)
    except (TypeError, ValueError):
        raise InputError("losses must be a (candidates, rows) array of numbers.") from None
    if losses.ndim != 2 or len(losses) == 0 or losses.shape[1] < least:
        raise InputError(f"losses must be (candidates, rows), with {least} or more rows, not {losses.shape}.")
    if not losses.min() > -np.inf:
        raise InputError("losses holds NaN or −inf. Leave out the rows that any candidate cannot score.")
    return losses


def _each(name: str, values: Any, count: int) -> np.ndarray:
    try:
        found = np.array(np.broadcast_to(np.asarray(values, float), count))
    except (TypeError, ValueError):
        raise InputError(f"{name} must be one number, or one for each of the {count:,} candidates.") from None
    if np.isnan(found).any():
        raise InputError(f"{name} holds NaN.")
    return found
