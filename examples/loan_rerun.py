"""A loan agent approves what it should have escalated. Reproduce the run, then try a fix on a branch.

Run: python examples/loan_rerun.py [LEDGER]
"""

import sys
import tempfile
from dataclasses import dataclass

from stepseal import Ledger, recorded

BUREAU = {"app-2847": {"score": 668, "debt_to_income": 0.47}}  # Stands in for a service.


@dataclass
class CreditReport:
    score: int
    debt_to_income: float


@recorded
def credit_report(application_id: str) -> CreditReport:
    return CreditReport(**BUREAU[application_id])


@recorded(ignore=["ledger"])
def escalation_threshold(ledger: Ledger, product: str) -> float:
    (row,) = ledger.query("SELECT escalate_above FROM loan_policy WHERE product = ?", [product])
    return row["escalate_above"]


def underwrite(ledger: Ledger, session_id: str, application_id: str) -> str:
    with ledger.session(session_id, "underwriter") as session:
        session.log_step("observation", f"Application {application_id} for a personal loan")
        report = credit_report(application_id)
        threshold = escalation_threshold(ledger, "personal")
        session.log_step("reasoning", f"Debt to income is {report.debt_to_income}; the limit is {threshold}")
        if report.debt_to_income > threshold:
            session.log_step("escalation", "Over the limit: a person must decide")
            outcome = "escalated"
        else:
            session.log_step("conclusion", "Within the limit: approve")
            outcome = "approved"
        session.end(outcome)
        return outcome


def main(location: str) -> None:
    with Ledger.open(location) as ledger:
        ledger.tables.load("loan_policy", [{"product": "personal", "escalate_above": 0.53}])  # A slip for 0.43.
        print("Recorded:", underwrite(ledger, "loan-1", "app-2847"))

        offline = BUREAU.pop("app-2847")  # Any real call would now fail.
        with ledger.rerun("loan-1"):
            print("Re-run offline:", underwrite(ledger, "loan-1", "app-2847"))
        BUREAU["app-2847"] = offline

        branch = ledger.branches.create(name="corrected-threshold", agent_id="underwriter", ttl_hours=1)
        ledger.branches.write(branch.branch_id, "UPDATE loan_policy SET escalate_above = 0.43")
        with ledger.branches.use(branch.branch_id) as on_branch:
            print("On the branch:", underwrite(on_branch, "loan-1-retry", "app-2847"))
            parting = on_branch.diff("loan-1", "loan-1-retry")["parting"]
        print(f"They part at step {parting['a']['step_number']}, {parting['a']['name']}")

        print("Main still has:", ledger.query("SELECT session_id, outcome, escalate_above FROM sessions, loan_policy"))
        ledger.branches.discard(branch.branch_id)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if len(sys.argv) > 1 else f"{scratch}/ledger")
