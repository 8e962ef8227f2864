"""Studies against closed forms. A simulated value must lie within four of its own Monte Carlo errors."""

import math
import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import jaxlik as jl
from jaxlik.study.averages import mean

N = 50
SMALL = {"replicates": 2000, "population": 2**16, "sizes": N}
LINE = jl.families.normal("y ~ x", scale=jl.fixed(1))
MEAN = jl.families.normal("y", scale=jl.fixed(1))
CONSTANT = math.log(2 * math.pi) / 2


def regressors(rng, n):
    return {"x": rng.normal(size=n)}


def grid(rng, n):
    return {"x": np.linspace(-1, 2, n)}


def parabola(rng, x):
    return {"y": x["x"] ** 2 + rng.normal(size=len(x["x"]))}


def noise(rng, n):
    return {"y": rng.normal(size=n)}


def assert_near(rows, column, expected):
    assert len(rows)
    error = np.abs(rows[column].to_numpy() - expected)
    assert (error <= 4 * rows[f"{column}_mcse"].to_numpy() + 1e-7).all(), (rows[[column, f"{column}_mcse"]], expected)


@pytest.fixture(scope="module")
def redrawn():
    return jl.study(parabola, LINE, regressors=regressors, criteria=("tic", "aic"), **SMALL)


@pytest.fixture(scope="module")
def fixed():
    return jl.study(parabola, jl.subsets(LINE), regressors=grid, designs="fixed", criteria="aic", **SMALL)


def test_the_target_and_its_matrices_are_those_of_the_closed_form(redrawn):
    assert_near(redrawn.targets, "target", [1, 0])
    for name, diagonal in {"J": [1, 1], "K": [3, 11], "K_c": [1, 1]}.items():
        assert_near(redrawn.matrices.query(f"matrix == {name!r}"), "value", np.diag(diagonal).ravel())
    assert_near(redrawn.losses, "trace", [14, 2])
    assert_near(redrawn.losses, "at_target", CONSTANT + 3 / 2)
    assert_near(redrawn.estimates, "predicted_variance", np.array([3, 11]) / N)
    assert redrawn.matrix("K").index.tolist() == ["loc.Intercept", "loc.x"]


def test_the_in_sample_optimism_of_least_squares_is_exactly_aics(redrawn):
    assert_near(redrawn.losses.query("loss == 'in-sample'"), "optimism", 2 / N)
    assert_near(redrawn.criteria.query("loss == 'in-sample' and criterion == 'aic'"), "bias", 0)


def test_each_replicates_true_loss_matches_the_integral(redrawn):
    a, b = redrawn.draws.pivot(index="replicate", columns="parameter", values="estimate").to_numpy().T
    excess = redrawn.draw_losses["true"] - redrawn.losses["at_target"][0]
    np.testing.assert_allclose(excess, ((a - 1) ** 2 + b**2) / 2, atol=0.02, rtol=0.03)


def test_a_fixed_design_has_its_own_target_and_variance(fixed):
    design = np.vander(grid(None, N)["x"], 2, increasing=True)
    rows, variance = fixed.estimates.query("candidate == 'x'"), np.diag(np.linalg.inv(design.T @ design))
    assert_near(rows, "target", np.linalg.lstsq(design, design[:, 1] ** 2)[0])
    assert_near(rows, "variance", variance)
    assert_near(rows, "predicted_variance", variance)
    assert_near(rows, "bias", 0)
    coverage = fixed.coverage.query("candidate == 'x'")
    assert_near(coverage.query("kind == 'model'"), "coverage", 0.95)
    assert (coverage.query("kind == 'sandwich'")["coverage"] > 0.97).all()
    assert_near(fixed.losses, "excess", np.array([1, 2]) / (2 * N))


def test_regret_and_choices_of_a_useless_slope():
    def truth(rng, x):
        return noise(rng, len(x["x"]))

    result = jl.study(truth, jl.subsets(LINE), regressors=grid, designs="fixed", criteria=("aic", "bic"), **SMALL)
    # The slope wins if z² exceeds the charge, and then costs z²/2n.
    charges = np.array([2, math.log(N)])
    assert_near(result.choices.query("candidate == 'x'"), "share", stats.chi2.sf(charges, 1))
    assert_near(result.regret, "regret", stats.chi2.sf(charges, 3) / (2 * N))


def test_bias_and_loss_are_exact_beyond_first_order():
    n = 12
    result = jl.study(noise, jl.families.normal("y"), criteria="aic", **SMALL | {"sizes": n})
    root = math.sqrt(2 / n) * math.gamma(n / 2) / math.gamma((n - 1) / 2)
    assert_near(result.estimates, "bias", [0, root - 1])
    assert_near(result.losses, "optimism", 2 / (n - 3))
    assert_near(result.coverage.query("kind == 'model' and parameter == 'loc'"), "coverage", _t_coverage(n))
    # The control variate is worth many replicates.
    assert result.estimates["bias_mcse"][1] < math.sqrt(result.estimates["variance"][1] / 2000) / 3


def _t_coverage(n):
    return 2 * stats.t.cdf(stats.norm.ppf(0.975) * math.sqrt((n - 1) / n), n - 1) - 1


def test_failed_replicates_are_counted_and_the_rest_are_described():
    def truth(rng, n):
        return {"y": (rng.random(n) < 0.1).astype(float)}

    model, n = jl.families.normal("y"), 12  # the scale runs to 0 in a sample of zeros
    with pytest.warns(jl.FitWarning, match="fits failed") as caught:
        result = jl.study(truth, model, criteria="aic", kinds="model", **SMALL | {"sizes": n})
    failed = int(result.statuses["failed"][0])
    assert len(caught) == 1 and not result.ok and f"! {failed:,} of 2,000" in result.summary().text()
    assert abs(failed / 2000 - 0.9**n) < 0.04
    for name in ("estimates", "coverage", "losses", "criteria", "regret"):
        table = getattr(result, name)
        assert (table["failed"] == failed).all() and (table["used"] == 2000 - failed).all()
    assert_near(result.estimates.query("parameter == 'loc'"), "bias", 0.1 / (1 - 0.9**n) - 0.1)


def test_a_sample_that_lacks_a_level_is_a_failure():
    def truth(rng, n):
        return noise(rng, n) | {"g": rng.choice(["a", "b"], n, p=[0.9, 0.1])}

    with pytest.warns(jl.FitWarning, match="lacks a level"):
        result = jl.study(truth, LINE.update(loc="g"), criteria="aic", kinds="model", **SMALL | {"sizes": 20})
    assert abs(result.statuses["lacks_level"][0] / 2000 - 0.9**20) < 0.03
    assert_near(result.estimates, "bias", 0)


def test_clustered_rows_have_the_variance_of_their_sums():
    def truth(rng, n):
        return {"g": np.arange(n) // 5, "y": np.repeat(rng.normal(size=n // 5), 5) + rng.normal(size=n)}

    result = jl.study(truth, MEAN, cluster="g", criteria="tic", **SMALL)
    assert_near(result.estimates, "predicted_variance", 6 / N)
    assert_near(result.coverage.query("kind == 'cluster'"), "estimated_variance", 6 / N)
    assert_near(result.criteria, "bias", 0)


def test_a_seed_fixes_each_cell_whatever_else_is_run(redrawn):
    def estimates(**changes):
        result = jl.study(parabola, LINE, regressors=regressors, criteria=(), kinds=(), **SMALL | changes)
        result.summary()
        return result.draws.query("n == @N")["estimate"].to_numpy()

    np.testing.assert_array_equal(estimates(sizes=[N - 1, N]), redrawn.draws["estimate"])
    assert (estimates(seed=1) != redrawn.draws["estimate"]).all()


def test_samples_are_drawn_a_chunk_at_a_time():
    lengths = []

    def truth(rng, n):
        lengths.append(n)
        return noise(rng, n)

    result = jl.study(truth, MEAN, criteria="aic", kinds="model", **SMALL | {"sizes": 400})
    assert max(lengths) <= 2**18 and sum(lengths[1:]) == 2000 * 400
    assert result.draws["estimate"].nunique() == 2000


def test_candidates_with_nothing_to_estimate_have_their_known_risks():
    result = jl.study(noise, jl.grid(MEAN, loc=[0.0, 0.2]), criteria="aic", **SMALL)
    assert_near(result.losses, "true", CONSTANT + np.array([0.5, 0.52]))
    assert_near(result.regret, "regret", 0.02 * stats.norm.sf(0.1 * math.sqrt(N)))


def test_claims_of_the_theory_config_hold_and_are_in_the_manual():
    root = Path(__file__).parents[1]
    theory, manual = runpy.run_path(root / "configs/theory.py"), (root / "docs/mathematics.md").read_text("utf-8")
    for claim in [*theory["influence"](1000, 50, 0), *theory["bounds"](100, 200, 0)]:
        assert claim.agrees and f"| {claim.claim} |" in manual
    assert not theory["Claim"]("false", 1, 1.1, 0.01).agrees


def test_a_control_is_averaged_over_the_failures_too():
    control = np.random.default_rng(0).normal(size=100_000)
    found = mean(np.where(control > 0, control, np.nan), control)
    assert abs(found.value - math.sqrt(2 / math.pi)) < 4 * found.mcse < 0.02


def test_the_summary_shows_the_verdict_and_every_table(fixed):
    text = fixed.summary().text()
    assert text.index("All 4,000 fits have a verified maximum") < text.index("Estimates") < text.index("Regret")
    assert "<table>" in fixed._repr_html_()


@pytest.mark.parametrize(
    ("truth", "changes", "complaint"),
    [
        (noise, {"sizes": 0}, "whole number"),
        (noise, {"sizes": []}, "at least one size"),
        (noise, {"replicates": 1}, "replicates"),
        (noise, {"level": 95}, "level"),
        (noise, {"seed": -1}, "seed"),
        (noise, {"designs": "fixed"}, "needs regressors"),
        (noise, {"kinds": "sandwhich"}, "Did you mean 'sandwich'"),
        (noise, {"kinds": "hac"}, "lags="),
        (noise, {"criteria": "dic"}, "no criterion"),
        ({"y": [1.0]}, {}, "are functions"),
        (lambda rng, n: rng.normal(size=n), {}, "dict of columns"),
        (lambda rng, n: noise(rng, N), {}, "second argument"),
        (lambda rng, n: {"y": np.full(n, np.nan)}, {}, "NaN"),
        (lambda rng, n: {"z": np.ones(n)}, {}, "no column 'y'"),
    ],
)
def test_wrong_input_is_refused(truth, changes, complaint):
    with pytest.raises(jl.InputError, match=complaint):
        jl.study(truth, MEAN, **SMALL | changes)


def test_a_candidate_without_a_target_is_refused():
    with pytest.raises(jl.InputError, match="has no target.*singular"):
        jl.study(parabola, LINE.update(loc="x + I(2 * x)"), regressors=regressors, **SMALL)
