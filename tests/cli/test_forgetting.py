import io

import pytest

import stepseal
from stepseal import Ledger
from tests.frozen.test_format_1 import unpacked
from tests.retention.contents import holding
from tests.server.running import running
from tests.sites import step


def test_erase_shows_what_would_go_asks_and_then_every_command_shows_the_gap(embedded, cli, monkeypatch, tmp_path):
    at = embedded._service.backend.folder
    embedded.log_steps([step("s", "card 4111-1111", subject_id="ann"), step("t", "it was 4111-1111")])
    erase = ("erase", "--subject", "ann", "--reason", "asked \x1b[31m")
    plan = cli(*erase, "--dry-run", at=at).out
    assert "Would erase 1 step." in plan and "t, step 1" in plan
    for answer in ("", "no\n"):
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        refused = cli(*erase, at=at)
        assert refused.code == 2 and "Would erase 1 step." in refused.err and embedded.erasures() == []
    monkeypatch.setattr("sys.stdin", io.StringIO("yes\n"))
    assert "Erased 1 step." in cli(*erase, at=at).out
    assert "Nothing to erase" in cli(*erase, "--yes", at=at).out

    for command in (["erasures"], ["replay", "s"], ["report", "s", "--html"]):
        shown = cli(*command, at=at)
        assert shown.code == 0 and "(admin key)" in shown.out and "asked \\x1b[31m" in shown.out, command
    assert cli("erasures", "--json", at=at).json()[0]["status"] == "done"
    assert "1 entries was erased" in cli("verify", at=at).out


def test_holds_and_retention(embedded, cli):
    at = embedded._service.backend.folder
    embedded.log_step(**step())
    hold = cli("holds", "create", "--agent", "agent", "--reason", "a case", at=at).out.strip()
    refused = cli("erase", "--session", "s", "--reason", "asked", "--yes", at=at)
    assert refused.code == 2 and hold in refused.err and hold in cli("holds", "list", at=at).out
    assert "395 days" in cli("retention", "set", "395d", at=at).out
    assert cli("retention", "set", "OFF", "--json", at=at).json() == []
    cli("retention", "set", "0.001s", at=at)
    assert "Holds keep 1 entries" in cli("retention", "apply", at=at).out
    assert cli("holds", "release", hold, at=at).code == 0
    assert cli("retention", "apply", "--json", at=at).json()["steps"] == 1


def test_an_admin_erases_through_the_server_in_their_own_name(embedded):
    receipt = embedded.log_step(**step(content="secret-9931"))
    with running(embedded) as server, Ledger.open(server.url, token=server.token("admin")) as admin:
        hold = admin.hold(session_id="s", reason="a case")
        with pytest.raises(stepseal.Held):
            admin.erase(receipt.audit_id, reason="asked")
        assert admin.release_hold(hold["hold_id"]) == admin.holds()[0] == embedded.holds()[0]
        assert admin.erase(receipt.audit_id, reason="asked")["erasures"] == admin.erasures() == embedded.erasures()
        assert admin.replay(receipt.audit_id).erased_by == "admin" and admin.replay_session("s").steps[0].erased
        assert admin.set_retention("2w") == admin.retention() == [{"agent_id": None, "keep_days": 14}]
        assert admin.apply_retention()["steps"] == 0


def test_a_ledger_in_format_1_erases_once_it_is_upgraded(tmp_path, cli):
    expected, at = unpacked("embedded", tmp_path), tmp_path / "ledger"
    erase = ("erase", "--session", "loan-1", "--reason", "asked", "--yes")
    assert holding(at, "Application for $18,000")
    assert "stepseal upgrade" in cli(*erase, at=at).err
    assert [cli("upgrade", "--json", at=at).json()["upgraded"] for _ in "12"] == [True, False]
    assert cli(*erase, at=at).code == 0 and holding(at, "Application for $18,000") == []
    with Ledger.open(at) as ledger:
        assert ledger.verify(key=expected["key"], checkpoint=expected["checkpoint"]).complete_up_to
        assert ledger.log_step(**step("loan-1", "anything", idempotency_key="first")).wait() == "duplicate"
