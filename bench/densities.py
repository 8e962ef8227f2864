"""Densities that the engine was not tuned to: a user's spelling beside the built-in family and plain JAX.

python bench/densities.py
"""

import jax.numpy as jnp
import numpy as np
import peers
from jax.scipy import special, stats
from timing import describe, header, once, row, seconds, warm

import jaxlik as jl

MEMBERS, ROWS, WIDTH = 1500, 400, 4


def poisson(y, eta):
    return stats.poisson.logpmf(y, jnp.exp(eta))


def bernoulli(y, eta):
    return stats.bernoulli.logpmf(y, special.expit(eta))


def gamma(y, eta, shape):
    return stats.gamma.logpdf(y, shape, scale=jnp.exp(eta) / shape)


def student_t(y, eta, scale, df):
    return stats.t.logpdf(y, df, eta, scale)


def negative_binomial(y, eta, size):
    return stats.nbinom.logpmf(y, size, size / (size + jnp.exp(eta)))


def with_product(density, others):
    return [
        lambda y, x, beta: density(y, x @ beta),
        lambda y, x, beta, a: density(y, x @ beta, a),
        lambda y, x, beta, a, b: density(y, x @ beta, a, b),
    ][others]


def measure(density, others, y, x):
    table, over = {f"x{j}": x[:, j].copy() for j in range(1, WIDTH)}, {"y": y}
    terms, positives = " + ".join(table), dict.fromkeys(others, jl.positive())
    models = [
        getattr(jl.families, density.__name__)(f"y ~ {terms}"),
        jl.Model(density, eta=jl.real(terms), **positives),
        jl.Model(with_product(density, len(others)), beta=jl.real(shape=WIDTH), **dict(zip("ab", positives.values()))),
    ]
    logpdf = lambda theta, x, y: density(y, x @ theta[:WIDTH], *jnp.exp(theta[WIDTH:]))
    plain, free = peers.plain_jax(logpdf, logpdf, (None, 0)), np.ones((MEMBERS, WIDTH + len(others)))
    jobs = [lambda model=model: jl.fit_many(model, table | {"x": x}, over=over).tic for model in models]
    jobs.append(lambda: plain((x, y), 0.3 * free * (np.arange(free.shape[1]) % WIDTH == 0), free, 50)[2])
    answers = [once(job)[1] for job in jobs]
    if any(np.mean(np.abs(answer - answers[0]) < 0.02) < 0.99 for answer in answers):
        raise SystemExit(f"The answers for {density.__name__} differ.")
    family, formula, product, theirs = (warm(job, 1.0) for job in jobs)
    cells = f"{seconds(formula)} ({formula / family:.1f})", f"{seconds(product)} ({product / formula:.1f})"
    row(density.__name__, seconds(family), *cells, f"{seconds(theirs)} ({theirs / formula:.1f}×)")


def main():
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(ROWS), rng.normal(size=(ROWS, WIDTH - 1))]
    eta = rng.normal([0.5, 0, 0, 0], 0.3, (MEMBERS, WIDTH)) @ x.T
    describe()
    print(f"{MEMBERS:,} responses of {ROWS} rows with {WIDTH} coefficients")
    header("density", "family", "`jax.scipy.stats` (÷ family)", "with `x @ beta` (÷ formula)", "plain JAX (÷ formula)")
    measure(poisson, [], rng.poisson(np.exp(eta)).astype(float), x)
    measure(bernoulli, [], (rng.logistic(size=eta.shape) < eta).astype(float), x)
    measure(gamma, ["shape"], rng.gamma(2.0, np.exp(eta) / 2), x)
    measure(student_t, ["scale", "df"], eta + rng.standard_t(3, eta.shape), x)
    measure(negative_binomial, ["size"], rng.negative_binomial(1, 1 / (1 + np.exp(eta + 1))).astype(float), x)


if __name__ == "__main__":
    main()
