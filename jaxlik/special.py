"""Special functions whose first and second derivatives are as accurate as their values."""

from jaxlik.engine.special import *  # noqa: F403
from jaxlik.engine.special import __all__ as __all__
