"""Text and JSON on standard output, and messages on standard error."""

import json
import math
import os
import re
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, TextIO

import numpy as np

from jaxlik.data.tables import is_pandas
from jaxlik.render import Displayed, cell

# Messages name an option in backticks, as a config spells it. This holds its flag, if the user gave flags.
SPELLINGS: ContextVar[Mapping[str, str]] = ContextVar("spellings")


def note(message: str) -> None:
    say(f"note: {message}")


def say(message: str) -> None:
    """One line, in which a control character from a data file is only text."""
    spellings = SPELLINGS.get({})
    message = re.sub(r"(?<= )`([\w.]+)`", lambda match: spellings.get(match[1], match[0]), message)
    _write(cell(" ".join(message.splitlines())), sys.stderr)


def show(block: Displayed) -> None:
    _write(block.text(), sys.stdout)


def print_json(value: Any) -> None:
    _write(json.dumps(_plain(value), allow_nan=False, default=str), sys.stdout)


def _write(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except BrokenPipeError:
        # A reader such as `head` has had enough, which is no failure.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _plain(value: Any) -> Any:
    """Lists and dicts, with a table as a list of rows and None for what is missing or infinite."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if is_pandas(value, "DataFrame"):
        return _plain(value.astype(object).where(value.notna(), None).to_dict("records"))
    if isinstance(value, Mapping) or is_pandas(value, "Series"):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.astype(str).tolist() if value.dtype.kind == "M" else value.tolist())
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
