"""A session's recorded calls, each with its result, ready to be handed out once."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import pairwise
from typing import Any

from stepseal.core.pairing import answers
from stepseal.core.recorded import RecordedStep
from stepseal.core.values import dumps
from stepseal.producers.recorder.calls import MODEL_CALL, MODEL_RESULT, TOOL_START
from stepseal.producers.recorder.history import with_whole_requests
from stepseal.rerun.difference import differences, stable


@dataclass(eq=False)
class Taped:
    call: RecordedStep
    result: RecordedStep | None = None
    request: RecordedStep | None = None  # The `tool_call` that a `tool_start` carries out.
    used: bool = False
    next_alike: RecordedStep | None = None

    @property
    def kind(self) -> str:
        return "model" if self.call.step_type == MODEL_CALL else "tool"

    @property
    def within(self) -> str | None:
        within = self.call.metadata.get("within")
        return within if isinstance(within, str) and self.expected else None

    @property
    def expected(self) -> bool:
        """Whether the recorder made the call. One that was imported or logged by hand may never pass through it."""
        return self.call.metadata.get("recorder") == ("http" if self.kind == "model" else "function")


class Tape:
    def __init__(self, steps: Sequence[RecordedStep]) -> None:
        self.calls = _pair(list(with_whole_requests(steps)))
        self._queues: dict[bytes, deque[Taped]] = defaultdict(deque)
        for taped in self.calls:
            queue = self._queues[_key(taped.kind, taped.call.name, taped.call.input or {}, taped.within)]
            if queue:
                queue[-1].next_alike = taped.call
            queue.append(taped)
        outermost = [taped for taped in self.calls if taped.expected and not taped.within]
        self.sequential = all(
            earlier.result and earlier.result.step_number < later.call.step_number
            for earlier, later in pairwise(outermost)
        )

    def take(self, kind: str, name: str, arguments: Any, asked: Any, within: str | None) -> Taped | None:
        """The earliest unused call like this one. One logged by hand has only the arguments that were asked for."""
        queue = self._queues.get(_key(kind, name, arguments, within))
        if not queue and asked is not None:
            queue = self._queues.get(_key(kind, name, asked, within))
            if queue and queue[0].expected:
                return None
        if not queue:
            return None
        queue[0].used = True
        return queue.popleft()

    def nearest(self, among: Iterable[Taped], name: str, arguments: Any) -> Taped | None:
        """The call that a diverging one was most likely meant to be."""
        waiting = list(among)
        named = [taped for taped in waiting if taped.call.name == name]
        if self.sequential or not named:
            return next(iter(named or waiting), None)
        return min(named[:100], key=lambda taped: len(differences(taped.call.input, arguments)))


def _key(kind: str, name: str | None, arguments: Any, within: str | None) -> bytes:
    return sha256(dumps([kind, name if kind == "tool" else None, stable(arguments), within])).digest()


def _pair(steps: Sequence[RecordedStep]) -> list[Taped]:
    """The recorder's results name their call. Any other is paired as everywhere else."""
    answered = answers(steps)
    calls: dict[str, Taped] = {}
    requests: dict[str | None, deque[RecordedStep]] = defaultdict(deque)
    for step in steps:
        waiting = requests[step.tool_call_id or step.name]
        if step.step_type in ("tool_call", TOOL_START, MODEL_CALL):
            calls[step.step_id] = taped = Taped(step)
            if step.step_type == TOOL_START:
                while waiting and answered.get(waiting[0].step_number, step).step_number < step.step_number:
                    waiting.popleft()
                taped.request = calls.pop(waiting.popleft().step_id).call if waiting else None
            elif step.step_type == "tool_call" and not taped.expected:
                waiting.append(step)
                # An observation or an error holds no value that the function could return.
                if (answer := answered.get(step.step_number)) and answer.step_type == "tool_result":
                    taped.result = answer
        elif step.step_type in ("tool_result", MODEL_RESULT):
            named = calls.get(step.parent_id or "")
            if named and named.expected:
                named.result = named.result or step
    return [taped for taped in calls.values() if taped.expected or taped.result]
