"""What `certify` returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxlik.errors import listing
from jaxlik.fitting.results.fits import Fit
from jaxlik.render import Displayed, Note, Report, Table

_TITLES = {"hoeffding": "Hoeffding's inequality", "bernstein": "the empirical Bernstein inequality"}


class Mixing(NamedTuple):
    """(1 − share) q + share × the uniform on some outcomes, whose loss is bounded."""

    share: float
    outcomes: int

    def logpdf(self, logpdf: np.ndarray) -> np.ndarray:
        return np.logaddexp(np.log1p(-self.share) + np.minimum(logpdf, 0), np.log(self.share / self.outcomes))

    @property
    def width(self) -> float:
        return float(np.log1p((1 - self.share) * self.outcomes / self.share))


@dataclass(frozen=True, eq=False, repr=False)
class Certificate(Displayed):
    """With probability 1 − alpha, all the bounds in `table` hold at once. They are in nats for each row.

    `table` has a row for each rival: its held-out `loss`, `prior`, `allowance` and `penalty`; `within`, the most by
    which the chosen density's divergence from the truth exceeds this one's; `oracle_bound`, the allowance plus the
    penalty, which is never less; and whether it is `ruled_out`, as surely worse than the chosen one.
    """

    selected: str | None
    fits: Mapping[str, Fit]  # to the fitting rows alone; a refit to all the rows is not what was certified
    bound: float  # on the distance from the best candidate; NaN if there is no guarantee
    guarantee: str | None  # "exact", "asymptotic" or None
    reason: str  # why there is none, or why it is not exact
    table: Any
    alpha: float
    method: str
    n_fit: int
    n_held_out: int
    mixing: Mixing | None
    unfitted: tuple[str, ...]  # the candidates without a verified maximum, of which it says nothing

    @property
    def ok(self) -> bool:
        return self.guarantee is not None

    @cached_property
    def best(self) -> Fit | None:
        return None if self.selected is None else self.fits[self.selected]

    @property
    def ruled_out(self) -> list[str]:
        return self.table.candidate[self.table.ruled_out].tolist()

    def logpdf(self, data: Any) -> np.ndarray:
        """The certified log-density of each row: that of `best`, after any mixing."""
        if self.best is None:
            raise ValueError(self.reason)
        logpdf = self.best.logpdf(data)
        return logpdf if self.mixing is None else self.mixing.logpdf(logpdf)

    def summary(self, top: int = 10) -> Report:
        """The certificate in words, and its first `top` rivals."""
        count = len(self.table)
        title = f"Certificate: fitted on {self.n_fit:,} rows, chosen on {self.n_held_out:,} others"
        notes = self._claims() if self.ok else [Note(f"No bound. {self.reason}", is_alarm=True)]
        if not self.ok and self.selected is not None:
            notes.append(Note(f"{self.selected!r} has the least held-out loss, with no guarantee."))
        if self.unfitted:
            names = listing(map(repr, self.unfitted))
            notes.append(Note(f"These have no verified maximum, and nothing is claimed of them: {names}.", True))
        shown = self.table.head(top).dropna(axis=1, how="all")
        return Report(title, [*notes, *[Table.of(shown, f"The first {top}" * (count > top))] * bool(count)])

    def _claims(self) -> list[Note]:
        out, count = self.ruled_out, len(self.table)
        claim = (
            f"With probability {100 * (1 - self.alpha):g}%, {self.selected!r} is within {self.bound:.3g} nats a row of "
            f"the best of the {count:,} fitted densities, in Kullback-Leibler divergence from the truth, and within "
            f"the amount shown of each. Ruled out: {listing(map(repr, out)) or 'none'}."
        )
        strength = (
            f"The guarantee is exact: it holds at any sample size for independent rows, by {_TITLES[self.method]}."
            if self.guarantee == "exact"
            else f"The guarantee is asymptotic. {self.reason}"
        )
        notes = [claim, strength]
        if self.mixing is not None:
            share = self.mixing.share
            notes.append(
                f"Each density is mixed with {100 * share:g}% of the uniform on {self.mixing.outcomes:,} outcomes, "
                f"which bounds its loss. Against an unmixed rival, add at most {-np.log1p(-share):.3g} nats."
            )
        return [Note(words) for words in notes]

    _shown = summary
