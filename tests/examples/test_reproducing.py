import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_loan_is_rerun_offline_and_escalates_on_a_corrected_branch(tmp_path, capsys):
    runpy.run_path(str(EXAMPLES / "loan_rerun.py"))["main"](tmp_path / "ledger")
    assert capsys.readouterr().out.splitlines() == [
        "Recorded: approved",
        "Re-run offline: approved",
        "On the branch: escalated",
        "They part at step 5, escalation_threshold",
        "Main still has: [{'session_id': 'loan-1', 'outcome': 'approved', 'escalate_above': 0.53}]",
    ]


def test_the_failed_negotiation_becomes_a_sale_under_a_lower_floor(tmp_path, capsys, cli):
    example, at = EXAMPLES / "price_what_if.py", tmp_path / "ledger"
    runpy.run_path(str(example))["main"](at)
    assert capsys.readouterr().out.splitlines()[2:] == [
        "Offer 392: reject -> accept",
        "Outcome: no_sale -> sale",
        "Back-test: 1 of 3 sessions would flip",
    ]
    arguments = ("--policy", f"{example}:policy", "--override", "context.product_floor=390", "--dry-run")
    shown = cli("replay", "deal-7", *arguments, at=at).out
    assert "accept price=392" in shown and "Simulated outcome  sale\n" in shown and "Warning" not in shown
