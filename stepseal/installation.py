"""Two distributions install this source: `stepseal`, and `stepseal-client`, which lacks the heavy dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from stepseal.core.errors import ConfigurationError


@cache
def is_client_only() -> bool:
    from importlib.metadata import distributions

    return bool(list(distributions(name="stepseal-client"))) and not list(distributions(name="stepseal"))


def require_full(what: str) -> None:
    if is_client_only():
        raise ConfigurationError(f"{what} needs the full package, and this is stepseal-client: pip install stepseal")


@contextmanager
def needing_extra(extra: str, what: str) -> Iterator[None]:
    """Around the imports of something optional."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = "stepseal-client" if is_client_only() else "stepseal"
        raise ConfigurationError(f'{what} needs {error.name}: pip install "{package}[{extra}]"') from error
