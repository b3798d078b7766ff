import json
import socket
import tracemalloc

import pytest

from stepseal import Ledger
from stepseal.server.limits import MAX_BATCH_BYTES, MAX_BATCH_STEPS, RateLimit, RateLimited
from tests.server.running import running
from tests.sites import step

HEAD = b'{"session_id":"refused","agent_id":"a","step_type":"t","content":1'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Ledger.open(tmp_path_factory.mktemp("ledger")) as ledger, running(ledger) as server:
        yield server


def post(server, **options):
    return server.call("writer", "POST", "/v1/steps", **options)


def test_a_step_is_attested_to_the_tokens_name_whatever_it_claims(server):
    receipt = post(server, json=step("one", agent_id="someone else")).json()
    server.ledger.log_step(**step("one"))
    assert receipt["outcome"] == "sealed"
    assert [each.attested_by for each in server.ledger.replay_session("one").steps] == ["writer", None]
    assert server.ledger.replay(receipt["audit_id"]).agent_id == "someone else"


def test_a_list_gets_an_outcome_for_each_step_and_a_retry_adds_nothing(server):
    steps = [step("list", content, idempotency_key=key) for key, content in ("a1", "b1", "a2")]
    assert [each["outcome"] for each in post(server, json=steps).json()] == ["sealed", "sealed", "conflict"]
    assert [each["outcome"] for each in post(server, json=steps[:2]).json()] == ["duplicate", "duplicate"]
    assert post(server, json=[]).json() == []


def test_numbers_are_kept_as_sent_and_big_integers_come_back_exact(server):
    content = b'{"price": 1.10, "id": 123456789012345678901234567890123456789012345}'
    body = (
        b'\xef\xbb\xbf [{"session_id":"n","agent_id":"a","step_type":"t","step_id":null,"content":%b}\r\n]\n' % content
    )
    (receipt,) = post(server, content=body, headers={"Content-Type": "application/x-www-form-urlencoded"}).json()
    recorded = server.ledger.replay(receipt["audit_id"])
    assert content in recorded.body
    assert (recorded.attested_by, len(json.loads(recorded.body)["salt"])) == ("writer", 32)
    for path in (f"/v1/audit/{receipt['audit_id']}", "/v1/sessions/n", "/v1/reports/n"):
        assert '"id":123456789012345678901234567890123456789012345}' in server.call("auditor", "GET", path).text


@pytest.mark.parametrize(
    ("bad", "status", "message"),
    [
        (b'{"session_id":"refused"}', 400, "step 2: agent_id is required"),
        (b"7", 400, "step 2: not a JSON object"),
        (HEAD, 400, "not a JSON list"),
        (HEAD + b',"subjectId":"p"}', 400, "no field 'subjectId'"),
        (HEAD + b',"attestation":{}}', 400, "no field 'attestation'"),
        (HEAD + b',"subject_id":"p","subject_id":null}', 400, "duplicate JSON keys"),
        (HEAD + b',"created_at":"2026-01-01T10:00"}', 400, "with a zone"),
        (HEAD + b',"input":' + b"[" * 150 + b"]" * 150 + b"}", 400, "nested more than"),
        (b"[" * 100_000, 400, "not a JSON list"),
        (HEAD + b',"name":"\xff"}', 400, "UTF-8"),
        (HEAD.replace(b"refused", b"stepseal:access:2026-01-01") + b"}", 400, "can't start with"),
        (HEAD + b',"subject\\u005fid":"p"}', 403, "purpose"),
        (b",".join([b"{}"] * MAX_BATCH_STEPS), 413, "at most 10,000 steps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_bad_step_refuses_its_whole_batch(server, bad, status, message):
    response = post(server, content=b"[%b},%b]" % (HEAD, bad))
    assert response.status_code == status
    assert message in response.json()["message"]
    assert server.ledger._service.backend.log.session_length("refused") == 0


def test_millions_of_tiny_items_are_refused_without_being_held_in_memory(server):
    body = b"[%b0]" % (b"0," * 2_000_000)
    tracemalloc.start()
    try:
        assert post(server, content=body).status_code == 413
        assert tracemalloc.get_traced_memory()[1] < 10 * len(body)
    finally:
        tracemalloc.stop()


def test_a_request_in_the_wrong_form_is_told_what_is_wrong(server):
    assert "uncompressed" in post(server, content=b"\x1f\x8b", headers={"Content-Encoding": "gzip"}).text
    assert "not JSON, from character 1" in server.call("admin", "POST", "/v1/sql", content=b"select 1").text
    for path, status in (("/v1/steps", 405), ("/v2/steps", 404)):
        response = server.http.get(path)
        assert response.status_code == status and f"no route GET {path};" in response.text
    assert server.http.head("/health").status_code == 200


def test_a_refusal_for_want_of_a_purpose_says_how_to_give_one(server):
    assert "Stepseal-Purpose" in post(server, json=step(subject_id="p")).json()["message"]


@pytest.mark.parametrize(("name", "status"), [("writer", b"413"), ("auditor", b"403"), (None, b"401")])
def test_a_refusal_comes_before_the_body_is_sent(server, name, status):
    token = server.token(name) if name else "none"
    head = (
        f"POST /v1/steps HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\nContent-Length: {MAX_BATCH_BYTES + 1}"
    )
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=30) as connection:
        connection.sendall(f"{head}\r\n\r\n".encode())
        assert connection.recv(100).split()[1] == status


def test_a_body_of_unstated_length_is_cut_off_at_the_limit(server):
    response = server.call("admin", "POST", "/v1/sql", content=iter([b" " * 2**19] * 3))
    assert (response.status_code, response.json()["code"]) == (413, "too_large")


def test_listings_and_sessions_are_paged(server):
    post(server, json=[step(f"page-{number // 3}", number, agent_id="pager") for number in range(9)])

    def get(path, **params):
        return server.call("auditor", "GET", path, params=params).json()

    first, last = (get("/v1/sessions", agent="pager", sort="steps", limit=2, offset=offset) for offset in (0, 2))
    assert [row["session_id"] for row in first["items"] + last["items"]] == ["page-0", "page-1", "page-2"]
    assert (first["next_offset"], last["next_offset"]) == (2, None)
    middle = get("/v1/sessions/page-1", limit=1, offset=1)
    assert ([each["content"] for each in middle["steps"]], middle["step_count"], middle["next_offset"]) == ([4], 3, 2)
    assert get("/v1/sessions", agnet="pager")["code"] == get("/v1/sessions", limit=1001)["code"] == "invalid_input"


def test_publishing_projects_nothing_and_a_revocation_from_elsewhere_still_holds_at_once(tmp_path):
    with Ledger.open(tmp_path) as ledger, running(ledger) as server:
        post(server, json=step())
        before = ledger._service.backend.projection.snapshots()
        assert post(server, json=step(content='"kind":"control"')).is_success
        assert post(server, json=step()).is_success
        assert ledger._service.backend.projection.snapshots() == before
        with Ledger.open(tmp_path, projection=tmp_path / "other") as other:
            other.revoke_api_key("writer")
        assert post(server, json=step()).status_code == 401


def test_after_the_attestation_key_is_rotated_steps_are_attested_with_the_new_one(server):
    post(server, json=step("rotated"))
    server.ledger.rotate_key("attestation")
    post(server, json=step("rotated"))
    assert [each.attested_by for each in server.ledger.replay_session("rotated").steps] == ["writer", "writer"]


def test_a_caller_over_its_rate_is_told_to_wait_and_others_are_not(embedded):
    with running(embedded, requests_per_s=0.01) as server:
        first, second = post(server, json=step()), post(server, json=step())
        assert (first.status_code, second.status_code, second.headers["Retry-After"]) == (200, 429, "100")
        assert server.call("admin", "GET", "/v1/keys").is_success


def test_a_bucket_refills_with_time_up_to_two_seconds_worth():
    now = [0.0]
    limit = RateLimit(2, lambda: now[0])
    for now[0], allowed in ((0, 4), (0.5, 1), (100, 4)):
        for _ in range(allowed):
            limit.take("caller")
        with pytest.raises(RateLimited):
            limit.take("caller")
