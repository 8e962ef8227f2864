"""Data that stay on disk, and several devices and processes, against the same fit in memory on one device."""

import json
import os
import socket
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import jaxlik as jl
from jaxlik.data.files import stream

MODEL = jl.families.poisson("y ~ x + f + C(rare) + offset(np.log(time))")


def make_table():
    rng = np.random.default_rng(0)
    n = 6000
    table = pd.DataFrame({"x": rng.normal(size=n), "f": np.sort(rng.choice(list("abc"), n))[::-1]})
    table = table.assign(rare=np.arange(n) >= n - 5, time=rng.uniform(1, 2, n), firm=rng.integers(0, 90, n).astype(str))
    table = table.assign(w=rng.uniform(0.5, 2, n), repeats=rng.integers(0, 3, n))
    return table.assign(y=rng.poisson(table.time * np.exp(1 + 0.3 * table.x + rng.normal(0, 0.3, n))))


def write(table, folder):
    for number, start in enumerate(range(0, len(table), 2500)):
        table[start : start + 2500].to_parquet(folder / f"part-{number}.parquet", row_group_size=700)
    return folder


@pytest.fixture
def small_blocks(monkeypatch):
    for name, value in {"LOADED": 0, "_SAMPLE": 500, "_BLOCK": 9000, "_MOST_LEVELS": 100}.items():
        monkeypatch.setattr(stream, name, value)


def assert_same(one, other):
    assert (one.names, one.n, one.status) == (other.names, other.n, other.status)
    np.testing.assert_array_less(np.abs(one.estimate - other.estimate), 2e-5 * other.se())
    np.testing.assert_allclose(one.cov(), other.cov(), rtol=1e-4, atol=1e-9)
    assert one.tic == pytest.approx(other.tic, abs=1e-3)


@pytest.mark.parametrize("options", [{}, {"cluster": "firm", "weights": "w", "frequency": "repeats"}])
def test_a_parquet_folder_gives_the_fit_in_memory(tmp_path, small_blocks, options):
    table = make_table()
    table.loc[[5, 4000], "x"] = np.nan
    with pytest.warns(jl.DataWarning, match="2 of 6,000"):
        streamed = jl.fit(MODEL, write(table, tmp_path), **options)
    expected = jl.fit(MODEL, table.dropna(), **options)
    assert_same(streamed, expected)
    np.testing.assert_allclose(streamed.predict(table[:3]), expected.predict(table[:3]), rtol=1e-5)
    assert "mean.x" in str(streamed.summary())
    for needs_rows in (streamed.scores, lambda: streamed.cov("conditional"), lambda: streamed.bootstrap(5)):
        with pytest.raises(jl.InputError):
            needs_rows()


def test_selection_on_a_partitioned_folder_gives_the_ranking_in_memory(tmp_path, small_blocks):
    table = make_table().assign(twice=lambda t: 2 * t.x)
    table.to_parquet(tmp_path, partition_cols=["f"])
    candidates = jl.subsets(jl.families.poisson("y ~ x + f + twice"))
    streamed, expected = (jl.select(candidates, data).table.set_index("candidate") for data in (tmp_path, table))
    pd.testing.assert_frame_equal(streamed.sort_index(), expected.sort_index(), atol=1e-3, rtol=0)
    assert (streamed.status == "singular").sum() == 2


def test_wrong_rows_and_global_transforms_are_refused_on_disk(tmp_path, small_blocks):
    table = make_table()
    table.loc[5321, "x"] = np.inf
    with pytest.raises(jl.InputError, match="5321"):
        jl.fit(MODEL, write(table, tmp_path))
    with pytest.raises(jl.InputError, match="center"):
        jl.fit(jl.families.poisson("y ~ center(time)"), tmp_path)


def test_sparse_and_memory_mapped_responses_equal_dense_ones(tmp_path):
    counts = np.random.default_rng(1).poisson(0.4, (30, 200))
    np.save(tmp_path / "counts.npy", counts)
    fit = lambda matrix: jl.fit_many(jl.families.poisson("y"), {}, over={"y": matrix}).estimate[:, 0]
    for matrix in (scipy.sparse.csc_array(counts), np.load(tmp_path / "counts.npy", mmap_mode="r")):
        np.testing.assert_allclose(fit(matrix), counts.mean(axis=1), rtol=1e-6)


def test_one_huge_group_among_small_ones_is_not_padded_to():
    group = np.r_[np.zeros(200_000, int), np.repeat(np.arange(1, 20_001), 10)]
    y = np.random.default_rng(2).exponential(size=len(group))
    tracemalloc.start()
    fits = jl.fit_many(jl.families.exponential("y"), {"y": y, "g": group}, by="g")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(fits.estimate[:, 0], np.bincount(group, y) / np.bincount(group), rtol=1e-5)
    assert peak < 30 * y.nbytes


def test_a_request_that_cannot_fit_is_refused_with_its_size():
    with pytest.raises(jl.InputError, match=r"need [\d,.]+ GB"):
        jl.fit(jl.families.normal("y"), {"y": np.arange(9.0)})._gather(None, 10**7, 10**6)


def answers(folder):
    """The same script for one device, several devices and several processes."""
    table, results = make_table(), {}
    stream.LOADED = 0
    fit = jl.fit(MODEL, folder, cluster="firm")
    results["rows"] = [*fit.estimate, *fit.se(), fit.tic]
    if "JAXLIK_TEST_PROCESS" not in os.environ:
        fits = jl.fit_many(jl.families.poisson("y ~ x"), table, by="firm")
        results["groups"] = [*fits.estimate.ravel(), *fits.se().ravel()]
        results["subsets"] = jl.select(jl.subsets(jl.families.poisson("y ~ x + f + w")), table).table.tic.tolist()
    return results


def launch(code, **environment):
    prelude = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r}); import jax, json, os\n"
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    command = [sys.executable, "-c", prelude + code]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    try:
        output, errors = process.communicate(timeout=280)
    finally:
        process.kill()
    assert output.strip(), errors
    return json.loads(output.splitlines()[-1])


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder, loaded = write(make_table(), tmp_path_factory.mktemp("rows")), stream.LOADED
    try:
        return str(folder), answers(folder)
    finally:
        stream.LOADED = loaded


@pytest.mark.slow
def test_several_devices_match_one(alone):
    code = f"import test_scale; assert jax.device_count() == 4; print(json.dumps(test_scale.answers({alone[0]!r})))"
    found = finish(launch(code, JAX_NUM_CPU_DEVICES="4"))
    for name, expected in alone[1].items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-9, atol=1e-9, err_msg=name)


WORKER = """
address, number = os.environ["JAXLIK_TEST_ADDRESS"], int(os.environ["JAXLIK_TEST_PROCESS"])
jax.distributed.initialize(address, 2, number, coordinator_bind_address=address, cluster_detection_method="deactivate")
import test_scale, jaxlik as jl
from jaxlik.data.files.parquet import ParquetSource
report = test_scale.answers({folder!r})
report["files"] = [piece.path for piece in ParquetSource.open({folder!r}).pieces]
try:
    jl.fit(jl.families.poisson("y ~ x"), {spoilt!r})
except jl.InputError as error:
    report["refusal"] = str(error)
if number == 0:
    try:
        test_scale.answers({folder!r})
    except ConnectionError as error:
        report["death"] = str(error)
print(json.dumps(report), flush=True)
os._exit(0)
"""


def test_two_processes_match_one_and_share_their_failures(alone, tmp_path):
    table = make_table()
    table.loc[2600, "w"], table.loc[2600, "x"] = 1, np.inf
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    code = WORKER.format(folder=alone[0], spoilt=str(write(table, tmp_path)))
    workers = [launch(code, JAXLIK_TEST_ADDRESS=address, JAXLIK_TEST_PROCESS=str(number)) for number in (0, 1)]
    try:
        first, second = map(finish, workers)
    finally:
        for worker in workers:
            worker.kill()
    for report in (first, second):
        np.testing.assert_allclose(report["rows"], alone[1]["rows"], rtol=1e-9, atol=1e-9)
        assert "2600" in report["refusal"]
    assert sorted(map(len, (first["files"], second["files"]))) == [1, 2] and not set(first["files"]) & set(
        second["files"]
    )
    assert "lost contact" in first["death"]
