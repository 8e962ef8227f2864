"""Edits to a traced function leave its value and derivatives alone."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from jax.scipy import special, stats

from jaxlik.engine.passes.derivatives import Terms, local_derivatives
from jaxlik.engine.passes.likelihood import Block, Likelihood, Tile
from jaxlik.engine.trace.program import trace
from jaxlik.engine.trace.repairs import repaired
from jaxlik.engine.trace.rewrite import improved, linear_predictors, quickened

exp, expit = jnp.exp, special.expit


def looped(u, y):
    return jax.lax.scan(
        lambda total, x: (total + jnp.log(x * exp(u[0])) * jnp.maximum(u[1], x), None), 0.0, y * jnp.ones(2)
    )[0]


def log_beta(a, b):
    return special.gammaln(a) + special.gammaln(b) - special.gammaln(a + b)


def negative_binomial(k, size, mean):
    return size * jnp.log(size / (size + mean)) + special.xlog1py(k, -(size / (size + mean))) - log_beta(size, k + 1)


FUNCTIONS = {
    "gamma": lambda u, y: stats.gamma.logpdf(y, exp(u[0]), scale=exp(u[1])),
    "weibull": lambda u, y: jnp.log(exp(u[0]) / exp(u[1])) + jnp.log(y / exp(u[1])) - (y / exp(u[1])) ** exp(u[0]),
    "poisson": lambda u, y: stats.poisson.logpmf(jnp.floor(y), exp(u[0] + u[1])),
    "bernoulli": lambda u, y: stats.bernoulli.logpmf(y > 1, expit(u[0] * u[1])),
    "complement": lambda u, y: jnp.log(1 - expit(u)[0]) + y * jnp.log1p(-expit(u[1])) + jnp.log1p(exp(u[0])),
    "softplus": lambda u, y: jax.nn.log_sigmoid(u[0] * y) + jnp.logaddexp(0, u[1]) + jnp.logaddexp(u[0], u[1]),
    "nbinom": lambda u, y: negative_binomial(jnp.floor(y), exp(u[0]), exp(u[1])),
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
        better = improved(repaired(program), 1)
        assert (better is program) == (name == "negatives")
        for found, expected in zip(jet(lambda u, y: better(u, y)[0]), jet(FUNCTIONS[name])):
            np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-11)


OPERATIONS = [
    *(exp, exp, expit, jnp.negative, jnp.square, jnp.sqrt, jnp.log, jnp.log1p, jax.nn.softplus),
    *(special.gammaln, special.digamma, lambda a: 1 - a, lambda a: a**-3),
    *(lambda a: (np.ones(3) - a)[1], lambda a: (np.array([2.0, 0.5]) * a)[:, None].sum()),
    *(jnp.add, jnp.multiply, jnp.divide, jnp.power, jnp.maximum, jnp.minimum, special.xlogy, special.xlog1py),
    *(lambda a, b: a / (a + b), lambda a, b: jnp.where(b > 0.5, a, 2.0), lambda a, b: jnp.where(jnp.isnan(a), b, a)),
]
EDITED = [jnp.log, lambda a: jnp.log1p(-a), lambda a: jnp.log(1 - a), jnp.log1p, special.gammaln]


def random_expression(rng, depth):
    """A function of (u, y). Its values may lie anywhere, in or out of the operations' domains."""
    if not depth:
        leaves = [lambda u, y: u[0], lambda u, y: exp(u[0]), lambda u, y: exp(u[1]), lambda u, y: expit(u[1] * y)]
        return rng.choice([*leaves, lambda u, y: y, lambda u, y: jnp.asarray(1.7)])
    operation = OPERATIONS[number := rng.integers(len(OPERATIONS))]
    parts = [random_expression(rng, rng.integers(depth)) for _ in range(1 + (number >= OPERATIONS.index(jnp.add)))]
    return lambda u, y: operation(*(part(u, y) for part in parts))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_random_densities_keep_their_values_and_derivatives(seed):
    rng = np.random.default_rng(seed)
    terms = [(outer, random_expression(rng, depth)) for outer in EDITED for depth in (1, 2, 3)]
    function = lambda u, y: jnp.stack([outer(inner(u, y)) for outer, inner in terms])
    points = 0.7 * rng.normal(size=(40, 2)), rng.uniform(-2, 3, 40)

    def jet(function):
        slope = jax.jacfwd(function)
        all_three = lambda *x: jnp.c_[function(*x), slope(*x), jax.jacfwd(slope)(*x).reshape(-1, 4)]
        return np.asarray(jax.jit(jax.vmap(all_three))(*points))

    with jax.enable_x64(True):
        better = improved(repaired(trace(function, [one[0] for one in points])), 1)
        found, expected = jet(lambda u, y: better(u, y)[0]), jet(function)
    is_ordinary = (np.abs(expected) < 1e4).all(axis=2) & (np.abs(expected[..., 0]) < 12)
    assert is_ordinary.mean() > 0.3
    np.testing.assert_allclose(found[is_ordinary], expected[is_ordinary], rtol=1e-6, atol=1e-7)
    np.testing.assert_array_equal(np.isnan(found[..., 0]), np.isnan(expected[..., 0]))


@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize(
    ("function", "truth"),
    [
        (lambda y, a, b: stats.beta.logpdf(y / 9, a, b), lambda y, a, b: scipy.stats.beta.logpdf(y / 9, a, b)),
        (partial(stats.betabinom.logpmf, n=9), partial(scipy.stats.betabinom.logpmf, n=9)),
        (lambda y, a, b: stats.nbinom.logpmf(y, a, b), scipy.stats.nbinom.logpmf),
        (lambda y, a, b: stats.t.logpdf(y, a, b), scipy.stats.t.logpdf),
        (lambda y, a, b: special.betaln(y - a, 2.0) * b, lambda y, a, b: scipy.special.betaln(y - a, 2.0) * b),
    ],
)
def test_jaxs_betaln_is_replaced_however_this_version_spells_it(function, truth, shape):
    y, a, b = np.full(shape, 2.0), np.float64(9.3), np.float64(0.4)
    by_name = lambda f: (lambda y, a, b: f(y, a=a, b=b)) if isinstance(f, partial) else f
    with jax.enable_x64(True):
        program = repaired(trace(by_name(function), [y, a, b]))
        np.testing.assert_allclose(jax.jit(program)(y, a, b)[0], by_name(truth)(y, a, b), rtol=1e-12)
    assert len(program.nodes) < 70


@pytest.mark.parametrize("function", [special.gammainc, special.gammaincc, lambda a, x: special.betainc(a, 2.0, x)])
def test_the_incomplete_functions_keep_their_values_at_the_ends(function):
    a, x = np.meshgrid([-1, 0, 0.3, 4, np.nan], [-1, 0, 0.2, 1, 7, np.inf, np.nan])
    with jax.enable_x64(True):
        found, expected = jax.jit(repaired(trace(function, [a, x])))(a, x)[0], function(a, x)
    is_agreed = ~((a == 0) & (x < 1)) & ~((a < 0) & ((x == 0) | (x == np.inf)))  # versions differ there
    np.testing.assert_allclose(np.asarray(found)[is_agreed], np.asarray(expected)[is_agreed], rtol=1e-9)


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
