"""What people use today, written with care. Each returns estimates, sandwich errors and TIC, on the host."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.stats


def _newton(logpdf, rows, start, free):
    """Damped Newton on `jax.hessian` for one fit. `logpdf(theta, *rows)` gives each row's log-density."""
    total = lambda theta: logpdf(theta * free, *rows).sum()
    held = jnp.diag(1 - free)

    def at(theta):
        value, gradient = jax.value_and_grad(total)(theta)
        return theta, value, gradient, held - jax.hessian(total)(theta)

    def unfinished(state):
        (_, _, gradient, information), _, steps = state
        return ~(jnp.abs(gradient @ jnp.linalg.solve(information, gradient)) < 1e-10) & (steps < 60)

    def step(state):
        old, damping, steps = state
        theta, value, gradient, information = old
        damped = information + damping * jnp.diag(jnp.abs(jnp.diag(information)))
        new = at(theta + jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(damped), gradient))
        rose = new[1] > value - 1e-9 * jnp.abs(value)
        best = jax.tree.map(partial(jnp.where, rose), new, old)
        return best, jnp.where(rose, damping / 10, jnp.maximum(10 * damping, 0.1)), steps + 1

    theta, value, _, information = jax.lax.while_loop(unfinished, step, (at(start * free), 0.0, 0))[0]
    return theta, value, information


def plain_jax(row_logpdf, logpdf, axes):
    """`fit(rows, start, free, chunk)`. `axes` says which of `rows` differ by member (0) and which are shared (None)."""

    def one(rows, start, free):
        theta, value, information = _newton(logpdf, rows, start, free)
        scores = jax.vmap(jax.grad(row_logpdf), (None, *[0] * len(rows)))(theta, *rows) * free
        bread = jnp.linalg.inv(information)
        half = bread @ (scores.T @ scores)
        return theta, jnp.sqrt(jnp.diag(half @ bread)), 2 * (jnp.trace(half) - value)

    many = jax.jit(jax.vmap(one, (axes, 0, 0)))
    single = jax.jit(one)

    def fit(rows, start, free, chunk):
        with jax.enable_x64(True):
            if len(start) == 1:
                return tuple(np.asarray(x)[None] for x in single(rows, start[0], free[0]))
            rows = tuple(jnp.asarray(x) if axis is None else x for x, axis in zip(rows, axes))
            parts = []
            for first in range(0, len(start), chunk):
                index = np.minimum(np.arange(first, first + chunk), len(start) - 1)
                own = tuple(x if axis is None else x[index] for x, axis in zip(rows, axes))
                parts.append(many(own, start[index], free[index]))
            return tuple(np.concatenate(part)[: len(start)] for part in zip(*parts))

    return fit


def _report(estimate, loglik, information, scores):
    bread = np.linalg.inv(information)
    half = bread @ (scores.T @ scores)
    return estimate, np.sqrt(np.diag(half @ bread)), 2 * (np.trace(half) - loglik)


def statsmodels_fit(model, **options):
    with warnings.catch_warnings(action="ignore"):
        result = model.fit(disp=0, **options)
    params = result.params
    return _report(params, result.llf, -model.hessian(params), model.score_obs(params))


def glum_logistic(x, y):
    from glum import GeneralizedLinearRegressor

    model = GeneralizedLinearRegressor(family="binomial", alpha=0, fit_intercept=False, gradient_tol=1e-7)
    model.fit(x, y)
    errors = model.std_errors(x, y, robust=True) * np.sqrt(1 - x.shape[1] / len(y))
    return model.coef_, errors, np.nan


def scipy_weibull(y):
    shape, _, scale = scipy.stats.weibull_min.fit(y, floc=0)
    return tuned_weibull(y, np.log([scale, shape]))


def tuned_weibull(y, theta=None):
    """BFGS with a hand-written gradient in (log scale, log shape), unless `theta` is given; and a hand-written J."""
    log_y = np.log(y)

    def terms(theta):
        shape = np.exp(theta[1])
        w = shape * (log_y - theta[0])
        power = np.exp(w)
        return (theta[1] + w - log_y - power).sum(), np.c_[shape * (power - 1), 1 + w * (1 - power)], shape, w, power

    def loss(theta):
        value, scores, *_ = terms(theta)
        return -value, -scores.sum(axis=0)

    if theta is None:
        theta = scipy.optimize.minimize(loss, [np.log(y.mean()), 0.0], jac=True).x
    value, scores, shape, w, power = terms(theta)
    cross = -shape * (power - 1 + power * w).sum()
    information = [[shape**2 * power.sum(), cross], [cross, (w * (power - 1) + w * w * power).sum()]]
    return _report(theta, value, information, scores)
