"""The check that a density integrates to 1."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special
from jax.scipy import stats as jstats
from scipy import stats

import jaxlik as jl
from jaxlik.inference.mass import total_mass
from jaxlik.model.density import SUPPORTS

HONEST = {
    "far from 0": (stats.norm(1e9, 1), "real"),
    "tiny units": (stats.norm(0, 1e-30), "real"),
    "huge units": (stats.lognorm(5, scale=1e40), "positive"),
    "cauchy": (stats.cauchy(-7, 1e-6), "real"),
    "no mean": (stats.t(0.4), "real"),
    "pole at 0": (stats.gamma(0.05), "positive"),
    "poles at both ends": (stats.beta(0.3, 0.4), "unit"),
    "jumps": (stats.truncnorm(3, 3.001), "real"),
    "moving support": (stats.genextreme(0.7), "real"),
    "rare counts": (stats.poisson(1e-3), "counts"),
    "large counts": (stats.poisson(1e9), "counts"),
    "spread counts": (stats.nbinom(0.3, 1e-7), "counts"),
    "heavy counts": (stats.zipf(1.8), "counts"),
}


def bounds(logpdf, draws, support):
    with np.errstate(all="ignore"):
        return [one[0] for one in total_mass(logpdf, draws[:1], draws[None], SUPPORTS[support])]


@pytest.mark.parametrize("name", HONEST)
def test_total_mass_is_bracketed_closely_in_any_units(name):
    law, support = HONEST[name]
    logpdf = law.logpmf if support == "counts" else law.logpdf
    low, total, high = bounds(logpdf, law.rvs(64, random_state=0).astype(float), support)
    assert 0.99 < low < 1 + 1e-4 and 1 - 1e-4 < high < 1.02 and total == pytest.approx(1, abs=1e-3)


def test_a_narrow_peak_far_from_the_draws_is_found():
    low, _, high = bounds(stats.norm(5e4, 1e-2).logpdf, np.linspace(0, 1, 64), "real")
    assert 0.99 < low < 1 < high < 1.01


def test_mass_out_of_reach_widens_the_bounds():
    law = stats.beta(1, 0.01)
    low, _, high = bounds(law.logpdf, np.linspace(0.1, 0.99, 64), "unit")
    assert low < 0.5 and high > 1


def kernel(y, loc, scale):
    return -(((y - loc) / scale) ** 2) / 2 - jnp.log(scale)


def test_select_refuses_a_dropped_constant_unless_told_not_to_check():
    data = {"y": 1e9 + np.random.default_rng(0).normal(size=100)}
    model = lambda **extras: jl.Model(jl.Density(kernel, **extras), loc=jl.real(init=1e9), scale=jl.positive())
    with pytest.raises(jl.InputError, match="'mine'.*2.507.*constant"):
        jl.select({"mine": model(support="real")}, data)
    check = jl.check_density(model(support="real"), data)
    assert not check and check.total == pytest.approx(np.sqrt(2 * np.pi), rel=1e-4)
    assert jl.select([model(support="real", normalised=True)], data).best.ok
    with pytest.raises(jl.InputError, match="no support"):
        jl.check_density(jl.select([model()], data).best)


@pytest.mark.parametrize("has_factorial", [True, False])
def test_counts_are_summed_in_each_groups_own_rows(has_factorial):
    def poisson(y, mean):
        return y * jnp.log(mean) - mean - has_factorial * special.gammaln(y + 1.0)

    rng, group = np.random.default_rng(1), np.arange(100) % 2
    data = {"y": rng.poisson(np.where(group, 3, 1e7)), "g": group}
    fits = jl.fit_many(jl.Model(jl.Density(poisson, support="counts"), mean=jl.positive()), data, by="g")
    assert jl.check_density(fits).ok == has_factorial


def test_censoring_and_truncation_raise_no_alarm():
    density = jl.Density(
        lambda y, mean: jstats.expon.logpdf(y, scale=mean),
        support="positive",
        logcdf=lambda y, mean: jnp.log(-jnp.expm1(-y / mean)),
        logsf=lambda y, mean: -y / mean,
    )
    rng = np.random.default_rng(2)
    floor = rng.uniform(1, 2, 100)
    loss = floor + rng.exponential(3, 100)
    model = jl.censored(jl.truncated(jl.Model(density, mean=jl.positive()), lower="floor"), right="capped")
    found = jl.select([model], {"y": np.minimum(loss, 5), "capped": loss > 5, "floor": floor})
    assert jl.check_density(found.best).total == pytest.approx(1, abs=1e-4)
