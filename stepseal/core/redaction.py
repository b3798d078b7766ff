"""Secrets in text, and taking them out of a step.

Every pattern is linear on hostile text. It opens with fixed characters, never gives back what it has taken, and either
stops within a bound or can't start again inside what it has read.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote

from stepseal.core.errors import ConfigurationError

Redact = Callable[[str], str]
"""Given a text, returns what may be stored of it. It must leave its own output as it is."""

REDACTED = "[redacted]"

_TOKEN = "[A-Za-z0-9_-]"
_SECRET_NAME = re.compile(
    r"auth(?!or(?!i[sz]))|key(?!word)|token|secret|cookie|\bsig\b|signature|credential|passw", re.IGNORECASE
)
_URL = re.compile(r"""://[^\s"'<>\\]++""")
_PARAMETER = re.compile(r"(?<=[?&;#])([\w.\[\]-]{1,64}+)=([^&;#]++)")
_USER = re.compile(r"^://[^/?#]*@")

# Ids tie steps together, and labels decide consent, so neither may change.
_KEPT_FIELDS = frozenset(
    {"session_id", "agent_id", "step_type", "created_at", "idempotency_key", "step_id", "parent_id", "tool_call_id"}
    | {"subject_id", "purpose", "classification", "v", "salt", "logged_at"}
)
_KEPT_METADATA = frozenset(
    {"recorder", "within", "follows", "replayed", "replaced", "parent_hash", "parent_session_id"}
)


def _word(start: str, rest: str) -> str:
    """`start` begins a word, though it may follow an escape such as \\n or %20. The check comes second, for speed."""
    start = re.escape(start)
    return rf"{start}(?:(?<![A-Za-z0-9]{start})|(?<=\\[nrt]{start})|(?<=%[0-9A-F]{{2}}{start})){rest}"


# Where a pattern has a group, only that is the secret.
_FORMATS = (
    (
        "private key",
        r"-----BEGIN [A-Z0-9 ]{0,24}PRIVATE KEY(?: BLOCK)?-----"
        r"(?:[\w\s+/=:,.]|\\{1,4}[nr/]|-(?!----))*+(?:-----END [A-Z0-9 ]{1,48}+-----)?",
    ),
    ("signing key", _word("PRIVATE+KEY+", r"[\w.+/:=-]{40,}+")),
    (
        "API key",
        _word("sk-", rf"(?=[a-z_-]{{0,40}}+[0-9A-Z]|(?:[a-z]{{2,8}}+-)?[a-z]{{20}}){_TOKEN}{{20,}}+"),
    ),
    ("stepseal key", _word("stepseal_", rf"(?={_TOKEN}{{0,42}}?[A-Z]){_TOKEN}{{43}}(?!{_TOKEN})")),
    ("AWS key id", _word("A", "[KS]IA[A-Z0-9]{16}(?![A-Za-z0-9])")),
    (
        "AWS secret",
        r"""(?i:secret_?access_?key|session_?token)[\\"' ]{0,4}+[:=][\\"' ]{0,4}+([A-Za-z0-9/+]{40,}+={0,2})""",
    ),
    ("Azure key", r"Key=(?:(?<=AccountKey=)|(?<=SharedAccessKey=))([A-Za-z0-9/+]{40,}+={0,2})"),
    ("Google key", _word("AIza", f"{_TOKEN}{{35,}}+")),
    ("Google token", _word("ya29.", r"[A-Za-z0-9_.-]{20,}+")),
    ("GitHub token", _word("g", r"(?:h[pousr]_[A-Za-z0-9]{30,}+|ithub_pat_[A-Za-z0-9_]{22,}+)")),
    ("GitLab token", _word("glpat-", f"{_TOKEN}{{20,}}+")),
    ("Groq key", _word("gsk_", "[A-Za-z0-9]{40,}+")),
    ("Hugging Face token", _word("hf_", "[A-Za-z0-9]{30,}+")),
    ("LangSmith key", _word("lsv2_", "[a-z]{2}_[a-f0-9_]{32,}+")),
    ("npm token", _word("npm_", "[A-Za-z0-9]{36,}+")),
    ("PyPI token", _word("pypi-AgE", f"{_TOKEN}{{50,}}+")),
    ("SendGrid key", _word("SG.", rf"{_TOKEN}{{22}}\.{_TOKEN}{{43,}}+")),
    ("Slack token", _word("x", "(?:ox[abeoprs]|app)-[0-9][A-Za-z0-9-]{9,}+")),
    ("Slack webhook", r"hooks\.slack\.com/services/([A-Za-z0-9/]{20,}+)"),
    ("Stripe key", _word("sk_", "(?:live|test)_[A-Za-z0-9]{16,}+")),
    ("Stripe key", _word("rk_", "(?:live|test)_[A-Za-z0-9]{16,}+")),
    ("webhook secret", _word("whsec_", "[A-Za-z0-9+/]{24,}+={0,2}")),
    ("xAI key", _word("xai-", "[A-Za-z0-9]{40,}+")),
    ("JSON web token", _word("eyJ", rf"(?<![_-]eyJ){_TOKEN}{{8,}}+\.eyJ{_TOKEN}{{4,}}+\.{_TOKEN}*+")),
    ("bearer token", r"earer (?<=[Bb]earer )(?=[\w.~+/-]{0,64}?[0-9])([\w.~+/-]{16,}+={0,2})"),
    ("basic credentials", r"""uthorization[\\"': =]{1,8}+Basic ([A-Za-z0-9+/]{8,}+={0,2})"""),
    ("password in a URL", r"""://[^\s/:?#"'\\]{0,256}+:(?!\[redacted\]@)([^\s/"'\\?#]{1,256})@"""),
    (
        "key in a URL",
        r"[?&](?i:(?:api[_-]?|subscription-)key|(?:(?:access|auth|refresh|id)_|x-amz-security-)?token"
        r"|(?:client_)?secret|password|sig|(?:x-amz-|x-goog-)?signature)=([\w%.~+/=-]{8,}+)",
    ),
)
_SHORT_CHARS = 40  # Below this, one search for any format costs less than a call for each.


@cache
def _compiled() -> tuple[re.Pattern[str], list[tuple[str, re.Pattern[str]]]]:
    """On first use, since every program imports this module and few redact."""
    return re.compile("|".join(each for _, each in _FORMATS)), [(kind, re.compile(each)) for kind, each in _FORMATS]


class Secret(NamedTuple):
    kind: str
    start: int
    end: int


def find_secrets(text: str) -> Iterator[Secret]:
    """Tokens and keys of well-known formats, in order. Finds that overlap count as one."""
    any_format, formats = _compiled()
    if len(text) < _SHORT_CHARS and not any_format.search(text):
        return
    found = [Secret(kind, *match.span(pattern.groups)) for kind, pattern in formats for match in pattern.finditer(text)]
    held = None
    for secret in sorted(found, key=lambda each: each.start):
        if held and secret.start < held.end:
            held = held._replace(end=max(held.end, secret.end))
            continue
        if held:
            yield held
        held = secret
    if held:
        yield held


def redact_secrets(text: str) -> str:
    """What `redact="secrets"` does."""
    parts, at = [], 0
    for _, start, end in find_secrets(text):
        parts += [text[at:start], REDACTED]
        at = end
    return "".join([*parts, text[at:]]) if parts else text


def redactor(setting: Literal["secrets"] | Redact | None) -> Redact | None:
    """The function for a value of the setting `redact`. If a user's fails, nothing is stored."""
    if not callable(setting):
        return setting and redact_secrets

    def checked(text: str) -> str:
        try:
            result = setting(text)
        except Exception as error:  # Its message may quote the text.
            raise ConfigurationError(f"the `redact` function raised {type(error).__name__}") from error
        if not isinstance(result, str):
            raise ConfigurationError(f"the `redact` function must return text, not {type(result).__name__}")
        return result

    return checked


def redact_value(value: Any, redact: Redact | None) -> Any:
    """JSON data with `redact` applied to every text, keys too. It is the same object if nothing changed."""
    if redact is None:
        return value
    if isinstance(value, str):
        return value if (text := redact(value)) == value else text
    if isinstance(value, list):
        items = [redact_value(item, redact) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    if not isinstance(value, dict):
        return value
    result, changed = {}, False
    for number, (key, item) in enumerate(value.items()):
        if (name := redact_value(key, redact)) is not key:
            while name in value or name in result:  # Two keys that became the same keep both values.
                name += f"'{number}"
        result[name] = redact_value(item, redact)
        changed = changed or name is not key or result[name] is not item
    return result if changed else value


def redact_fields(step: Mapping[str, Any], redact: Redact | None) -> dict[str, Any]:
    """Those of a step's fields that `redact` changes. If there are any, `metadata` is one, and says `redacted`."""
    metadata = step.get("metadata") or {}
    links = {name: metadata[name] for name in _KEPT_METADATA if isinstance(metadata.get(name), str)}
    fields = {name: value for name, value in step.items() if name not in _KEPT_FIELDS}
    fields["metadata"] = {name: value for name, value in metadata.items() if name not in links}
    changed = {name: new for name, value in fields.items() if (new := redact_value(value, redact)) is not value}
    return changed and changed | {"metadata": (fields | changed)["metadata"] | links | {"redacted": True}}


def without_url_keys(text: str) -> str:
    """Each URL in `text` without its user, its password or the value of any parameter that is named like a key."""
    return _URL.sub(lambda url: _PARAMETER.sub(_parameter, _USER.sub("://", url[0])), text)


def without_nested_url_keys(value: Any, name: str = "") -> Any:
    """A model's request, with no keys in the fields that hold a URL, such as a remote tool's or an image's."""
    if isinstance(value, dict):
        return {key: without_nested_url_keys(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [without_nested_url_keys(item, name) for item in value]
    is_url = isinstance(value, str) and name.lower().endswith(("url", "uri", "urls"))
    return without_url_keys(value) if is_url else value


def _parameter(match: re.Match[str]) -> str:
    """A value may be a URL itself, escaped up to twice."""
    inner = unquote(unquote(match[2]))
    has_user = "://" in inner and "@" in inner
    names = [match[1], *re.findall(r"[?&;#]([\w.\[\]-]{1,64}+)=", inner)]
    return f"{match[1]}={REDACTED}" if has_user or any(map(_SECRET_NAME.search, names)) else match[0]
