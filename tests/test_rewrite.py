"""Edits to a traced function leave its value and derivatives alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats

from jaxlik.engine.passes.derivatives import Terms, local_derivatives
from jaxlik.engine.passes.likelihood import Block, Likelihood, Tile
from jaxlik.engine.trace.program import trace
from jaxlik.engine.trace.rewrite import improved, linear_predictors, quickened

exp, expit = jnp.exp, special.expit


def looped(u, y):
    return jax.lax.scan(
        lambda total, x: (total + jnp.log(x * exp(u[0])) * jnp.maximum(u[1], x), None), 0.0, y * jnp.ones(2)
    )[0]


FUNCTIONS = {
    "gamma": lambda u, y: stats.gamma.logpdf(y, exp(u[0]), scale=exp(u[1])),
    "weibull": lambda u, y: jnp.log(exp(u[0]) / exp(u[1])) + jnp.log(y / exp(u[1])) - (y / exp(u[1])) ** exp(u[0]),
    "poisson": lambda u, y: stats.poisson.logpmf(jnp.floor(y), exp(u[0] + u[1])),
    "bernoulli": lambda u, y: stats.bernoulli.logpmf(y > 1, expit(u[0] * u[1])),
    "complement": lambda u, y: jnp.log(1 - expit(u)[0]) + y * jnp.log1p(-expit(u[1])) + jnp.log1p(exp(u[0])),
    "softplus": lambda u, y: jax.nn.log_sigmoid(u[0] * y) + jnp.logaddexp(0, u[1]) + jnp.logaddexp(u[0], u[1]),
    "nbinom": lambda u, y: stats.nbinom.logpmf(jnp.floor(y), exp(u[0]), exp(u[0]) / (exp(u[0]) + exp(u[1]))),
    "student": lambda u, y: stats.t.logpdf(y, exp(u[0]), 0.3, exp(u[1])),
    "powers": lambda u, y: (
        jnp.log(2 * exp(u[0]) ** 2 * jnp.sqrt(exp(u[1])) * exp(u[0]) ** y) + special.digamma(exp(u[1]))
    ),
    "negatives": lambda u, y: jnp.log(-y * -exp(u[0])) + jnp.log((u[0] - 9) / (u[1] - 9)) + (u[0] - 9) ** jnp.floor(y),
    "loop": looped,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_value_gradient_and_hessian_equal_plain_autodiff(name):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(20, 2)), rng.gamma(2.0, size=20)

    def jet(function):
        all_three = lambda u, y: (function(u, y), jax.jacfwd(function)(u, y), jax.hessian(function)(u, y))
        return jax.jit(jax.vmap(all_three))(*points)

    with jax.enable_x64(True):
        program = trace(FUNCTIONS[name], [jax.ShapeDtypeStruct((2,), float), jax.ShapeDtypeStruct((), float)])
        better = improved(program, fast=True, parameters=1)
        assert better is not program
        for found, expected in zip(jet(lambda u, y: better(u, y)[0]), jet(FUNCTIONS[name])):
            np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize(
    ("function", "is_found"),
    [
        (lambda b, x: exp(x @ b), True),
        (lambda b, x: jnp.sum(b * x) ** 2, True),
        (lambda b, x: x @ b + b[0], False),
        (lambda b, x: jnp.sin(x) @ b, False),
        (lambda b, x: jnp.sum((x * b) ** 2), False),
    ],
)
def test_only_a_true_linear_predictor_is_recognised(function, is_found):
    with jax.enable_x64(True):
        program = trace(function, [jax.ShapeDtypeStruct((3,), float)] * 2)
        rest, found = linear_predictors(program, [0], [1])
        b, x = np.random.default_rng(1).normal(size=(2, 3))
        assert bool(found) == is_found
        assert rest(np.array([x @ b]) if is_found else b, x)[0] == pytest.approx(function(b, x))


SUMS = {
    "terms of data": lambda u, y: -(special.gammaln(y + 1) - (y * u[0] - exp(u[1]))) + jnp.where(y > 1, u[0] - y, y),
    "a term that is used twice": lambda u, y: (total := u[0] + y) - total**2 / (1 + exp(u[1])),
    "a choice by a parameter": lambda u, y: jnp.where(u[0] > 0, u[1] + y, u[0] - y),
}
TYPED = {
    "bits": lambda u, y: jnp.frexp(y)[0] * u[0] ** 2 + jnp.frexp(y)[1] * exp(u[1]),
    "complex": lambda u, y: jnp.real(exp(1j * y * u[0]) * (2 + 1j)) * u[1],
    "branch": lambda u, y: jax.lax.cond(y > 1, lambda: y * u[0] ** 2, lambda: u[0] * exp(u[1])),
    "beta": lambda u, y: stats.beta.logpdf(y / (1 + y), y * exp(u[0]), exp(u[1])),
}


@pytest.mark.parametrize(("dtype", "error"), [(np.float64, 1e-12), (np.float32, 2e-4)])
@pytest.mark.parametrize("name", FUNCTIONS | SUMS | TYPED)
def test_a_pass_has_the_derivatives_of_plain_autodiff(name, dtype, error):
    function, rng = (FUNCTIONS | SUMS | TYPED)[name], np.random.default_rng(1)
    u, y = rng.normal(size=(5, 2)), rng.gamma(2.0, size=32)
    with jax.enable_x64(True):
        every = lambda f: jax.jit(jax.vmap(jax.vmap(f, (None, 0)), (0, None)))(u, y)
        value, gradient, hessian = every(lambda *x: (function(*x), jax.grad(function)(*x), jax.hessian(function)(*x)))
        types = [jax.ShapeDtypeStruct(shape, float) for shape in [(2,), ()]]
        likelihood = Likelihood(trace(function, types), (Block((False, False)),))
        assert local_derivatives(likelihood).can_narrow == (name != "loop")

        @jax.jit
        def of_pass(u, y):
            terms = Terms(likelihood, u, (), Tile((y[None],), (), jnp.ones_like(y[None])))
            return terms.forward[0], terms.local_gradient(), terms.local_information()

        found = jax.tree.map(np.asarray, of_pass(u.astype(dtype), y.astype(dtype)))
    # In float32 the value may lack a constant of each row.
    shift = (np.asarray(value) - found[0])[:1] * (dtype == np.float32)
    for ours, truth in zip((found[0] + shift, found[1], -found[2]), (value, gradient, hessian)):
        np.testing.assert_allclose(ours, truth, rtol=error, atol=error * np.abs(np.asarray(truth)).max())


@pytest.mark.parametrize("product", [jnp.dot, jnp.convolve])
def test_a_product_in_float32_asks_for_all_its_bits(product):
    with jax.enable_x64(True):
        program = trace(product, [jax.ShapeDtypeStruct((3,), float)] * 2)
        narrowed = trace(quickened(program, [0], in_float32=True), program.input_types)
    (node,) = [node for node in narrowed.nodes if "precision" in node.params]
    assert narrowed.types[node.outputs[0]].dtype == np.float32
    assert node.params["precision"] == (jax.lax.Precision.HIGHEST,) * 2
