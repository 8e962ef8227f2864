"""What a job prints and writes."""

import sys

from jaxlik.cli.config import Config
from jaxlik.cli.job import Outcome


def say(text: str) -> None:
    print(text, file=sys.stderr)


def check_files(config: Config) -> None:
    pass


def deliver(outcome: Outcome, config: Config, as_json: bool) -> None:
    result = outcome.result
    print(result.summary() if hasattr(result, "summary") else getattr(result, "table", result))
