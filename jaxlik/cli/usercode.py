"""A user's own Python: finding `file.py:name`, calling it, and saying where it failed."""

import importlib
import inspect
import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxlik.errors import InputError, did_you_mean


class UserCode:
    """Runs each file once. Inside the `with` block, an error that comes from one of them is the user's mistake."""

    def __init__(self) -> None:
        self._files: dict[str, dict[str, Any]] = {}

    def __enter__(self) -> "UserCode":
        self._path = sys.path.copy()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: Any) -> None:
        sys.path[:] = self._path
        if not isinstance(error, Exception):
            return
        places: list[tuple[str, int | None]] = [
            (frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(trace)
        ]
        if isinstance(error, SyntaxError):
            places.append((error.filename or "", error.lineno))
        for file, line in reversed(places):
            if file in self._files:
                text = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
                raise InputError(f"{Path(file).name}, line {line}: {text.splitlines()[0]}") from error

    def load(self, reference: str) -> Any:
        """The object that `file.py:name` or `package.module:name` stands for."""
        source, _, name = reference.rpartition(":")
        names = self._run(Path(source)) if source.endswith(".py") else _imported(source)
        if name not in names:
            public = (one for one in names if not one.startswith("_") and not inspect.ismodule(names[one]))
            raise InputError(f"{Path(source).name} defines no {name!r}. {did_you_mean(name, public)}")
        return names[name]

    def _run(self, file: Path) -> dict[str, Any]:
        key = str(file.resolve())
        if key not in self._files:
            if not file.is_file():
                hint = did_you_mean(file.name, (other.name for other in file.parent.glob("*.py")))
                raise InputError(f"There is no file {file}. {hint}".strip())
            # Last on the path, so that it can import its neighbours and none of them hides a library.
            sys.path.append(str(file.resolve().parent))
            self._files[key] = {}
            self._files[key] = runpy.run_path(key)
        return self._files[key]


def _imported(module: str) -> dict[str, Any]:
    try:
        return vars(importlib.import_module(module))
    except (ModuleNotFoundError, TypeError):
        raise InputError(f"Cannot import {module!r}. For a file, write '{module}.py:name'.") from None


def call(function: Callable[..., Any], where: str, /, *arguments: Any, **keywords: Any) -> Any:
    """Call a function with keywords from the config's section `where`, which are checked first."""
    if not callable(function):
        raise InputError(f"{where}: expected a function, not {type(function).__name__}.")
    signature = inspect.signature(function)
    known = list(signature.parameters)[len(arguments) :]
    if not any(one.kind is one.VAR_KEYWORD for one in signature.parameters.values()):
        for key in (key for key in keywords if key not in known):
            raise InputError(f"{where}: there is no key {key!r}. {did_you_mean(key, known)}".strip())
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        raise InputError(f"{where}: {error}.") from None
    return function(*arguments, **keywords)
