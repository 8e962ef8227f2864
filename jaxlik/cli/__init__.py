"""The `jaxlik` command."""

from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    # Imported here because `jl.report` lives in this package, and needs neither typer nor pydantic.
    from jaxlik.cli.commands import dispatch

    return dispatch(arguments)
