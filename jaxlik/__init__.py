"""Maximum likelihood on JAX: one fit or a million, with errors that stay true when the model is wrong."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxlik import families, oracle, special
from jaxlik.data.files.reading import read_table
from jaxlik.engine.runtime.cache import use_cache
from jaxlik.errors import DataWarning, FitWarning, InputError
from jaxlik.fitting.api import fit, fit_many
from jaxlik.fitting.estimator import estimator
from jaxlik.fitting.results.fits import Fit, Fits
from jaxlik.model.density import Density
from jaxlik.model.model import Model
from jaxlik.model.parameters import covariance, fixed, interval, ordered, positive, real, simplex, unit
from jaxlik.model.wrappers import censored, hurdle, mixture, truncated, zero_inflated
from jaxlik.report import report
from jaxlik.selection.candidates.grids import grid, penalty_path
from jaxlik.selection.candidates.stepwise import stepwise
from jaxlik.selection.candidates.subsets import subsets
from jaxlik.selection.normalisation import check_density
from jaxlik.selection.result import Selection
from jaxlik.selection.select import select
from jaxlik.study.api import study
from jaxlik.study.results import Study

if TYPE_CHECKING:
    from jaxlik import plots as plots

__all__ = [
    "DataWarning",
    "Density",
    "Fit",
    "FitWarning",
    "Fits",
    "InputError",
    "Model",
    "Selection",
    "Study",
    "censored",
    "check_density",
    "covariance",
    "estimator",
    "families",
    "fit",
    "fit_many",
    "fixed",
    "grid",
    "hurdle",
    "interval",
    "mixture",
    "oracle",
    "ordered",
    "penalty_path",
    "positive",
    "read_table",
    "real",
    "report",
    "select",
    "simplex",
    "special",
    "stepwise",
    "study",
    "subsets",
    "truncated",
    "unit",
    "use_cache",
    "zero_inflated",
]


def __getattr__(name: str) -> Any:
    """`plots` loads on first use, since matplotlib is an extra and slow to import."""
    if name == "plots":
        return importlib.import_module("jaxlik.plots")
    raise AttributeError(f"module 'jaxlik' has no attribute {name!r}")
