"""A user's function is fitted as it is written, and as it stands at the call."""

import collections
import contextlib
import gc
import pickle
import subprocess
import sys
import types
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from gpu_path import as_on_a_gpu
from jax import lax
from jax.experimental.ode import odeint
from jax.scipy import special, stats

import jaxlik as jl
from jaxlik.engine.passes import kernels
from jaxlik.engine.runtime import compiled

RNG = np.random.default_rng(0)
PAIR, SAMPLE = {"y": np.array([-1.0, 1.0])}, {"y": RNG.standard_t(3, 80)}
PATHS = [contextlib.nullcontext, pytest.param(as_on_a_gpu, marks=pytest.mark.slow)]
NOW = types.SimpleNamespace(shift=0.0, df=3.0, array=np.zeros(2))


@contextlib.contextmanager
def compilations():
    seen = []
    listener = lambda event, *_, **__: seen.append(event) if event.endswith("backend_compile_duration") else None
    jax.monitoring.register_event_duration_secs_listener(listener)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listener)


@jax.jit
def jitted(x):
    return x + NOW.shift


def step(total, _):
    return total + NOW.shift, None


def counted(_, total):
    return total + NOW.shift


def shifted(x):
    return x + NOW.shift


READERS = {
    "an attribute": lambda loc: loc + NOW.shift,
    "a name that is computed": lambda loc: loc + vars(sys.modules[__name__])["N" + "OW"].shift,
    "an array": lambda loc: (loc + NOW.array).mean(),
    "a jitted helper": jitted,
    "a scan": lambda loc: lax.scan(step, loc, length=1)[0],
    "a loop": lambda loc: lax.fori_loop(0, 1, counted, loc),
    "a branch": lambda loc: lax.cond(loc < 99, shifted, jnp.negative, loc),
    "a checkpoint": jax.checkpoint(shifted),
}


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_a_fit_reads_an_outside_value_as_it_stands_and_keeps_it(reader, monkeypatch):
    model = jl.Model(lambda y, loc: -0.5 * (y - reader(loc)) ** 2, loc=jl.real())
    monkeypatch.setattr(NOW, "array", np.zeros(2))
    old = jl.fit(model, PAIR)
    monkeypatch.setattr(NOW, "shift", 2.0)
    NOW.array += 2
    assert jl.fit(model, PAIR).estimate[0] == pytest.approx(-2)
    np.testing.assert_allclose(old.logpdf({"y": np.array([0.0, 3.0])}), [0, -4.5], atol=1e-9)


def test_a_changed_value_is_seen_wherever_the_density_keeps_it():
    class Base:
        shift = 0.0

        @property
        def total(self):
            return self.shift + recent[-1] + max(seen) + boxed[0] + sum(map(len, keys))

    settings, recent, seen, boxed, keys = Base(), collections.deque([0.0]), {0.0}, np.array([0.0], object), {}
    model = jl.Model(lambda y, loc: -0.5 * (y - loc - settings.total) ** 2, loc=jl.real())
    changes = [(setattr, Base, "shift"), (recent.append,), (seen.add,), (boxed.fill,), (keys.setdefault, "a")]
    for count, (change, *arguments) in enumerate(changes, 1):
        change(*arguments, 1.0)
        assert jl.fit(model, PAIR).estimate[0] == pytest.approx(-count)


def student(y, loc, scale):
    return stats.t.logpdf(y, NOW.df, loc, scale)


STUDENT = jl.Model(jl.Density(student, mean=lambda loc: loc), loc=jl.real(), scale=jl.positive())
BARE = jl.Model(student, loc=jl.real(), scale=jl.positive())


def test_an_old_result_answers_from_its_own_program_or_refuses(monkeypatch):
    questions = [
        lambda fit: fit.confint(method="profile"),
        lambda fit: fit.confint(method="bootstrap", replicates=20),
        lambda fit: fit.se("jackknife"),
        lambda fit: fit.predict(what="parameters")["scale"],
        lambda fit: fit.logpdf(),
    ]
    choose = lambda: jl.select({"t": BARE, "normal": jl.families.normal("y")}, SAMPLE)
    expected, ranked = [ask(jl.fit(BARE, SAMPLE)) for ask in questions], choose().rerank("cv").table["cv"]
    old, stored, selection = jl.fit(STUDENT, SAMPLE), pickle.dumps(jl.fit(BARE, SAMPLE)), choose()
    monkeypatch.setattr(NOW, "df", 30.0)
    for ask, answer in zip(questions, expected):
        np.testing.assert_allclose([ask(old), ask(pickle.loads(stored))], [answer] * 2, rtol=1e-5)
    np.testing.assert_allclose(selection.rerank("cv").table["cv"], ranked)
    with pytest.raises(jl.InputError, match="changed since the fit"):
        old.predict()


def test_a_pickle_in_another_process_needs_the_same_function(tmp_path):
    fit = jl.fit(BARE, SAMPLE)
    (tmp_path / "fit").write_bytes(pickle.dumps(fit))
    script = f"""
import pathlib, pickle, pytest, jaxlik as jl, test_function
load = lambda: pickle.loads(pathlib.Path({str(tmp_path / "fit")!r}).read_bytes())
test_function.NOW.df = 4.0
with pytest.raises(jl.InputError, match="changed since the fit"):
    load().logpdf()
test_function.NOW.df = 3.0
assert load().logpdf().sum() == pytest.approx({fit.loglik})
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120, cwd=Path(__file__).parent)


def test_a_fixed_array_is_copied():
    shift = np.array([1.0, 2.0])
    model = jl.Model(lambda y, loc, shift: -((y - loc - shift.sum()) ** 2), loc=jl.real(), shift=jl.fixed(shift))
    shift[:] = 0
    assert jl.fit(model, PAIR).estimate[0] == pytest.approx(-3)


@pytest.mark.parametrize("path", PATHS)
def test_the_same_function_defined_again_compiles_nothing(path):
    def estimate(weights):
        @jax.custom_jvp
        def double(x):
            return 2 * x

        double.defjvp(lambda x, change: (double(*x), 2 * change[0]))

        def density(y, loc):
            total = lax.scan(lambda total, one: (total + one, None), 0.0, weights)[0]
            return -0.5 * (y - double(loc) - total) ** 2 + special.xlogy(0.0, 1 + loc**2)

        return jl.fit(jl.Model(density, loc=jl.real()), PAIR).estimate[0]

    with path():
        with compilations() as first:
            assert estimate(np.array([1.0, 2.0, 3.0])) == pytest.approx(-3)
        with compilations() as second:
            assert estimate(np.array([2.0, 2.0, 4.0])) == pytest.approx(-4)
    assert first and not second


def test_a_changed_derivative_rule_is_a_new_function():
    def curvature(slope):
        same = jax.custom_jvp(lambda x: x)
        same.defjvp(lambda x, change: (same(*x), slope * change[0]))
        return jl.fit(jl.Model(lambda y, loc: -0.5 * (y - same(loc)) ** 2, loc=jl.real()), PAIR).J[0, 0]

    assert [curvature(1.0), curvature(1.01)] == pytest.approx([1, 1.01**2])


def test_compiled_code_goes_with_its_place_in_the_cache(monkeypatch):
    made = []

    def recorded(*arguments, **options):
        made.append(weakref.ref(function := compiled.bound_jit(*arguments, **options)))
        return function

    monkeypatch.setattr(kernels, "bound_jit", recorded)
    fit = jl.fit(jl.Model(lambda y, loc: -0.123 * (y - loc) ** 2, loc=jl.real()), PAIR)
    live = lambda: len(jax.devices()[0].client.live_executables())
    before = live()
    kernels._fitted.cache_clear()
    compiled._program.cache_clear()
    gc.collect()
    assert made and all(one() is None for one in made) and live() < before
    assert fit.logpdf() == pytest.approx([-0.123] * 2)


def test_a_guard_on_overflow_is_fitted_as_it_is_written():
    def density(y, x, loc):
        value = jnp.log(0.4 * jnp.exp(-0.5 * (y - loc) ** 2 * x))  # jax 0.10 would itself cancel a bare log(exp)
        return jnp.where(jnp.isfinite(value), value, -5.0)

    data = {"y": np.r_[RNG.normal(size=99), 3.0], "x": np.r_[np.ones(99), 1e3]}
    data["y"][0] = 100
    fit = jl.fit(jl.Model(density, loc=jl.real(init=0.0)), data)
    with jax.enable_x64(True):
        written = np.asarray(density(data["y"], data["x"], fit.estimate[0]))
    assert fit.ok and fit.estimate[0] == pytest.approx(data["y"][1:99].mean())
    np.testing.assert_allclose(fit.logpdf(), written)


@jax.custom_vjp
def root(c):
    """Of x³ + x = c, by bisection, whose own derivative is 0."""
    halve = lambda _, ends: jnp.where((x := ends.mean()) ** 3 + x > c, ends.at[1].set(x), ends.at[0].set(x))
    return lax.fori_loop(0, 70, halve, jnp.array([-50.0, 50.0])).mean()


root.defvjp(lambda c: (root(c),) * 2, lambda x, change: (change / (3 * x**2 + 1),))


@jax.custom_vjp
def soft(x):
    return jnp.log1p(jnp.exp(x))


soft.defvjp(lambda x: (soft(x), x), lambda x, change: (change * special.expit(x),))


def test_a_reverse_rule_gives_the_information():
    y = 2 + SAMPLE["y"]
    fit = jl.fit(jl.Model(lambda y, c: -0.5 * (y - root(c)) ** 2, c=jl.real()), {"y": y})
    assert fit.estimate[0] == pytest.approx(y.mean() ** 3 + y.mean())
    assert fit.J[0, 0] == pytest.approx((3 * y.mean() ** 2 + 1) ** -2)


def test_a_reverse_rule_on_a_long_vector_within_a_loop():
    def model(function):
        twice = lambda x: lax.fori_loop(0, 2, lambda _, x: function(x), x)
        return jl.Model(lambda y, loc: -((y - twice(loc)) ** 2).sum(), loc=jl.real(shape=9))

    data = {"y": RNG.normal(3, size=(30, 9))}
    fit, plain = (jl.fit(model(one), data) for one in (soft, jax.nn.softplus))
    np.testing.assert_allclose([fit.estimate, fit.se()], [plain.estimate, plain.se()], rtol=1e-6)


def by_odeint(time, rate):
    return odeint(lambda u, _, k: -k * u, 1.0, jnp.r_[0, time], rate)[1:]


def by_diffrax(time, rate):
    diffrax = pytest.importorskip("diffrax")
    term, control = diffrax.ODETerm(lambda _, u, k: -k * u), diffrax.PIDController(1e-9, 1e-9)
    options = {"args": rate, "saveat": diffrax.SaveAt(ts=time), "stepsize_controller": control}
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0.0, 4.0, 0.1, 1.0, **options).ys


@pytest.mark.slow
@pytest.mark.parametrize("solver", [by_odeint, by_diffrax])
def test_an_ode_solver_fits_like_the_closed_form(solver):
    def fit(curve):
        density = jl.Density(lambda y, time, rate: stats.norm.logpdf(y, curve(time, rate), 0.02), rowwise=False)
        return jl.fit(jl.Model(density, rate=jl.positive()), {"time": time, "y": np.exp(-0.4 * time) + noise})

    time, noise = np.arange(1.0, 13) / 3, 0.02 * SAMPLE["y"][:12]
    found, exact = fit(solver), fit(lambda time, rate: jnp.exp(-rate * time))
    np.testing.assert_allclose([found.estimate, found.se()], [exact.estimate, exact.se()], rtol=1e-4)


@pytest.mark.parametrize(
    ("cdf", "truth"),
    [
        (lambda x, a, b: special.gammainc(a, b * x), lambda x, a, b: scipy.stats.gamma.cdf(b * x, a)),
        (lambda x, a, b: 1 - special.gammaincc(a, b * x), lambda x, a, b: scipy.stats.gamma.cdf(b * x, a)),
        (lambda x, a, b: special.betainc(a, b, x), scipy.stats.beta.cdf),
    ],
)
def test_jaxs_incomplete_functions_fit_with_free_shapes(cdf, truth):
    edges, counts = np.linspace(0, 1, 6), np.array([9, 30, 32, 20, 4])
    density = lambda low, high, a, b: jnp.log(cdf(high, a, b) - cdf(low, a, b))
    model = jl.Model(density, a=jl.positive(), b=jl.positive())
    fit = jl.fit(model, {"low": edges[:-1], "high": edges[1:]}, frequency=counts)
    loss = lambda logs: -counts @ np.log(np.diff(truth(edges, *np.exp(logs))))
    best = scipy.optimize.minimize(loss, [1.0, 1.0], method="Nelder-Mead", options={"xatol": 1e-9, "fatol": 1e-12})
    np.testing.assert_allclose([*fit.estimate, fit.loglik], [*np.exp(best.x), -best.fun], rtol=1e-5)


@pytest.mark.parametrize("transformation", [jax.jit, jax.grad, lambda f: lambda x: jax.vmap(f)(x[None])])
def test_a_fit_within_a_transformation_points_to_the_estimator(transformation):
    closing = lambda x: jl.fit(jl.Model(lambda y, loc: -((y - loc - x) ** 2), loc=jl.real()), PAIR).loglik
    for function in (closing, lambda x: jl.fit(BARE, {"y": x * SAMPLE["y"]}).loglik):
        with pytest.raises(jl.InputError, match="estimator"):
            transformation(function)(jnp.ones(()))


@pytest.mark.parametrize("options", [{"cluster": np.arange(12) % 3}, {"lags": 2}])
def test_a_model_without_parameters_takes_dependent_rows(options):
    fit = jl.fit(jl.families.poisson("y ~ 0"), {"y": (y := np.arange(12) % 4)}, **options)
    assert fit.tic == pytest.approx(-2 * scipy.stats.poisson.logpmf(y, 1).sum())


LEVELS = {"y": np.arange(12.0), "g": np.arange(12) % 3}
BAD_INDICES = {
    "a constant": lambda m, g: m[g] + m[3],
    "a constant array": lambda m, g: m[g] + m[np.array([0, 5])].prod(),
    "a product": lambda m, g: m[2 * g],
    "below zero": lambda m, g: m[g - 1],
    "a second axis": lambda m, g: jnp.outer(m, m[:2] + 1)[g, g],
    "a vector": lambda m, g: m[jnp.stack([g, g - 1])].sum(),
    "a table of indices": lambda m, g: m[jnp.array([0, 1])[g]],
    "take, below zero": lambda m, g: jnp.take(m, g - 1),
    "take, past the end": lambda m, g: jnp.take(m, g + 1),
    "a scatter": lambda m, g: jnp.zeros(3).at[g - 1].set(1.0) @ m,
    "in a loop": lambda m, g: lax.fori_loop(0, 2, lambda i, total: total / 2 + m[g + i], 0.0),
    "behind a guard": lambda m, g: jnp.nan_to_num(m[g + 1]),
}
SOUND_INDICES = {
    "the last": lambda m, g: m[g] + m[-1] + m[np.array([-1, -2])].sum(),
    "clipped": lambda m, g: m[jnp.clip(2 * g - 1, 0, 2)],
    "a mode that clips": lambda m, g: m.at[g + 1].get(mode="clip") + m[0] * (g == 2),
    "a fill": lambda m, g: m.at[g + 1].get(mode="fill", fill_value=0.0) + m[0],
    "wrapped": lambda m, g: m[(g - 1) % 3],
    "chosen": lambda m, g: m[2] + jnp.where(g > 0, m[g - 1], 0.0),
    "masked": lambda m, g: m[2] + (g > 0) * m[g - 1],
}


def picking(pick):
    return jl.Model(lambda y, g, means: -((y - pick(means, g)) ** 2), means=jl.real(shape=3))


@pytest.mark.parametrize("pick", BAD_INDICES.values(), ids=BAD_INDICES)
def test_a_bad_index_is_refused(pick):
    with pytest.raises(jl.InputError, match=r"index .*out of range"):
        jl.fit(picking(pick), LEVELS)


@pytest.mark.parametrize("pick", SOUND_INDICES.values(), ids=SOUND_INDICES)
def test_an_index_that_is_meant_fits(pick):
    assert jl.fit(picking(pick), LEVELS).loglik == pytest.approx(-135)


@pytest.mark.parametrize("path", PATHS)
def test_a_bad_index_in_the_data_is_found_by_every_route(path):
    model, bad = picking(lambda m, g: m[g]), LEVELS | {"g": np.r_[LEVELS["g"][:-2], -1, 3]}
    with path():
        for use in (jl.fit(model, LEVELS).logpdf, lambda data: jl.fit(model, data)):
            with pytest.raises(jl.InputError, match=r"'g' is an index .* out of range in 2 rows \(10, 11"):
                use(bad)
        with pytest.warns(jl.FitWarning, match="out of range"):
            fits = jl.fit_many(model, bad, by=np.arange(12) // 6)
    assert list(fits.status) == ["converged", "invalid"] and np.isnan(fits.estimate[1]).all()
    with jax.enable_x64(True):
        estimator = jl.estimator(model, LEVELS)
        assert [estimator.statuses[estimator(x).status] for x in (LEVELS, bad)] == ["converged", "invalid"]


def test_no_point_beside_a_kink_is_higher_than_a_converged_fit():
    def network(y, x, inner, outer):
        return -((y - jax.nn.relu(x * inner) @ outer) ** 2)

    x, ridge = RNG.normal(size=50), lambda params: (params["inner"] ** 2 + params["outer"] ** 2).sum() / 10
    model = jl.Model(network, inner=jl.real(shape=1, init=0.0), outer=jl.real(shape=1, init=0.0))
    fit = jl.fit(model, {"x": x, "y": 2 * np.maximum(x, 0)}, penalty=ridge)
    assert fit.ok and fit.estimate.prod() == pytest.approx(2 - 0.1 / (np.maximum(x, 0) ** 2).sum())


def test_a_kink_in_a_penalty_is_seen():
    model, reward = jl.Model(lambda y, loc: -((y - loc) ** 2), loc=jl.real()), lambda p: -jax.nn.relu(p["loc"])
    assert jl.fit(model, PAIR, penalty=reward).estimate[0] == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("logcdf", "mean"), [(stats.poisson.cdf, 40.0), (lambda y, mean: special.gammaincc(y + 1.0, mean), 0.7)]
)
@pytest.mark.slow
def test_counts_without_a_support_are_refused_wherever_tails_are_read(logcdf, mean):
    density = jl.Density(lambda y, mean: stats.poisson.logpmf(y, mean), logcdf=lambda y, mean: jnp.log(logcdf(y, mean)))
    model, y = jl.Model(density, mean=jl.positive()), 1 + np.random.default_rng(0).poisson(mean, 60)
    fit, data = jl.fit(model, {"y": y}), {"y": y, "c": np.arange(60) % 5 == 0}
    assert fit.estimate[0] == pytest.approx(y.mean())
    uses = fit.residuals, lambda: fit.predict(p=0.5), lambda: fit.bootstrap(20, kind="parametric")
    for use in (*uses, lambda: jl.fit(jl.truncated(model, 1), data), lambda: jl.fit(jl.censored(model, "c"), data)):
        with pytest.raises(jl.InputError, match="support='counts'"):
            use()


@pytest.mark.parametrize("scale", [3.0, 1e6])
def test_whole_lifetimes_of_a_continuous_density_need_no_support(scale):
    density = jl.Density(lambda y, mean: -y / mean - jnp.log(mean), logsf=lambda y, mean: -y / mean)
    y, alive = np.ceil(scale * RNG.exponential(size=40)), np.arange(40) % 4 == 0
    fit = jl.fit(jl.censored(jl.Model(density, mean=jl.positive()), right="alive"), {"y": y, "alive": alive})
    assert fit.estimate[0] == pytest.approx(y.sum() / 30)
