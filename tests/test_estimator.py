"""The fit as a JAX function, against `jl.fit` and finite differences of refits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlik as jl

RNG = np.random.default_rng(0)
X = RNG.normal(size=80)
DATA = {"x": X, "y": 1 + 2 * X + RNG.standard_t(5, 80)}
MODEL = jl.families.normal("y ~ x")


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="module")
def plain():
    with jax.enable_x64(True):
        return jl.estimator(MODEL, DATA)


def ridge(params, strength):
    return strength * params["loc"][1] ** 2


def test_it_equals_the_fit_with_weights(plain):
    weights = np.random.default_rng(1).uniform(0, 2, 80) * (np.arange(80) > 3)
    found, fit = plain(weights=weights), jl.fit(MODEL, DATA, weights=weights)
    assert plain.statuses[found.status] == "converged" and plain.names == fit.names
    for name in ("estimate", "loglik", "J", "K", "tic"):
        np.testing.assert_allclose(getattr(found, name), getattr(fit, name), rtol=1e-5, atol=1e-6)


def test_derivative_in_a_weight_is_influence_over_n(plain):
    slopes = jax.jacfwd(lambda weights: plain(weights=weights).estimate)(jnp.ones(80))
    np.testing.assert_allclose(slopes.T, jl.fit(MODEL, DATA).influence() / 80, atol=1e-6)


def test_it_maps_over_data_sets_and_flags_each(plain):
    y = np.stack([DATA["y"], 1e6 * DATA["y"] + 5, np.full(80, np.nan)])
    found = jax.jit(jax.vmap(lambda y: plain({"y": y})))(y)
    np.testing.assert_allclose(found.estimate[1], 1e6 * found.estimate[0] + np.array([5, 0, 0]), rtol=1e-5)
    assert [plain.statuses[code] for code in found.status] == ["converged", "converged", "invalid"]
    assert np.isnan(found.estimate[2]).all()


def test_row_functions_add_up_to_j_and_k(plain):
    found = plain()
    scores = plain.scores(found.estimate)
    np.testing.assert_allclose(scores.T @ scores / 80, found.K, atol=1e-5)
    np.testing.assert_allclose(plain.information(found.estimate).mean(axis=0), found.J, atol=1e-5)


def test_gradients_of_tic_equal_differences_of_refits():
    def refit(strength, df, x):
        model = jl.families.student_t("y ~ x", df=jl.fixed(df))
        return jl.fit(model, DATA | {"x": x}, penalty=lambda params: ridge(params, strength)).tic

    fitted = jl.estimator(jl.families.student_t("y ~ x", df=jl.fixed(4.0)), DATA, penalty=ridge)
    tic = lambda strength, df, x: fitted({"x": x}, hyper={"strength": strength, "df": df}).tic
    value, slopes = jax.value_and_grad(tic, (0, 1, 2))(3.0, 6.0, X)
    step, first = 1e-2, np.eye(80)[0]
    assert value == pytest.approx(refit(3.0, 6.0, X), abs=1e-5)
    for slope, (a, b, c) in zip([slopes[0], slopes[1], slopes[2][0]], step * np.eye(3)):
        difference = refit(3 + a, 6 + b, X + c * first) - refit(3 - a, 6 - b, X - c * first)
        assert slope == pytest.approx(difference / (2 * step), rel=2e-3, abs=1e-3)


def test_a_boundary_is_found_as_in_the_fit():
    data = {"y": np.random.default_rng(2).binomial(10, 0.5, 100)}
    fitted = jl.estimator(jl.families.negative_binomial("y"), data)
    found = fitted()
    assert fitted.statuses[found.status] == "boundary"
    assert found.tic == pytest.approx(jl.fit(jl.families.poisson("y"), data).tic + 2, abs=1e-2)


def test_an_array_cannot_change_without_its_transforms():
    fitted = jl.estimator(jl.families.normal("y ~ x + I(x**2)"), DATA)
    with pytest.raises(jl.InputError, match=r"I\(x \*\* 2\)"):
        fitted({"x": X + 1})


def test_float32_is_refused():
    with jax.enable_x64(False), pytest.raises(jl.InputError, match="jax_enable_x64"):
        jl.estimator(MODEL, DATA)
