"""Fits that are made only when asked for, since there may be a million."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from jaxlik.errors import did_you_mean


class OnDemand(Mapping):
    """A mapping whose values are made from their keys' positions."""

    def __init__(self, keys: Sequence[Any], make: Callable[[int], Any]) -> None:
        self._keys, self._make = keys, make

    @cached_property
    def _positions(self) -> dict[Any, int]:
        return {key: position for position, key in enumerate(self._keys)}

    def __getitem__(self, key: Any) -> Any:
        if key not in self:
            raise KeyError(f"{key!r}. {did_you_mean(key, self._keys[:2000])}")
        return self._make(self._positions[key])

    def __contains__(self, key: Any) -> bool:
        return key in self._positions

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)
