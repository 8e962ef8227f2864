"""JAX's persistent compilation cache, in a folder that only its user can write."""

import os
import stat
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxlik.errors import InputError


def use_cache(folder: str | os.PathLike[str] | None = None) -> str | None:
    """Keep compiled code on disk, so that a later process starts sooner. Returns the folder, or None if JAX's is off.

    The default is the folder already set for JAX, or else `jaxlik` in the user's cache folder. Whoever can write to
    the cache can run code in this process, so any other folder that others can write is refused.
    """
    if not jax.config.values["jax_enable_compilation_cache"]:
        return None
    current = jax.config.values["jax_compilation_cache_dir"]
    if folder is not None or current is None:
        chosen = str(_private(folder))
        if chosen != current:
            jax.config.update("jax_compilation_cache_dir", chosen)
            compilation_cache.reset_cache()
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return jax.config.values["jax_compilation_cache_dir"]


def default_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "")
    return (base if base.is_absolute() else Path.home() / ".cache") / "jaxlik"


def _private(given: str | os.PathLike[str] | None) -> Path:
    try:
        folder = (default_folder() if given is None else Path(given).expanduser()).resolve()
        for one in reversed([folder, *folder.parents]):
            if one == folder or not one.exists():
                one.mkdir(mode=0o700, exist_ok=True)
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot make the cache folder: {error}.") from None
    if not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write to the cache folder {folder}.")
    if os.name == "posix":
        for one in [folder, *folder.parents]:
            if _is_open(one.stat(), is_parent=one != folder):
                raise InputError(
                    f"Other users can write to {one}, so a cache there could run their code. "
                    "Use chmod go-w on it, or choose another folder."
                )
    return folder


def _is_open(status: os.stat_result, is_parent: bool) -> bool:
    if status.st_uid not in (os.geteuid(), 0):
        return True
    # In a sticky folder, such as /tmp, nobody can replace another user's entry.
    return bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)) and not (is_parent and status.st_mode & stat.S_ISVTX)
