"""Branches on disk: a folder each, with a manifest and a file for every table that was written to."""

import math
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import msgspec
from msgspec.structs import replace

from stepseal.core.errors import ConfigurationError, InvalidInput, NotFound
from stepseal.core.results.experiments import BranchData
from stepseal.core.values import jsonable
from stepseal.files import lock, publish, remove_retired, sync

if TYPE_CHECKING:
    import pyarrow as pa

MAX_TTL_HOURS = 24 * 366
_MANIFEST = "branch.json"
_NAME = re.compile(r"[^\x00-\x1f\x7f]{1,64}")
_ID = re.compile(r"br-[0-9a-f]{12}")


class Contents(NamedTuple):
    """A table: the statement that makes it, with its constraints, and its rows."""

    definition: str
    rows: "pa.Table"


@dataclass(frozen=True)
class Branch:
    """A scratch copy of the ledger as it was at `created_at`, kept until `expires_at`.

    `branch_id` or `name` finds it. `agent_id` is the agent that it was made for, if any.
    """

    branch_id: str
    name: str
    agent_id: str | None
    created_at: datetime
    expires_at: datetime
    _tables: tuple[str, ...] = field(repr=False)

    def to_dict(self) -> BranchData:
        """The fields, and the names of the tables that it has written to."""
        shown = {name: value for name, value in vars(self).items() if name[0] != "_"}
        return cast(BranchData, shown | {"tables": sorted(self._tables)})


class Stored(msgspec.Struct, frozen=True, rename={"sizes": "_sizes", "tables": "_tables"}):
    """A branch's manifest."""

    branch_id: str
    name: str
    agent_id: str | None
    created_at: datetime
    expires_at: datetime
    sizes: list[int]  # Of main's partitions.
    tables: dict[str, tuple[str, str] | None]  # File and definition; None if dropped.

    def shown(self) -> Branch:
        return Branch(self.branch_id, self.name, self.agent_id, self.created_at, self.expires_at, tuple(self.tables))


class BranchFolder:
    def __init__(self, root: Path) -> None:
        self._root = root

    def create(self, name: str, agent_id: str | None, ttl_hours: float, sizes: Sequence[int]) -> Stored:
        if not isinstance(name, str) or not _NAME.fullmatch(name := jsonable(name).strip()) or _ID.fullmatch(name):
            raise InvalidInput("a branch's name is text of 1 to 64 characters, and not a branch id")
        if not isinstance(ttl_hours, int | float) or math.isnan(ttl_hours) or not 0 < ttl_hours <= MAX_TTL_HOURS:
            raise InvalidInput(f"a branch's time to live is over 0 and at most {MAX_TTL_HOURS:,} hours")
        if not isinstance(agent_id, str | None):
            raise InvalidInput("an agent id is text")
        now = datetime.now(UTC)
        expiry = now + timedelta(hours=ttl_hours)
        branch = Stored(f"br-{secrets.token_hex(6)}", name, jsonable(agent_id), now, expiry, list(sizes), {})
        with self._locked("names"):
            if any(each.name == name for each in self.live()):
                raise InvalidInput(f"there is already a branch named {name!r}: discard it, or choose another name")
            self.path(branch).mkdir(mode=0o700)
            self._publish(branch)
        return branch

    def live(self) -> list[Stored]:
        """Oldest first. Expired branches are deleted on the way."""
        branches = []
        for folder in self._root.glob("br-*/"):
            with suppress(NotFound):
                branches.append(self._load(folder.name))
        return sorted(branches, key=lambda branch: branch.created_at)

    def find(self, key: str | Stored) -> Stored:
        """By id or name."""
        key = key.branch_id if isinstance(key, Stored) else key
        if isinstance(key, str) and _ID.fullmatch(key):
            return self._load(key)
        if named := [branch for branch in self.live() if branch.name == key]:
            return named[0]
        raise _gone(key)

    @contextmanager
    def held(self, key: str | Stored) -> Iterator[Stored]:
        """No other thread or process changes the branch meanwhile."""
        branch = self.find(key)
        with self._locked(branch.branch_id):
            yield self._load(branch.branch_id)

    def path(self, branch: Stored) -> Path:
        return self._root / branch.branch_id

    def read(self, branch: Stored, name: str) -> Contents | None:
        import pyarrow as pa

        if not (stored := branch.tables[name]):
            return None
        return Contents(
            stored[1], pa.ipc.open_file(pa.py_buffer((self.path(branch) / stored[0]).read_bytes())).read_all()
        )

    def save(self, branch: Stored, changes: Mapping[str, Contents | None]) -> None:
        """All the changes or none: the manifest is replaced last."""
        import pyarrow as pa

        folder, tables = self.path(branch), dict(branch.tables)
        for name, contents in changes.items():
            tables[name] = None
            if contents:
                file = folder / f"{secrets.token_hex(8)}.arrow"
                with pa.ipc.new_file(str(file), contents.rows.schema) as writer:
                    writer.write_table(contents.rows)
                sync(file)
                tables[name] = file.name, contents.definition
        self._publish(replace(branch, tables=tables))
        kept = {stored[0] for stored in tables.values() if stored}
        for file in folder.glob("*.arrow"):
            if file.name not in kept:
                remove_retired(file)

    def remove(self, branch: Stored) -> None:
        (self.path(branch) / _MANIFEST).unlink(missing_ok=True)
        shutil.rmtree(self.path(branch), ignore_errors=True)
        (self._root / f"{branch.branch_id}.lock").unlink(missing_ok=True)

    def _load(self, branch_id: str) -> Stored:
        path = self._root / branch_id / _MANIFEST
        try:
            branch = msgspec.json.decode(path.read_bytes(), type=Stored)
        except FileNotFoundError:
            raise _gone(branch_id) from None
        except (OSError, ValueError) as error:
            raise ConfigurationError(f"{path} can't be read ({error}); delete its folder") from None
        branch = replace(branch, branch_id=branch_id)
        if branch.expires_at <= datetime.now(UTC):
            self.remove(branch)
            raise NotFound(f"the branch {branch.name!r} expired at {branch.expires_at:%Y-%m-%d %H:%M:%S} UTC")
        return branch

    def _publish(self, branch: Stored) -> None:
        draft = self.path(branch) / "branch.new"
        draft.write_bytes(msgspec.json.encode(branch))
        publish(draft, self.path(branch) / _MANIFEST)

    @contextmanager
    def _locked(self, name: str) -> Iterator[None]:
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            with lock(self._root / f"{name}.lock"):
                yield
        except OSError as error:
            raise ConfigurationError(f"can't use the branches in {self._root}: {error}") from error


def _gone(key: object) -> NotFound:
    return NotFound(f"there is no branch {key!r:.80}: it may have expired or been discarded")
