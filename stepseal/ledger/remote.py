"""A ledger reached through `stepseal serve`."""

from stepseal.ledger import Ledger
from stepseal.ledger.settings import Settings


def open_remote(settings: Settings, echo: bool) -> Ledger:
    raise NotImplementedError
