"""Confidence intervals."""

import numpy as np

from jaxlik.fitting.methods.report import Reporting


class Intervals(Reporting):
    def confint(self, level: float = 0.95, method: str = "wald", *, kind: str | None = None) -> np.ndarray:
        """(k, 2)"""
        return self._out(self._wald(level, kind)[1])
