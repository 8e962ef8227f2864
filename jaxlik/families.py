"""Ready-made models. Each takes a formula for its first parameter, and keywords for the others."""

from jaxlik.model.families import *  # noqa: F403
from jaxlik.model.families import __all__ as __all__
