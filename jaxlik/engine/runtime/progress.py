"""A progress bar, shown only on long work and only to a person."""

import sys
import time
from contextvars import ContextVar
from typing import Any

_PATIENCE = 2.0  # seconds
_current: ContextVar["Progress | None"] = ContextVar("progress", default=None)


def tick() -> None:
    """Give the bar of the work in hand, if it has one, a chance to show."""
    if (progress := _current.get()) is not None:
        progress.refresh()


class Progress:
    """Counts finished fits. It may be entered again from within, and closes with the outermost block."""

    def __init__(self, total: int, label: str = "Fitting") -> None:
        self.total, self.label, self.done = total, label, 0
        self._entries: list[Any] = []
        self._bar: Any = None
        is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._due = time.monotonic() + _PATIENCE if is_watched else float("inf")

    def __enter__(self) -> "Progress":
        self._entries.append(_current.set(self))
        return self

    def __exit__(self, *error: object) -> None:
        _current.reset(self._entries.pop())
        if self._bar is not None and not self._entries:
            self._bar.stop()

    def advance(self, count: int) -> None:
        self.done += count
        self.refresh()

    def refresh(self) -> None:
        if self._bar is None and time.monotonic() > self._due:
            from rich import console, progress

            columns = *progress.Progress.get_default_columns(), progress.TimeElapsedColumn()
            self._bar = progress.Progress(*columns, console=console.Console(stderr=True), transient=True)
            self._bar.add_task(self.label, total=self.total if self.total > 1 else None)
            self._bar.start()
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=self.done)
