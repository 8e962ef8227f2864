"""How often the oracle bounds hold, and how loose they are, where the risks are known: `python bench/oracle.py`.

`slack` is the factor by which every allowance could shrink and still hold, all at once, 95% of the time.
"""

import sys

import numpy as np
from scipy.special import expit

import jaxlik as jl
from jaxlik import oracle

ALPHA = 0.05
POINTS = np.linspace(-2, 2, 9)  # the regressor is uniform on these, so a risk is a short sum
TRUTH = expit(POINTS + 0.3 * POINTS**2)


def binary():
    """49 fixed logistic regressions, none of them right."""
    coefficients = np.stack(np.meshgrid(np.linspace(-0.6, 1.2, 7), np.linspace(0.1, 1.9, 7)), -1).reshape(-1, 2)
    cells = {"x": np.tile(POINTS, 2), "y": np.repeat([0, 1], 9)}
    table = oracle.losses(jl.families.bernoulli("y ~ x"), cells, {"prob": coefficients})
    mass = np.r_[1 - TRUTH, TRUTH] / 9
    return lambda rng, n: table[:, rng.choice(18, n, p=mass)], table @ mass, np.ptp(table, axis=1)


def unbounded():
    """49 fixed normal densities for exponential data, whose losses are very skewed."""
    loc, scale = (one.reshape(-1, 1) for one in np.meshgrid(np.linspace(0.4, 1.6, 7), np.linspace(0.7, 1.6, 7)))
    risks = np.log(scale) + (1 + (loc - 1) ** 2) / (2 * scale**2)
    return lambda rng, n: np.log(scale) + (rng.exponential(size=n) - loc) ** 2 / (2 * scale**2), risks.ravel(), None


def fixed_class(draw, risks, width, method, n, replicates):
    rng, rows = np.random.default_rng(0), []
    for _ in range(replicates):
        losses = draw(rng, n)
        a = oracle.allowance(losses, method, alpha=ALPHA, width=None if method == "bootstrap" else width, draws=400)
        choice = oracle.choose(losses, a)
        terms = [choice.compare(risks, q) for q in range(len(risks))]
        is_basic = all(one.risk_difference <= one.bound + 1e-12 for one in terms)
        excess, bound = risks[choice.selected] - risks.min(), np.min(risks + 2 * a) - risks.min()
        usage = np.max(np.abs(choice.empirical_risk - risks) / a)
        rows.append((is_basic, usage <= 1, excess <= bound, bound, excess, usage))
    basic, together, holds, bound, excess, _ = np.mean(rows, axis=0)
    slack = 1 / np.quantile([row[-1] for row in rows], 1 - ALPHA)
    return f"{basic:.1%} | {together:.1%} | {holds:.1%} | {slack:.2f} | {bound:.3f} | {excess:.4f}"


def certificates(method, n, replicates):
    """The 4 subsets of a logistic regression on x and an idle regressor."""
    rng, rows = np.random.default_rng(0), []
    candidates = jl.subsets(jl.families.bernoulli("y ~ x + idle"))
    cells = {"x": np.tile(POINTS, 4), "idle": np.tile(np.repeat([-1.0, 1.0], 9), 2), "y": np.repeat([0, 1], 18)}
    mass = np.r_[1 - TRUTH, 1 - TRUTH, TRUTH, TRUTH] / 18
    for _ in range(replicates):
        drawn = rng.choice(36, 2 * n, p=mass)
        found = oracle.certify(candidates, {name: one[drawn] for name, one in cells.items()}, method=method, draws=400)
        logpdfs = np.array([found.fits[label].logpdf(cells) for label in found.table.candidate])
        risks = -(logpdfs if found.mixing is None else found.mixing.logpdf(logpdfs)) @ mass
        holds = (risks[0] - risks <= found.table.within + 1e-12).all()
        rows.append((found.ok, holds or not found.ok, found.bound, risks[0] - risks.min(), len(found.ruled_out)))
    given, holds, bound, excess, ruled_out = np.nanmean(rows, axis=0)
    return f"{given:.1%} | {holds:.1%} | {bound:.4f} | {excess:.5f} | {ruled_out:.1f}"


def header(*names):
    print(f"\n| {' | '.join(names)} |\n" + "|---" * len(names) + "|")


def main(replicates=1000):
    header("loss", "allowance", "n", "basic inequality", "all allowances", "oracle bound", "slack", "bound", "excess")
    for name, case in {"bounded": binary(), "skewed": unbounded()}.items():
        for method in ("hoeffding", "bernstein", "bootstrap")[2 * (name == "skewed") :]:
            for n in (200, 2000):
                print(f"| {name} | {method} | {n} | {fixed_class(*case, method, n, replicates)} |", flush=True)
    header("method", "held-out rows", "bound given", "all bounds hold", "bound", "excess", "ruled out")
    for method in ("hoeffding", "bernstein", "bootstrap"):
        for n in (200, 5000):
            print(f"| {method} | {n} | {certificates(method, n, replicates // 5)} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
