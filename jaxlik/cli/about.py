"""`jaxlik families` and `jaxlik info`."""

from jaxlik.cli.models import FAMILIES


def families(as_json: bool) -> None:
    print("\n".join(FAMILIES))


def info(as_json: bool) -> None:
    import jax

    print(jax.__version__, jax.devices())
