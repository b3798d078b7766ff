"""Evidence files, spool lines and backup frames."""

import json
from zlib import crc32

from stepseal import Ledger
from stepseal.audit.evidence import verify_evidence
from stepseal.backend.parts import Backend
from stepseal.producers.publishers.outgoing import prepare
from stepseal.producers.publishers.spool import SpoolWriter, read_steps
from stepseal.settings import Settings
from stepseal.stream.backup import back_up, checked

STEP = {"session_id": "s", "agent_id": "a", "step_type": "decision", "content": {"é": 1}}


def targets(folder):
    file, place = folder / "input", folder / "ledger"
    with Ledger.open(place) as ledger:
        ledger.log_steps([STEP] * 2)
        ledger.rotate_key("checkpoint")
        ledger.log_step(**STEP)
        key, proofs = ledger.key(), [ledger.evidence("s", withhold=each) for each in ([], [2])]
        sealed = {step.body for step in ledger.replay_session("s").steps}
    back_up(Backend(Settings.read(ledger=str(place)), create=False).log, folder / "backup", lambda _: None)
    spooler = SpoolWriter(folder / "spool")
    spooler.append([prepare(STEP), prepare(STEP)])
    spooled = spooler.oldest().path.read_bytes()

    def evidence(data):
        """Whatever passes must show only steps that were sealed."""
        result = verify_evidence(data, key if len(data) % 2 else None)
        json.dumps(result.to_dict(), default=str)
        assert not result.ok or {step.body for step in result.trace.steps} <= {*sealed, None}

    def spool(data):
        file.write_bytes(data)
        assert len(read_steps(file)) == data.count(b"\n")

    def spool_line(data):
        """With its checksum, which a fuzzer would never find."""
        spool(b"%08x %b\n" % (crc32(data), data))

    def backup(data):
        file.write_bytes(data)
        with checked(file) as found:
            entries = [entry for _, runs in found.partitions for run in runs for entry in run.entries]
        assert len(entries) == found.entries
        assert {each.body for each in entries if b'"kind":"step"' in each.header} <= sealed

    return {
        evidence: [json.dumps(each).encode() for each in proofs],
        spool: [spooled],
        spool_line: [spooled.splitlines()[0][9:]],
        backup: [(folder / "backup").read_bytes()],
    }
