"""One table of hard cases, through every way that the solver is driven."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from gpu_path import as_on_a_gpu
from jax.scipy import stats

import jaxlik as jl
from jaxlik.fitting import batch

RNG = np.random.default_rng(0)
X = RNG.normal(size=60)
NOISY, COUNTS = 1 + X + RNG.normal(size=60), RNG.binomial(8, 0.5, 60)


def line(y, x, a, b, scale):
    return stats.norm.logpdf(y, a + b * x, scale)


def valley(y, a, b):
    return -((1 - a) ** 2) - 100 * (b - a**2) ** 2 + y * (a - 1)


def saddle(y, a):
    return -((a**2 - 4) ** 2) + y * a


def hinged(y, a):
    return jax.nn.relu(a) - a**2 + y


def separated(y, x, slope):
    return -jnp.logaddexp(0, -(2 * y - 1) * slope * x)


def product(y, x, a, b):
    return stats.norm.logpdf(y, a * b * x)


def uniform(y, top):
    return jnp.where(y <= top, -jnp.log(top), -jnp.inf)


def outside(y, rate):
    return jnp.log(rate) + jnp.log(y)


def least_squares():
    slope, intercept = np.polyfit(X, NOISY, 1)
    return scipy.stats.norm.logpdf(NOISY, intercept + slope * X, (NOISY - intercept - slope * X).std()).sum()


LINE = jl.Model(line, a=jl.real(init=30.0), b=jl.real(init=-30.0), scale=jl.positive(init=0.01))
BALANCED = np.resize([1e-3, -1e-3], 60)
# The model, its response, the status, and the supremum where it is known.
CASES = {
    "a far start": (LINE, NOISY, "converged", least_squares()),
    "a curved valley": (jl.Model(valley, a=jl.real(init=-1.2), b=jl.real(init=1.0)), BALANCED, "converged", 0.0),
    "a start on a saddle": (jl.Model(saddle, a=jl.real(init=0.0)), 0 * X, "converged", 0.0),
    "a start on a kink": (jl.Model(hinged, a=jl.real(init=0.0)), 0 * X, "converged", 15.0),
    "a limit that is a model": (
        jl.families.negative_binomial("y"),
        COUNTS,
        "boundary",
        scipy.stats.poisson.logpmf(COUNTS, COUNTS.mean()).sum(),
    ),
    "separation": (jl.Model(separated, slope=jl.real(init=0.5)), (X > 0) * 1.0, "diverged", 0.0),
    "a ridge": (jl.Model(product, a=jl.real(init=1.0), b=jl.real(init=2.0)), NOISY, "singular", None),
    "an edge of the support": (jl.Model(uniform, top=jl.positive(init=50.0)), np.abs(NOISY), "stalled", None),
    "no finite start": (jl.Model(outside, rate=jl.positive(init=1.0)), NOISY, "invalid", None),
}


def alone(model, y, patch):
    fit = jl.fit(model, {"x": X, "y": y})
    return fit.status, fit.loglik


def in_a_batch(model, y, patch):
    fits = jl.fit_many(model, {"x": X}, over={"y": np.tile(y, (40, 1))})
    assert len(set(fits.status)) == 1
    return fits.status[-1], fits.loglik[-1]


def after_a_float32_pilot(model, y, patch):
    patch.setattr(batch, "_LARGE", 1)
    return alone(model, y, patch)


def on_a_device(model, y, patch):
    with as_on_a_gpu():
        return alone(model, y, patch)


def traced(model, y, patch):
    with jax.enable_x64(True):
        estimator = jl.estimator(model, {"x": X, "y": y})
        found = estimator()
        return estimator.statuses[found.status], float(found.loglik)


def without_matrices(model, y, patch):
    patch.setattr(batch, "_MOST_FOR_MATRICES", 0)
    return alone(model, y, patch)


COMPILED = [pytest.param(driver, marks=pytest.mark.slow) for driver in (on_a_device, traced)]


@pytest.mark.parametrize("driver", [alone, in_a_batch, after_a_float32_pilot, without_matrices, *COMPILED])
@pytest.mark.parametrize(("model", "y", "status", "supremum"), CASES.values(), ids=CASES)
def test_every_driver_gives_the_same_verdict(model, y, status, supremum, driver, monkeypatch):
    with warnings.catch_warnings(action="ignore", category=jl.FitWarning):
        found, loglik = driver(model, y, monkeypatch)
    assert found == status
    assert supremum is None or loglik == pytest.approx(supremum, abs=2e-3)
