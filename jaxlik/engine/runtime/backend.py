"""Where the work runs.

Passes over the data are always compiled. Everything around them is written once, for NumPy and JAX alike. On a CPU it
runs in NumPy, which needs no compiling. On an accelerator it is compiled too, and its arrays stay there.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlik.engine.arrays import Tree, padded, size_class
from jaxlik.engine.runtime.compiled import compiled
from jaxlik.engine.runtime.memory import require_memory
from jaxlik.engine.runtime.threads import CORES, require_unforked
from jaxlik.engine.runtime.transfer import Packed, to_device
from jaxlik.errors import InputError, warn

DeviceChoice = Any  # a name such as "gpu:1", one JAX device or several, or None
HOST_ELEMENTS = 2**23  # how many numbers the host works on at a time
_WITHOUT_FLOAT64 = ("tpu", "metal", "mps")


@cache
def cpu_options() -> dict[str, Any]:
    """XLA's options for a pass, less those that this version does not know.

    A tile keeps to one core, since `threads` gives each core its own. More optimising gains nothing, and doubles the
    time to compile.
    """
    one_core = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner", "xla_cpu_multi_thread_eigen": False}
    quick = one_core | {"xla_backend_optimization_level": 1, "xla_cpu_parallel_codegen_split_count": min(CORES, 8)}
    lean = quick | {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    # Wide vectors go only with the older code generator: the newer one computes arctan wrongly with them.
    older = lean | {"xla_cpu_use_fusion_emitters": False, "xla_cpu_prefer_vector_width": 512}
    for options in (older, lean, quick):
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            jax.jit(lambda: (), compiler_options=options).lower().compile()
            return options
    return {}


@dataclass(frozen=True)
class _Packing:
    function: Callable[..., Any]

    @property
    def __name__(self) -> str:
        return self.function.__name__

    def __call__(self, *arguments: Any) -> Packed:
        return Packed.of(self.function(*arguments))


@dataclass(frozen=True)
class Backend:
    devices: tuple[Any, ...]
    is_resident: bool  # whether the work between passes runs on the devices too

    @classmethod
    def of(cls, device: DeviceChoice = None) -> "Backend":
        """All of this process's devices of JAX's default kind, or those chosen: "cpu", "gpu", "gpu:1" or objects."""
        if device is None:
            device = jax.default_device.value or jax.default_backend()
        if isinstance(device, str):
            platform, _, number = device.lower().partition(":")
            try:
                found = jax.local_devices(backend=platform)
                device = [found[int(number)]] if number else found
            except (RuntimeError, IndexError, ValueError):
                known = ", ".join(f"{one.platform}:{i}" for i, one in enumerate(jax.local_devices()))
                raise InputError(f"JAX has no device {device!r}. It has {known}.") from None
        devices = tuple(device) if isinstance(device, Sequence) else (device,)
        if not devices or not all(isinstance(one, jax.Device) for one in devices):
            raise InputError(f"device must be 'cpu', 'gpu', 'gpu:0' or JAX devices, not {device!r}.")
        if devices[0].platform.lower() in _WITHOUT_FLOAT64:
            warn(f"A {devices[0].platform} device has no float64, so jaxlik runs on the CPU.", UserWarning)
            devices = tuple(jax.local_devices(backend="cpu")[:1])
        return cls(devices, is_resident=devices[0].platform != "cpu" or len(devices) > 1)

    def __reduce__(self) -> tuple[Any, ...]:
        # Devices belong to one process, so a result that is unpickled uses those of its new home.
        return Backend.of, ()

    @property
    def from_host(self) -> "Backend":
        """The first of these devices, for work that the host drives a pass at a time."""
        return replace(self, devices=self.devices[:1], is_resident=False) if self.is_resident else self

    @property
    def is_cpu(self) -> bool:
        return self.devices[0].platform == "cpu"

    def free_memory(self) -> int:
        """In bytes, on the accelerator that has least."""
        reports = [one.memory_stats() or {} for one in self.devices]
        return min(one.get("bytes_limit", 2**32) - one.get("bytes_in_use", 0) for one in reports)

    def require_memory(self, size: float, what: str) -> None:
        """Raise unless `size` bytes are available where the work runs."""
        if self.is_cpu or not self.is_resident:
            require_memory(size, what)
        elif size > (free := self.free_memory()):
            raise InputError(
                f"{what} would need {size / 1e9:,.1f} GB of the device's memory, and {free / 1e9:,.1f} GB are free. "
                "Use device='cpu', or pass the path of a Parquet file, which is read a block at a time."
            )

    @cached_property
    def scratch(self) -> int:
        """The bytes that a pass may use for one tile."""
        return (2**27 if CORES <= 4 else 2**26) if self.is_cpu else size_class(self.free_memory() // 8)

    @property
    def tile_elements(self) -> int:
        """Members × rows in one tile: what a CPU's cache holds, or a small share of an accelerator's free memory."""
        return (2**18 if self.is_cpu else min(2**24, self.scratch // 256)) * len(self.devices)

    @property
    def chunk_elements(self) -> int:
        """How many numbers the members that are solved together may hold."""
        return self.scratch // 16 if self.is_resident and not self.is_cpu else HOST_ELEMENTS

    def sharding(self, axis: int | None = None) -> Any:
        """Split on `axis` across the devices, or whole on each."""
        spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, "devices")
        return NamedSharding(Mesh(np.array(self.devices), ("devices",)), spec)

    def send(self, tree: Tree) -> Tree:
        """Copy arrays to where the work runs. Those that are there already stay."""
        if not self.is_resident:
            return tree
        return to_device(tree, self.sharding() if len(self.devices) > 1 else self.devices[0])

    def padded(self, index: np.ndarray) -> np.ndarray:
        """An index of members, with its last repeated up to one of a few lengths, since each is compiled anew."""
        return padded(index, size_class(len(index), 1 if len(index) <= 4096 else 8)) if self.is_resident else index

    def run(self, function: Callable[..., Tree], *arguments: Any, static: int = 0) -> Tree:
        """Call a function that is written for NumPy and JAX alike. Its first `static` arguments are not arrays."""
        return (compiled(function, static) if self.is_resident else function)(*arguments)

    def fetch(self, function: Callable[..., Tree], *arguments: Any, static: int = 0) -> Tree:
        """`run`, with the result brought to the host."""
        if not self.is_resident:
            return function(*arguments)
        return self.run(_Packing(function), *arguments, static=static).read()

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Float64 on these devices, for this thread alone. Failure is a status, so NumPy stays quiet."""
        require_unforked()
        with jax.enable_x64(True), jax.default_device(self.devices[0]), np.errstate(all="ignore"):
            yield
