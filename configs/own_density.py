"""The generalised Poisson distribution, which is not among jaxlik's families."""

import jax.numpy as jnp
from jax.scipy.special import gammaln

import jaxlik as jl


def generalised_poisson(y, mean, dispersion):
    """The variance is mean / (1 − dispersion)²."""
    rate = mean * (1 - dispersion)
    total = rate + dispersion * y
    return jnp.log(rate) + (y - 1) * jnp.log(total) - total - gammaln(y + 1)


model = jl.Model(
    generalised_poisson,
    y="mdvis",
    mean=jl.positive("lncoins + idp + physlm + disea"),
    dispersion=jl.unit(),
)
