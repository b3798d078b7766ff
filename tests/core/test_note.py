import json

import pytest

from stepseal import InvalidInput
from stepseal.core.checkpoint import Checkpoint, split_checkpoints
from stepseal.core.note import Signer, Verifier, b64, split_note


@pytest.fixture
def vectors(data):
    return json.loads((data / "vectors/c2sp-notes.json").read_text())


def test_the_published_note_verifies_until_it_is_changed(vectors):
    example = vectors["signed_note"]
    verifier = Verifier.parse(example["vkey"])
    assert verifier.signed(example["note"])
    assert not verifier.signed(example["note"].replace("example message", "exemple message"))


def test_the_published_checkpoints_parse(vectors):
    examples = vectors["parse_only_no_public_key"]
    expected = examples["checkpoint"]
    for note in (expected["note"], examples["cosigned_checkpoint"]):
        found = Checkpoint.parse(note)
        assert (found.origin, found.size, b64(found.root)) == (
            expected["origin"],
            expected["size"],
            expected["root_b64"],
        )
    assert split_note(examples["note_with_blank_line"])[0].endswith("sole:\n\ned è subito sera.\n")


def test_a_note_verifies_only_under_its_own_key():
    signer = Signer.parse(Signer("example.org/log", bytes(32)).export())
    note = signer.sign("text\n")
    assert signer.verifier.signed(note)
    assert not Signer("example.org/log", b"\x01" * 32).verifier.signed(note)
    assert not signer.verifier.signed(note[:-1])


def test_a_key_with_a_typing_mistake_is_refused():
    text = str(Signer("example.org/log", bytes(32)).verifier)
    with pytest.raises(InvalidInput, match="not a verifier key"):
        Verifier.parse(text.replace("example", "exmple"))


def test_kept_checkpoints_split_however_they_were_joined():
    signer = Signer("k", bytes(32))
    notes = [signer.sign(Checkpoint("origin", size, bytes(32)).text) for size in (1, 2, 3)]
    assert split_checkpoints(f"\n{notes[0]}{notes[1]}\n\n{notes[2].rstrip()}") == notes
    for text in ("", "junk", notes[0] + "junk"):
        with pytest.raises(InvalidInput):
            split_checkpoints(text)


def test_a_key_that_is_not_utf_8_is_refused():
    with pytest.raises(InvalidInput):
        Verifier.parse("fuz\udc86+be6f6e5b+ATtqJ7zOtqQtYqOo0CpvDXNlMhV3HeJDpjrASKGLWdop")
