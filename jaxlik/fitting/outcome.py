"""The few numbers that are kept of each member. They are all that comes back from a device."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxlik.engine import linalg
from jaxlik.engine.arrays import Array, namespace, take, updated, zeros
from jaxlik.engine.passes.whiten import ALIASED
from jaxlik.engine.runtime.transfer import Packed
from jaxlik.engine.solve.driver import Status
from jaxlik.fitting.maxima import Maxima
from jaxlik.fitting.objective import Coordinates


class Outcome(NamedTuple):
    """Arrays are (m,) or (m, P), and may be read-only."""

    status: Array
    beta: Array  # where the solver stopped
    estimate: Array  # as it is reported, with NaN where there is none
    loglik: Array
    trace: Array  # tr(J⁻¹K), with 1 for each coordinate at an edge
    se: Array  # of the reported coordinates, by the plain sandwich: of rows, of clusters or with lags
    model_se: Array
    is_active: Array  # the coordinates that count in k
    is_aliased: Array  # those of them that the design or the density leaves undetermined
    at_edge: Array
    blame: Array  # ±1 for the coordinates at fault: the way that they run
    clusters: Array
    maxima: Array  # how many distinct ones the starts met
    is_leveraged: Array  # this and the charges are filled in where the batch `checks_leverage` and it may be high
    is_lost: Array = None  # these two are as in `Maximum`
    limits: Array = None
    loo_charge: Array = None  # what leave-one-out adds to −2 loglik
    n: Array = None
    trace_error: Array = None  # the Monte Carlo error of a trace that is estimated without matrices

    @classmethod
    def blank(cls, members: int, size: int) -> "Outcome":
        number, vector = (lambda: np.full(members, np.nan)), (lambda: np.full((members, size), np.nan, order="F"))
        flags = lambda dtype=bool: np.zeros((members, size), dtype, order="F")
        status, counts = np.full(members, Status.INVALID, np.int8), np.zeros(members, np.int32)
        first = status, vector(), vector(), number(), number(), vector(), vector(), flags(), flags(), flags()
        charges = number(), *np.zeros((2, members))
        return cls(*first, flags(np.int8), number(), counts, counts != 0, flags(), counts.copy(), *charges)

    @property
    def is_ranked(self) -> np.ndarray:
        """Whether there is a verified maximum, perhaps on a boundary; or a limit."""
        return (self.status <= Status.BOUNDARY) | (self.limits > 0)

    def complete(self, sizes: np.ndarray) -> "Outcome":
        """With the fields that the host fills in."""
        spread, unknown = lambda value: np.broadcast_to(value, len(sizes)), np.full(len(sizes), np.nan)
        clusters = spread(np.nan) if self.clusters is None else self.clusters
        host = {"loo_charge": unknown, "n": sizes, "trace_error": spread(0.0), "is_leveraged": self.is_leveraged.copy()}
        if self.limits is None:
            host |= {"is_lost": np.broadcast_to(False, self.beta.shape), "limits": spread(np.int32(0))}
        return self._replace(clusters=clusters, **host)


def known(beta: Array, is_active: Array, is_aliased: Array, status: Array, keep: Array) -> Array:
    """β, with NaN where there is no estimate."""
    is_known = (is_active & ~is_aliased) | (False if keep is None else ~keep)
    return namespace(beta).where(is_known & (status != Status.INVALID)[:, None], beta, np.nan)


def outcome_of(
    checks_leverage: bool, maxima: Maxima, upper: Array, keep: Array, met: Array | None
) -> tuple[Packed, Array]:
    """The outcome, with `is_leveraged` wherever that may be so; and the final status. `met` is from the search."""
    maximum, coordinates, xp = maxima.maximum, maxima.coordinates, namespace(maxima.phi)
    is_active = xp.broadcast_to(coordinates.is_active, maxima.phi.shape)
    is_aliased, is_valid = is_active & ~coordinates.is_free, maximum.status != Status.INVALID
    status = xp.where(is_aliased.any(axis=1) & is_valid, np.int8(Status.SINGULAR), maximum.status)
    maxima, none = replace(maxima, maximum=maximum._replace(status=status)), zeros(status, dtype=bool)
    (meat, clusters), spread = maxima.default_meat, maxima.spread
    blame = zeros(status, maxima.size, dtype=np.int8)
    if maxima.size:
        blame = updated(status != 0, _blame, blame, coordinates, take(upper, maxima.problem.source), maximum.direction)
    outcome = Outcome(
        status,
        maxima.beta,
        maxima.links.reported(known(maxima.beta, is_active, is_aliased, status, keep)),
        xp.where(is_valid, maximum.value + maxima.penalty[0], np.nan),
        xp.where(maxima.is_ranked, linalg.diagonal(meat).sum(axis=1) + maxima.edges, np.nan),
        # Rounding can leave a variance that is truly 0 just below it.
        xp.sqrt(xp.maximum((linalg.product(spread, meat) * spread).sum(axis=2), 0.0)),
        xp.sqrt((spread * spread).sum(axis=2)),
        is_active,
        is_aliased,
        maximum.at_edge,
        blame,
        clusters,
        none.astype(np.int32) if met is None else met,
        maxima.may_be_leveraged() if checks_leverage else none,
        maximum.is_lost,
        maximum.limits,
    )
    return Packed.of(outcome), status


def _blame(_: Array, __: Array, coordinates: Coordinates, upper: Array, direction: Array) -> Array:
    """The coordinates of β that account for a direction in φ, or else for the aliased columns."""
    xp = namespace(direction)
    norms = 1.0 if upper is None else xp.sqrt((upper * upper).sum(axis=1))
    partners = is_aliased = xp.broadcast_to(coordinates.is_active & ~coordinates.is_free, direction.shape)
    change = linalg.apply(coordinates.forward, xp.nan_to_num(direction * coordinates.is_free)) * norms
    blame = xp.sign(change) * (xp.abs(change) >= 0.1 * xp.abs(change).max(axis=1, keepdims=True))
    if upper is not None:
        # Each aliased column is a combination of earlier ones, with these weights.
        mix = is_aliased * (1.5 + np.cos(np.arange(direction.shape[1]))) / xp.where(norms > 0, norms, 1.0)
        weights = linalg.apply(coordinates.forward, linalg.apply(coordinates.backward, mix))
        partners = is_aliased | (xp.abs(weights * norms) > ALIASED**0.5)
    return xp.where(is_aliased.any(axis=1, keepdims=True), partners, blame).astype(np.int8)
