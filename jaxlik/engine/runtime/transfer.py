"""Copies between the host and an accelerator. Done plainly, they would take longer than most fits."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.engine.arrays import Array, Tree, namespace, record
from jaxlik.engine.runtime.threads import CORES, in_order

_LONG = 2**27  # bytes to send
_SHORT = 2**20  # bytes to read
_joined = jax.jit(jnp.concatenate)


def to_device(tree: Tree, where: Any) -> Tree:
    """JAX stages each array through one thread, so a long one goes in pieces."""

    def one(array: Array) -> Array:
        if not isinstance(array, np.ndarray) or array.nbytes < _LONG or len(array) < 8:
            return jax.device_put(array, where)
        return _joined(jax.device_put(np.array_split(array, 8), where))

    return jax.tree.map(one, tree)


def _to_host(buffer: jax.Array) -> np.ndarray:
    needs_no_copy = next(iter(buffer.devices())).client.platform == "cpu"
    return np.asarray(buffer) if needs_no_copy or buffer.nbytes < _SHORT else through_pinned_memory(buffer)


def through_pinned_memory(buffer: jax.Array) -> np.ndarray:
    """A GPU writes many times faster to pinned memory. That is scarce, so results do not stay in it."""
    staged = np.asarray(jax.device_put(buffer, buffer.sharding.with_memory_kind("pinned_host")))
    found = np.empty_like(staged)
    list(in_order(lambda pair: np.copyto(*pair), zip(np.array_split(found, CORES), np.array_split(staged, CORES))))
    return found


@record(static="structure kinds")
class Packed:
    """Arrays on their way back from a program. They travel end to end, so the host waits only once or twice."""

    buffers: list[Array]
    structure: Any
    kinds: tuple | None

    @classmethod
    def of(cls, tree: Any) -> "Packed":
        leaves, structure = jax.tree.flatten(tree)
        if namespace(*leaves) is np:
            return cls(leaves, structure, None)
        leaves = list(map(jnp.asarray, leaves))
        # Flags travel as bytes, unless they are few. Everything else travels as its 64 bits.
        kinds = tuple((x.shape, x.dtype, x.dtype.itemsize == 1 and x.size > 2**12) for x in leaves)
        buffers: list[list[Array]] = [[], []]
        for leaf, (_, dtype, is_byte) in zip(leaves, kinds):
            bits = leaf.view(np.int64) if dtype == np.float64 else leaf.astype(np.int8 if is_byte else np.int64)
            buffers[is_byte].append(bits.ravel())
        return cls([jnp.concatenate(parts) if parts else None for parts in buffers], structure, kinds)

    def read(self) -> Any:
        """The same tree in NumPy. Its arrays may be read-only."""
        if self.kinds is None:
            return jax.tree.unflatten(self.structure, list(map(np.asarray, self.buffers)))
        buffers, leaves = [None if one is None else _to_host(one) for one in self.buffers], []
        for shape, dtype, is_byte in self.kinds:
            part, buffers[is_byte] = np.split(buffers[is_byte], [math.prod(shape)])
            leaves.append((part.view(dtype) if dtype.itemsize == part.itemsize else part.astype(dtype)).reshape(shape))
        return jax.tree.unflatten(self.structure, leaves)
