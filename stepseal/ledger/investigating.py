"""The part of `Ledger` that finds what went wrong: listings, search, flags, analysis."""

from stepseal.ledger.auditing import Auditing
from stepseal.ledger.writing import Writing


class Investigating(Auditing, Writing):
    pass
