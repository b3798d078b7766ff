"""The part of `Ledger` that runs a session again, and asks what if."""

from stepseal.ledger.auditing import Auditing
from stepseal.ledger.writing import Writing


class Reproducing(Auditing, Writing):
    pass
