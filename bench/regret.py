"""Each criterion's regret where the risks are known: `python bench/regret.py [replicates]`.

The candidates are the 16 subsets of four regressors. A replicate's regret is the true cross-entropy of the chosen fit
less that of the best of the 16 fits, times 2n, which is the criteria's own scale.
"""

import sys
import warnings

import numpy as np

import jaxlik as jl

NAMES = ["a", "b", "c", "d"]
CRITERIA = ["auto", "tic", "in_sample_tic", "loo", "cv", "aic", "aicc", "bic"]
SPARSE, TAPERED = np.array([0.5, 0, 0, 0]), np.array([0.5, 0.25, 0.18, 0.12])
CLUSTER = 10  # rows


def normal(rng, shape):
    return rng.normal(size=shape)


def skewed(rng, shape):
    """Lognormal, with mean 0 and variance 1."""
    return (rng.lognormal(size=shape) - np.exp(0.5)) / np.sqrt(np.e * (np.e - 1))


def clustered(rng, shape):
    shared = np.repeat(rng.normal(size=(*shape[:-1], shape[-1] // CLUSTER)), CLUSTER, axis=-1)
    return np.sqrt(0.7) * shared + np.sqrt(0.3) * rng.normal(size=shape)


def linear(beta, draw=normal, spread=lambda x: 1.0, noise=normal):
    """Regressors and noise are uncorrelated with variance 1, which gives a normal fit's risk in closed form."""

    def sample(rng, replicates, n):
        x = draw(rng, (4, replicates, n))
        return x, np.tensordot(beta, x, 1) + spread(x) * noise(rng, (replicates, n))

    def risk(intercept, slopes, scale):
        return np.log(scale) + (1 + intercept**2 + ((slopes - beta) ** 2).sum(axis=1)) / (2 * scale**2)

    return jl.families.normal, sample, risk


def overdispersed(beta):
    """Negative binomial counts with mean 5 exp(βx) and size 1, fitted as Poisson."""

    def sample(rng, replicates, n):
        x = normal(rng, (4, replicates, n))
        return x, rng.poisson(5 * np.exp(np.tensordot(beta, x, 1)) * rng.exponential(size=(replicates, n)))

    def risk(intercept, slopes, _):
        return np.exp(intercept + (slopes**2).sum(axis=1) / 2) - 5 * np.exp(beta @ beta / 2) * (
            intercept + slopes @ beta
        )

    return jl.families.poisson, sample, risk


CASES = {
    "right model, one real term": (200, *linear(SPARSE)),
    "right model, tapering terms": (200, *linear(TAPERED)),
    "right model, few rows": (20, *linear(SPARSE)),
    "skewed regressors": (60, *linear(SPARSE, skewed)),
    "noise grows with the idle terms": (200, *linear(SPARSE, spread=lambda x: np.sqrt((x[1] ** 4 + x[2] ** 4) / 6))),
    "overdispersed counts, as Poisson": (200, *overdispersed(SPARSE)),
    "40 clusters": (400, *linear(SPARSE, clustered, noise=clustered)),
}


def regrets(name, replicates):
    n, family, sample, risk = CASES[name]
    x, y = sample(np.random.default_rng(0), replicates, n)
    options = {"cluster": np.arange(n) // CLUSTER} if "clusters" in name else {}
    candidates = jl.subsets(family(f"y ~ {' + '.join(NAMES)}"))
    result = jl.select(candidates, {}, over={"y": y, **dict(zip(NAMES, x))}, **options)
    risks = {}
    for label, fits in result.fits.items():
        found = {name.split(".")[-1]: values for name, values in zip(fits.names, fits.estimate.T)}
        slopes = np.stack([found.get(name, np.zeros(replicates)) for name in NAMES], axis=1)
        risks[label] = 2 * n * risk(found["Intercept"], slopes, found.get("scale"))
    best = np.min(list(risks.values()), axis=0)
    for criterion in CRITERIA:
        if options and criterion == "in_sample_tic":
            yield "-"
            continue
        regret = np.array([risks[label][key] for key, label in result.rerank(criterion).winners.items()]) - best
        yield f"{regret.mean():.1f} ({regret.std() / np.sqrt(replicates):.1f})"


def main(replicates=1000):
    warnings.simplefilter("error", jl.FitWarning)
    print("| truth | n | " + " | ".join(f"`{name}`" for name in CRITERIA) + " |\n" + "|---" * (2 + len(CRITERIA)) + "|")
    for name, (n, *_) in CASES.items():
        print(f"| {name} | {n} | {' | '.join(regrets(name, replicates))} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
