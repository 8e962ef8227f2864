"""Time and peak memory as rows, members and groups grow. Each case runs in its own process.

python bench/scale.py [--rows 100000000]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
from timing import describe, header, once, row, seconds

CAP = 2 * 10**9


def write_parquet(folder, rows):
    import pyarrow as pa
    import pyarrow.parquet as pq

    for number in range(0, rows // 10**6):
        rng = np.random.default_rng(number)
        x = rng.normal(size=(4, 10**6)).astype(np.float32)
        y = rng.logistic(size=10**6) < np.array([0.5, -0.3, 0.2, 0]) @ x
        columns = {f"x{j}": x[j] for j in range(4)} | {"y": y, "shop": rng.integers(0, 5000, 10**6, np.int32)}
        pq.write_table(pa.table(columns), Path(folder) / f"{number:04}.parquet", use_dictionary=False)


def job(name, size, folder):
    import workloads

    import jaxlik as jl

    if name == "Parquet rows":
        return lambda: jl.fit(jl.families.bernoulli("y ~ x0 + x1 + x2 + x3"), folder, cluster="shop")
    rng = np.random.default_rng(0)
    if name == "rows":
        x, y = rng.normal(size=(2, size))
        return lambda: jl.fit(jl.families.student_t("y ~ x", df=jl.fixed(5)), {"x": x, "y": y})
    if name.startswith("subsets"):
        terms, rows = size.bit_length() - 1, 2000 if size <= 2**16 else 300
        table = {f"x{j}": rng.normal(size=rows) for j in range(terms)}
        table["y"] = rng.logistic(size=rows) < table["x0"]
        return lambda: jl.select(jl.subsets(jl.families.bernoulli("y ~ .")), table, criterion="tic").table
    if name == "responses":
        x, y = rng.normal(size=200), rng.poisson(5, (size, 200))
        return lambda: jl.fit_many(jl.families.poisson("y ~ x"), {"x": x}, over={"y": y})
    lengths = {"groups": [64] * size, "one huge group": [size] + [10] * (size // 10), "even groups": [10] * (size // 5)}
    group = np.repeat(np.arange(len(lengths[name])), lengths[name])
    model, y = jl.Model(workloads.weibull, scale=jl.positive(), shape=jl.positive()), rng.weibull(2, len(group))
    return lambda: jl.fit_many(model, {"y": y, "g": group}, by="g")


def child(name, size, folder):
    run = job(name, size, folder)
    times = [once(run)[0]]
    if times[0] < 10:  # compiling is a large share of it
        times.append(once(run)[0])
    print(json.dumps(times))


def measure(name, size, label, folder=""):
    """Run one case, and kill it if it passes the cap."""
    command = [sys.executable, __file__, "--child", json.dumps([name, size, folder])]
    process, peak = psutil.Popen(command, stdout=subprocess.PIPE, text=True), [0]

    def watch():
        try:
            while True:
                peak[0] = max(peak[0], process.memory_info().rss)
                if peak[0] > CAP:
                    process.kill()
                time.sleep(0.005)
        except psutil.Error:
            return

    threading.Thread(target=watch, daemon=True).start()
    output = process.communicate()[0]
    row(label, seconds(json.loads(output)[-1]) if output else "failed", f"{peak[0] / 1e9:.2f} GB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10**8, help="of the larger Parquet folder")
    parser.add_argument("--child")
    arguments = parser.parse_args()
    if arguments.child:
        return child(*json.loads(arguments.child))
    describe()
    header("case", "time", "peak memory of the process")
    for name, sizes, label in [
        ("rows", (10**6, 10**7), "Student t regression, {:,} rows"),
        ("responses", (10**4, 10**5), "{:,} Poisson responses of 200 rows"),
        ("groups", (20_000, 200_000), "{:,} Weibull groups of 64"),
        ("one huge group", (10**6,), "one Weibull group of {:,} rows among 100,000 of 10"),
        ("even groups", (10**6,), "as many rows, in 200,000 groups of 10"),
        ("subsets", (2**13, 2**16), "{:,} logistic subsets of 2,000 rows"),
        ("subsets", (2**20,), "{:,} logistic subsets of 300 rows"),
    ]:
        for size in sizes:
            measure(name, size, label.format(size))
    for rows in (arguments.rows // 10, arguments.rows):
        with tempfile.TemporaryDirectory() as folder:
            write_parquet(folder, rows)
            measure("Parquet rows", rows, f"logistic with 5,000 clusters, {rows:,} rows in Parquet", folder)


if __name__ == "__main__":
    main()
