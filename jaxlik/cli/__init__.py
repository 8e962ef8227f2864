"""The `jaxlik` command."""

import atexit
import gc
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    if arguments is None:
        # The process is ours, and most of its objects are modules. Searching those for cycles slows a short run.
        gc.freeze()
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    # Imported here so that typer and pydantic load under those settings.
    from jaxlik.cli.commands import dispatch

    return dispatch(arguments)
