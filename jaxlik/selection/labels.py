"""Short labels for long candidates."""

import re
from collections.abc import Sequence

_LONG = 40
_PLUS = re.compile(r" \+ (?![^(]*\))")


def beside_first(labels: Sequence[str]) -> list[str]:
    """If some are long, spell each by how it differs from the first, which is "best": "poisson: best - age + sex"."""
    if max(map(len, labels), default=0) <= _LONG:
        return list(labels)
    parts = [label.split(": ", 1) if ": " in label else ["", label] for label in labels]
    best, short = _PLUS.split(parts[0][1]), []
    for label, (name, rest) in zip(labels, parts):
        terms = _PLUS.split(rest)
        changes = [f"- {x}" for x in best if x not in terms] + [f"+ {x}" for x in terms if x not in best]
        relative = " ".join([f"{name}:"] * bool(name) + ["best", *changes])
        short.append(min(label, relative, key=len) if len(best) > 1 else label)
    return short
