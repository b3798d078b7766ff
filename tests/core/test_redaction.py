"""Every secret here is made up, and is put together at run time so that no scanner takes it for a real one."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepseal.core.redaction import find_secrets, redact_secrets, without_url_keys

RANDOM = "Made0up" * 12
SECRETS = [
    *(start + RANDOM for start in ("sk-", "sk-proj-", "sk-ant-api03-", "AIza", "ya29.", "ghp_", "github_pat_")),
    *(start + RANDOM for start in ("glpat-", "gsk_", "hf_", "npm_", "pypi-AgE", "xoxb-1-", "xai-", "whsec_")),
    *(start + RANDOM for start in ("sk_live_", "rk_test_", "PRIVATE+KEY+name+0a1b2c3d+")),
    "sk-lf-" + "0a1b2c3d-0a1b-0a1b-0a1b-0a1b2c3d4e5f",
    "stepseal_" + RANDOM[:43],
    "AKIA" + "MADE0UP2" * 2,
    "lsv2_pt_" + "0a" * 20,
    f"SG.{RANDOM[:22]}.{RANDOM[:43]}",
    f"eyJ{RANDOM}.eyJ{RANDOM}.{RANDOM}",
    "{0}BEGIN {1}{0}\n{2}\n{2}==\n{0}END {1}{0}".format("-" * 5, "RSA PRIVATE KEY", RANDOM),
]
AROUND = [
    "Authorization: Bearer {}",
    '{{"Authorization": "Basic {}"}}',
    "postgres://ann:{}@db/x",
    "https://a.invalid/?x=1&api_key={}&y=2",
    "aws_secret_access_key = {}",
    "AccountName=a;AccountKey={};",
]
PLAIN = [
    "risk-assessment-for-the-second-quarter-2026",
    "sk-learn-compatible-estimators",
    "the bearer responsibilities-and-obligations",
    "stepseal_staged_stuck_seconds_total_by_partition_abc",
    "https://a.invalid:8443/u/a@b?author=ann&keyword=tokenizer",
    "ssh://git@a.invalid/x 0a1b2c3d0a1b2c3d0a1b2c3d0a1b2c3d hf_hub_download",
    "-----BEGIN PUBLIC KEY-----",
]


@pytest.mark.parametrize("secret", SECRETS, ids=lambda secret: secret[:8])
def test_a_secret_goes_whole_and_its_surroundings_stay(secret):
    assert redact_secrets(f"KEY={secret} and ({secret})") == "KEY=[redacted] and ([redacted])"
    assert json.loads(redact_secrets(json.dumps({"k": f"one\n{secret}\ntwo"}))) == {"k": "one\n[redacted]\ntwo"}


@pytest.mark.parametrize("text", AROUND)
def test_a_secret_that_is_known_by_its_place(text):
    clean = redact_secrets(text.format(RANDOM))
    assert (clean, list(find_secrets(clean))) == (text.format("[redacted]"), [])


@pytest.mark.parametrize("text", PLAIN)
def test_ordinary_text_stays(text):
    assert redact_secrets(text) is text


@given(st.lists(st.sampled_from([*SECRETS, *(each.format(RANDOM) for each in AROUND), *PLAIN])))
def test_a_second_pass_changes_nothing(parts):
    once = redact_secrets(" ".join(parts))
    assert RANDOM not in once and redact_secrets(once) == once


def test_hostile_text_ends():
    """At a megabyte each, a quadratic pattern would pass the suite's time limit."""
    for start in ("sk-", "eyJ-", "://a:", "Bearer ", "-----BEGIN ", "?a="):
        text = start * (2**20 // len(start))
        assert redact_secrets(text) == text == without_url_keys(text)
