"""Simulated claims for actuary.toml: each segment has its own law, and each policy a deductible and a limit."""

import numpy as np
import pandas as pd


def claims(segments=3000, typical=250, seed=0):
    """Losses above the deductible, capped at the limit. `law` is the family that generated the segment."""
    rng = np.random.default_rng(seed)
    segment = np.repeat(np.arange(segments), np.ceil(typical * rng.lognormal(0, 0.8, segments)).astype(int))
    n = len(segment)
    scale, shape = rng.lognormal(8.3, 0.5, segments)[segment], rng.uniform(0, 1, segments)[segment]
    laws = {
        "lognormal": rng.lognormal(0, 0.8 + 0.8 * shape),
        "gamma": rng.gamma(0.7 + 2 * shape),
        "weibull": rng.weibull(0.6 + shape),
        "pareto": 2 * rng.pareto(1.5 + 1.5 * shape),
        "loglogistic": np.exp(rng.logistic(0, 1 / (1.5 + 1.5 * shape))),
    }
    law = segment % len(laws)
    loss = scale * np.array(list(laws.values()))[law, np.arange(n)]
    deductible, limit = rng.choice([250.0, 500.0, 1000.0], n), rng.choice([25e3, 100e3, 500e3], n)
    table = pd.DataFrame(
        {
            "segment": segment,
            "law": pd.Categorical.from_codes(law, list(laws)),
            "loss": np.minimum(loss, limit),
            "deductible": deductible,
            "at_limit": (loss >= limit).astype(int),
        }
    )
    return table[loss > deductible].reset_index(drop=True)
