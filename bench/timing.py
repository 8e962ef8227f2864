"""Clocks, and the machine's own limits."""

import platform
import time

import jax
import numpy as np


def once(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def warm(function, budget=2.0):
    """The median of at least three calls, unless they are very slow, after the caller has made a first."""
    times = []
    while (len(times) < 3 and sum(times) < 5) or (sum(times) < budget and len(times) < 25):
        times.append(once(function)[0])
    return float(np.median(times))


def seconds(value):
    return f"{value * 1e3:.3g} ms" if value < 0.9995 else f"{value:.3g} s"


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def ceilings():
    """Float64 GEMM in flop/s, and a streaming read-and-write and a copy from the host in bytes/s."""
    size = 1536 if jax.default_backend() == "cpu" else 8192
    with jax.enable_x64(True):
        host = np.ones(16 * size**2)
        square, long = jax.device_put(np.ones((size, size))), jax.device_put(host)
        product, scaled = jax.jit(lambda x: x @ x), jax.jit(lambda x: 2 * x, donate_argnums=0)
        held = [long + 1]

        def stream():
            held[0] = scaled(held[0]).block_until_ready()

        jobs = (
            (lambda: product(square).block_until_ready()),
            stream,
            (lambda: jax.numpy.array(host).block_until_ready()),
        )
        times = [(job(), warm(job, 1.0))[1] for job in jobs]
    return 2 * size**3 / times[0], 2 * host.nbytes / times[1], host.nbytes / times[2]


def describe():
    device = jax.devices()[0]
    print(f"{device.device_kind}, {platform.machine()}, Python {platform.python_version()}, jax {jax.__version__}")
