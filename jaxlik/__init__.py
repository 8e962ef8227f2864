"""Maximum likelihood on JAX: one fit or a million, with errors that stay true when the model is wrong."""

from jaxlik.errors import DataWarning, FitWarning, InputError
from jaxlik.model.density import Density
from jaxlik.model.model import Model
from jaxlik.model.parameters import covariance, fixed, interval, ordered, positive, real, simplex, unit

__all__ = [
    "DataWarning",
    "Density",
    "FitWarning",
    "InputError",
    "Model",
    "covariance",
    "fixed",
    "interval",
    "ordered",
    "positive",
    "real",
    "simplex",
    "unit",
]
