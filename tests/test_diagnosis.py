"""A fit is right, or its status and message say what is wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax.scipy import special, stats

import jaxlik as jl
from jaxlik.engine.solve import steps

RNG = np.random.default_rng(0)
X, Z = RNG.normal(size=(2, 100))
DATA = {"y": 1 + X + RNG.normal(size=100), "x": X, "z": Z, "total": X + Z}
POSITIVE = {"y": RNG.gamma(2.0, size=100)}


def normal(y, loc, scale):
    return stats.norm.logpdf(y, loc, scale)


def product(y, x, a, b):
    return normal(y, a * b * x, 1.0)


def idle(y, loc, spare):
    return normal(y, loc, 1.0)


def uniform(y, top):
    return jnp.where(y <= top, -jnp.log(top), -jnp.inf)


def outside(y, rate):
    return jnp.log(rate) + jnp.log(y)


def rooted(y, rate):
    return jnp.where(y > 0, jnp.sqrt(rate * y), 0.0) + jnp.sqrt(rate * (y > 0)) - rate


TROUBLE = [
    (jl.families.normal("y ~ x + z + total"), DATA, "singular", "loc.x, loc.z, loc.total are collinear"),
    (jl.Model(product, a=jl.real(init=1), b=jl.real(init=2)), DATA, "singular", "flat along a, b"),
    (jl.Model(idle, loc=jl.real(), spare=jl.real()), DATA, "singular", "never uses spare"),
    (jl.families.bernoulli("y ~ x + z"), DATA | {"y": (X > 0) | (Z > 9)}, "diverged", "prob.x runs to infinity"),
    (jl.families.poisson("y ~ x + z"), DATA | {"y": (Z < 1) * 3, "z": Z >= 1}, "diverged", "mean.z runs to -infinity"),
    (jl.Model(normal, loc=jl.real(), scale=jl.positive()), {"y": np.full(100, 2.5)}, "diverged", "scale runs to 0"),
    (jl.families.negative_binomial("y"), {"y": RNG.binomial(8, 0.5, 100)}, "boundary", "size runs to infinity"),
    (jl.families.normal("y ~ x"), DATA | {"y": 2 * X}, "diverged", "without bound as scale"),
    (jl.Model(uniform, top=jl.positive(init=50)), POSITIVE, "stalled", "top"),
    (jl.Model(outside, rate=jl.positive()), {"y": np.r_[1.0, 2, -1, 4]}, "invalid", r"1 of 4 rows \(2,"),
    (jl.Model(rooted, rate=jl.positive()), {"y": np.r_[1.0, 0, 2, 3]}, "invalid", "rate for rows 1 .*jnp.where"),
]


@pytest.mark.parametrize(("model", "data", "status", "words"), TROUBLE, ids=[case[3] for case in TROUBLE])
def test_trouble_is_named(model, data, status, words):
    with pytest.warns(jl.FitWarning, match=words) as caught:
        fit = jl.fit(model, data)
    assert (fit.status, len(caught)) == (status, 1)
    assert np.isnan(fit.se()[-1]) and np.isfinite(fit.tic) == (status == "boundary" or words.startswith("mean.z runs"))


def test_reseeded_gamma_samples_with_a_tiny_shape_all_converge():
    def gamma(y, shape, scale):
        return stats.gamma.logpdf(y, shape, scale=scale)

    y = np.maximum(np.random.default_rng(1).gamma(0.03, 50, (200, 100)), 1e-290)
    fits = jl.fit_many(jl.Model(gamma, shape=jl.positive(), scale=jl.positive()), {}, over={"y": y})
    shape = fits.params["shape"]
    np.testing.assert_allclose(
        np.log(shape) - scipy.special.digamma(shape), np.log(y.mean(1)) - np.log(y).mean(1), rtol=1e-5
    )


def test_jax_betaln_gets_the_right_information_at_equal_shapes():
    def beta(y, a, b):
        return stats.beta.logpdf(y, a, b)

    half = np.random.default_rng(2).beta(2, 2, 50)
    fit = jl.fit(jl.Model(beta, a=jl.positive(), b=jl.positive()), {"y": np.r_[half, 1 - half]})
    one, both = scipy.special.polygamma(1, [fit.estimate[0], 2 * fit.estimate[0]])
    np.testing.assert_allclose(fit.J, np.eye(2) * one - both, rtol=1e-5)


def test_gammaln_of_a_negative_argument_still_works():
    def reflected(y, a):
        return -special.gammaln(a) + 0 * y

    fit = jl.fit(jl.Model(reflected, a=jl.interval(-1, 0)), POSITIVE)
    assert scipy.special.digamma(fit.estimate[0]) == pytest.approx(0, abs=1e-5) and fit.J[0, 0] > 0


def test_a_numpyro_distribution_works_as_it_is():
    distributions = pytest.importorskip("numpyro.distributions")

    def gamma(y, shape, rate):
        return distributions.Gamma(shape, rate).log_prob(y)

    fit = jl.fit(jl.Model(gamma, shape=jl.positive(), rate=jl.positive()), POSITIVE)
    assert fit.tic == pytest.approx(jl.fit(jl.families.gamma("y"), POSITIVE).tic, abs=1e-4)


ROUNDED = jnp.log(jnp.float32(7))


@pytest.mark.parametrize(
    ("density", "words"),
    [
        (lambda y, loc: -((y - loc) ** 2) - ROUNDED, "float32 value .*- ROUNDED"),
        (lambda y, loc: -((y - loc).astype(jnp.float32) ** 2), "float32 value .*test_diagnosis"),
        (lambda y, loc: -(y - loc) if y > loc else y - loc, "jnp.where"),
        (lambda y, loc: -np.abs(np.asarray(y) - loc), "NumPy"),
        (lambda y, loc: jnp.stack([y, loc]), r"shape \(2,\)"),
        (lambda y, loc: None, "NoneType"),
    ],
)
def test_a_function_that_cannot_be_used_is_explained(density, words):
    with pytest.raises(jl.InputError, match=words):
        jl.fit(jl.Model(density, loc=jl.real()), DATA)


def test_a_changed_outside_value_is_not_hidden_by_the_cache():
    settings = {"shift": np.zeros(1)}

    def shifted(y, loc):
        return normal(y, loc + settings["shift"][0], 1.0)

    model = jl.Model(shifted, loc=jl.real())
    before = jl.fit(model, DATA).estimate
    settings["shift"] += 2
    np.testing.assert_allclose(jl.fit(model, DATA).estimate, before - 2)


def test_an_array_that_a_float32_trace_holds_keeps_its_precision():
    weights = np.array([0.1, 1 / 3])
    held = jax.jit(lambda x: x * weights)
    held(np.ones(2))

    def mixed(y, loc):
        return normal(y, jnp.stack([loc, loc]) @ weights, 1.0)

    fit = jl.fit(jl.Model(mixed, loc=jl.real()), DATA)
    assert fit.estimate[0] == pytest.approx(DATA["y"].mean() / weights.sum(), rel=1e-12)
    assert held(np.ones(2)).dtype == np.float32


def test_a_maximum_far_out_on_a_flat_scale_is_not_taken_for_a_tail():
    y = np.random.RandomState(1).normal(size=(200, 100))
    with pytest.warns(jl.FitWarning):
        fits = jl.fit_many(jl.families.student_t("y"), {}, over={"y": y})
    z = (y - y.mean(axis=1, keepdims=True)) / y.std(axis=1, keepdims=True)
    kurtosis = (z**4).mean(axis=1)
    assert set(fits.status) == {"converged", "boundary"}
    assert fits.ok[kurtosis > 3.005].all() and not fits.ok[kurtosis < 2.9].any()


def test_rounding_noise_far_out_in_a_tail_is_not_taken_for_a_maximum():
    def negative_binomial(y, mean, size):
        return stats.nbinom.logpmf(y, size, size / (size + mean))

    y = np.random.RandomState(1).poisson(3, (2000, 100))
    with pytest.warns(jl.FitWarning):
        fits = jl.fit_many(jl.Model(negative_binomial, mean=jl.positive(), size=jl.positive()), {}, over={"y": y})
    excess = y.var(axis=1) - y.mean(axis=1)
    assert not fits.ok[excess < -1e-9].any() and fits.ok[excess > 0.01].all()


def test_one_far_row_that_is_predicted_perfectly_is_not_separation():
    y, model = X + Z > 0, jl.families.bernoulli("y ~ x")
    fit = jl.fit(model, {"x": np.r_[X, 5e5], "y": np.r_[y, True]})
    np.testing.assert_allclose(fit.estimate, jl.fit(model, {"x": X, "y": y}).estimate, atol=1e-4)


def test_a_skew_normal_whose_shape_runs_to_infinity_is_not_converged():
    y = np.abs(np.random.default_rng(1).normal(size=(40, 15)))
    with pytest.warns(jl.FitWarning):
        fits = jl.fit_many(jl.families.skew_normal("y"), {}, over={"y": y})
    # The limit is a half-normal that begins at the least value.
    spread = np.sqrt(((y - y.min(axis=1, keepdims=True)) ** 2).mean(axis=1))
    limit = 15 * (np.log(2 / np.pi) / 2 - np.log(spread) - 0.5)
    assert (np.abs(fits.estimate[fits.ok, 2]) < 1e3).all()
    is_diverged = fits.status == "diverged"
    assert is_diverged.sum() > 20
    np.testing.assert_allclose(fits.loglik[is_diverged], limit[is_diverged], atol=1e-3)


def test_a_hessian_that_overflows_when_scaled_stops_no_other_member():
    information = np.array([[[2.0, 0, 0], [0, 1, 0], [0, 0, 1]], [[1e-300, 1e200, 1], [1e200, 1e-300, 1], [1, 1, 1]]])
    sums = steps.Sums(np.zeros(2), np.ones((2, 3)), information, None, None)
    with np.errstate(all="ignore"):
        state, new = steps.unstarted(np.zeros((2, 3)), sums, np.full(2, np.nan)), steps.assess(np.zeros((2, 3)), sums)
        state = steps.advance(steps.Tier(is_careful=True), state, new, True, np.zeros(3, bool), steps.damped_step)
    np.testing.assert_allclose(state.trial[0], np.array([0.5, 1, 1]) / 101)
