"""The GPU's path, executed by a CPU: its answers against the host's, and how often it calls on the host."""

import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_path import as_on_a_gpu, watched
from jax.scipy import stats

import jaxlik as jl
from jaxlik.data import tables
from jaxlik.engine import arrays, linalg
from jaxlik.engine.passes import kernels
from jaxlik.engine.passes.tiling import Tiling
from jaxlik.engine.runtime import compiled, transfer
from jaxlik.engine.runtime.backend import Backend
from jaxlik.engine.runtime.compiled import bound_jit
from jaxlik.engine.trace.program import equations

pytestmark = pytest.mark.slow
RNG, ROWS = np.random.default_rng(0), 300_000  # a shorter column is copied on the host, to guard it from edits
TABLE = {"x": RNG.normal(size=ROWS), "z": RNG.normal(size=ROWS).astype(np.float32), "w": RNG.uniform(1, 2, ROWS)}
TABLE |= {"g": RNG.integers(0, 50, ROWS) * 2**54 + 1, "y": RNG.poisson(np.exp(0.3 * TABLE["x"]))}
SHORT = {name: values[:500] for name, values in TABLE.items()}
MATRIX = np.where(RNG.random((600, 500)) < 0.01, np.nan, RNG.gamma(2.0, np.exp(0.2 * SHORT["x"]), (600, 500)))
POISSON = jl.families.poisson("y ~ x + z")


def weibull(w, scale, shape):
    return jnp.log(shape / scale) + (shape - 1) * jnp.log(w / scale) - (w / scale) ** shape


def numbers(fit):
    return np.c_[np.atleast_2d(fit.estimate), np.atleast_2d(fit.se()), np.atleast_1d(fit.tic)]


WEIBULL = jl.Model(weibull, scale=jl.positive(), shape=jl.positive())
JOBS = {
    "clusters and weights": (lambda: numbers(jl.fit(POISSON, TABLE, cluster="g", weights="w")), "xzwgy"),
    "shuffled groups": (lambda: numbers(jl.fit_many(WEIBULL, TABLE, by="g")), "wg"),
    "responses with gaps": (lambda: numbers(jl.fit_many(jl.families.gamma("y ~ x"), SHORT, over={"y": MATRIX})), ""),
    "subsets": (lambda: jl.select(jl.subsets(jl.families.poisson("y ~ x + z + w")), TABLE).table.tic, "xzwy"),
}


def rehearsed(job, caplog):
    """Of a second call, which must compile nothing: the result, the traffic, and the peak of the host's own bytes."""
    with as_on_a_gpu():
        first = job()
        with watched() as traffic, jax.log_compiles():
            tracemalloc.start()
            again, peak = job(), tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
    np.testing.assert_array_equal(again, first)
    assert "Compiling" not in caplog.text
    assert 0 < len(traffic.programs) <= 12 and traffic.programs.total() <= 12 and traffic.waits <= 12
    return again, traffic, peak


@pytest.mark.parametrize(("job", "columns"), JOBS.values(), ids=JOBS)
def test_the_input_is_sent_once_and_the_host_makes_nothing_of_its_size(job, columns, caplog):
    found, traffic, peak = rehearsed(job, caplog)
    np.testing.assert_allclose(found, job(), rtol=1e-5, atol=1e-6)
    size = sum(TABLE[name].nbytes for name in columns) or MATRIX.nbytes
    assert size <= traffic.sent < size + 50_000
    assert peak < 2 * ROWS


@pytest.mark.parametrize("kind", ["rows", "clusters", "parametric"])
def test_the_bootstrap_draws_on_the_device_what_it_draws_on_the_host(kind, caplog):
    fit = lambda: jl.fit(POISSON, SHORT, cluster="g" if kind == "clusters" else None)
    with as_on_a_gpu():
        on_device = fit()
    found, traffic, peak = rehearsed(lambda: on_device.bootstrap(400, kind).estimates, caplog)
    np.testing.assert_allclose(found, fit().bootstrap(400, kind).estimates, atol=1e-5)
    assert traffic.sent + peak < 400 * 500 * 4


def test_jax_arrays_stay_where_they_are_and_serve_later_questions(monkeypatch):
    table = {name: jnp.asarray(SHORT[name]) for name in "xzy"} | {"g": jnp.arange(500) % 3}
    expected = jl.fit_many(POISSON, jax.device_get(table), by="g")
    with as_on_a_gpu():
        with monkeypatch.context() as patch, watched() as traffic:
            patch.setattr(tables.Column, "values", property(lambda _: pytest.fail("A column came to the host.")))
            fits = jl.fit_many(POISSON, table, by="g")
        assert traffic.sent < 1000
        np.testing.assert_allclose(numbers(fits), numbers(expected), atol=1e-6)
        np.testing.assert_allclose(fits[1].cov(), expected[1].cov(), atol=1e-6)
        np.testing.assert_allclose(fits.scores(), expected.scores(), atol=1e-5)


def test_a_pickle_holds_no_jax_array_since_jax_would_read_it_as_float32():
    with as_on_a_gpu():
        with jax.enable_x64(True):
            table = {name: jnp.asarray(values) for name, values in SHORT.items()}
        fits = jl.fit_many(POISSON, table, by=np.arange(500) % 3, weights="w")
        fit = jl.fit(POISSON, table, cluster="g")
        selection = jl.select(jl.subsets(POISSON), table)
        assert b"jax._src.array" in pickle.dumps(table)
        for result in (fits, fits[1], fit, fit.bootstrap(20), selection, selection.best):
            assert b"jax._src.array" not in pickle.dumps(result)
        np.testing.assert_allclose(pickle.loads(pickle.dumps(fits)).predict(), fits.predict(), rtol=1e-13)


def test_a_fit_keeps_its_own_copy_of_a_short_jax_column():
    with as_on_a_gpu():
        fit = jl.fit(POISSON, SHORT | {"x": (column := jnp.array(SHORT["x"]))})
        column.delete()
        np.testing.assert_allclose(fit.predict(), jl.fit(POISSON, SHORT).predict(), rtol=1e-5)


def test_unsigned_labels_beyond_int64_keep_their_values():
    labels = np.array([2**63 + 2**40, 2**64 - 2**60])
    with as_on_a_gpu():
        fits = jl.fit_many(jl.families.normal("x"), TABLE, by=labels[np.arange(ROWS) % 2])
    assert list(map(int, fits.keys)) == labels.tolist()


def test_a_numpy_start_and_wrong_rows_are_handled_on_the_host():
    start = lambda y: {"place": np.sign(np.asarray(y)[:, 0])}
    model = jl.Model(jl.Density(lambda y, place: -((place**2 - 4) ** 2) + 0 * y, start=start), place=jl.real())
    with as_on_a_gpu():
        with pytest.warns(jl.FitWarning, match="1 of 3"):
            fits = jl.fit_many(model, {}, over={"y": [[1, 2, 3], [-1, 2, 3], [1, np.inf, 3]]})
        with pytest.raises(jl.InputError, match=r"1 row \(2, counting"):
            jl.fit(jl.families.poisson("y"), {"y": [1, 2, -1]})
    np.testing.assert_allclose(fits.estimate[:, 0], [2, -2, np.nan])


def test_data_that_the_device_cannot_hold_are_refused_before_they_are_sent():
    with as_on_a_gpu(free=2**20), watched() as traffic, pytest.raises(jl.InputError, match="device's memory"):
        jl.fit(POISSON, TABLE)
    assert traffic.sent == 0


def test_a_device_without_float64_gives_way_to_the_cpu(monkeypatch):
    cpu = jax.local_devices(backend="cpu")[0]
    tpu = type("Device", (), {"platform": "tpu"})()
    monkeypatch.setattr(jax, "Device", (type(tpu), jax.Device))
    with pytest.warns(UserWarning, match="no float64"):
        assert Backend.of(tpu).devices == (cpu,)


@pytest.mark.parametrize("devices", [2, 3, 6])
@pytest.mark.parametrize("tiling", [Tiling(1, 1024), Tiling(4, 80), Tiling(64, 512)])
def test_a_tile_divides_among_any_number_of_devices(tiling, devices):
    members, rows = tiling.shared_by(devices, may_pad_rows=True)
    assert (members if tiling.members >= devices else rows) % devices == 0
    assert 0 <= members - tiling.members < devices and 0 <= rows - tiling.rows < devices


def test_sums_by_group_use_no_scatter_that_may_repeat_an_index():
    lengths, values = np.array([3, 0, 1, 37, 8]), RNG.normal(size=(49, 2))
    values[3] = np.nan
    with jax.enable_x64(True):
        traced = jax.jit(arrays.run_sums).trace(values, lengths)
        found = traced.lower().compile()(values, lengths)
    np.testing.assert_allclose(found, [one.sum(axis=0) for one in np.split(values, np.cumsum(lengths)[:-1])])
    assert "unique_indices=True" in str(traced.jaxpr) and "scatter-add" in str(traced.jaxpr)
    assert all(x.params["unique_indices"] for x in traced.jaxpr.eqns if x.primitive.name == "scatter-add")


def test_a_gpu_gets_a_bounded_number_of_matrices_in_each_call():
    shape = jax.ShapeDtypeStruct((4_000_000, 4, 4), np.float32)
    (choice,) = (x for x in jax.jit(linalg.eigh).trace(shape).jaxpr.eqns if x.primitive.name == "cond")
    for jaxpr in choice.params["branches"]:
        sizes = [x.invars[0].aval.shape[:-2] for x in equations(jaxpr.jaxpr) if x.primitive.name == "eigh"]
        assert sizes and max(map(np.prod, sizes)) <= 2**16


def process(y, x, length, noise):
    cov = jnp.exp(-0.5 * (x[:, None] - x) ** 2 / length**2) + noise**2 * jnp.eye(len(x))
    return stats.multivariate_normal.logpdf(y, jnp.zeros(len(x)), cov)


PROCESS = jl.Model(process, length=jl.positive(), noise=jl.positive())


def curves(shape):
    x = np.random.default_rng(1).uniform(0, 10, shape)
    return {"x": x, "y": np.sin(x) + 0.3 * np.random.default_rng(2).normal(size=shape)}


@pytest.mark.parametrize("rows", [1, 3])
def test_costly_rows_are_not_padded(rows):
    assert jl.fit(PROCESS, curves((rows, 40)))._batch.tiling == (1, rows)


def test_two_members_stay_two_on_a_device():
    with as_on_a_gpu():
        (maxima,) = jl.fit_many(WEIBULL, SHORT, by=np.arange(500) % 2)._solution.kept
    assert len(maxima.phi) == 2


@pytest.mark.parametrize("devices", [1, 3])
def test_linear_algebra_in_a_row_never_hangs(devices):
    code = (
        f"import sys, jax; jax.config.update('jax_num_cpu_devices', {devices}); sys.path.insert(0, sys.argv[1]);"
        "from test_device import *; print(all(jl.fit(PROCESS, curves((40, 30))).ok for _ in range(4)))"
    )
    command = [sys.executable, "-c", code, str(Path(__file__).parent)]
    assert subprocess.check_output(command, text=True, timeout=240).strip() == "True"


@pytest.mark.parametrize("members", [1, 6])
def test_a_tile_whose_temporaries_are_too_large_is_computed_in_parts(members, monkeypatch):
    y = np.random.default_rng(3).integers(0, 9, (members, 500))
    fit = lambda: jl.fit_many(jl.families.ordinal("y ~ x"), SHORT, over={"y": y})
    whole, parts = fit(), []
    monkeypatch.setattr(Backend, "scratch", 2**18)
    compiled._program.cache_clear()  # a compiled solver keeps the parts that it was traced with
    monkeypatch.setattr(kernels, "bound_jit", lambda *call, **how: parts.append(call[1]) or bound_jit(*call, **how))
    split = fit()
    np.testing.assert_allclose(numbers(split), numbers(whole), rtol=1e-7)
    np.testing.assert_allclose(split.scores(), whole.scores(), atol=1e-7)
    assert any(call.part is not None for call in parts)


def test_long_arrays_travel_in_pieces_and_come_back_whole(monkeypatch):
    monkeypatch.setattr(transfer, "_LONG", 100)
    values, backend = np.random.default_rng(0).normal(size=(101, 3)), Backend.of()
    with backend.computing():
        sent = transfer.to_device({"long": values, "short": values[:2]}, backend.devices[0])
        np.testing.assert_array_equal(sent["short"], values[:2])
        np.testing.assert_array_equal(transfer.through_pinned_memory(sent["long"].ravel()), values.ravel())
