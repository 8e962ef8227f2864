"""Penalties, optax and the path without matrices, against closed forms and Newton's method."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlik as jl
from jaxlik.fitting import batch

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 2))
DATA = {
    "a": X[:, 0],
    "b": X[:, 1],
    "c": X.sum(axis=1),
    "y": X @ [1, 2] + RNG.normal(size=300),
    "g": np.arange(300) % 30,
}


@pytest.mark.parametrize("strength", [1.0, 50.0])
def test_ridge_identifies_collinear_columns_and_matches_its_closed_form(strength):
    model = jl.families.normal("y ~ a + b + c", scale=jl.fixed(1.0))
    fit = jl.fit(model, DATA, penalty=lambda params: strength / 2 * jnp.sum(params["loc"][1:] ** 2))
    design = np.c_[np.ones(300), X, DATA["c"]]
    curvature = design.T @ design + strength * np.diag([0, 1, 1, 1])
    expected = np.linalg.solve(curvature, design.T @ DATA["y"])
    residuals = DATA["y"] - design @ expected
    scores = design * residuals[:, None]
    bread, meat = np.linalg.inv(curvature), 300 * np.cov(scores.T, bias=True)
    np.testing.assert_allclose(fit.estimate, expected, atol=1e-9)
    np.testing.assert_allclose(fit.cov("sandwich"), bread @ meat @ bread, atol=1e-10)
    np.testing.assert_allclose(fit.se(), fit.se("sandwich"), rtol=0.03)
    assert fit.effective_params == pytest.approx(np.trace(bread @ meat))
    assert fit.loglik == pytest.approx(-(residuals @ residuals + 300 * np.log(2 * np.pi)) / 2)
    assert np.isnan(fit.aic)


def test_a_penalty_on_an_unknown_parameter_is_named():
    with pytest.raises(jl.InputError, match="'loc'"):
        jl.fit(jl.families.normal("y ~ a"), DATA, penalty=lambda params: params["lock"].sum())


def wave(y, rate):
    return jnp.cos(rate) - rate**2 / 200 + 0 * y


def test_the_optimizer_decides_where_newton_starts():
    model, data = jl.Model(wave, rate=jl.real(init=6.0)), {"y": np.zeros(4)}
    jump = optax.GradientTransformation(lambda _: (), lambda gradient, state, phi: (0.3 - phi, state))
    assert jl.fit(model, data).estimate[0] > 6
    assert jl.fit(model, data, optimizer=jump, steps=1).estimate[0] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(
    "options",
    [{"optimizer": optax.adam(0.05), "batch_size": 32, "steps": 200}, {"optimizer": optax.lbfgs(), "steps": 25}],
)
def test_optax_agrees_with_newton(options):
    model = jl.families.normal("y ~ a + b")
    fit, newton = jl.fit(model, DATA, **options), jl.fit(model, DATA)
    np.testing.assert_allclose(fit.estimate, newton.estimate, atol=1e-6)
    assert fit.tic == pytest.approx(newton.tic, abs=1e-4)


def network(y, a, b, inner, bias, outer, scale):
    mean = jnp.tanh(jnp.stack([a, b]) @ inner + bias) @ outer
    return -jnp.log(scale) - ((y - mean) / scale) ** 2 / 2


NETWORK = jl.Model(
    network, inner=jl.real(shape=(2, 3)), bias=jl.real(shape=3), outer=jl.real(shape=3), scale=jl.positive()
)


def decay(params):
    return sum(jnp.sum(params[name] ** 2) for name in ("inner", "bias", "outer"))


@pytest.mark.parametrize("options", [{}, {"cluster": "g"}, {"lags": 3}])
@pytest.mark.slow
def test_without_matrices_the_answers_are_those_with_them(options, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(batch, "_MANY_PARAMETERS", 10)
        large = jl.fit(NETWORK, DATA, penalty=decay, **options)
    dense = jl.fit(NETWORK, DATA, penalty=decay, init=large.params, **options)
    names = ["scale", "outer[1]"]
    assert large.loglik == pytest.approx(dense.loglik, abs=1e-4)
    assert 0 < large.effective_params_error < 0.2 * dense.effective_params
    assert abs(large.effective_params - dense.effective_params) < 3.5 * large.effective_params_error
    plain = "cluster" if "cluster" in options else "hac" if "lags" in options else "sandwich"
    np.testing.assert_allclose(large.se(names=names), dense.se(plain, names=names), rtol=1e-3)
    with pytest.raises(jl.InputError, match="names="):
        large.cov()


def overlapping(y, a, slopes):
    return -((y - a * slopes.sum()) ** 2)


def separable(y, a, slopes):
    return -jnp.logaddexp(0, -jnp.sign(a) * a * slopes[0]) - jnp.sum((slopes[1:] - y) ** 2)


@pytest.mark.parametrize("density", [overlapping, separable])
def test_without_matrices_a_flat_or_endless_direction_is_flagged(density, monkeypatch):
    monkeypatch.setattr(batch, "_MANY_PARAMETERS", 10)
    with pytest.warns(jl.FitWarning):
        fit = jl.fit(jl.Model(density, slopes=jl.real(shape=12)), DATA)
    assert not fit.ok and np.isnan(fit.tic)
