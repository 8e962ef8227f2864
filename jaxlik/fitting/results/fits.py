"""`Fit` and `Fits`."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxlik.fitting.results.hypotheses import Hypotheses
from jaxlik.fitting.results.influence import Influence
from jaxlik.fitting.results.intervals import Intervals


class Fit(Influence, Intervals, Hypotheses):
    """One maximum-likelihood fit. Look at `ok` or `status` first."""

    _is_single = True

    def __repr__(self) -> str:
        return f"<Fit of {self.model!r}: {self.status}, n={self.n:,}, loglik={self.loglik:.6g}>"


class Fits(Influence, Intervals, Hypotheses):
    """Many fits of one model: the attributes and methods of `Fit`, with a leading axis."""

    _is_single = False

    @property
    def keys(self) -> np.ndarray:
        """The sorted labels of the groups, or the rows of `over`."""
        keys = self._batch.dataset.keys
        return self._batch.source.copy() if keys is None else keys[self._batch.source]

    def __len__(self) -> int:
        return len(self._solution)

    def __getitem__(self, index: Any) -> Any:
        """A position gives a `Fit`. A slice, a mask or an array of positions gives `Fits`."""
        if isinstance(index, str):
            raise TypeError(f"Fits are indexed by position. For a key, use fits[list(fits.keys).index({index!r})].")
        if isinstance(index, slice) or np.ndim(index):
            members = np.arange(len(self))[index]
            if not len(members):
                raise IndexError("That selects no fits.")
            return Fits(self._solution.take(members))
        return Fit(self._solution.take(np.array([range(len(self))[operator.index(index)]])))

    def __iter__(self) -> Iterator[Fit]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return f"<{len(self):,} Fits of {self.model!r}: {self.ok.sum():,} converged>"
