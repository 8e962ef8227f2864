"""The family for a vector response. Inside the functions, `cov` holds the link-scale values of its lower triangle."""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxlik.engine.arrays import namespace
from jaxlik.engine.special.elementary import HALF_LOG_2PI
from jaxlik.engine.special.jets import Array
from jaxlik.model.families.assembly import Option, density, family, mean_at_loc
from jaxlik.model.families.starts import Regress, Start
from jaxlik.model.links import Covariance
from jaxlik.model.model import Model
from jaxlik.model.parameters import covariance, real


def multivariate_normal(formula: str, **options: Option) -> Model:
    """Multivariate normal, with mean vector `loc` and covariance matrix `cov`.

    The response is `cbind(a, b, ...)` or a two-dimensional column. Each entry of `loc` has its own coefficients.
    """
    parameters = {"loc": real(shape=int), "cov": covariance(int, link_scale=True)}
    return family(_MULTIVARIATE_NORMAL, formula, options, **parameters)


def _factor(cov: Array, length: int) -> Array:
    return Covariance().factor(cov, (length, length), jnp)


def _multivariate_normal(y: Array, loc: Array, cov: Array) -> Array:
    length = len(loc)
    # The inverse does not depend on the row, so it is computed once for all of them.
    inverse = solve_triangular(_factor(cov, length), jnp.eye(length), lower=True)
    z = (inverse * (y - loc)).sum(axis=-1)
    log_determinant = sum(cov[i * (i + 3) // 2] for i in range(length))
    return -0.5 * (z * z).sum() - (log_determinant + length * HALF_LOG_2PI)


def _sample(key: Array, loc: Array, cov: Array) -> Array:
    return loc + _factor(cov, len(loc)) @ jax.random.normal(key, loc.shape)


def _start(y: Array, regress: Regress) -> Start:
    y = y.reshape(*y.shape[:2], -1)
    loc = namespace(y).stack([regress("loc", y[..., entry]) for entry in range(y.shape[-1])], axis=-1)
    residual = y - loc
    return {"loc": loc, "cov": residual.mT @ residual / y.shape[1]}


_MULTIVARIATE_NORMAL = density(_multivariate_normal, "real", mean=mean_at_loc, sample=_sample, start=_start)
