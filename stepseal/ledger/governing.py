"""The part of `Ledger` that knows who may do what: consent, credentials, approvals."""

from stepseal.ledger.auditing import Auditing
from stepseal.ledger.writing import Writing


class Governing(Auditing, Writing):
    pass
