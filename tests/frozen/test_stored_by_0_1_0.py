"""What commit 7941397 recorded, staged, imported and owed must still work. Never make these files again.

The archives hold made-up data, and private keys and a token that protect nothing.
"""

import json
import tarfile
import threading
import time
from datetime import UTC, date, datetime
from decimal import Decimal
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from stepseal import Divergence, Ledger
from tests.frozen import agents
from tests.frozen.serving import served
from tests.sites import Site

HERE = Path(__file__).parent
REAL_IDS = json.loads((HERE / "real-ids-0.1.0.json").read_text("utf-8"))
FILES = ["openai.json", "anthropic.json", "atif.json", "otlp.json", "steps.jsonl", "flat.jsonl", "flat.csv"]
IDS = "SELECT session_id, step_id, audit_id FROM steps ORDER BY session_id, step_number"


@pytest.fixture
def thaw(tmp_path):
    """Unpack an archive. Gives its open ledger, and what 0.1.0 found in it."""
    agents.ran.clear()
    with Site(tmp_path / "ledger", tmp_path) as site:

        def unpack(name):
            with tarfile.open(HERE / f"{name}.tar.xz") as archive:
                archive.extractall(tmp_path, filter="data")
            return site.open(create=False), json.loads((tmp_path / "expected.json").read_text("utf-8"))

        unpack.site = site
        yield unpack


def results(score):
    rest = {"prêt"}, b"\x00\xff", datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC), {1: 2**70}, Decimal("0.10")
    offer = agents.Offer(amount=Decimal("18640.10"), months=[12, 24])
    report = agents.Report(score, date(2026, 1, 2))
    return [report, offer, ((2024,), *rest), ((2025, 2026), *rest), ("the account is frozen", 7)]


@pytest.mark.parametrize(("session_id", "score", "outcome"), [("loan", 640, "approved"), ("loan-low", 580, "denied")])
def test_recorded_functions_and_their_fork_rerun(thaw, session_id, score, outcome):
    ledger, expected = thaw("recorded")
    with ledger.rerun(session_id) as run:
        assert agents.underwrite(ledger, session_id) == results(score)
    assert (run.outcome, list(run.unused), agents.ran) == (outcome, [], [])
    assert ledger.verify(key=expected["key"], checkpoint=expected["checkpoint"]).ok


def test_a_changed_call_still_diverges(thaw):
    ledger, _ = thaw("recorded")
    with pytest.raises(Divergence) as raised, ledger.rerun("loan"):
        agents.underwrite(ledger, "loan", "bo")
    assert raised.value.step_number == 1


def test_a_fork_names_its_parent_and_the_parent_forks_again(thaw):
    ledger, expected = thaw("recorded")
    assert ledger.diff("loan", "loan-low")["b"]["fork"].items() >= expected["fork"].items()
    with ledger.fork("loan", at=2, into="again"):
        assert agents.underwrite(ledger, "loan") == results(640)
    assert agents.ran == ["offer", "credit_report", "history", "history", "account"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_recorded_model_calls_rerun(thaw, api, stream):
    ledger, expected = thaw("recorded")
    session_id, asked = f"{api}-{'streamed' if stream else 'plain'}", []
    with ledger.rerun(session_id) as run:
        assert agents.converse(ledger, session_id, api, stream, asked.append) == expected["replies"][session_id]
    assert (asked, list(run.unused), agents.ran) == ([], [], [])


def test_staged_spans_are_sealed_by_a_later_server(thaw):
    """One trace waits for its root, and repeats history that was sealed. Another is mapped but not yet written."""
    ledger, expected = thaw("staged")
    select = "SELECT session_id, audit_id, step_type, content, attested_by FROM steps ORDER BY session_id, step_number"
    assert len(ledger.query(select)) == expected["sealed_before"] < len(expected["steps"])
    with served(thaw.site, expected["token"]) as http:
        # The root makes the trace due whatever this machine's clock says.
        assert http.post("/v1/traces", json=expected["root"]).status_code == 200
        deadline = time.monotonic() + 60
        while len(ledger.query(select)) < len(expected["steps"]) and time.monotonic() < deadline:
            time.sleep(0.1)
    assert ledger.query(select) == expected["steps"]
    assert ledger.verify(key=expected["key"]).ok


@pytest.mark.parametrize("name", FILES)
def test_an_import_gives_the_same_ids_and_a_repeat_adds_nothing(thaw, tmp_path, name):
    ledger, expected = thaw("imported")
    ids, count = expected[name], len(ledger.query(IDS))
    report = ledger.import_file(tmp_path / "files" / name)
    assert (report.problem_count, report.sealed, report.conflict, report.duplicate) == (0, 0, 0, len(ids))
    assert len(ledger.query(IDS)) == count
    with Ledger.open(tmp_path / "new") as new:
        new.import_file(tmp_path / "files" / name)
        assert new.query(IDS) == ids


def digest_of_ids(ledger):
    rows = [list(row.values()) for row in ledger.query(IDS)]
    return {"steps": len(rows), "sha256": sha256(json.dumps(rows).encode()).hexdigest()}


@pytest.mark.parametrize("name", REAL_IDS)
def test_a_real_file_gives_the_same_ids(embedded, data, name):
    embedded.import_file(data / name)
    assert digest_of_ids(embedded) == REAL_IDS[name]


def test_alerts_that_were_owed_are_sent_once(thaw, tmp_path):
    """One finding was delivered and another refused. Only the second is sent, with the id and body that it had."""
    ledger, expected = thaw("watched")
    received = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append([self.headers["webhook-id"], self.rfile.read(int(self.headers["content-length"])).decode()])
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/hook"
        (state,) = (tmp_path / "ledger" / "watch").glob("*.sqlite")  # It is named after the address.
        state.rename(state.with_stem(sha256(url.encode()).hexdigest()[:16]))
        try:
            for _ in range(2):
                ledger.watch(url, "a secret that protects nothing", once=True, settle_s=0)
        finally:
            server.shutdown()
    assert received == [expected["owed"]]
