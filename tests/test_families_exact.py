"""Values, gradients and Hessians in link-scale coordinates, against textbook formulas in mpmath."""

from functools import partial
from itertools import combinations_with_replacement

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from mpmath import exp, log, loggamma, ncdf, npdf, pi
from test_families import QUICK

from jaxlik.model import families
from jaxlik.model.density import call

HUGE = float(np.log(1e15))
TRIALS = 12
LEVELS = 4


def expit(x):
    return 1 / (1 + exp(-x))


INVERSE = {"logit": expit, "probit": ncdf, "cloglog": lambda x: -mp.expm1(-exp(x))}
# Written separately, since 1 − Φ(40) would need hundreds of digits.
COMPLEMENT = {"logit": lambda x: expit(-x), "probit": lambda x: ncdf(-x), "cloglog": lambda x: exp(-exp(x))}


def log_beta(a, b):
    return loggamma(a) + loggamma(b) - loggamma(a + b)


def located(density):
    return lambda y, loc, scale, *rest: density((y - loc) / exp(scale), *rest) / exp(scale)


def t_density(z, log_df):
    df = exp(log_df)
    return exp(-log_beta(df / 2, 0.5)) * (1 + z * z / df) ** (-(df + 1) / 2) / mp.sqrt(df)


def hazard(z, shape):
    return mp.log1p(shape * z) / shape if shape else z


def gamma(y, log_rate, shape):
    return exp(exp(shape) * (log_rate + log(y)) - y * exp(log_rate) - loggamma(exp(shape))) / y


def weibull(y, scale, shape):
    power = (y / exp(scale)) ** exp(shape)
    return exp(shape - power) * power / y


def burr(y, scale, shape, tail):
    power = (y / exp(scale)) ** exp(shape)
    return exp(shape + tail) * power / y * (1 + power) ** (-exp(tail) - 1)


def beta(y, mean, precision):
    a, b = exp(precision) * expit(mean), exp(precision) * expit(-mean)
    return y ** (a - 1) * (1 - y) ** (b - 1) / exp(log_beta(a, b))


def beta_binomial(y, prob, precision):
    a, b = exp(precision) * expit(prob), exp(precision) * expit(-prob)
    return mp.binomial(TRIALS, y) * exp(log_beta(a + y, b + (TRIALS - y)) - log_beta(a, b))


def binomial(link, trials, y, prob):
    return mp.binomial(trials, y) * INVERSE[link](prob) ** y * COMPLEMENT[link](prob) ** (trials - y)


def poisson(y, mean):
    return exp(y * mean - exp(mean)) / mp.factorial(y)


def negative_binomial(y, mean, size):
    r = exp(size)
    return exp(loggamma(y + r) - loggamma(r)) / mp.factorial(y) * expit(size - mean) ** r * expit(mean - size) ** y


def inflated(mass):
    return lambda y, *rest: (y == 0) * expit(rest[-1]) + expit(-rest[-1]) * mass(y, *rest[:-1])


def ordinal(link, y, loc, first, *gaps):
    cuts = [first - loc + sum(map(exp, gaps[:j])) for j in range(LEVELS - 1)]
    if cuts[0] > 0:
        above = [1, *map(COMPLEMENT[link], cuts), 0]
        return above[int(y)] - above[int(y) + 1]
    below = [0, *map(INVERSE[link], cuts), 1]
    return below[int(y) + 1] - below[int(y)]


def bivariate_normal(y, first, second, log_first, slope, log_second):
    z = (y[0] - first) / exp(log_first)
    return npdf(z) * npdf((y[1] - second) / exp(log_second) - slope * z) / exp(log_first + log_second)


def inverse_gaussian(y, mean, shape):
    return mp.sqrt(exp(shape) / (2 * pi * y**3)) * exp(-exp(shape - 2 * mean) * (y - exp(mean)) ** 2 / (2 * y))


# Each point is the response, then the link-scale values.
LOCATED = [(1.3, 0.2, 0.4), (-600, 0.5, 0.1), (700, 0, 0), (1e9 + 1, 1e9, -0.2), (3e-9, 1e-9, -20)]
POSITIVE = [(1.3, 0.2, 0.4), (1e-200, 0.3, -0.5), (1e40, 1, 0.2), (2e-9, -20, 1), (0.2, 3, -25)]
SHAPES = [0.0, 1e-14, -1e-9, 1e-5, 0.04, 0.06, -0.3, 2.0]
LINEAR = {"logit": [0, 0.7, -40, 700, -700], "probit": [0, 0.7, 9, -9], "cloglog": [0, 0.7, -700, 4]}

DENSITIES = {
    "normal": (located(npdf), LOCATED),
    "logistic": (located(lambda z: expit(z) * expit(-z)), LOCATED),
    "cauchy": (located(lambda z: 1 / (pi * (1 + z * z))), [*LOCATED, (1e60, 0, 0), (2, 2, 0)]),
    "gumbel": (located(lambda z: exp(-z - exp(-z))), LOCATED),
    "student_t": (
        located(t_density),
        [(y, 0.5, 0.1, df) for y in (0.5, 2.3, -40) for df in (-12, 0.3, 2.8, 14, HUGE)] + [(1e60, 0, 0, 1)],
    ),
    "gev": (
        located(lambda z, shape: exp(-(1 + shape) * hazard(z, shape) - exp(-hazard(z, shape)))),
        [(y, 0.2, 0.1, shape) for y in (-0.2, 2.1) for shape in SHAPES] + [(1e30, 0, 0, 0.5), (500, 0, 0, 1e-12)],
    ),
    "skew_normal": (
        located(lambda z, shape: 2 * npdf(z) * ncdf(shape * z)),
        [(y, 0.2, 0.1, shape) for y in (-30, -0.4, 2.1) for shape in (0, 1e-9, 3, -200)],
    ),
    "exponential": (lambda y, mean: gamma(y, -mean, 0), [point[:2] for point in POSITIVE]),
    "gamma": (
        lambda y, mean, shape: gamma(y, shape - mean, shape),
        [*POSITIVE, (1 + 3e-8, 0, HUGE), (1.5, 0, HUGE)],
    ),
    "inverse_gamma": (lambda y, scale, shape: gamma(1 / y, scale, shape) / y**2, [*POSITIVE, (1.01, 12, 12)]),
    "inverse_gaussian": (inverse_gaussian, [*POSITIVE, (1.001, 0, 14), (2, 30, 0)]),
    "lognormal": (lambda y, *rest: located(npdf)(log(y), *rest) / y, POSITIVE),
    "weibull": (weibull, POSITIVE),
    "loglogistic": (lambda y, scale, shape: burr(y, scale, shape, 0), POSITIVE),
    "burr": (burr, [(*point, 0.5) for point in POSITIVE] + [(1.3, HUGE, 0, HUGE), (9, 0, 8, -8)]),
    "pareto": (lambda y, scale, shape: burr(y, scale, 0, shape), [*POSITIVE, (1.3, HUGE, HUGE)]),
    "generalized_pareto": (
        lambda y, scale, shape: exp(-(1 + shape) * hazard(y / exp(scale), shape) - scale),
        [(y, 0.1, shape) for y in (1e-12, 2.1) for shape in SHAPES] + [(1e30, 0, 0.5)],
    ),
    "beta": (
        beta,
        [(0.3, 0, 1.4), (1e-200, 1, -3), (1 - 1e-12, 0.4, 2), (0.4, -700, 1), (0.4, 700, 1), (0.3, 0, HUGE)],
    ),
    "poisson": (poisson, [(0, 0.3), (0, -700), (3, -700), (7, 1.5), (2, 600), (10_000, 9.2)]),
    "negative_binomial": (
        negative_binomial,
        [(y, 0.9, size) for y in (0, 1, 7, 300) for size in (-25, 0.2, 2.1, 14, HUGE)] + [(0, -700, 1), (3, 600, 1)],
    ),
    "zero_inflated_poisson": (inflated(poisson), [(y, 0.9, zero) for y in (0, 4) for zero in (-700, 0.3, 700)]),
    "zero_inflated_negative_binomial": (
        inflated(negative_binomial),
        [(y, 0.9, size, zero) for y in (0, 4) for size in (0.2, HUGE) for zero in (-700, 0.3)],
    ),
    "beta_binomial": (
        beta_binomial,
        [(y, 0.4, precision) for y in (0, 5, TRIALS) for precision in (-9, 1.2, HUGE)] + [(3, -700, 1), (3, 700, 1)],
    ),
    "categorical": (
        lambda y, *odds: exp([0, *odds][int(y)]) / (1 + sum(map(exp, odds))),
        [(y, *odds) for y in (0, 2) for odds in [(0, 0, 0), (0.3, -1, 2), (1, 700, 2), (-700, -650, -690)]],
    ),
    "multivariate_normal": (
        bivariate_normal,
        [((0.3, -1), 0.1, 0.2, 0.3, 0.4, 0.5), ((1e9 + 1, 3e-9), 1e9, 1e-9, 0.1, 50, -20)],
    ),
}
for link, values in LINEAR.items():
    DENSITIES[f"bernoulli {link}"] = partial(binomial, link, 1), [(y, x) for y in (0, 1) for x in values]
    DENSITIES[f"binomial {link}"] = partial(binomial, link, TRIALS), [(y, x) for y in (0, 5, TRIALS) for x in values]
    DENSITIES[f"ordinal {link}"] = (
        partial(ordinal, link),
        [(y, -x, -0.4, -0.3, -4) for y in range(LEVELS) for x in values],
    )


def from_lower(cdf):
    return lambda *point: (cdf(*point), 1 - cdf(*point))


def from_hazard(cumulative):
    return lambda *point: (-mp.expm1(-cumulative(*point)), exp(-cumulative(*point)))


def summed(name):
    return from_lower(lambda y, *rest: mp.fsum(DENSITIES[name][0](mp.mpf(k), *rest) for k in range(int(y) + 1)))


def standardised(tails):
    return lambda y, loc, scale, *rest: tails((y - loc) / exp(scale), *rest)


def symmetric(cdf):
    return standardised(lambda z, *rest: (cdf(z, *rest), cdf(-z, *rest)))


def t_cdf(z, log_df):
    return 0.5 + z * t_density(0, log_df) * mp.hyp2f1(0.5, (exp(log_df) + 1) / 2, 1.5, -z * z / exp(log_df))


def gamma_cdf(x, shape):
    return mp.gammainc(exp(shape), 0, x, regularized=True)


def inverse_gaussian_cdf(y, mean, shape):
    root, ratio = mp.sqrt(exp(shape) / y), y / exp(mean)
    return ncdf(root * (ratio - 1)) + exp(2 * exp(shape - mean)) * ncdf(-root * (ratio + 1))


def burr_hazard(y, scale, shape, tail):
    return exp(tail) * mp.log1p((y / exp(scale)) ** exp(shape))


def skew_normal_cdf(z, shape):
    # Owen's T function as a power series in the shape, with T(z, a) + T(az, 1/a) for a shape above 1.
    def owen(h, a):
        total, term, tail = mp.atan(a), exp(-h * h / 2), 1 - exp(-h * h / 2)
        for j in range(400):
            total -= (-1) ** j * tail * a ** (2 * j + 1) / (2 * j + 1)
            term *= h * h / 2 / (j + 1)
            tail -= term
            if abs(a) ** (2 * j + 3) * abs(tail) < mp.eps:
                break
        return total / (2 * pi)

    if abs(shape) < 1:
        return ncdf(z) - 2 * owen(z, shape)
    a = abs(shape)
    other = (ncdf(z) + ncdf(a * z)) / 2 - ncdf(z) * ncdf(a * z) - owen(a * z, 1 / a)
    return ncdf(z) - 2 * mp.sign(shape) * other


GAMMAS = [(1.3, 0.2, 0.4), (1e-6, 0.3, -0.5), (25, 0, 0.2), (0.7, 0, 5)]
TAILS = {
    "normal": (symmetric(ncdf), LOCATED),
    "logistic": (symmetric(expit), LOCATED),
    "cauchy": (symmetric(lambda z: mp.atan2(1, -z) / pi), [*LOCATED, (1e60, 0, 0), (2, 2, 0)]),
    "gumbel": (standardised(lambda z: from_hazard(lambda: exp(-z))()[::-1]), [LOCATED[0], (-4, 0, 0), (700, 0, 0)]),
    "student_t": (
        symmetric(t_cdf),
        [(y, 0.5, 0.1, df) for y in (0.5, 0.55, 0.7, -6) for df in (-1, 1.3)] + [(1e6, 0, 0, 1), (-3, 0, 0, HUGE)],
    ),
    "gev": (
        standardised(lambda z, shape: from_hazard(lambda: exp(-hazard(z, shape)))()[::-1]),
        DENSITIES["gev"][1],
    ),
    "skew_normal": (
        standardised(from_lower(skew_normal_cdf)),
        [(y, 0.2, 0.1, shape) for y in (-2, 0.3, 2.5) for shape in (0, 0.5, -4)]
        + [(0.02, 0, 0, 300), (-0.02, 0, 0, 300)],
    ),
    "exponential": (from_hazard(lambda y, mean: y / exp(mean)), DENSITIES["exponential"][1]),
    "gamma": (from_lower(lambda y, mean, shape: gamma_cdf(y * exp(shape - mean), shape)), GAMMAS),
    "inverse_gamma": (
        lambda y, scale, shape: from_lower(gamma_cdf)(exp(scale) / y, shape)[::-1],
        [(1.3, 0.2, 0.4), (0.03, 0, 1), (1e6, 0, 0.2)],
    ),
    "inverse_gaussian": (from_lower(inverse_gaussian_cdf), [(1.3, 0.2, 0.4), (0.02, 0, 0), (50, 0, 0), (1.01, 0, 9)]),
    "lognormal": (lambda y, *rest: symmetric(ncdf)(log(y), *rest), POSITIVE[:4]),
    "weibull": (from_hazard(lambda y, scale, shape: (y / exp(scale)) ** exp(shape)), POSITIVE),
    "loglogistic": (from_hazard(lambda *point: burr_hazard(*point, 0)), POSITIVE),
    "burr": (from_hazard(burr_hazard), DENSITIES["burr"][1]),
    "pareto": (from_hazard(lambda y, scale, shape: burr_hazard(y, scale, 0, shape)), DENSITIES["pareto"][1]),
    "generalized_pareto": (
        from_hazard(lambda y, scale, shape: hazard(y / exp(scale), shape)),
        DENSITIES["generalized_pareto"][1],
    ),
    "beta": (
        from_lower(lambda y, m, k: mp.betainc(exp(k) * expit(m), exp(k) * expit(-m), 0, y, regularized=True)),
        [(0.3, 0, 1.4), (1e-9, 1, -2), (0.99, -0.4, 3)],
    ),
    "poisson": (summed("poisson"), [(0, 0.3), (3, -5), (7, 1.5), (2, 4)]),
    "negative_binomial": (summed("negative_binomial"), [(y, 0.9, size) for y in (0, 9) for size in (-5, 0.2, HUGE)]),
    "beta_binomial": (summed("beta_binomial"), [(y, 0.4, k) for y in (0, 5, TRIALS - 1) for k in (-3, 1.2, HUGE)]),
    "bernoulli cloglog": (summed("bernoulli cloglog"), [(0, 0.3), (0, -40)]),
    "binomial probit": (summed("binomial probit"), [(0, 0.3), (5, -3), (TRIALS - 1, 2)]),
    "ordinal logit": (summed("ordinal logit"), [(y, x, -0.4, -0.3, -4) for y in (0, 2) for x in (0.3, -40, 40)]),
}


def derivatives(case, functions, points):
    """For each point and function: the value, the gradient and the upper Hessian, in one row."""
    name, *link = case.split()
    options = dict(zip(["link"], link)) | ({"trials": TRIALS} if name in ("binomial", "beta_binomial") else {})
    model = getattr(families, name)("y ~ x", **options).sized(2 if name == "multivariate_normal" else LEVELS)

    def evaluate(free, y):
        values, used = {"trials": jnp.asarray(TRIALS)}, 0
        for label, one in model.parameters.items():
            values[label], used = one.argument(free[used : used + one.size], jnp), used + one.size
        result = jnp.stack([call(getattr(model.density, one), values, y) for one in functions])
        return result, result

    def gradient(free, y):
        slopes, value = jax.jacfwd(evaluate, has_aux=True)(free, y)
        return slopes, (value, slopes)

    def row(free, y):
        hessian, (value, slopes) = jax.jacfwd(gradient, has_aux=True)(free, y)
        return jnp.hstack([value[:, None], slopes, hessian[:, *np.triu_indices(len(free))]])

    with jax.enable_x64(True):
        compiled = jax.jit(row, compiler_options=QUICK)
        kind = np.int64 if model.density.domain.kind == "discrete" else np.float64
        return [np.asarray(compiled(np.array(free, float), np.array(y, kind))) for y, *free in points]


def exact(function, y, *free):
    """The same row for the logs of `function`'s results, by differences at high precision."""
    is_extreme = max(map(abs, free)) > 100 or not all(1e-20 < abs(one) < 500 or one == 0 for one in np.ravel(y))
    with mp.workdps(400 if is_extreme else 120):
        step, order = mp.mpf(10) ** -22, range(len(free))
        y = list(map(mp.mpf, y)) if isinstance(y, tuple) else mp.mpf(y)

        def at(*moves, sign=1):
            results = function(y, *(mp.mpf(one) + sign * step * moves.count(i) for i, one in enumerate(free)))
            return np.array([log(one) for one in np.ravel(results)])

        centre, sides = at(), [(at(i), at(i, sign=-1)) for i in order]
        bends = [up + down - 2 * centre for up, down in sides]
        hessian = [
            bends[i] if i == j else (at(i, j) + at(i, j, sign=-1) - 2 * centre - bends[i] - bends[j]) / 2
            for i, j in combinations_with_replacement(order, 2)
        ]
        gradient = [(up - down) / (2 * step) for up, down in sides]
        return np.array([centre, *gradient, *(one / step**2 for one in hessian)], dtype=float).T


def assert_close(found, truth, rtol, noise, point):
    """Each entry has relative error `rtol`, or is within `noise` times its function's largest derivative."""
    allowed = rtol * np.abs(truth) + noise * np.abs(truth[:, 1:]).max(axis=1, keepdims=True) + 1e-305
    assert (np.abs(found - truth) <= allowed).all(), f"at {point}:\n{found}\nis not\n{truth}"


def test_every_family_is_checked():
    assert {case.split()[0] for case in DENSITIES} == set(families.__all__)


@pytest.mark.parametrize("case", DENSITIES)
def test_log_density_is_exact_to_second_order(case):
    density, points = DENSITIES[case]
    for point, found in zip(points, derivatives(case, ["logpdf"], points)):
        # Near a limiting model the derivatives are about 1e-15, and the solver needs all their digits.
        assert_close(found, exact(density, *point), 1e-10, 1e-28 if HUGE in point else 1e-14, point)


@pytest.mark.parametrize("case", TAILS)
def test_both_tails_are_exact_to_second_order(case):
    tails, points = TAILS[case]
    for point, found in zip(points, derivatives(case, ["logcdf", "logsf"], points)):
        assert_close(found, exact(tails, *point), 1e-9, 1e-14, point)
