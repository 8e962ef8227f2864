"""The exception and warnings that jaxlik raises, and the checks of options that many functions share."""

import difflib
import sys
import warnings
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from pathlib import Path
from types import FrameType
from typing import Any

_PACKAGE = str(Path(__file__).parent)


class InputError(ValueError):
    """The model, the data or an option is wrong. Raised before any fitting."""


class FitWarning(UserWarning):
    """A fit did not reach a verified interior maximum."""


class DataWarning(UserWarning):
    """Rows were left out."""


def check_whole(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number, {least:,} or above, not {value!r}.")


def check_probability(name: str, value: Any) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise InputError(f"{name} must lie strictly between 0 and 1, not {value!r}.")


def check_choice(what: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"There is no {what} {value!r}. {did_you_mean(value, choices)}")


def did_you_mean(name: object, choices: Iterable[object]) -> str:
    """A sentence that offers the closest of `choices`, or lists the first few."""
    known = {str(choice).casefold(): str(choice) for choice in choices}
    close = difflib.get_close_matches(str(name).casefold(), known, n=1)
    if close:
        return f"Did you mean {known[close[0]]!r}?"
    return f"The choices are {listing(map(repr, known.values()), 12)}." if known else ""


def listing(items: Iterable[object], limit: int = 5) -> str:
    """The first `limit` items, and a count of the rest."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the line of the user's code that called jaxlik."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def under_transformation(what: str) -> InputError:
    return InputError(
        f"{what}, as under jax.jit, vmap or grad. Fits need concrete values. For one that composes with JAX's "
        "transformations, make a jl.estimator outside them, and pass it what varies as arrays= or hyper=."
    )
