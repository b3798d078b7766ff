import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from stepseal import AccessDenied, AlreadyDecided, InvalidInput, verify_evidence
from stepseal.core.decisions import decision_step, human_decisions
from stepseal.producers.publishers.outgoing import Outgoing, prepare
from tests.sites import step


def signed_in(ledger, name, roles="approver", **options):
    return ledger.authenticate(ledger.create_api_key(name, roles), **options)


def ask(writer, **fields):
    return writer.log_step(**step(step_type="recommendation", content={"refund": 2**70}, **fields)).audit_id


def unattributed(ledger):
    return [row["step_number"] for row in ledger.flags() if row["flag"] == "UNATTRIBUTED_APPROVAL"]


def test_a_waiting_agent_gets_the_override_and_evidence_proves_who_made_it(embedded):
    agent, ann = signed_in(embedded, "agent", "writer"), signed_in(embedded, "ann")
    asked = ask(agent)
    assert agent.wait_for_decision(asked, timeout=0.1) is None
    assert [(row["audit_id"], row["content"]) for row in ann.approvals()] == [(asked, {"refund": 2**70})]

    deciding = threading.Timer(0.2, ann.decide, [asked, "Override"], {"reason": "too much", "value": {"refund": 5}})
    deciding.start()
    answer = agent.wait_for_decision(asked, timeout=60)
    deciding.join()
    assert (answer["approver"], answer["decision"], answer["value"]) == ("ann", "override", {"refund": 5})
    assert answer["decided_hash"] == embedded.replay(asked).hash
    assert asyncio.run(agent.await_for_decision(asked)) == answer

    assert ann.approvals() == unattributed(embedded) == []
    assert [(row["approver"], row["reason"]) for row in ann.approvals(status="decided")] == [("ann", "too much")]
    check = verify_evidence(json.dumps(ann.evidence("s")), embedded.key())
    assert check.ok
    assert human_decisions(check.trace.steps) == [answer]


@pytest.mark.parametrize(
    ("decision", "options", "message"),
    [
        ("reject", {}, "give a reason"),
        ("override", {"reason": " "}, "give a reason"),
        ("approve", {"value": 1}, "only an override"),
        ("maybe", {}, "one of"),
    ],
)
def test_an_incomplete_decision_is_refused(embedded, decision, options, message):
    with pytest.raises(InvalidInput, match=message):
        signed_in(embedded, "ann").decide(ask(embedded), decision, **options)


def test_nobody_decides_their_own_step_or_without_a_token_or_a_step_that_asks_nothing(embedded):
    ann = signed_in(embedded, "ann", "admin")
    asked = ask(ann, agent_id="someone else")
    with pytest.raises(AccessDenied, match="wrote this step"):
        ann.decide(asked, "approve")
    with pytest.raises(AccessDenied, match="proven identity"):
        embedded.as_actor("bob", roles="approver").decide(asked, "approve")
    with pytest.raises(AccessDenied, match="STEPSEAL_TOKEN"):
        embedded.decide(asked, "approve")
    with pytest.raises(InvalidInput, match="only a recommendation"):
        ann.decide(embedded.log_step(**step()).audit_id, "approve")
    assert embedded.decision(asked) is None


def test_of_approvers_who_decide_at_once_on_separate_servers_one_wins(site, monkeypatch):
    ledgers = [site.open() for _ in range(3)]
    approvers = [signed_in(ledger, name) for ledger, name in zip(ledgers, ("ann", "ann", "bob"), strict=True)]
    asked = ask(ledgers[0])
    ledgers[0].flush()
    all_have_checked = threading.Barrier(3, timeout=60)

    def prepare_together(fields):
        all_have_checked.wait()
        return prepare(fields)

    monkeypatch.setattr("stepseal.service.operations.approvals.prepare", prepare_together)
    with ThreadPoolExecutor(3) as pool:
        errors = [each.exception() for each in [pool.submit(each.decide, asked, "approve") for each in approvers]]
    assert sorted(type(error).__name__ for error in errors) == ["AlreadyDecided", "AlreadyDecided", "NoneType"]
    assert len(ledgers[0].replay_session("s").steps) == 2


def test_a_step_is_not_decided_again_under_a_new_attestation_key(embedded):
    ann, asked = signed_in(embedded, "ann"), ask(embedded)
    ann.decide(asked, "approve")
    embedded.rotate_key("attestation")
    with pytest.raises(AlreadyDecided):
        ann.decide(asked, "reject", reason="changed my mind")


def test_a_claimed_decision_is_unattributed_by_any_route_and_does_not_block_the_real_one(embedded):
    ann, asked = signed_in(embedded, "ann", "approver,writer"), ask(embedded)
    decided = embedded.replay(asked)
    claim = decision_step(decided, "ann", "approve", None, None)
    embedded.log_step(**claim, step_id=decided.hash[:32])
    ann.log_step(**claim, idempotency_key=decided.hash)
    assert (embedded.decision(asked), len(ann.approvals()), unattributed(embedded)) == (None, 1, [2, 3])

    ann.decide(asked, "reject", reason="no")
    assert embedded.decision(asked)["decision"] == "reject"
    assert [each["approver"] for each in human_decisions(embedded.replay_session("s").steps)] == [None, None, "ann"]


def test_a_copied_decision_decides_nothing_else(embedded):
    first, second = (embedded.replay(ask(embedded)) for _ in range(2))
    real = embedded.replay(signed_in(embedded, "ann").decide(first.audit_id, "approve")["audit_id"])
    moved = real.body
    for old, new in ((real.step_id, "other"), (first.step_id, second.step_id), (first.hash, second.hash)):
        moved = moved.replace(old.encode(), new.encode())
    copies = embedded._service.publish([Outgoing("s", real.step_id, real.body), Outgoing("s", "other", moved)])
    assert embedded.wait(copies) == ["duplicate", "sealed"]
    assert (embedded.decision(second.audit_id), unattributed(embedded)) == (None, [4])


def test_an_attested_decision_that_is_not_bound_to_its_step_has_a_problem(embedded):
    decided, backend = embedded.replay(ask(embedded)), embedded._service.backend
    wrong = decision_step(decided.model_copy(update={"hash": "0" * 64}), "ann", "approve", None, None)
    embedded._service.publish(backend.attested([prepare(wrong)], "approver:ann"))
    (found,) = human_decisions(embedded.replay_session("s").steps)
    assert (found["attributed"], found["problem"]) == (False, "it is not bound to the hash of an earlier step")
    assert embedded.decision(decided.audit_id) is None


def test_a_writer_learns_only_the_answers_to_its_own_steps(embedded):
    for name, operations in (("agent", "ingest"), ("ann", "ingest,query")):
        embedded.grant(subject_id="p", grantee=name, operations=operations, purpose="care")
    agent, other = (signed_in(embedded, name, "writer") for name in ("agent", "other"))
    asked = ask(agent, subject_id="p", purpose="care", classification="internal")
    made = embedded.replay(signed_in(embedded, "ann", purpose="care").decide(asked, "approve")["audit_id"])
    assert (made.subject_id, made.classification) == ("p", "internal")
    assert agent.decision(asked)["approver"] == "ann"
    for audit_id in (asked, f"absent.{asked.partition('.')[2]}"):
        with pytest.raises(AccessDenied, match="needs the role"):
            other.decision(audit_id)
