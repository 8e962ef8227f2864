"""The compiled passes and the small linear algebra, against NumPy, and large batches against single fits."""

import subprocess
import sys
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
import threadpoolctl
from jax.scipy import special, stats

import jaxlik as jl
from jaxlik.engine import linalg
from jaxlik.engine.passes.rows import Rows, Sample, cut_grid
from jaxlik.engine.passes.tiling import Tiling
from jaxlik.engine.passes.whiten import whitened
from jaxlik.engine.runtime.backend import cpu_options
from jaxlik.engine.runtime.threads import in_runs, one_blas_thread
from jaxlik.engine.special.vectorised import apart, logarithm, read_only
from jaxlik.fitting import batch
from jaxlik.inference.leverage import Units

ELEMENTARY = "arctan arcsin arccos arctanh arcsinh exp exp2 expm1 log log1p log2 sin cos tan sinh cosh tanh sqrt cbrt"
SPECIAL = "erf erfc erfinv gammaln digamma ndtr ndtri log_ndtr expit logit i0e i1e"
BINARY = "power arctan2 hypot logaddexp fmod floor_divide copysign"


@pytest.mark.parametrize("length", [37, 1024])
@pytest.mark.parametrize(("dtype", "error"), [(np.float64, 1e-12), (np.float32, 2e-5)])
def test_the_compiler_options_leave_every_function_right(dtype, error, length):
    x, y = np.random.default_rng(0).uniform(0.01, 0.99, (2, length)).astype(dtype)

    def every(xp, functions, rsqrt, x, y):
        found = {name: getattr(xp, name)(x) for name in ELEMENTARY.split()}
        found |= {name: getattr(functions, name)(x) for name in SPECIAL.split()}
        return found | {name: getattr(xp, name)(x, y) for name in BINARY.split()} | {"rsqrt": rsqrt(x)}

    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        found = jax.jit(partial(every, jnp, special, jax.lax.rsqrt), compiler_options=cpu_options())(x, y)
    for name, truth in every(np, scipy.special, lambda x: x**-0.5, x.astype(float), y.astype(float)).items():
        np.testing.assert_allclose(found[name], truth, rtol=error, atol=error, err_msg=name)


@pytest.mark.parametrize(("plus_one", "truth"), [(False, np.log), (True, np.log1p)])
def test_the_vector_logarithm_is_as_good_as_the_library_one(plus_one, truth):
    rng = np.random.default_rng(4)
    sizes = np.exp(rng.uniform(-700, 700, 50_000))
    edges = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, np.finfo(float).max, np.finfo(float).tiny]
    x = np.r_[sizes, -sizes, 1 + sizes, 1 - sizes, rng.uniform(-1, 3, 50_000), edges]
    with jax.enable_x64(True), np.errstate(all="ignore"):
        found = jax.jit(partial(logarithm, plus_one=plus_one), compiler_options=cpu_options())(x)
        np.testing.assert_allclose(found, truth(x), rtol=5e-16, atol=0)


@pytest.mark.parametrize(("members", "size"), [(1, 7), (40, 3), (40, 9), (600, 12), (40, 30)])
def test_a_matrix_that_is_not_definite_leaves_the_others_alone(members, size):
    roots = np.random.default_rng(1).normal(size=(members + 1, size, 2 * size))
    matrices, vectors = roots @ linalg.transpose(roots), roots[:, :, 0]
    matrices[0, -1, -1] *= -1
    with np.errstate(all="ignore"):
        lower, root = linalg.cholesky(matrices), linalg.inverse_root(matrices)
        solved = linalg.solve_lower(lower, linalg.solve_lower(lower, vectors), transposed=True)
    np.testing.assert_allclose(solved[1:], np.linalg.solve(matrices, vectors[..., None])[1:, :, 0], atol=1e-10)
    np.testing.assert_allclose((root @ linalg.transpose(root))[1:], np.linalg.inv(matrices)[1:], atol=1e-10)
    assert np.isnan(solved[0]).any()


def student(y, loc, scale, df):
    return stats.t.logpdf(y, df, loc, scale)


@pytest.mark.parametrize(
    "model",
    [jl.families.student_t("y ~ x"), jl.Model(student, loc=jl.real("x"), scale=jl.positive(), df=jl.fixed(4.0))],
)
def test_the_float32_pilot_changes_no_answer_or_status(model, monkeypatch):
    rng = np.random.default_rng(2)
    x, y = rng.normal(size=100), rng.standard_t(4, (24, 100))
    y[0] += 1e9
    y[1] *= 1e-9
    y[2], y[3], y[4] = rng.uniform(size=100), 2.0, np.inf
    results = []
    for threshold in (2**60, 1):
        monkeypatch.setattr(batch, "_LARGE", threshold)
        with pytest.warns(jl.FitWarning):
            results.append(jl.fit_many(model, {"x": x}, over={"y": y}))
    plain, piloted = results
    assert plain.status.tolist() == piloted.status.tolist() and plain.ok[:2].all()
    np.testing.assert_array_less((np.abs(plain.estimate - piloted.estimate) / plain.se())[plain.ok], 1e-4)
    np.testing.assert_allclose(piloted.tic, plain.tic, atol=1e-3)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_leverage_and_its_charge_follow_from_the_eigenvalues(size):
    rng = np.random.default_rng(3)
    roots, scores = rng.normal(0, 0.2, (2000, size, size)), rng.normal(size=(2000, size))
    information = (roots + linalg.transpose(roots)) * (rng.random((2000, 1, 1)) < 0.9)
    shares, axes = np.linalg.eigh(information)
    rest = np.maximum(1 - shares, 0.05)
    charges = np.einsum("mij,mi->mj", axes, scores) ** 2 * (2 / rest + shares / rest**2) + 2 * (shares > 0.95)
    found = Units.of(information, scores).leverage_and_charge()
    np.testing.assert_allclose(found, [shares.max(axis=1), charges.sum(axis=1)], rtol=1e-9, atol=1e-12)


def test_arrays_that_share_a_loop_keep_every_bit_and_their_derivatives():
    x = np.tile([np.nan, np.inf, -np.inf, 3e-308, -1.7e308, 0.0, 1 / 3], 9)
    with jax.enable_x64(True):
        found = jax.jit(lambda x: apart(x, -x), compiler_options=cpu_options())(x)
        curvature = jax.hessian(lambda x: sum(apart(logarithm(x), x**3)))(jnp.float64(2.0))
    np.testing.assert_array_equal(found, [x, -x])
    assert float(curvature) == pytest.approx(12 - 1 / 4)


@pytest.mark.parametrize(("items", "count", "longest"), [(62, 62, 16), (1, 1, 16), (7, 8, 3), (9, 1, 16), (0, 1, 4)])
def test_runs_hold_every_item_once_in_order(items, count, longest):
    runs = list(in_runs(iter(range(items)), count, longest))
    assert [item for run in runs for item in run] == list(range(items)) and all(0 < len(x) <= longest for x in runs)


def test_fits_that_overlap_leave_blas_as_they_found_it():
    threads = lambda: [one["num_threads"] for one in threadpoolctl.threadpool_info()]
    with threadpoolctl.threadpool_limits(2):
        before = threads()
        with one_blas_thread:
            jl.fit(jl.families.normal("y"), {"y": np.arange(9.0)})
            assert 1 in threads()
        assert threads() == before


@pytest.mark.parametrize("flaw", ["none", "outlier", "rare level", "alias"])
def test_a_long_design_is_whitened_whatever_a_share_of_its_rows_misses(flaw):
    rng = np.random.default_rng(5)
    x = np.c_[np.ones(40_000), 30 + rng.normal(size=(40_000, 3))]
    if flaw == "outlier":
        x[1, 1] = 1e15
    elif flaw != "none":
        x[:, 3] = np.arange(40_000) == 1 if flaw == "rare level" else x[:, 1] - x[:, 2]
    sample = Sample([], [list(x.T[:, None])], np.ones((1, 40_000)), None, None)
    plan = Rows.plan(np.array([40_000]), Tiling(1, 8000), False)
    share = replace(plan, slabs=cut_grid(sample.every(9), 4445))
    with np.errstate(all="ignore"):
        rows, (upper,) = whitened(partial(plan.filled, sample, None), 1, share)
    white = np.concatenate([slab.designs[0][0] for slab in rows.slabs], axis=1).T
    np.testing.assert_allclose((white @ upper[0] - x) / np.abs(x).max(axis=0), 0, atol=1e-9)
    np.testing.assert_allclose(white.T @ white / 40_000, np.diag([1, 1, 1, flaw != "alias"]), atol=0.1)


def test_one_group_in_many_pieces_can_be_a_large_job(monkeypatch):
    monkeypatch.setattr(batch, "_LARGE", 1)
    y = np.random.default_rng(6).standard_t(4, 3000)
    y[:8] = np.nan
    model = jl.Model(student, loc=jl.real(), scale=jl.positive(), df=jl.positive())
    with pytest.warns((jl.DataWarning, jl.FitWarning)):
        fits = jl.fit_many(model, {"y": y}, by=np.arange(3000) >= 8)
    np.testing.assert_allclose(fits.estimate[1], np.roll(scipy.stats.t.fit(y[8:]), -1), rtol=1e-3, atol=1e-4)


def test_a_gpu_gets_none_of_the_forms_that_are_meant_for_a_cpu():
    def work(members, design):
        return apart(logarithm(read_only(lambda some: some @ design, members)))

    with jax.enable_x64(True):
        traced = jax.jit(work).trace(np.ones((4, 3)), np.ones((3, 8)))
        cpu, gpu = (traced.lower(lowering_platforms=(name,)).as_text() for name in ("cpu", "cuda"))
    for operation in ("stablehlo.reduce", "stablehlo.pad", "stablehlo.bitcast_convert"):
        assert operation in cpu and operation not in gpu


def test_tiles_that_call_lapack_do_not_wait_for_each_other():
    code = (
        "import numpy as np, jaxlik as jl; y = np.random.default_rng(0).normal(size=(270_000, 2));"
        "print(jl.fit(jl.families.multivariate_normal('y'), {'y': y}).leverage().argmax() == (y**2).sum(1).argmax())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=240).strip() == "True"
