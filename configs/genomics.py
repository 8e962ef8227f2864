"""Simulated read counts for genomics.toml."""

import numpy as np
import pandas as pd


def reads(genes=20_000, samples=400, seed=0):
    """The samples, and a genes × samples table of counts.

    A gene's name gives its law, and ends in "changed" if treatment halves or doubles its mean, as it does for a tenth.
    """
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"treated": np.arange(samples) % 2, "depth": rng.lognormal(0, 0.3, samples)})
    law = rng.choice(["poisson", "nb", "zinb"], genes, p=[0.2, 0.6, 0.2])
    effect = np.log(2) * rng.choice([-1, 0, 1], genes, p=[0.05, 0.9, 0.05])
    mean = np.exp(rng.normal(2, 1.3, (genes, 1)) + np.outer(effect, table.treated)) * table.depth.to_numpy()
    size = rng.lognormal(1, 0.6, (genes, 1))
    mean *= np.where((law == "poisson")[:, None], 1.0, rng.gamma(size, 1 / size, mean.shape))
    mean *= rng.random(mean.shape) >= ((law == "zinb") * rng.uniform(0.1, 0.4, genes))[:, None]
    names = [f"{number:05}-{kind}{'-changed' * bool(x)}" for number, (kind, x) in enumerate(zip(law, effect))]
    return table, {"reads": pd.DataFrame(rng.poisson(mean).astype(np.int32), index=names)}
