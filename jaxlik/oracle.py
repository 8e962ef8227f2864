"""Penalised choice among densities, with bounds on how far the chosen one is from the best."""

from jaxlik.selection.oracle import *  # noqa: F403
from jaxlik.selection.oracle import __all__ as __all__
