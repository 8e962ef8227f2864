"""Where the work runs.

Passes over the data are always compiled. The small algebra between passes is written once for NumPy and JAX: on a CPU
it runs in NumPy, which needs no compilation, and on an accelerator it is compiled and its arrays stay there.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlik.engine.linalg import Array
from jaxlik.engine.runtime.threads import CORES, require_unforked
from jaxlik.errors import InputError

Tree = TypeVar("Tree")
DeviceChoice = Any  # a name such as "gpu:1", one JAX device or several, or None
_ALIGNMENT = 64


def aligned_empty(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """An array that XLA's CPU runtime can read without copying it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.__array_interface__["data"][0] % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def padded(index: np.ndarray, length: int) -> np.ndarray:
    """`index`, with its last entry repeated up to `length`."""
    return index if len(index) == length else np.concatenate([index, np.full(length - len(index), index[-1])])


def as_run(index: np.ndarray) -> slice | np.ndarray:
    """An index as a slice, if it is one."""
    return slice(index[0], index[-1] + 1) if (np.diff(index) == 1).all() else index


def take(tree: Tree, index: np.ndarray) -> Tree:
    """Gather members from each array of a tree. A leading axis of 1 is shared, and stays."""
    return jax.tree.map(lambda leaf: leaf if len(leaf) == 1 else take_rows(leaf, index), tree)


def take_rows(array: Array, index: np.ndarray) -> Array:
    if not isinstance(array, np.ndarray):
        return _device_take(array, index)
    if array.ndim > 1 and array.strides[0] == array.itemsize:
        return np.take(array.T, index, axis=-1).T
    return np.take(array, index, axis=0)


_device_take = jax.jit(partial(jnp.take, axis=0, mode="clip"))


@cache
def _compiled(function: Callable[..., Any], static: int) -> Callable[..., Any]:
    return jax.jit(function, static_argnums=tuple(range(static)))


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
class Backend:
    devices: tuple[Any, ...]
    is_resident: bool  # whether the solver's arrays live on the devices

    @classmethod
    def of(cls, device: DeviceChoice = None) -> "Backend":
        """All of this process's devices of JAX's default kind, or those chosen: "cpu", "gpu", "gpu:1" or objects."""
        require_unforked()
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
        return cls(devices, is_resident=devices[0].platform != "cpu" or len(devices) > 1)

    def __reduce__(self) -> tuple[Any, ...]:
        # Devices belong to one process, so a result that is unpickled uses those of its new home.
        return Backend.of, ()

    @cached_property
    def tile_elements(self) -> int:
        """Members × rows in one tile: what a CPU's cache holds, or a small share of an accelerator's free memory."""
        if self.devices[0].platform == "cpu":
            return 2**18 * len(self.devices)
        memory = self.devices[0].memory_stats() or {}
        free = memory.get("bytes_limit", 2**32) - memory.get("bytes_in_use", 0)
        return min(2**24, power_of_two(free // 2048)) * len(self.devices)

    @property
    def chunk_elements(self) -> int:
        """How many numbers the members that are solved together may hold."""
        return 2**23 if self.devices[0].platform == "cpu" else 8 * self.tile_elements

    def sharding(self, axis: int | None = None) -> Any:
        """Split on `axis` across the devices, or whole on each."""
        if len(self.devices) == 1:
            return jax.sharding.SingleDeviceSharding(self.devices[0])
        spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, "devices")
        return NamedSharding(Mesh(np.array(self.devices), ("devices",)), spec)

    def put(self, tree: Tree) -> Tree:
        """Move arrays to where the solver works."""
        return jax.device_put(tree, self.sharding()) if self.is_resident else tree

    def length(self, members: int) -> int:
        """How many members to work on, padding included, so that few shapes are compiled."""
        return max(64, 4 ** math.ceil(math.log(members, 4) - 1e-9)) if self.is_resident and members > 1 else members

    def run(self, function: Callable[..., Tree], *arguments: Any, static: int = 0) -> Tree:
        """Call a function that is written for NumPy and JAX alike. Its first `static` arguments are not arrays."""
        return (_compiled(function, static) if self.is_resident else function)(*arguments)
