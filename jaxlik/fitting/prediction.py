"""A fitted model on new data."""

from typing import Any

import numpy as np

from jaxlik.engine.solver import Status
from jaxlik.errors import InputError
from jaxlik.fitting.evaluate import evaluate, in_data_order, on_new_data, unknown_rows
from jaxlik.fitting.results import Results
from jaxlik.fitting.tracing import Query


class Prediction(Results):
    def _on(self, data: Any, query: Query) -> np.ndarray:
        """(m, n, ...): NaN in a row with a missing value, or with a level that the member lacks."""
        batch = on_new_data(self._batch, data, query)
        values = evaluate(batch, query, np.nan_to_num(self._outcome.beta))
        is_unknown = unknown_rows(self._batch, batch.layout.binding, refuse=self._is_single)
        values[is_unknown | (self._outcome.status == Status.INVALID)[:, None]] = np.nan
        return in_data_order(batch.layout.binding, values)

    def logpdf(self, data: Any) -> np.ndarray:
        """The fitted log-density of each row of `data`."""
        return self._out(self._on(data, Query(self.model.density.logpdf)))

    def predict(self, data: Any) -> np.ndarray:
        """The fitted mean of the response for each row of `data`."""
        if self.model.density.mean is None:
            raise InputError(f"{self.model.name} has no mean. Give one in jl.Density(mean=...).")
        return self._out(self._on(data, Query(self.model.density.mean, takes_response=False)))
