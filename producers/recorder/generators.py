"""A recorded generator. Its items pass on as they come, and are one result when it ends."""

from collections.abc import Generator
from typing import Any

from stepseal.core.errors import InvalidInput
from stepseal.core.redaction import redact_value
from stepseal.core.step import MAX_STEP_BYTES
from stepseal.core.values import dumps, jsonable
from stepseal.producers.recorder.arguments import stored_value
from stepseal.producers.recorder.calls import LIVE, Call
from stepseal.producers.recorder.results import Annotation

_UNTYPED = Annotation(lambda: Any)


class Items:
    """What has passed between a generator and its consumer."""

    def __init__(self, call: Call, item_type: Annotation) -> None:
        self._call, self._type = call, item_type
        self._items: list[Any] = []
        self._forms: list[Any] = []
        self._received: dict[str, Any] = {}  # By the count of items before it.
        self._bytes = 0
        self._unrecorded: str | None = None

    def add(self, item: Any) -> None:
        if encoded := self._encoded(self._type, item):
            self._items.append(encoded[0])
            self._forms.append(encoded[1])

    def receive(self, sent: Any, thrown: BaseException | None) -> None:
        if (given := self._given(sent, thrown)) and self._encoded(_UNTYPED, given):
            self._received[str(len(self._items))] = given

    def end(self, error: BaseException | None = None, returned: Any = None) -> None:
        is_closed = isinstance(error, GeneratorExit)
        record = {"forms": self._forms, "received": self._received, "closed": is_closed}
        metadata: dict[str, Any] = {"generator": record | {"returned": self._encoded(_UNTYPED, returned)}}
        if self._unrecorded:
            metadata = {"unrecorded": self._unrecorded}
        if error and not is_closed:
            self._call.fail(error, metadata=metadata, output=self._items)
        else:
            self._call.finish(None if self._unrecorded else self._items, metadata)

    def replayed(self) -> Generator[Any, Any, Any]:
        """Stands in for the user's generator."""
        answer = self._call.answer
        assert answer
        if answer.replacement is not LIVE or answer.result is None:
            if error := self._call.recorded_error():
                raise error
            if not isinstance(answer.replacement, list | tuple):
                self._call.diverge("it is a generator, so replace its result with a list of items")
            for item in answer.replacement:
                yield self._type.replacement(item)
            return None
        result = answer.result
        if not isinstance(record := result.metadata.get("generator"), dict):
            raise self._call.recorded_error() or self._call.diverge("it was not recorded as a generator")
        try:
            plain = result.content if result.output is None else result.output
            items = [self._type.decode(*each) for each in zip(plain, record["forms"], strict=True)]
            received, returned = dict(record["received"]), _UNTYPED.decode(*record["returned"])
        except (ValueError, TypeError, LookupError) as why:
            self._call.diverge(str(why) if isinstance(why, InvalidInput) else "its recorded items are malformed")
        for count, item in enumerate(items, 1):
            try:
                given = self._given((yield item), None)
            except Exception as thrown:
                given = self._given(None, thrown)
                if count == len(items) and (result.error or "").partition(":")[0] == type(thrown).__name__:
                    raise
            if received.get(str(count)) not in (given, redact_value(given, self._call.session.redact)):
                self._call.diverge(f"it was sent something else after item {count}")
        if record.get("closed"):
            self._call.diverge(f"the recording stopped reading it after item {len(items)}")
        if error := self._call.recorded_error():
            raise error
        return returned

    def _given(self, sent: Any, thrown: BaseException | None) -> dict[str, Any] | None:
        if thrown:
            return {"thrown": jsonable(thrown)}
        return None if sent is None else {"sent": stored_value(sent, self._call.session.redact)}

    def _encoded(self, kind: Annotation, value: Any) -> tuple[Any, Any] | None:
        """An endless generator must not fill the memory."""
        if self._unrecorded:
            return None
        try:
            encoded = kind.encode(value)
            self._bytes += len(dumps(encoded))
            if self._bytes > MAX_STEP_BYTES:
                raise InvalidInput("its items are over 16 MiB")
        except InvalidInput as error:
            self._unrecorded, self._items, self._forms = str(error), [], []
            return None
        return encoded
