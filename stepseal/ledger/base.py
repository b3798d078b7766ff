"""What the parts of `Ledger` share."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stepseal.core.errors import ConfigurationError

if TYPE_CHECKING:
    from stepseal.access.scope import Scope
    from stepseal.backend.parts import Backend


class Base:
    _scope: Scope | None = None  # Set on the copies that an actor reads through.

    def __init__(self, backend: Backend | None, echo: bool = False) -> None:
        self._open_backend = backend
        self._echo = echo

    @property
    def _backend(self) -> Backend:
        if self._open_backend is None:
            raise ConfigurationError("the ledger is closed")
        return self._open_backend
