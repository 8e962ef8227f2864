"""Wrapped densities, evaluated directly, against SciPy's distributions."""

import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats as jax_stats
from scipy import integrate, special, stats

import jaxlik as jl
from jaxlik.model import families
from jaxlik.model.density import call

NORMAL, POISSON, WEIBULL = families.normal("y"), families.poisson("y"), families.weibull("y")
AT_NORMAL, AT_POISSON, AT_WEIBULL = {"loc": 1.0, "scale": 2.0}, {"mean": 3.0}, {"scale": 2.0, "shape": 0.7}
normal, poisson, weibull = stats.norm(1, 2), stats.poisson(3), stats.weibull_min(0.7, scale=2)


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def arguments(model, natural):
    """What the density receives when its parameters have these natural values."""
    held = model.update(**{name: jl.fixed(value) for name, value in natural.items()})
    return {name: one.argument() for name, one in held.fixed.items()}


def evaluate(model, method, natural, first, **columns):
    function, values = getattr(model.density, method), arguments(model, natural)
    by_row = jax.jit(jax.vmap(lambda x, row: call(function, values | row, x)))
    return np.asarray(by_row(jnp.asarray(first), {name: np.array(column) for name, column in columns.items()}))


def mean(model, natural):
    return float(jax.jit(model.density.mean)(**arguments(model, natural)))


def refused(model, y, **columns):
    """The rows that fail a test of `requires`."""
    values = arguments(model, {}) | {name: np.array(column) for name, column in columns.items()}
    passes = [call(test, values, np.array(y)) for test in model.density.requires.values()]
    return np.flatnonzero(~np.all(passes, axis=0)).tolist()


def close(actual, expected, rtol=1e-10):
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=1e-13)


def test_censored_rows_contribute_their_tail():
    model = jl.censored(NORMAL, "l", "r")
    found = evaluate(model, "logpdf", AT_NORMAL, [0.5, -80.0, 90.0], left=[0, 1, 0], right=[False, False, True])
    close(found, [normal.logpdf(0.5), normal.logcdf(-80), normal.logsf(90)])
    assert model.density.censoring == ("left", "right")


def test_censored_counts_include_their_ends():
    model = jl.censored(POISSON, "l", "r", upper="u")
    columns = {"left": [0, 1, 0, 0, 0, 0], "right": [0, 0, 1, 1, 0, 0], "interval_end": [2, 2, 5, 0, 4, np.inf]}
    found = evaluate(model, "logpdf", AT_POISSON, [2, 2, 5, 0, 2, 6], **columns)
    close(
        np.exp(found), [poisson.pmf(2), poisson.cdf(2), poisson.sf(4), 1, poisson.pmf([2, 3, 4]).sum(), poisson.sf(5)]
    )


def test_an_interval_may_start_at_the_edge_or_lie_far_in_a_tail():
    y, end = [0, 1, 1, 1, 1e4], [5, 1, 3, np.inf, 2e4]
    found = evaluate(jl.censored(WEIBULL, upper="u"), "logpdf", AT_WEIBULL, y, interval_end=end)
    middle = np.log(weibull.cdf(3) - weibull.cdf(1))
    close(found, [weibull.logcdf(5), weibull.logpdf(1), middle, weibull.logsf(1), weibull.logsf(1e4)])


def test_censoring_at_a_point_mass_includes_it():
    model = jl.censored(jl.hurdle(WEIBULL), "l", "r")
    found = evaluate(model, "logpdf", AT_WEIBULL | {"zero": 0.2}, [0.0, 0, 1], left=[1, 0, 0], right=[0, 1, 1])
    close(np.exp(found), [0.2, 1, 0.8 * weibull.sf(1)])


def geometric(y, p):
    return jnp.log(p) + y * jnp.log1p(-p)


GEOMETRIC = jl.Model(
    jl.Density(
        geometric,
        support="counts",
        logsf=lambda y, p: (y + 1) * jnp.log1p(-p),
        mean=lambda p: 1 / p - 1,
        sample=lambda key, p: jax.random.geometric(key, p) - 1,
    ),
    p=jl.unit(),
)


class Truth:
    """A distribution given by its density and its distribution function."""

    def __init__(self, pdf, cdf, mean, points):
        self.pdf, self.cdf, self.mean, self.points = pdf, cdf, mean, np.array(points)


def conditional(base, low, high, points):
    """`base` given low < Y ≤ high."""
    is_discrete, mass = hasattr(base, "pmf"), base.cdf(high) - base.cdf(low)
    pdf = lambda y: np.where((y > low) & (y <= high), (base.pmf if is_discrete else base.pdf)(y) / mass, 0)
    counts = np.arange(200)
    mean = counts @ pdf(counts) if is_discrete else integrate.quad(lambda y: y * pdf(y), low, high, epsabs=1e-13)[0]
    return Truth(pdf, lambda y: (base.cdf(np.clip(y, low, high)) - base.cdf(low)) / mass, mean, points)


def with_zeros(zero, rest):
    pdf = lambda y: np.where(y == 0, zero + (1 - zero) * rest.pdf(y), (1 - zero) * rest.pdf(y))
    return Truth(pdf, lambda y: zero * (y >= 0) + (1 - zero) * rest.cdf(y), (1 - zero) * rest.mean, rest.points)


COUNTS, AMOUNTS = [0, 1, 2, 5, 9], [0, 0.3, 2, 11]
CASES = {
    "amounts below a bound": (jl.truncated(WEIBULL, upper=3), AT_WEIBULL, conditional(weibull, 0, 3, AMOUNTS[1:])),
    "counts between bounds": (
        jl.truncated(GEOMETRIC, 1, 5),
        {"p": 0.3},
        conditional(stats.nbinom(1, 0.3), 0, 5, COUNTS),
    ),
    "inflated counts": (
        jl.zero_inflated(GEOMETRIC, jl.fixed(0.2)),
        {"p": 0.3},
        with_zeros(0.2, conditional(stats.nbinom(1, 0.3), -1, np.inf, COUNTS)),
    ),
    "hurdle counts": (
        jl.hurdle(GEOMETRIC, jl.fixed(0.02)),
        {"p": 0.3},
        with_zeros(0.02, conditional(stats.nbinom(1, 0.3), 0, np.inf, COUNTS)),
    ),
    "hurdle amounts": (
        jl.hurdle(WEIBULL, jl.fixed(0.3)),
        AT_WEIBULL,
        with_zeros(0.3, conditional(weibull, 0, np.inf, AMOUNTS)),
    ),
    "mixture on different supports": (
        jl.mixture([NORMAL, WEIBULL], weights=jl.fixed([0.3, 0.7])),
        {"loc_1": 1.0, "scale_1": 2.0, "scale_2": 2.0, "shape_2": 0.7},
        Truth(
            lambda y: 0.3 * normal.pdf(y) + 0.7 * weibull.pdf(y),
            lambda y: 0.3 * normal.cdf(y) + 0.7 * weibull.cdf(y),
            0.3 * normal.mean() + 0.7 * weibull.mean(),
            [-3, 0.3, 2, 11],
        ),
    ),
}


@pytest.mark.filterwarnings("ignore:divide by zero")  # SciPy's Weibull density at 0
@pytest.mark.parametrize("case", CASES)
def test_wrapped_distribution_is_complete_and_consistent(case):
    model, natural, truth = CASES[case]
    density, values, y, p = model.density, arguments(model, natural), truth.points, np.array([0.01, 0.4, 0.97])

    @jax.jit
    def everything(values, y, p):
        over = lambda function, first: jax.vmap(lambda x: call(function, values, x))(first)
        at_points = [over(function, y) for function in (density.logpdf, density.logcdf, density.logsf)]
        draws = over(density.sample, jax.random.split(jax.random.key(1), 500))
        return jnp.exp(jnp.stack(at_points)), call(density.mean, values), over(density.quantile, p), draws

    at_points, average, quantiles, draws = jax.tree.map(np.asarray, everything(values, y, p))
    close(at_points, [truth.pdf(y), truth.cdf(y), 1 - truth.cdf(y)])
    close(average, truth.mean, rtol=1e-6)
    assert (truth.cdf(quantiles) >= p - 1e-12).all() and (truth.cdf(quantiles - 1e-7) < p).all()
    assert np.abs((draws[:, None] <= y).mean(axis=0) - truth.cdf(y)).max() < 0.07
    assert density.normalised == ("geometric" not in model.name)
    assert density.domain.contains(draws).all()


def test_truncation_far_in_a_tail_keeps_its_quantiles_and_mean():
    model, truth = jl.truncated(NORMAL, 81), stats.truncnorm(40, np.inf, 1, 2)
    close(evaluate(model, "quantile", AT_NORMAL, [0.1, 0.9]), truth.ppf([0.1, 0.9]))
    close(mean(model, AT_NORMAL), truth.mean())


def test_numerical_quantile_and_mean_have_derivatives():
    density = jl.truncated(families.exponential("y"), 1).density
    both = lambda log_mean: jnp.stack([density.quantile(0.9, log_mean, 1.0), density.mean(log_mean, 1.0)])
    close(jax.jit(jax.vmap(jax.jacrev(both)))(np.log([3, 5])), np.outer([3, 5], [np.log(10), 1]), rtol=1e-8)


def pareto_logsf(y, index):
    return -index * jnp.log1p(y)


def pareto(y, index):
    return jnp.log(index) - (index + 1) * jnp.log1p(y)


def test_truncated_mean_copes_with_heavy_tails_and_long_sums():
    model = jl.truncated(jl.Model(jl.Density(pareto, support="positive", logsf=pareto_logsf), index=jl.positive()), 1)
    close([mean(model, {"index": index}) for index in (1.5, 0.9)], [5, np.inf], rtol=1e-7)
    close(mean(jl.truncated(GEOMETRIC, 3), {"p": 1e-4}), 3 + 9999, rtol=1e-4)


def careless(y, rate, shape):
    return jnp.log(shape * rate) + (shape - 1) * jnp.log(y) - rate * y**shape


def careless_logcdf(y, rate, shape):
    return jnp.log(-jnp.expm1(-rate * jnp.exp(shape * jnp.log(y))))


# Every function of this one has NaN derivatives at 0, below it and at infinity.
CARELESS = jl.Model(
    jl.Density(careless, support="positive", logcdf=careless_logcdf), rate=jl.positive(), shape=jl.positive()
)
PLAIN = lambda rate, shape: careless(2.0, rate, shape)
EDGES = {
    "bounds at the edges": (jl.truncated(CARELESS, "a", "b"), (2.0,), (0.0, np.inf), PLAIN),
    "bounds past the edge": (jl.truncated(CARELESS, "a", "b"), (2.0,), (-np.inf, 1e6), PLAIN),
    "exact row with an empty tail": (
        jl.censored(CARELESS, right="r"),
        (1e4,),
        (0,),
        lambda rate, shape: careless(1e4, rate, shape),
    ),
    "interval from 0": (jl.censored(CARELESS, upper="u"), (0.0,), (2.0,), lambda *at: careless_logcdf(2.0, *at)),
    "zero of a hurdle": (jl.hurdle(CARELESS), (0.0,), (0.0,), lambda rate, shape: np.log(0.5) + 0 * rate),
    "outside one component": (
        jl.mixture([CARELESS, NORMAL]),
        (-1.0,),
        (0.0, 0.0, np.zeros(1)),
        lambda rate, shape: np.log(0.5) + stats.norm.logpdf(-1) + 0 * rate,
    ),
}


@pytest.mark.parametrize("case", EDGES)
def test_a_branch_not_taken_leaves_no_trace_in_any_mode(case):
    model, before, after, truth = EDGES[case]

    def derivatives(function):
        forward, reverse = jax.jacfwd(function), jax.jacrev(function)
        every = (function, forward, reverse, jax.jacfwd(forward), jax.jacfwd(reverse), jax.jacrev(reverse))
        return jax.jit(lambda at: jnp.concatenate([one(at).ravel() for one in every]))(np.array([0.5, 1.3]))

    close(derivatives(lambda at: model.density.logpdf(*before, *at, *after)), derivatives(lambda at: truth(*at)))


@pytest.mark.parametrize("logit", [-700.0, -40.0, 0.0, 40.0])
def test_slope_in_zero_keeps_its_relative_accuracy(logit):
    logpdf, zero, rest = jl.zero_inflated(POISSON).density.logpdf, special.expit(logit), special.expit(-logit)
    own = poisson.pmf(0)
    slopes = [jax.grad(logpdf, 2)(y, np.log(3), logit) for y in (0, 4)]
    np.testing.assert_allclose(slopes, [zero * rest * (1 - own) / (zero + rest * own), -zero], rtol=1e-12)


def test_censoring_commutes_with_every_other_wrapper():
    censor = lambda model: jl.censored(model, right="r")
    for wrap in (lambda m: jl.truncated(m, 1), jl.hurdle, lambda m: jl.mixture(m, 2), lambda m: jl.censored(m, "l")):
        first, second = wrap(censor(WEIBULL)), censor(wrap(WEIBULL))
        assert first.density.logpdf is second.density.logpdf
        assert repr(first) == repr(second)


def test_equal_wrappings_share_one_function():
    def wrapped(column, bound):
        base = jl.Model(jl.Density(pareto, logsf=pareto_logsf, start=lambda y: {}), y=column, index=jl.positive())
        return jl.truncated(base, bound).density.logpdf

    assert wrapped("a", 1) is wrapped("b", "deductible")


def test_wrapped_models_survive_pickling():
    model = jl.censored(jl.truncated(jl.mixture(jl.hurdle(CARELESS), 2), upper=9), right="r")
    copy = pickle.loads(pickle.dumps(model))
    values = (1.0, 0.5, 1.3, 0.0, 0.2, 0.9, 1.0, np.zeros(1), 9.0, 1)
    assert repr(copy) == repr(model)
    assert jax.jit(copy.density.logpdf)(*values) == jax.jit(model.density.logpdf)(*values)


def test_names_that_the_density_already_uses_are_avoided():
    def logpdf(t, /, lower, zero, *, right=1.0):
        return jax_stats.norm.logpdf(t, lower + zero, right)

    def logcdf(x, lower, zero, right=1.0):
        return jax_stats.norm.logcdf(x, lower + zero, right)

    base = jl.Model(jl.Density(logpdf, support="real", logcdf=logcdf), lower=jl.real(), zero=jl.real())
    model = jl.censored(jl.hurdle(jl.truncated(base, 0.5)), right="r")
    assert list(inspect.signature(model.density.logpdf).parameters) == [*base.arguments, "lower_", "zero_", "right_"]
    assert model.optional == {"right"}
    found = evaluate(model, "logpdf", {"lower": 1.5, "zero": -0.5, "zero_": 0.25}, [2.0], right_=[1])
    close(np.exp(found), 0.75 * stats.norm.sf(1) / stats.norm.sf(-0.5))
    assert evaluate(jl.truncated(GEOMETRIC, 2), "quantile", {"p": 0.5}, [0.8]) == 4


def test_mixture_numbers_its_parameters_and_shares_its_columns():
    def line(y, x, slope, scale):
        return jax_stats.norm.logpdf(y, slope * x, scale)

    base = jl.Model(line, slope=jl.real(), scale=jl.positive())
    model = jl.mixture(base, 2, shared="scale")
    assert list(model.arguments) == ["y", "x", "slope_1", "scale", "slope_2", "weights"]
    assert model.density.starts > 1 and model.density.logcdf is None
    assert jl.mixture([base, base.update(x="z")]).columns == {"y": "y", "x_1": "x", "x_2": "z"}


def test_mixture_start_separates_parallel_lines():
    rng = np.random.default_rng(0)
    x, is_high = np.sort(rng.uniform(0, 10, 400)), rng.random(400) < 0.25
    y = 3 * x + 6 * is_high + rng.normal(size=400)
    regress = lambda name, z: np.polyval(np.polyfit(x, z[0], 1), x)[None]
    start = jl.mixture(families.normal("y ~ x"), 2).density.start(y[None], regress=regress)
    np.testing.assert_allclose([start["loc_1"][0], start["loc_2"][0]], [3 * x, 3 * x + 6], atol=2)
    np.testing.assert_allclose(start["weights"], [[0.75, 0.25]], atol=0.05)


def test_rows_that_cannot_have_been_observed_are_refused():
    assert refused(jl.truncated(POISSON, 1, "b"), [0, 1, 4, 5], upper=[9, 1, np.inf, 4]) == [0, 3]
    assert refused(jl.censored(NORMAL, "l", "r"), [1.0] * 4, left=[0, 1, 2, 1], right=[1, 0, 0, 1]) == [2, 3]
    assert refused(jl.censored(WEIBULL, upper="u"), [0.0, 0, 2, 2], interval_end=[1, 0, 1, np.inf]) == [1, 2]
    assert refused(jl.hurdle(jl.truncated(WEIBULL, 1)), [0, 0.5, 2]) == [1]
    assert refused(jl.mixture([jl.truncated(WEIBULL, upper=1), jl.truncated(WEIBULL, 2)]), [0.5, 1.5, 3]) == [1]


BARE = jl.Model(pareto, index=jl.positive())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jl.censored(BARE, right="r"), "pareto, which has neither logcdf nor logsf"),
        (lambda: jl.truncated(BARE, 1), "neither logcdf nor logsf"),
        (lambda: jl.hurdle(BARE), "needs the support of pareto"),
        (lambda: jl.hurdle(jl.Model(jl.Density(pareto, rowwise=False))), "rowwise=False"),
        (lambda: jl.zero_inflated(families.poisson), "takes a model"),
        (lambda: jl.zero_inflated(POISSON, 0.2), r"jl.fixed\(0.2\)"),
        (lambda: jl.censored(NORMAL), "needs left="),
        (lambda: jl.censored(NORMAL, left=0), "name of a column"),
        (lambda: jl.censored(jl.censored(NORMAL, "a"), "b"), "already censored"),
        (lambda: jl.truncated(NORMAL), "needs lower="),
        (lambda: jl.truncated(NORMAL, 2, 1), "lower < upper"),
        (lambda: jl.truncated(NORMAL, np.nan), "takes a number"),
        (lambda: jl.truncated(families.ordinal("y"), 1), "is a category"),
        (lambda: jl.mixture(NORMAL), "k=2"),
        (lambda: jl.mixture([NORMAL]), "at least two"),
        (lambda: jl.mixture([NORMAL, POISSON]), "poisson is discrete"),
        (lambda: jl.mixture([NORMAL, families.normal("z")]), "one response"),
        (lambda: jl.mixture([NORMAL, jl.censored(NORMAL, "l")]), "censored alike"),
        (lambda: jl.mixture(NORMAL, 2, shared="scal"), "Did you mean 'scale'"),
        (lambda: jl.mixture([WEIBULL, CARELESS], shared="shape"), "cannot be shared"),
        (lambda: jl.mixture(NORMAL, 2, weights=jl.fixed([0.5, 0.6])), "outside the parameter's domain"),
        (lambda: jl.mixture(NORMAL, 2, weights=jl.simplex(3)), "2 weights"),
    ],
)
def test_misuse_names_what_is_wrong(build, message):
    with pytest.raises(jl.InputError, match=message):
        build()
