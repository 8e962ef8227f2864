"""The workloads. Every contender goes from host arrays to estimates, sandwich errors and TIC on the host."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec

import jax.numpy as jnp
import numpy as np
import pandas as pd
import peers
from jax.scipy import special, stats

import jaxlik as jl


@dataclass
class Workload:
    """Each contender returns (estimates, errors, tic). `loop(i)` fits member i; a sample of them is timed."""

    description: str
    members: int
    ours: Callable  # takes the `kind` of errors, and the options of `fit`
    plain: Callable  # of the chunk size
    chunks: tuple  # of which the quickest is used
    loop: Callable | None = None
    others: dict = field(default_factory=dict)
    compared: slice = field(default_factory=lambda: slice(None))  # the parameters that all report on one scale
    inputs: tuple = ()
    tuned_loop: Callable | None = None
    aligned: Callable = lambda answers: answers  # what `ours` returns, in the peers' order


def _answers(fit, *arguments, kind="sandwich", **options):
    fits = fit(*arguments, **options)
    return np.atleast_2d(fits.estimate), np.atleast_2d(fits.se(kind)), np.atleast_1d(fits.tic)


def _regressors(rng, rows, width):
    x = np.c_[np.ones(rows), rng.normal(size=(rows, width - 1))]
    return x, {f"x{j}": x[:, j].copy() for j in range(1, width)}


def _logistic(beta, x, y):
    eta = x @ beta
    return y * eta - jnp.logaddexp(0, eta)


def _logistic_data(rows, width):
    rng = np.random.default_rng(0)
    x, table = _regressors(rng, rows, width)
    y = (rng.logistic(size=rows) < x @ (rng.normal(size=width) * 1.2 / np.sqrt(width))).astype(float)
    return x, y, table | {"y": y}, jl.families.bernoulli("y ~ " + " + ".join(table))


def _logit(x, y):
    import statsmodels.api as sm

    return peers.statsmodels_fit(sm.Logit(y, x, check_rank=False))


def single(rows=1_000_000, width=20):
    x, y, table, model = _logistic_data(rows, width)
    plain = peers.plain_jax(_logistic, _logistic, (None, None))
    return Workload(
        f"logistic, {rows:,} rows, {width} coefficients",
        1,
        lambda **options: _answers(jl.fit, model, table, **options),
        lambda chunk: plain((x, y), np.zeros((1, width)), np.ones((1, width)), chunk),
        (1,),
        lambda _: _logit(x, y),
        {"glum": lambda: peers.glum_logistic(x, y)} if find_spec("glum") else {},
        inputs=(*table.values(),),
    )


def subsets(terms=10, rows=5000, kept=2):
    x, y, table, model = _logistic_data(rows, 1 + kept + terms)
    free = np.array([(1,) * (1 + kept) + mask for mask in itertools.product((0, 1), repeat=terms)], float)
    names = np.array(list(table)[:-1])
    labels = pd.Index([" + ".join(names[mask[1:] > 0]) or "1" for mask in free])
    plain = peers.plain_jax(_logistic, _logistic, (None, None))

    def ours(kind=None, **options):
        # Every candidate's estimates and sandwich errors are computed; the table holds the criteria.
        result = jl.select(jl.subsets(model, keep=names[:kept].tolist()), table, **options)
        if kind:
            result.best.se(kind)
        return result.table

    return Workload(
        f"logistic, {len(free):,} subsets, {rows:,} rows",
        len(free),
        ours,
        lambda chunk: plain((x, y), 0 * free, free, chunk),
        (4, 16, 64) if terms <= 10 else (512, 2048),
        lambda i: _logit(x[:, free[i] > 0], y),
        inputs=(x, y),
        aligned=lambda found: (None, None, found.set_index("candidate").tic[labels].to_numpy()),
    )


def _negative_binomial(theta, x, y):
    eta, size = x @ theta[:-1], jnp.exp(theta[-1])
    constant = special.gammaln(y + size) - special.gammaln(size) - special.gammaln(y + 1)
    return constant + y * eta + size * theta[-1] - (y + size) * jnp.log(size + jnp.exp(eta))


def responses(members=1000, rows=500, width=6):
    rng = np.random.default_rng(1)
    x, table = _regressors(rng, rows, width)
    beta = np.c_[rng.uniform(0.5, 3, members), 0.2 * rng.normal(size=(members, width - 1))]
    size = rng.uniform(1, 4, (members, 1))
    y = rng.negative_binomial(size, size / (size + np.exp(beta @ x.T))).astype(float)
    model = jl.families.negative_binomial("y ~ " + " + ".join(table))
    plain = peers.plain_jax(_negative_binomial, _negative_binomial, (None, 0))

    def start():
        return np.c_[np.linalg.lstsq(x, np.log(y + 0.5).T, rcond=None)[0].T, np.full(members, 0.5)]

    def loop(i):
        import statsmodels.api as sm

        return peers.statsmodels_fit(sm.NegativeBinomial(y[i], x, check_rank=False), gtol=1e-7, maxiter=200)

    return Workload(
        f"negative binomial, {members:,} responses, {rows:,} rows, {width} coefficients",
        members,
        lambda **options: _answers(jl.fit_many, model, table, over={"y": y}, **options),
        lambda chunk: plain((x, y), start(), np.ones((members, width + 1)), chunk),
        (10, 50, 200) if members <= 2000 else (2500, 10_000),
        loop,
        compared=slice(width),
        inputs=(y,),
    )


def weibull(y, scale, shape):
    z = y / scale
    return jnp.log(shape / scale) + (shape - 1) * jnp.log(z) - z**shape


def _weibull(theta, y):
    return weibull(y, *jnp.exp(theta))


def groups(members=20_000, rows=64):
    rng = np.random.default_rng(2)
    y = rng.uniform(0.5, 20, (members, 1)) * rng.weibull(rng.uniform(0.7, 3, (members, 1)), (members, rows))
    table = {"y": y.ravel(), "group": np.repeat(np.arange(members), rows)}
    model = jl.Model(weibull, scale=jl.positive(), shape=jl.positive())
    plain = peers.plain_jax(_weibull, _weibull, (0,))

    def ours(**options):
        estimate, errors, tic = _answers(jl.fit_many, model, table, by="group", **options)
        return np.log(estimate), errors / estimate, tic

    return Workload(
        f"a user-written Weibull, {members:,} groups of {rows}",
        members,
        ours,
        lambda chunk: plain((y,), np.c_[np.log(y.mean(axis=1)), np.zeros(members)], np.ones((members, 2)), chunk),
        (100, 500, 2500) if members <= 50_000 else (50_000, 250_000),
        lambda i: peers.scipy_weibull(y[i]),
        tuned_loop=lambda i: peers.tuned_weibull(y[i]),
        inputs=(*table.values(),),
    )


def spot(y, u, v, height, across, down, width, background):
    rate = background + height * jnp.exp(-((u - across) ** 2 + (v - down) ** 2) / (2 * width**2))
    return stats.poisson.logpmf(y, rate)


def _spot(theta, u, v, y):
    return spot(y, u, v, jnp.exp(theta[0]), theta[1], theta[2], jnp.exp(theta[3]), jnp.exp(theta[4]))


def spots(members=20_000):
    rng = np.random.default_rng(3)
    u, v = np.indices((5, 5), float).reshape(2, 25)
    truth = np.c_[
        np.full(members, 500.0), rng.uniform(1.5, 2.5, (members, 2)), np.ones(members), np.full(members, 30.0)
    ]
    height, across, down, width, background = truth.T[:, :, None]
    y = rng.poisson(background + height * np.exp(-((u - across) ** 2 + (v - down) ** 2) / (2 * width**2))).astype(float)
    start, is_log = truth * rng.uniform(0.9, 1.1, truth.shape), np.array([True, False, False, True, True])
    names = ("height", "across", "down", "width", "background")
    model = jl.Model(spot, **{name: jl.positive() if log else jl.real() for name, log in zip(names, is_log)})
    init = dict(zip(names, start.T))
    plain = peers.plain_jax(_spot, _spot, (None, None, 0))
    return Workload(
        f"{members:,} Gaussian peaks on 5 × 5 Poisson counts",
        members,
        lambda **options: _answers(jl.fit_many, model, {"u": u, "v": v}, over={"y": y}, init=init, **options),
        lambda chunk: plain((u, v, y), np.where(is_log, np.log(start), start), np.ones_like(start), chunk),
        (100, 500, 2500) if members <= 50_000 else (100_000, 500_000),
        compared=slice(1, 3),
        inputs=(y, start),
    )


CPU = {"single": single, "subsets": subsets, "responses": responses, "groups": groups, "spots": spots}
GPU = {
    "single": lambda: single(10_000_000, 32),
    "subsets": lambda: subsets(16, 10_000, 0),
    "responses": lambda: responses(20_000, 1000, 8),
    "groups": lambda: groups(1_000_000),
    "spots": lambda: spots(2_000_000),
}
OTHER_SIZES = {
    "single, narrow": lambda: single(3_000_000, 5),
    "single, wide": lambda: single(100_000, 100),
    "single, small": lambda: single(20_000, 10),
    "subsets, long": lambda: subsets(6, 60_000, 1),
    "subsets, short": lambda: subsets(10, 300, 0),
    "responses, long": lambda: responses(100, 8000, 3),
    "responses, short": lambda: responses(2000, 120, 4),
    "groups, long": lambda: groups(700, 1500),
    "groups, short": lambda: groups(50_000, 20),
}
