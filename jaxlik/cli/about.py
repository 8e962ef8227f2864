"""`jaxlik families` and `jaxlik info`."""

import importlib.metadata
import inspect
import os
import platform
from pathlib import Path

import jax

from jaxlik.cli.models import FAMILIES, example_of
from jaxlik.cli.terminal import print_json, show
from jaxlik.engine.runtime.cache import default_folder
from jaxlik.model.density import SUPPORTS, arguments_of
from jaxlik.render import Note, Report, Table

_PACKAGES = ("jaxlik", "jax", "jaxlib", "numpy", "scipy", "pandas", "pyarrow", "formulaic", "optax", "matplotlib")
# Files that exist only with a GPU's driver: NVIDIA's on Linux and in WSL, and AMD's.
_DRIVERS = {"/dev/nvidiactl": "NVIDIA", "/usr/lib/wsl/lib/libcuda.so": "NVIDIA", "/dev/kfd": "AMD"}


def families(as_json: bool) -> None:
    found, supports = {}, {support: name for name, support in SUPPORTS.items()}
    for name, family in FAMILIES.items():
        model = example_of(name)
        found[name] = {
            "support": supports.get(model.density.domain, ""),  # type: ignore[arg-type]
            "parameters": list(model.parameters),
            "options": [option for option in ("trials", "link") if option in arguments_of(family)],
            "description": (inspect.getdoc(family) or "").partition("\n")[0],
        }
    if as_json:
        return print_json(found)
    rows = [
        (name, one["support"], ", ".join(one["parameters"]), " ".join(f"--{option}" for option in one["options"]))
        for name, one in sorted(found.items(), key=lambda item: [*SUPPORTS, ""].index(str(item[1]["support"])))
    ]
    advice = "The formula models the first parameter. For another, write --parameter 'scale ~ x' or --parameter df=4."
    show(Report("", [Table(["family", "support", "parameters", "options"], rows), Note(advice)]))


def info(as_json: bool) -> None:
    versions = {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}}
    try:
        devices = [f"{one.platform}:{i} ({one.device_kind})" for i, one in enumerate(jax.local_devices())]
        problem = _unused_gpu() if jax.default_backend() == "cpu" else None
    except (RuntimeError, AssertionError) as error:
        devices, platforms = [], jax.config.values["jax_platforms"]
        problem = f"JAX cannot start on JAX_PLATFORMS={platforms}. {error}".strip()
    cache = jax.config.values["jax_compilation_cache_dir"] or str(default_folder())
    cache = cache if jax.config.values["jax_enable_compilation_cache"] else None
    if as_json:
        return print_json({"versions": versions, "devices": devices, "cache": cache, "problem": problem})
    rows = [(name, version or "not installed") for name, version in versions.items()]
    notes = [Note(f"Devices: {', '.join(devices) or 'none'}"), Note(f"Compilation cache: {cache or 'off'}")]
    notes += [Note(problem, is_alarm=True)] if problem else []
    show(Report("", [Table(["package", "version"], rows), *notes]))


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _unused_gpu() -> str | None:
    """Why JAX has only the CPU, on a machine that has a GPU."""
    maker = next((maker for file, maker in _DRIVERS.items() if Path(file).exists()), None)
    if maker is None:
        return None
    if jax.config.values["jax_platforms"] == "cpu":
        reason = "JAX_PLATFORMS is set to cpu."
    elif maker == "AMD":
        reason = "It needs JAX's ROCm plugin."
    elif os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        reason = "CUDA_VISIBLE_DEVICES hides it."
    elif not (_version("jax-cuda12-plugin") or _version("jax-cuda13-plugin")):
        reason = "JAX's CUDA plugin is not installed: install jaxlik with its `cuda` extra."
    else:
        reason = "JAX's CUDA plugin did not start: check that its version is jaxlib's, and that nvidia-smi works."
    return f"This machine has an {maker} GPU, but JAX cannot use it. {reason}"
