"""The part of `Ledger` that finds what went wrong: listings, search, flags, analysis."""

from __future__ import annotations

import logging
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepseal.core.errors import InvalidInput, LogUnavailable, NotFound, StepsealError
from stepseal.core.values import jsonable
from stepseal.ledger.auditing import Auditing
from stepseal.ledger.reading import Reading
from stepseal.ledger.writing import Writing

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

    from stepseal.projections.analysis.exports import Target
    from stepseal.projections.analysis.flags import Break
    from stepseal.projections.search.semantic import SemanticSettings, Vectors
    from stepseal.projections.sql.filters import Filters
    from stepseal.projections.store.manifest import Snapshot

logger = logging.getLogger(__name__)

Progress = Callable[[int], None] | None

_INDEX_INTERVAL_S = 2
_TAIL_INTERVAL_S = 0.25
_VERIFIED_UNASKED = 20_000  # Entries; verifying so many takes about a second.
_USES_FLAGS = re.compile(r"\bflags\b", re.IGNORECASE)
_USES_MEANING = re.compile(r"\bsemantic_(match|rank)\s*\(", re.IGNORECASE)


class Investigating(Auditing, Writing):
    """`filters` are agent, session, step_type, stage, outcome, since and until; see docs/investigating.md."""

    def sessions(
        self, *, sort: str = "recent", limit: int | None = None, offset: int = 0, **filters: Any
    ) -> list[dict[str, Any]]:
        """The sessions that have a matching step: most "recent" first, or by "steps" or "duration"."""
        from stepseal.projections.analysis import listings
        from stepseal.projections.sql.filters import page

        with self._filtered(filters, "steps sessions") as (db, chosen):
            return listings.sessions(db, chosen, sort, page(limit, offset))

    def search(
        self,
        text: str,
        *,
        semantic: bool = False,
        limit: int | None = 10,
        offset: int = 0,
        progress: Progress = None,
        **filters: Any,
    ) -> list[dict[str, Any]]:
        """Steps by their words and "quoted phrases", or else by meaning. The best come first."""
        from stepseal.projections.search import hits as search
        from stepseal.projections.search import words
        from stepseal.projections.search.postings import Postings
        from stepseal.projections.search.ranking import rank
        from stepseal.projections.search.word_index import WordIndex
        from stepseal.projections.sql.filters import Filters, page

        self._refuse_on_branch("search")
        text, paging, backend = jsonable(words.check_query(text)), page(limit, offset), self._backend
        if semantic:
            vectors = self._vectors()
            with self._filtered(filters, "steps") as (db, chosen):
                vectors.update(backend.projection.snapshots(), progress, wait_s=self._semantic().wait_s)
                return vectors.search(db, backend.projection.snapshots(), text, chosen, paging)
        clauses, chosen = words.parse_query(text), Filters.read(filters)
        snapshots = backend.snapshots()
        indexes = [WordIndex(snapshot, backend.settings.grace_s) for snapshot in snapshots]
        files = [Postings(path) for index in indexes for path in index.paths(index.update(progress))]
        scope = None
        # A reader who is shown only some steps gets scores from those alone, or a score would tell of the rest.
        if chosen or self._scope is not None:
            with self._filtered(filters, "steps") as (db, chosen):
                scope = search.scope(db, chosen)
        return search.results(snapshots, rank(files, clauses, scope), clauses, **paging)

    def flags(
        self,
        *,
        flag: str | None = None,
        verify: bool | None = None,
        limit: int | None = None,
        offset: int = 0,
        **filters: Any,
    ) -> list[dict[str, Any]]:
        """Findings on matching steps, the latest session first.

        `verify` also checks the log for CHAIN_BROKEN. By default that is done for named sessions and small ledgers.
        """
        from stepseal.projections.analysis import flags
        from stepseal.projections.sql.filters import page

        paging = page(limit, offset)
        with self._filtered(filters, "steps sessions flags") as (db, chosen):
            breaks = [] if verify is False else self._breaks(chosen.names.get("session"), bool(verify))
            return flags.findings(db, chosen, flag, breaks, paging)

    def analyze(self, *, terms: Sequence[str] = (), top: int = 20, **filters: Any) -> dict[str, Any]:
        """Outcomes, decisions, considerations, confidence, tokens, latency and tool errors; `top` rows of each."""
        from stepseal.projections.analysis import figures as analysis

        with self._filtered(filters, "steps sessions") as (db, chosen):
            return analysis.analyze(db, chosen, terms, top)

    def export(self, target: Target, format: str | None = None, *, progress: Progress = None, **filters: Any) -> int:
        """Stream steps to a path or a binary file as "jsonl", "csv" or "parquet". Returns how many."""
        from stepseal.projections.analysis import exports as exporting

        format = exporting.choose_format(target, format)
        with self._filtered(filters, "steps") as (db, chosen):
            return exporting.export(db, target, format, chosen, progress)

    def watch(
        self,
        url: str,
        secret: str,
        *,
        rules: Mapping[str, str] | None = None,
        once: bool = False,
        interval_s: float = 10,
        settle_s: float = 30,
        stop: threading.Event | None = None,
        progress: Progress = None,
        **filters: Any,
    ) -> None:
        """Post new findings, and the rows of SQL `rules`, to a webhook until `stop` is set. See docs/alerts.md."""
        from stepseal.projections.alerts.outbox import Alerts
        from stepseal.projections.alerts.webhook import Webhook

        self._refuse_on_branch("watch")
        backend, webhook, stop, rules = self._backend, Webhook(url, secret), stop or threading.Event(), rules or {}
        if not (0 < interval_s <= 86_400 and 0 <= settle_s <= 86_400 and all(rules)):
            raise InvalidInput(
                "the interval must be above 0, both times at most a day, and every rule must have a name"
            )
        looked_for = repr((sorted(filters.items()), backend.settings.flags, settle_s))
        state = backend.local_folder("watch") / f"{sha256(url.encode()).hexdigest()[:16]}.sqlite"
        with closing(Alerts(state)) as alerts:
            first_round = True
            while not stop.is_set():
                failures = []
                try:
                    snapshots = backend.snapshots()
                    with self._filtered(filters, "steps sessions flags") as (db, chosen):
                        alerts.collect_findings(db, snapshots, chosen, settle_s, looked_for)
                    for name, sql in rules.items():
                        try:
                            with closing(self._connect(sql)) as db:
                                alerts.collect_rule(db, snapshots, name, sql)
                        except InvalidInput as error:  # An agent's data can break a rule; that silences no other.
                            failures.append(str(error))
                except LogUnavailable as error:
                    if once:
                        raise
                    logger.warning("%s; trying again", error)
                for message_id, body, count in alerts.owed():
                    if stop.is_set() or not webhook.deliver(message_id, body, stop):
                        if once:
                            raise LogUnavailable(f"{webhook.host} did not take the alerts; the next run sends them")
                        break
                    if progress:
                        progress(count)
                if failures and first_round:
                    raise InvalidInput("\n".join(failures))
                for failure in failures:
                    logger.warning("%s; trying again", failure)
                if once or stop.wait(interval_s):
                    return
                first_round = False

    def rebuild(
        self, *, into: str | Path | None = None, as_of: datetime | str | None = None, progress: Progress = None
    ) -> int:
        """Make the projection again from the log, with the indexes that it had. Returns how many entries it holds."""
        from stepseal.projections.search import semantic
        from stepseal.projections.search.word_index import WordIndex
        from stepseal.projections.store.projection import Projection

        count, backend = super().rebuild(into=into, as_of=as_of, progress=progress), self._backend
        folder = backend.projection_folder() if into is None else Path(into).expanduser().resolve()
        snapshots = Projection(backend.log, folder, backend.settings.grace_s).snapshots()
        for snapshot in snapshots:
            if (index := WordIndex(snapshot, backend.settings.grace_s)).folder.exists():
                index.update(anew=True)
        if old := list(folder.glob("vectors-*")):
            in_use = semantic.Vectors.path(folder, self._semantic()) in old
            for path in old:
                path.unlink(missing_ok=True)
            if in_use and semantic.installed():
                semantic.Vectors(folder, self._semantic()).update(snapshots, wait_s=self._semantic().wait_s)
        return count

    def _tail(self, stop: threading.Event, last: int, **filters: Any) -> Iterator[dict[str, Any]]:
        """The `last` matching steps, then each new one until stopped."""
        from stepseal.projections.analysis import listings

        self._refuse_on_branch("tail")
        starts: list[int] | None = None
        while True:
            ends = [snapshot.manifest.rows for snapshot in self._backend.snapshots()]
            if ends != starts:
                with self._filtered(filters, "steps") as (db, chosen):
                    yield from listings.steps_between(
                        db, chosen, starts or [0] * len(ends), ends, None if starts else last
                    )
            starts = ends
            if stop.wait(_TAIL_INTERVAL_S):
                return

    def _index_until(self, stop: threading.Event) -> None:
        """Keep the indexes up with what a projector has published. It never waits for them."""
        from stepseal.projections.search import semantic
        from stepseal.projections.search.word_index import WordIndex

        backend = self._backend
        embeds = bool(backend.settings.semantic) and semantic.installed()
        if backend.settings.semantic and not embeds:
            logger.warning("nothing is embedded without the extra: pip install 'stepseal[semantic]'")
        while not stop.is_set():
            try:
                snapshots = backend.projection.snapshots()
                for snapshot in snapshots:
                    WordIndex(snapshot, backend.settings.grace_s).update(stop=stop)
                if embeds:  # In turns, so that a backlog of texts does not hold up the words.
                    self._vectors().update(snapshots, stop=stop, wait_s=30 * _INDEX_INTERVAL_S)
            except StepsealError as error:
                logger.warning("the search index is behind: %s", error)
                stop.wait(15 * _INDEX_INTERVAL_S)
            stop.wait(_INDEX_INTERVAL_S)

    def _define(self, db: DuckDBPyConnection, snapshots: Sequence[Snapshot], sql: str) -> None:
        super()._define(db, snapshots, sql)
        given = self._backend.settings.flags
        uses_flags = given and _USES_FLAGS.search(sql)
        if _USES_MEANING.search(sql) or (uses_flags and _USES_MEANING.search(repr(given))):
            vectors = self._vectors()
            vectors.update(snapshots, wait_s=self._semantic().wait_s)
            vectors.define(db)
        if uses_flags:
            from stepseal.projections.analysis import flags

            flags.define(db, flags.read_setting(flags.FlagSettings, "flags", given))

    @contextmanager
    def _filtered(self, filters: Mapping[str, Any], views: str) -> Iterator[tuple[DuckDBPyConnection, Filters]]:
        """A connection on which the named views will be read."""
        from stepseal.projections.sql.filters import Filters
        from stepseal.projections.sql.query import sql_errors

        chosen = Filters.read(filters)
        with closing(self._connect(f"{views} sessions" if "outcome" in chosen.names else views)) as db, sql_errors():
            yield db, chosen

    def _breaks(self, session_ids: Sequence[str] | None, asked: bool) -> list[Break]:
        """Unnarrowed on purpose: the listing keeps only the breaks of sessions that the reader may see."""
        from stepseal.projections.analysis.flags import Break

        if session_ids is None:
            entries = sum(each.manifest.rows for each in self._backend.projection.snapshots())
            if not asked and entries > _VERIFIED_UNASKED:
                return []
            problems = Auditing.verify(self).problems
            return [Break(each.session_id, each.step_number or 1, str(each)) for each in problems if each.session_id]
        breaks = []
        for session_id in session_ids:
            with suppress(NotFound):
                trace = Reading._read_session(self, session_id)[0]
                if trace.problem:
                    breaks.append(Break(session_id, (trace.break_index or 0) + 1, trace.problem))
        return breaks

    def _refuse_on_branch(self, what: str) -> None:
        """Indexes and positions are main's, so a branch's own steps would be missed in silence."""
        if getattr(self, "_branch", None):
            raise InvalidInput(f"{what} works on the main ledger; on a branch, query `steps` or `flags` in SQL")

    def _semantic(self) -> SemanticSettings:
        from stepseal.projections.analysis.flags import read_setting
        from stepseal.projections.search.semantic import SemanticSettings

        return read_setting(SemanticSettings, "semantic", self._backend.settings.semantic)

    def _vectors(self) -> Vectors:
        from stepseal.projections.search.semantic import Vectors

        return Vectors(self._backend.projection_folder(), self._semantic())
