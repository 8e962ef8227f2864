"""Each density of `jax.scipy.stats` that has a family: a user's spelling beside the family, and beside plain JAX.

python bench/densities.py [NAME ...]
"""

import sys

import jax.numpy as jnp
import numpy as np
import peers
from jax.scipy import special, stats
from timing import describe, header, once, row, seconds, warm

import jaxlik as jl

MEMBERS, ROWS, WIDTH, TRIALS = 1500, 400, 4, 12
RNG = np.random.default_rng(0)
exp, expit = jnp.exp, special.expit
chance = lambda eta: 1 / (1 + np.exp(-eta))

# By family: the log-density, from a linear predictor and positive parameters; and a draw.
DENSITIES = {
    "normal": (lambda y, eta, a: stats.norm.logpdf(y, eta, a), lambda eta: RNG.normal(eta, 0.7)),
    "logistic": (lambda y, eta, a: stats.logistic.logpdf(y, eta, a), lambda eta: RNG.logistic(eta, 0.7)),
    "cauchy": (lambda y, eta, a: stats.cauchy.logpdf(y, eta, a), lambda eta: eta + RNG.standard_cauchy(eta.shape)),
    "student_t": (lambda y, eta, a, b: stats.t.logpdf(y, b, eta, a), lambda eta: eta + RNG.standard_t(3, eta.shape)),
    "gumbel": (lambda y, eta, a: stats.gumbel_r.logpdf(y, eta, a), lambda eta: RNG.gumbel(eta, 0.7)),
    "exponential": (lambda y, eta: stats.expon.logpdf(y, scale=exp(eta)), lambda eta: RNG.exponential(np.exp(eta))),
    "gamma": (lambda y, eta, a: stats.gamma.logpdf(y, a, scale=exp(eta) / a), lambda eta: RNG.gamma(2, np.exp(eta))),
    "pareto": (
        lambda y, eta, a: stats.pareto.logpdf(y, a, -exp(eta), exp(eta)),
        lambda eta: np.exp(eta) * RNG.pareto(2, eta.shape),
    ),
    "beta": (
        lambda y, eta, a: stats.beta.logpdf(y, a * expit(eta), a * expit(-eta)),
        lambda eta: RNG.beta(8 * chance(eta), 8 * chance(-eta)).clip(1e-9, 1 - 1e-9),
    ),
    "bernoulli": (lambda y, eta: stats.bernoulli.logpmf(y, expit(eta)), lambda eta: RNG.binomial(1, chance(eta))),
    "binomial": (
        lambda y, eta: stats.binom.logpmf(y, TRIALS, expit(eta)),
        lambda eta: RNG.binomial(TRIALS, chance(eta)),
    ),
    "beta_binomial": (
        lambda y, eta, a: stats.betabinom.logpmf(y, TRIALS, a * expit(eta), a * expit(-eta)),
        lambda eta: RNG.binomial(TRIALS, RNG.beta(4 * chance(eta), 4 * chance(-eta))),
    ),
    "poisson": (lambda y, eta: stats.poisson.logpmf(y, exp(eta)), lambda eta: RNG.poisson(np.exp(eta))),
    "negative_binomial": (
        lambda y, eta, a: stats.nbinom.logpmf(y, a, a / (a + exp(eta))),
        lambda eta: RNG.negative_binomial(1, chance(-eta - 1)),
    ),
}


def measure(name, eta, x, with_peer):
    density, draw = DENSITIES[name]
    y, table = draw(eta).astype(float), {f"x{j}": x[:, j].copy() for j in range(1, WIDTH)}
    terms, others = " + ".join(table), density.__code__.co_varnames[2 : density.__code__.co_argcount]
    models = [
        getattr(jl.families, name)(
            f"y ~ {terms}", **{"trials": TRIALS} if name in ("binomial", "beta_binomial") else {}
        ),
        jl.Model(density, eta=jl.real(terms), **dict.fromkeys(others, jl.positive())),
    ]
    jobs = [lambda model=model: jl.fit_many(model, table, over={"y": y}).tic for model in models]
    if with_peer:
        logpdf = lambda theta, x, y: density(y, x @ theta[:WIDTH], *exp(theta[WIDTH:]))
        plain, free = peers.plain_jax(logpdf, logpdf, (None, 0)), np.ones((MEMBERS, WIDTH + len(others)))
        jobs.append(lambda: plain((x, y), 0.3 * free * (np.arange(free.shape[1]) % WIDTH == 0), free, 50)[2])
    firsts, answers = zip(*map(once, jobs))
    if np.mean(np.abs(answers[1] - answers[0]) < 0.02) < 0.99:
        raise SystemExit(f"The answers for {name} differ.")
    agrees = np.mean(np.abs(answers[-1] - answers[0]) < 0.02) >= 0.99
    family, ours, *theirs = (warm(job, 1.0) for job in jobs)
    peer = [f"{seconds(one)} ({one / ours:.1f}×)" if agrees else "other answers" for one in theirs]
    row(f"`{name}`", seconds(family), f"{seconds(ours)} ({ours / family:.1f})", seconds(firsts[1]), *peer)


def main():
    x = np.c_[np.ones(ROWS), RNG.normal(size=(ROWS, WIDTH - 1))]
    eta = RNG.normal([0.5, 0, 0, 0], 0.3, (MEMBERS, WIDTH)) @ x.T
    describe()
    print(f"{MEMBERS:,} responses of {ROWS} rows with {WIDTH} coefficients")
    names = sys.argv[1:]
    header("density", "family", "`jax.scipy.stats` (÷ family)", "its first call", *["plain JAX"] * (not names))
    for name in names or DENSITIES:
        measure(name, eta, x, not names)


if __name__ == "__main__":
    main()
