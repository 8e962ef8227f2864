"""The claims of docs/mathematics.md. Every prediction is a closed form, and every simulation runs on jaxlik."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy import stats as jstats
from scipy import stats

import jaxlik as jl

NORMAL = jl.families.normal("y")
MEAN = jl.families.normal("y", scale=jl.fixed(1))
LINE = jl.families.normal("y ~ x", scale=jl.fixed(1))
Z = stats.norm.ppf(0.975)


class Claim(NamedTuple):
    claim: str
    predicted: float
    simulated: float
    mcse: float = 0.0
    is_floor: bool = False  # the prediction is a lower bound

    @property
    def agrees(self):
        """Within four Monte Carlo errors, and 1% of the prediction for the terms that a limit leaves out."""
        gap = self.predicted - self.simulated
        return (gap if self.is_floor else abs(gap)) <= 4 * self.mcse + 0.01 * abs(self.predicted) + 1e-6


def read(table, column, times=1, /, **where):
    """One value of a study's table, and its Monte Carlo error."""
    for name, value in where.items():
        table = table[table[name] == value]
    return table[column].item() * times, table[f"{column}_mcse"].item() * times


def average(values):
    return np.mean(values), np.std(values, ddof=1) / math.sqrt(len(values))


def coverage(ratio):
    """Of a 95% interval whose variance is `ratio` times the true one."""
    return 2 * stats.norm.cdf(Z * math.sqrt(ratio)) - 1


def laplace(rng, n):
    """Variance 1 and kurtosis 6, so that a normal model has J = diag(1, 2), K = diag(1, 5) and t = 3.5."""
    return {"y": rng.laplace(scale=math.sqrt(0.5), size=n)}


def noise(rng, n):
    return {"y": rng.normal(size=n)}


def standard(rng, n):
    return {"x": rng.normal(size=n)}


def parabola(rng, x):
    return {"y": x["x"] ** 2 + rng.normal(size=len(x["x"]))}


def wrong_model(n, **run):
    """A normal model of Laplace data."""
    found = jl.study(laplace, NORMAL, sizes=n, criteria=("tic", "loo", "aic"), **run)
    scale, entry = {"parameter": "scale"}, {"row": "scale", "column": "scale"}
    yield Claim("target scale", 1, *read(found.targets, "target", **scale))
    yield Claim("J of the scale", 2, *read(found.matrices, "value", matrix="J", **entry))
    yield Claim("K of the scale", 5, *read(found.matrices, "value", matrix="K", **entry))
    yield Claim("n × its bias is −1/2 − (6 − 1)/8", -1.125, *read(found.estimates, "bias", n, **scale))
    yield Claim("n × its variance is K/J²", 1.25, *read(found.estimates, "variance", n, **scale))
    for kind, variance in {"sandwich": 1.25, "jackknife": 1.25, "model": 0.5, "opg": 0.2}.items():
        rate = read(found.coverage, "coverage", kind=kind, **scale)
        yield Claim(f"coverage, {kind}", coverage(variance / 1.25), *rate)
    yield Claim("2n × (true loss − target's) is t", 3.5, *read(found.losses, "excess", 2 * n))
    yield Claim("2n × (target's − training loss) is t", 3.5, *read(found.losses, "gain", 2 * n))
    yield Claim("mean effective_params is t", 3.5, *read(found.criteria, "charge", criterion="tic"))
    for name, bias in {"tic": 0, "loo": 0, "aic": 2 - 3.5}.items():
        yield Claim(f"n × bias of {name} / 2n", bias, *read(found.criteria, "bias", n, criterion=name))

    def by_precision(y, loc, precision):
        return jstats.norm.logpdf(y, loc, precision**-0.5)

    other = jl.Model(by_precision, loc=jl.real(), precision=jl.positive())
    samples = {"y": laplace(np.random.default_rng(run["seed"]), (min(run["replicates"], 1000), n))["y"]}
    fits, others = (jl.fit_many(model, {}, over=samples) for model in (NORMAL, other))
    yield Claim("largest eigenvalue of J⁻¹K", 2.5, *average(fits.information_ratios[:, 0]))
    yield Claim("White's test rejects", 1, *average(fits.information_test("asymptotic").pvalue <= 0.05))
    yield Claim("change in t with the parameterisation", 0, *average(fits.effective_params - others.effective_params))


def influence(n, replicates, seed):
    """The same model and data, moved a little."""
    y = laplace(np.random.default_rng(seed), (min(replicates, 1000), n))["y"]
    fits = jl.fit_many(NORMAL, {}, over={"y": y})
    values = fits.influence()[:, :, 1]

    def scales(weights, rows=y):
        over = {"y": rows, "w": np.broadcast_to(weights, rows.shape)}
        return jl.fit_many(NORMAL, {}, over=over, weights="w").estimate[:, 1] - fits.estimate[:, 1]

    def slope(change, predicted):
        ratio = (change * predicted).sum() / (predicted**2).sum()
        return ratio, average((change - ratio * predicted) * predicted / np.mean(predicted**2))[1]

    mass, extended = 1e-3, np.column_stack([y, np.full(len(y), 3.0)])
    moved = scales(np.append(np.full(n, (1 - mass) / n), mass), extended) / mass
    yield Claim("a mass at 3 moves the scale by ψ(3) = (3² − 1)/2", 4, *average(moved))
    yield Claim("dropping a row: change against −ψ/n", 1, *slope(scales(np.arange(n) > 0), -values[:, 0] / n))
    weights = 1 + 0.5 * (-1.0) ** np.arange(n)
    yield Claim("reweighting: change against the mean of wψ", 1, *slope(scales(weights), values @ weights / n))


def right_model(n, **run):
    """A normal model of normal data."""
    found = jl.study(noise, NORMAL, sizes=n, kinds=("model", "opg"), criteria=("tic", "aic"), **run)
    yield Claim("n × variance of the scale is 1/J", 0.5, *read(found.estimates, "variance", n, parameter="scale"))
    for kind in ("model", "opg"):
        yield Claim(f"coverage, {kind}", 0.95, *read(found.coverage, "coverage", kind=kind, parameter="scale"))
    yield Claim("mean effective_params is k", 2, *read(found.criteria, "charge", criterion="tic"))
    yield Claim("n × bias of aic / 2n", 0, *read(found.criteria, "bias", n, criterion="aic"))
    shape = min(run["replicates"], 1000), 10 * n
    fits = jl.fit_many(NORMAL, {}, over=noise(np.random.default_rng(run["seed"]), shape))
    yield Claim("on 10n rows: mean eigenvalue of J⁻¹K", 1, *average(fits.information_ratios.mean(axis=1)))
    yield Claim("… White's test rejects", 0.05, *average(fits.information_test("asymptotic").pvalue <= 0.05))


def other_samples(n, replicates, seed):
    """The mean of dependent or weighted rows."""

    def clusters(rng, n):
        return {"g": np.arange(n) // 5, "y": np.repeat(rng.normal(size=n // 5), 5) + rng.normal(size=n)}

    def series(rng, n):
        shocks = rng.normal(size=n + 1)
        return {"y": shocks[1:] + shocks[:-1]}

    run = {"sizes": n, "replicates": replicates, "seed": seed, "criteria": "tic"}
    found = jl.study(clusters, MEAN, cluster="g", kinds=("cluster", "sandwich"), **run)
    yield Claim("clusters of 5: coverage, cluster", 0.95, *read(found.coverage, "coverage", kind="cluster"))
    yield Claim("… coverage, sandwich", coverage(2 / 6), *read(found.coverage, "coverage", kind="sandwich"))
    yield Claim("… n × bias of tic / 2n", 0, *read(found.criteria, "bias", n))
    found = jl.study(series, MEAN, lags=9, kinds="hac", **run)
    yield Claim("moving average: n × variance", 4, *read(found.estimates, "variance", n))
    yield Claim("… n × hac with 9 lags is 2 + 2·0.9", 3.8, *read(found.coverage, "estimated_variance", n))

    # Positive rows are sampled three times as often as the others, and weighted to undo that.
    rng = np.random.default_rng(seed)
    y = np.abs(rng.normal(size=(replicates, n))) * rng.choice([1, -1], (replicates, n), p=[0.75, 0.25])
    low, high = jl.fit_many(MEAN, {}, over={"y": y, "w": np.where(y > 0, 1, 3)}, weights="w").confint()[:, 0].T
    yield Claim("sampling weights: coverage, sandwich", 0.95, *average((low < 0) & (high > 0)))

    # A ridge of strength n halves the mean, and so its covariance with the data.
    found = jl.study(noise, MEAN, penalty=lambda params: n * jnp.sum(params["loc"] ** 2) / 2, kinds=(), **run)
    yield Claim("ridge of strength n: n × optimism", 0.5, *read(found.losses, "optimism", n))
    yield Claim("… mean effective_params", 0.5, *read(found.criteria, "charge"))


def useless_terms(n, **run):
    """How often a useless factor wins, in 200 rows whatever n. Its levels rest on one row, two rows or one cluster."""

    def shares(labels, size, **options):
        def factor(rng, n):
            return {"g": labels}

        def truth(rng, x):
            return noise(rng, len(x["g"]))

        candidates = {"none": MEAN, "factor": LINE.update(loc="C(g)")}
        options |= {"regressors": factor, "designs": "fixed", "kinds": (), "population": 2**16}
        choices = jl.study(truth, candidates, sizes=size, criteria=("tic", "aic", "auto"), **options, **run).choices
        return lambda name: read(choices, "share", criterion=name, candidate="factor")

    share = shares((np.arange(200) == 0).astype(int), 200)
    yield Claim("one row of 200: tic, P(χ²₁ > 2/n)", stats.chi2.sf(2 / 200, 1), *share("tic"))
    yield Claim("… aic, P(χ²₁ > 2)", stats.chi2.sf(2, 1), *share("aic"))
    yield Claim("… auto, likewise", stats.chi2.sf(2, 1), *share("auto"))
    share = shares(np.maximum(10 - np.arange(200) // 2, 0), 200)
    yield Claim("ten levels of two rows: tic, P(F₁₀,₁₀ > 1)", 0.5, *share("tic"))
    yield Claim("… aic, P(χ²₁₀ > 20)", stats.chi2.sf(20, 10), *share("aic"))
    yield Claim("… auto, P(F₁₀,₁₀ > 3)", stats.f.sf(3, 10, 10), *share("auto"))
    share = shares(np.arange(200) // 10, 200, cluster="g")
    yield Claim("a level for each of 20 clusters: tic", 1, *share("tic"))
    yield Claim("… aic, P(χ²₁₉ > 38)", stats.chi2.sf(38, 19), *share("aic"))


def regression(n, **run):
    """A line fitted to y = x² + noise."""
    common = {"regressors": standard, "sizes": n, **run}
    kinds, criteria = ("sandwich", "conditional"), ("tic", "in_sample_tic")
    found = jl.study(parabola, LINE, designs=("redrawn", "fixed"), kinds=kinds, criteria=criteria, **common)
    slope, redrawn, fixed = {"parameter": "loc.x"}, {"design": "redrawn"}, {"design": "fixed"}
    yield Claim("target intercept", 1, *read(found.targets, "target", parameter="loc.Intercept", **redrawn))
    yield Claim("target slope", 0, *read(found.targets, "target", **slope, **redrawn))
    for name, value in {"J": 1, "K": 11, "K_c": 1}.items():
        entry = read(found.matrices, "value", matrix=name, row="loc.x", column="loc.x", **redrawn)
        yield Claim(f"{name} of the slope", value, *entry)
    yield Claim("n × variance of the slope, x redrawn", 11, *read(found.estimates, "variance", n, **slope, **redrawn))
    yield Claim("… x fixed", 1, *read(found.estimates, "variance", n, **slope, **fixed))
    # Without noise, the estimate is the target at the sample's own regressors.
    exact = jl.study(lambda rng, x: {"y": x["x"] ** 2}, LINE, kinds=(), criteria=(), **common)
    yield Claim("… of the target at the sample's x", 10, *read(exact.estimates, "variance", n, **slope))
    for design, kind in (("redrawn", "sandwich"), ("fixed", "conditional")):
        rate = read(found.coverage, "coverage", design=design, kind=kind, **slope)
        yield Claim(f"coverage, x {design}, {kind}", 0.95, *rate)
    for loss, trace in {"extra-sample": 14, "in-sample": 2}.items():
        yield Claim(f"n × {loss} optimism", trace, *read(found.losses, "optimism", n, loss=loss, **redrawn))
    bias = read(found.criteria, "bias", n, loss="extra-sample", criterion="tic", **redrawn)
    yield Claim("n × bias of tic / 2n, extra-sample", 0, *bias)
    yield Claim("n × in-sample excess is 2/2 − 12/2", -5, *read(found.losses, "excess", n, loss="in-sample", **redrawn))

    # Neighbours in the tails are far apart, so matching takes some misfit for noise, and nears its limit from above.
    matched = read(found.criteria, "charge", loss="in-sample", criterion="in_sample_tic", **redrawn)
    yield Claim("in_sample_tic charges, at least", 2, *matched, is_floor=True)
    rng, shape = np.random.default_rng(run["seed"]), (max(run["replicates"] // 250, 2), 50 * n)
    x = rng.normal(size=shape)
    fits = jl.fit_many(LINE, {}, over={"x": x, "y": x**2 + rng.normal(size=shape)})
    yield Claim("… on 50n rows", 2, *average(fits.in_sample_cross_entropy * fits.n + fits.loglik))

    def uneven(rng, x):
        return {"y": x["x"] * rng.normal(size=len(x["x"]))}

    found = jl.study(uneven, LINE, kinds=(), criteria=(), **common)
    for loss in ("extra-sample", "in-sample"):
        yield Claim(f"right mean, y = x·noise: n × {loss} optimism", 4, *read(found.losses, "optimism", n, loss=loss))


def bounds(n, replicates, seed):
    """Nine fixed normal densities of uniform data. Their losses are bounded, and their risks are known."""
    means, rng = np.linspace(-0.2, 0.6, 9), np.random.default_rng(seed)
    risks, width = (1 / 3 + means**2) / 2, (1 + np.abs(means)) ** 2 / 2
    events = {}
    for replicate in range(min(replicates, 2000)):
        losses = (rng.uniform(-1, 1, n) - means[:, None]) ** 2 / 2
        for method in ("hoeffding", "bernstein", "bootstrap"):
            allowance = jl.oracle.allowance(losses, method, width=width, draws=500, seed=replicate)
            events.setdefault(method, []).append((np.abs(losses.mean(axis=1) - risks) <= allowance).all())
        choice = jl.oracle.choose(losses, allowance)
        terms = [choice.compare(risks, comparator) for comparator in range(len(means))]
        events.setdefault("basic", []).append(all(one.risk_difference <= one.bound + 1e-12 for one in terms))
        events.setdefault("oracle", []).append(risks[choice.selected] <= (risks + 2 * allowance).min())
    yield Claim("the basic inequality holds", 1, *average(events["basic"]))
    for method in ("hoeffding", "bernstein"):
        yield Claim(f"all {method} allowances hold, at least", 0.95, *average(events[method]), is_floor=True)
    yield Claim("all bootstrap allowances hold", 0.95, *average(events["bootstrap"]))
    yield Claim("the oracle bound holds with those, at least", 0.95, *average(events["oracle"]), is_floor=True)


SECTIONS = {
    "A normal model of Laplace data": wrong_model,
    "Influence, in the same fits": influence,
    "A normal model of normal data": right_model,
    "Dependent, weighted and penalised means": other_samples,
    "How often a useless factor wins": useless_terms,
    "A line fitted to y = x² + noise": regression,
    "Nine fixed densities of uniform data": bounds,
}


def claims(replicates=10_000, n=2000, seed=0):
    """A table for each section."""
    tables = {}
    for heading, section in SECTIONS.items():
        rows = list(section(n=n, replicates=replicates, seed=seed))
        table = pd.DataFrame(rows).drop(columns="is_floor").round(4)
        tables[heading] = table.assign(simulated=table["simulated"] + 0.0, agrees=[one.agrees for one in rows])  # no −0
    return tables
