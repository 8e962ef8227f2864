"""`fit` and `fit_many`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from jaxlik.data.binding import Binding, prepare, require_no_order
from jaxlik.data.dataset import Dataset
from jaxlik.data.sampling import Sampling
from jaxlik.engine.runtime.backend import Backend, DeviceChoice
from jaxlik.engine.solve.descent import Descent
from jaxlik.errors import FitWarning, InputError, did_you_mean, warn
from jaxlik.fitting.batch import Batch, Effort
from jaxlik.fitting.init import read_init
from jaxlik.fitting.layout import Layout
from jaxlik.fitting.penalties import as_penalty
from jaxlik.fitting.results.fits import Fit, Fits
from jaxlik.fitting.results.messages import batch_message
from jaxlik.fitting.solve import Solution, solve
from jaxlik.model.model import Model

MOST_STARTS = 100_000
MOST_PARAMETERS = 1_000_000


@dataclass(frozen=True, eq=False)
class Options:
    """The keywords that `fit`, `fit_many` and `select` share. `fit` describes them."""

    init: Mapping[str, Any] | None = None
    weights: Any = None
    frequency: Any = None
    cluster: Any = None
    lags: int | None = None
    missing: str = "drop"
    starts: int | None = None
    seed: int = 0
    device: DeviceChoice = None
    penalty: Callable[..., Any] | None = None
    optimizer: Any = None
    steps: int | None = None
    batch_size: int | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        known = [one.name for one in fields(cls)]
        for name in given.keys() - set(known):
            raise InputError(f"There is no option {name!r}. {did_you_mean(name, known)}")
        return cls(**given)

    def __post_init__(self) -> None:
        for name, most in (("starts", MOST_STARTS), ("steps", 10**9), ("batch_size", 10**7)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | np.integer) and 0 < value <= most):
                raise InputError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}.")
        if self.optimizer is not None and not all(hasattr(self.optimizer, name) for name in ("init", "update")):
            raise InputError(f"optimizer must be an optax optimiser, such as optax.adam(0.01), not {self.optimizer!r}.")
        if self.batch_size is not None and self.optimizer is None:
            raise InputError("batch_size needs an optimizer, such as optax.adam(0.01).")
        if not isinstance(self.seed, int | np.integer) or self.seed < 0:
            raise InputError(f"seed must be a whole number, 0 or above, not {self.seed!r}.")

    @cached_property
    def backend(self) -> Backend:
        return Backend.of(self.device)

    def sampling(self, by: Any = None, over: Mapping[str, Any] | None = None) -> Sampling:
        return Sampling(by, self.weights, self.frequency, self.cluster, self.lags, over, self.missing)

    def batch(self, model: Model, dataset: Dataset) -> Batch:
        """One member for each of the data set's sources."""
        layout, sources = Layout(Binding.of(model, dataset)), len(dataset.lengths)
        if dataset.is_grouped and sources > 1:
            require_no_order(layout.binding)
        if self.batch_size is not None and not model.density.rowwise:
            raise InputError("A density with rowwise=False reads whole columns, so it cannot take batch_size.")
        if (size := sum(where.stop - where.start for where in layout.slices.values())) > MOST_PARAMETERS:
            raise InputError(f"The model has {size:,} parameters, and the limit is {MOST_PARAMETERS:,}.")
        has_descent = self.optimizer is not None or self.steps is not None
        descent = Descent(self.optimizer, self.steps or Descent().steps, self.batch_size) if has_descent else None
        # An optimiser and a stream of files are both driven from the host.
        backend = self.backend.from_host if has_descent or layout.binding.sample is not None else self.backend
        init, effort = (
            read_init(layout, self.init, sources, backend),
            Effort(self.starts or model.density.starts, self.seed, descent),
        )
        penalty = None if self.penalty is None else as_penalty(layout, self.penalty)
        return Batch(layout, backend, np.arange(sources), penalty=penalty, init=init, effort=effort)


def _solve(model: Model, data: Any, options: Options, by: Any = None, over: Any = None) -> Solution:
    (model,), dataset = prepare([model], data, options.sampling(by, over), options.backend)
    solution = solve(options.batch(model, dataset))
    if dataset.is_grouped and len(solution.faults) == len(solution):
        raise InputError(f"No group can be fitted. For the first: {solution.faults[0]}")
    return solution


def fit(
    model: Model,
    data: Any,
    *,
    init: Mapping[str, Any] | None = None,
    weights: Any = None,
    frequency: Any = None,
    cluster: Any = None,
    lags: int | None = None,
    missing: str = "drop",
    starts: int | None = None,
    seed: int = 0,
    device: DeviceChoice = None,
    penalty: Callable[..., Any] | None = None,
    optimizer: Any = None,
    steps: int | None = None,
    batch_size: int | None = None,
) -> Fit:
    """Fit `model` to `data` by maximum likelihood. Warns once, with a `FitWarning`, unless the fit is `ok`.

    Args:
        data: A dict of arrays, or a pandas, polars or pyarrow table.
        init: Natural-scale starts by parameter. One with a formula also takes its coefficients.
        weights: Sampling weights: a column's name, or its values. They are scaled to mean 1.
        frequency: How often each row occurs. The result is that of repeating the rows.
        cluster: Labels of independent groups of rows, for clustered errors and criteria.
        lags: The window of Newey-West errors and criteria, for rows in time order.
        missing: "drop" leaves out rows with missing values, with a `DataWarning`; "raise" refuses them.
        starts: How many starts to try, as one batch. The highest verified maximum is kept.
        seed: Of the random starts.
        device: "cpu", "gpu", "gpu:1" or JAX devices. By default, all devices of JAX's default kind.
        penalty: A smooth JAX function of the `params` dict, subtracted from the summed log-likelihood.
        optimizer: An optax optimiser of the mean loss. It runs first, and Newton's method finishes and verifies.
        steps: How many steps the optimiser takes; 2,000 by default.
        batch_size: The rows in each of its minibatches; all of them by default.
    """
    sampling, search = (weights, frequency, cluster, lags, missing), (starts, seed, device)
    options = Options(init, *sampling, *search, penalty, optimizer, steps, batch_size)
    result = Fit(_solve(model, data, options))
    if not result.ok:
        warn(f"The fit's status is {result.status!r}. {result.message}", FitWarning)
    return result


def fit_many(model: Model, data: Any, *, by: Any = None, over: Mapping[str, Any] | None = None, **options: Any) -> Fits:
    """Fit `model` once for each group, or once for each row of some matrices. Other options are those of `fit`.

    Args:
        by: The column of group labels, a list of such columns, or the labels themselves.
        over: Maps column names to (members, rows) arrays. NaN there is missing for that member alone.
    """
    if by is None and over is None:
        raise InputError("fit_many needs by= (a column of group labels) or over= (matrices with a row for each fit).")
    result = Fits(_solve(model, data, Options.of(options), by, over))
    if result._outcome.status.any():
        warn(batch_message(result._solution, result.keys), FitWarning)
    return result
