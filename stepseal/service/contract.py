"""A service is local (perhaps on a branch), under a guard, or a server's."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Protocol

from stepseal.core.errors import ConfigurationError
from stepseal.core.redaction import Redact
from stepseal.installation import is_client_only, needing_extra, require_full
from stepseal.producers.publishers.outgoing import Outgoing
from stepseal.producers.publishers.receipt import Publisher, Receipt


class Service(Protocol):
    @property
    def publisher(self) -> Publisher:
        """To flush, and to settle receipts."""

    @property
    def redact(self) -> Redact | None:
        """What `publish` applies to every text."""

    def publish(self, steps: Sequence[Outgoing]) -> list[Receipt]: ...

    def run(self, name: str, /, **arguments: Any) -> Any:
        """Do the operation of the `Ledger` method with this name, or say why it can't be done here."""

    def refresh(self) -> None:
        """Bring this machine's projection up to date, since stock DuckDB clients can't."""

    def close(self) -> None: ...


class PublishOnly:
    """Kafka from stepseal-client. Reading needs a projection, and that needs the full package."""

    def __init__(self, service: Service) -> None:
        self._service, self.redact = service, service.redact

    @property
    def publisher(self) -> Publisher:
        return self._service.publisher

    def publish(self, steps: Sequence[Outgoing]) -> list[Receipt]:
        return self._service.publish(steps)

    def run(self, name: str, /, **arguments: Any) -> Any:
        require_full(f"`{name}` straight on Kafka")

    def refresh(self) -> None:
        """There is no projection."""

    def close(self) -> None:
        self._service.close()


def open_service(location: str | os.PathLike[str] | None, create: bool, echo: bool = False, **given: Any) -> Service:
    from stepseal.settings import Settings  # These imports wait, to keep `import stepseal` cheap.

    settings = Settings.read(ledger=None if location is None else os.fspath(location), **given)
    if not settings.ledger:
        raise ConfigurationError("say where the ledger is: give --ledger, or set STEPSEAL_LEDGER")
    if settings.ledger.lower().startswith(("http://", "https://")):
        from stepseal.client.remote import Remote

        return Remote(settings, echo)
    if not settings.ledger.lower().startswith("kafka://"):
        require_full("a ledger in a folder")
    elif settings.branch:
        require_full("a branch")
    with needing_extra("kafka", "publishing to Kafka") if is_client_only() else nullcontext():
        from stepseal.service.local import Local

        local = Local.open(settings, create, echo)
    return PublishOnly(local) if is_client_only() else local
