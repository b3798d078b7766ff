"""What `Ledger`'s methods do on a local ledger. Each is a function of a view, with the method's name and arguments."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

# By module. One is loaded on first use, because DuckDB and Arrow take longer to import than most operations do.
OPERATIONS = {
    "replays": ("replay", "replay_session", "entries"),
    "proofs": ("key", "rotate_key", "checkpoint", "verify", "evidence", "report"),
    "listings": ("query", "sessions", "flags", "analyze", "export", "tail"),
    "searches": ("search", "index"),
    "alerts": ("watch",),
    "approvals": ("approvals", "decision", "decide"),
    "administration": ("create_api_key", "revoke_api_key", "api_keys", "grant", "revoke_grant", "grants", "reclassify"),
    "subjects": ("current_state", "access_log"),
    "upkeep": ("status", "rebuild"),
}
_MODULES = {name: module for module, names in OPERATIONS.items() for name in names}


def operation(name: str) -> Callable[..., Any]:
    found: Callable[..., Any] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    return found
