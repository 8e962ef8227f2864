"""Each special function's value, gradient and Hessian against mpmath."""

import itertools
import operator

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

from jaxlik.engine import special


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def exact_jet(function, point, digits):
    """Central differences at a precision that makes them exact in float64."""
    size = len(point)
    with mp.workdps(digits):
        steps = [(abs(mp.mpf(x)) or 1) * mp.mpf(10) ** -20 for x in point]
        values = {}

        def at(*moves):
            offset = tuple(sum(sign for j, sign in moves if j == i) for i in range(size))
            if offset not in values:
                values[offset] = function(*(mp.mpf(x) + n * step for x, n, step in zip(point, offset, steps)))
            return values[offset]

        def curvature(i, j):
            if i == j:
                return (at((i, 1)) - 2 * at() + at((i, -1))) / steps[i] ** 2
            along = at((i, 1), (j, 1)) - 2 * at() + at((i, -1), (j, -1))
            return (along - curvature(i, i) * steps[i] ** 2 - curvature(j, j) * steps[j] ** 2) / 2 / steps[i] / steps[j]

        gradient = [(at((i, 1)) - at((i, -1))) / 2 / steps[i] for i in range(size)]
        hessian = [curvature(i, j) for i in range(size) for j in range(size)]
        return [float(one) for one in (at(), *gradient, *hessian)]


def jets(function, points):
    """(points, 1 + k + k²), with a reverse-mode gradient and a forward-over-reverse Hessian."""

    def jet(point):
        (value, gradient), along = jax.linearize(jax.value_and_grad(lambda x: function(*x)), point)
        return jnp.concatenate([value[None], gradient, jax.vmap(along)(jnp.eye(len(point)))[1].ravel()])

    return np.asarray(jax.jit(jax.vmap(jet))(np.array(points, float)))


def check(function, truth, points, *, rtol, atol=0.0, digits=400):
    points = [np.atleast_1d(point).astype(float).tolist() for point in points]
    expected = np.array([exact_jet(truth, point, digits) for point in points])
    error = np.abs(jets(function, points) - expected) / (np.abs(expected) + (np.asarray(atol) + 1e-300) / rtol)
    wrong = [(points[i], int(j), float(error[i, j])) for i, j in np.argwhere(~(error <= rtol))]
    assert not wrong, f"(point, entry of the jet, relative error): {wrong}"


def both_signs(*sizes):
    return [sign * size for size in sizes for sign in (-1, 1)]


def stirling_error(log_x):
    x = mp.exp(log_x)
    return mp.loggamma(x) - (x - 0.5) * log_x + x - mp.log(2 * mp.pi) / 2


def log_ndtr(x):
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x))


NEAR_ZERO = both_signs(1e-30, 1e-8, 1e-3, 0.062, 0.063, 0.099, 0.101, 0.249, 0.251, 0.7)
WIDE = [0, *both_signs(1e-8, 0.5, 3, 20, 37, 100, 700)]
POSITIVE = [1e-100, 1e-8, 0.1, 0.5, 3.3, 7.999, 8, 8.001, 50, 1e6, 1e15, 1e100]
NORMAL = [0, *both_signs(1e-8, 0.5, 2, 4, 5.99, 6.01, 10, 20.1, 37), -1e3, -1e4, -1e8, -1e100]

# The function, the truth, the points and the relative error allowed.
OF_ONE_ARGUMENT = {
    "softplus": (lambda x: mp.log1p(mp.exp(x)), WIDE, 1e-14),
    "log_sigmoid": (lambda x: -mp.log1p(mp.exp(-x)), WIDE, 1e-14),
    "log1mexp": (lambda x: mp.log1p(-mp.exp(x)), [-1e-100, -1e-8, -0.1, -0.69, -0.7, -3, -37, -700], 1e-14),
    "log_inverse_cloglog": (
        lambda x: mp.log(-mp.expm1(-mp.exp(x))),
        [-700, -37, -5, -1.39, -1.38, -0.5, 0, 1, 3, 6],
        1e-13,
    ),
    "log1pmx": (lambda x: mp.log1p(x) - x, [*NEAR_ZERO, -1 + 1e-12, 10, 1e15], 1e-13),
    "expm1mx": (lambda x: mp.expm1(x) - x, [*NEAR_ZERO, *both_signs(5, 37, 700)], 1e-13),
    "log1p_ratio": (lambda x: mp.log1p(x) / x, [*NEAR_ZERO, -1 + 1e-12, 10, 1e15], 1e-12),
    "expm1_ratio": (lambda x: mp.expm1(x) / x, [*NEAR_ZERO, *both_signs(5, 37, 700)], 1e-12),
    "gammaln": (mp.loggamma, POSITIVE, 1e-13),
    "digamma": (mp.digamma, POSITIVE, 1e-12),
    "trigamma": (lambda x: mp.psi(1, x), [1e-8, 0.1, 1, 3.3, 7.999, 8.001, 50, 1e6, 1e15], 1e-12),
    "stirling_error": (stirling_error, [-700, -30, -3, 0, 1, 2.07, 2.08, 5, 35, 100], 1e-11),
    "log_ndtr": (log_ndtr, NORMAL, 1e-12),
    "log_mills_ratio": (
        lambda x: log_ndtr(-x) + x * x / 2 + mp.log(2 * mp.pi) / 2,
        [-x for x in NORMAL[:-1]] + [-1e3],
        1e-11,
    ),
}


@pytest.mark.parametrize("name", OF_ONE_ARGUMENT)
def test_function_of_one_argument_is_exact_into_its_tails(name):
    truth, points, rtol = OF_ONE_ARGUMENT[name]
    digits = 120 if name in ("digamma", "trigamma") else 400
    check(getattr(special, name), truth, points, rtol=rtol, digits=digits)


def test_gammaln_and_betaln_hold_below_zero():
    log_gamma, points = lambda x: mp.log(abs(mp.gamma(x))), [-1e-100, -1e-8, -0.3, -0.999999, -6.5, -7.25, -1e6 - 0.4]
    check(special.gammaln, log_gamma, points, rtol=1e-13, atol=1e-13)
    pairs = [(-0.3, 2.1), (3.5, -1.2), (-2.4, -7.7), (-9.3, 1.1), (0.2, -30.6), (40.2, -12.5), (-1e-6, 1e6)]
    check(special.betaln, lambda a, b: log_gamma(a) + log_gamma(b) - log_gamma(a + b), pairs, rtol=1e-11, atol=1e-12)
    np.testing.assert_array_equal(special.gammaln(np.array([0, -3, -np.inf, np.inf, np.nan])), [np.inf] * 4 + [np.nan])


def test_gammaln_is_accurate_in_absolute_terms_at_its_zeros():
    check(special.gammaln, mp.loggamma, [1, 1.4616321449683623, 2], rtol=1e-14, atol=1e-14)


@pytest.mark.parametrize(
    ("function", "expected"), [(special.log1p_ratio, [1, -1 / 2, 2 / 3]), (special.expm1_ratio, [1, 1 / 2, 1 / 3])]
)
def test_ratios_are_smooth_through_zero(function, expected):
    np.testing.assert_allclose(jets(function, [[0]])[0], expected, rtol=1e-15)


def test_log_add_is_exact_at_ties_and_far_from_them():
    points = [(0, 0), (-3, -3), (1, 2), (-700, -690), (0, -40), (-600, 0), (1e4, 1e4 - 1)]
    check(special.log_add, lambda a, b: mp.log(mp.exp(a) + mp.exp(b)), points, rtol=1e-13)


def test_log_subtract_is_exact_for_close_and_distant_terms():
    points = [(0, -1e-12), (-3, -3.001), (2, 1), (-690, -700), (0, -40), (0, -600)]
    check(special.log_subtract, lambda a, b: mp.log(mp.exp(a) - mp.exp(b)), points, rtol=1e-13)


@pytest.mark.parametrize("function", [special.log_add, special.log_subtract])
def test_a_term_of_minus_infinity_leaves_derivatives_finite(function):
    assert jets(function, [[2, -np.inf]])[0].tolist() == [2, 1, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("count", [0.5, 2, 7, 1000, 1e9])
def test_log_rising_ratio_keeps_relative_accuracy_as_it_vanishes(count):
    def truth(log_x):
        return mp.loggamma(mp.exp(log_x) + count) - mp.loggamma(mp.exp(log_x)) - count * log_x

    points = [-30, -3, 0, 1.5, 2.1, 4, 10, 20, 35, 100]
    check(lambda log_x: special.log_rising_ratio(count, log_x), truth, points, rtol=1e-11)


def test_log_rising_ratio_of_zero_and_one_is_zero():
    for count in (0, 1):
        np.testing.assert_allclose(
            jets(lambda x, n=count: special.log_rising_ratio(n, x), [[-30], [0], [2], [35]]), 0, atol=1e-13
        )


def test_betaln_is_exact_at_ties_and_for_unequal_arguments():
    sizes = [1e-3, 0.3, 2, 8, 200, 1e6, 1e15]
    truth = lambda a, b: mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(a + b)
    check(special.betaln, truth, itertools.product(sizes, sizes), rtol=1e-11, digits=120)


def log_gamma_tails(a, x):
    """By the power series below the mean, and by Legendre's continued fraction above it."""
    front = mp.exp(a * mp.log(x) - x - mp.loggamma(a))
    if x < a + 30:
        lower = front / a * mp.hyp1f1(1, a + 1, x, maxterms=10**6)
        return mp.log(lower), mp.log1p(-lower)
    upper = front / continued_fraction(x + 1 - a, lambda n: (n * (a - n), x + 2 * n + 1 - a))
    return mp.log1p(-upper), mp.log(upper)


def log_beta_tails(a, b, x):
    """By the continued fraction of Abramowitz and Stegun, 26.5.8."""
    if x > (a + 1) / (a + b + 2):
        return log_beta_tails(b, a, 1 - x)[::-1]

    def term(n):
        m = n // 2
        return (-(a + m) * (a + b + m) if n % 2 else m * (b - m)) * x / (a + n - 1) / (a + n), 1

    front = a * mp.log(x) + b * mp.log1p(-x) - mp.loggamma(a + 1) - mp.loggamma(b) + mp.loggamma(a + b)
    lower = front - mp.log(continued_fraction(mp.mpf(1), term))
    return lower, mp.log1p(-mp.exp(lower))


def continued_fraction(first, term):
    """first + a₁ / (b₁ + a₂ / (b₂ + ...)) by Lentz's method, where term(n) is (aₙ, bₙ)."""
    value, c, d = first, first, 0
    for n in itertools.count(1):
        a, b = term(n)
        c, d = b + a / c, 1 / (b + a * d)
        value *= c * d
        if abs(c * d - 1) < 1000 * mp.eps:
            return value


GAMMA_POINTS = [
    *itertools.product([1e-3, 0.1, 1, 2.5, 30], [1e-100, 1e-5, 0.3, 2.5, 20, 500]),
    *[(a, a + z * a**0.5) for a in (1e3, 1e5) for z in (-20, -1, 0, 3, 20)],
    (2, 1e6),
    (1e12, 5e11),
    (1e12, 2e12),
]
BETA_POINTS = [
    *[(a, b, x) for a, b in [(0.01, 0.02), (0.5, 0.5), (2, 2), (0.1, 30), (40, 3)] for x in (1e-30, 0.02, 0.5, 0.999)],
    *[(1e4, 2e4, x) for x in (0.28, 0.33, 1 / 3, 0.34)],
    *[(0.5, 1e9, x) for x in (1e-12, 1e-9, 1e-7)],
    (1e9, 3, 1 - 1e-8),
    (0.004, 0.001, 0.66),
]


@pytest.mark.parametrize(
    ("lower", "upper", "tails", "points"),
    [
        (special.log_gammainc, special.log_gammaincc, log_gamma_tails, GAMMA_POINTS),
        (special.log_betainc, special.log_betaincc, log_beta_tails, BETA_POINTS),
    ],
    ids=["gamma", "beta"],
)
def test_incomplete_function_is_differentiable_in_every_argument(lower, upper, tails, points):
    # The log odds test whichever tail is smaller. The other is `log1mexp` of it.
    # An entry that nearly vanishes is judged against the size of the tails, per relative change in the arguments.
    size = np.array(points, float)
    values = np.abs([[float(sum(tails(*map(mp.mpf, point))))] for point in points])
    units = np.column_stack(
        [np.ones(len(size)), 1 / size, (1 / size[:, None] / size[:, :, None]).reshape(len(size), -1)]
    )
    truth = lambda *point: operator.sub(*tails(*point))
    check(
        lambda *point: lower(*point) - upper(*point), truth, points, rtol=1e-9, atol=1e-11 * values * units, digits=80
    )


def test_incomplete_functions_have_exact_ends():
    def ends(a):
        x = np.array([0, np.inf, 50])
        return special.log_gammainc(a, x), special.log_gammaincc(a, x), special.log_betainc(a, 1, np.array([0, 1, 0.5]))

    values, slopes = jax.jit(lambda a: jax.jvp(ends, (a,), (1.0,)))(2.0)
    expected = [[-np.inf, 0, -51 * np.exp(-50)], [0, -np.inf, np.log(51) - 50], [-np.inf, 0, np.log(0.25)]]
    np.testing.assert_allclose(values, expected, rtol=1e-12)
    np.testing.assert_array_equal(np.array(slopes)[:, :2], 0)


def test_small_integers_are_computed_in_float64():
    value = special.gammaln(np.array([20], np.int32))
    assert value.dtype == np.float64
    np.testing.assert_allclose(value, float(mp.loggamma(20)), rtol=1e-15)


def test_every_public_function_is_checked():
    others = {"log_add", "log_subtract", "log_rising_ratio", "betaln"}
    incomplete = {"log_gammainc", "log_gammaincc", "log_betainc", "log_betaincc"}
    assert set(special.__all__) == set(OF_ONE_ARGUMENT) | others | incomplete
