"""A recorded function: its arguments and results as steps hold them."""

import inspect
import os
import re
from collections.abc import Callable, Collection
from functools import cached_property, partial
from typing import Any, get_args

from stepseal.core.errors import InvalidInput
from stepseal.core.redaction import redact_value
from stepseal.core.text import as_line
from stepseal.core.values import jsonable, jsonable_as_first_released
from stepseal.producers.recorder import frameworks
from stepseal.producers.recorder.arguments import stored_arguments, stored_value
from stepseal.producers.recorder.calls import LIVE, TOOL_START, Call, Earlier, recording_session
from stepseal.producers.recorder.requested import Request
from stepseal.producers.recorder.results import Annotation, declared_type
from stepseal.producers.recorder.session import Writer

_SUMMARY_CHARS = 1000
_CUT_WORD = re.compile(r"""(?<=[\s"',])[^\s"',]*+(?<=…)$""")


class Tool:
    def __init__(self, function: Callable[..., Any], name: str | None, ignore: Collection[str]) -> None:
        if not callable(function):
            raise InvalidInput('@recorded goes on a function; give a name as @recorded(name="…")')
        self.name: str = name or getattr(function, "__name__", type(function).__name__)
        self._signature = inspect.signature(function)
        self._parameters = parameters = self._signature.parameters
        self._ignored = {ignore} if isinstance(ignore, str) else set(ignore)
        self._rest = next((key for key, each in parameters.items() if each.kind is each.VAR_KEYWORD), None)
        self._extra = next((key for key, each in parameters.items() if each.kind is each.VAR_POSITIONAL), None)
        if not self._rest and (unknown := self._ignored - parameters.keys()):
            raise InvalidInput(f"{self.name} has no parameter {min(unknown)!r} to ignore")
        self._ignored |= {"self", "cls"}.intersection(list(parameters)[:1])
        self._types = {key: Annotation(partial(declared_type, function, key)) for key in (*parameters, "return")}
        self.item_type = Annotation(lambda: next(iter(get_args(self._types["return"].declared)), Any))

    def start(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        """Log a call, if it is made in a session."""
        session = recording_session(self.name)
        return self._call(session, args, kwargs)() if session else None

    async def astart(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        """The arguments are read here, before another task can change them. Only the writing is left to a thread."""
        session = recording_session(self.name)
        return await session.in_order(self._call(session, args, kwargs), if_cancelled=Call.fail) if session else None

    def result(self, call: Call, value: Any) -> tuple[Any, dict[str, Any]]:
        """The content and metadata of the result's step."""
        if (answer := call.answer) and answer.result and answer.replacement is LIVE:
            plain = answer.result.content if answer.result.output is None else answer.result.output
            return plain, {"form": answer.result.metadata.get("form")}
        try:
            plain, form = self._types["return"].encode(value)
        except InvalidInput as error:
            return None, {"unrecorded": str(error)}
        return plain, {"form": form}

    def replay(self, call: Call) -> Any:
        assert call.answer
        result, replacement = call.answer.result, call.answer.replacement
        if error := call.recorded_error():
            raise error
        if replacement is not LIVE or result is None:
            return self._types["return"].replacement(replacement)
        plain, metadata = self.result(call, None)
        try:
            return self._types["return"].decode(plain, metadata["form"])
        except InvalidInput as why:
            call.diverge(str(why))

    def _call(self, session: Writer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Call]:
        try:
            binding = self._signature.bind(*args, **kwargs)
        except TypeError:  # Logged as given; the function then raises its own error.
            given = values = self._flat(dict(zip(self._parameters, args, strict=False)) | kwargs)
        else:
            given = self._flat(binding.arguments)
            binding.apply_defaults()
            values = self._flat(binding.arguments)
        contexts = frozenset(
            key for key, value in values.items() if key in self._contexts or frameworks.is_context(value)
        )
        kept = {key: value for key, value in values.items() if key not in contexts}
        if self._extra and isinstance(extra := kept.get(self._extra), tuple) and any(map(frameworks.is_context, extra)):
            kept[self._extra] = [each for each in extra if not frameworks.is_context(each)]
        bound = stored_arguments(kept, session.redact)
        passed = {key: bound[key] for key in given if key in bound}
        earlier = Earlier(contexts, lambda: jsonable_as_first_released(kept))
        return partial(self._log, session, bound, passed, earlier)

    def _log(self, session: Writer, bound: dict[str, Any], passed: dict[str, Any], earlier: Earlier) -> Call:
        def same_tool(request: Request) -> bool:
            return request.name == self.name

        request = session.requests.take(
            session.session_id, lambda each: same_tool(each) and not self._changed(each.arguments, bound), same_tool
        )
        metadata: dict[str, Any] = {"asked": passed}
        if request and request.arguments is not None:
            metadata["asked"] = request.arguments
            if changed := self._changed(request.arguments, bound):
                metadata["arguments_changed"] = changed
        # Redaction, here or at a server, would not know half of a secret.
        summary = _CUT_WORD.sub("…", as_line(redact_value(bound, session.redact), _SUMMARY_CHARS)) if bound else ""
        return Call(
            session,
            TOOL_START if request else "tool_call",  # A request is a `tool_call` already.
            f"{self.name}({summary})",
            self.name,
            tool_call_id=request.tool_call_id if request else f"call_{os.urandom(8).hex()}",
            input=bound,
            metadata=metadata,
            earlier=earlier,
        )

    @cached_property
    def _contexts(self) -> set[str]:
        return {key for key in self._parameters if frameworks.declares_context(self._types[key].declared)}

    def _flat(self, arguments: dict[str, Any]) -> dict[str, Any]:
        flat = dict(arguments)
        if self._rest and isinstance(rest := flat.get(self._rest), dict):
            del flat[self._rest]
            flat |= rest
        return {key: value for key, value in flat.items() if key not in self._ignored}

    def _changed(self, asked: Any, bound: dict[str, Any]) -> list[str]:
        """Arguments that were altered, dropped, or moved off their default. A conversion to type is no change."""
        if not isinstance(asked, dict):
            return [] if asked in (None, "") else list(bound)
        if len(bound) == 1 and asked and not asked.keys() & bound.keys() and isinstance(*bound.values(), dict):  # type: ignore[call-arg]
            asked = dict.fromkeys(bound, asked)  # The fields of one model, which frameworks offer as the parameters.
        changed = [
            key
            for key, value in asked.items()
            if key not in self._ignored | self._contexts and not (key in bound and self._same(key, value, bound[key]))
        ]
        for key, parameter in self._parameters.items():
            unasked = key in bound and key not in asked and parameter.default is not parameter.empty
            if unasked and stored_value(parameter.default, None) != bound[key]:
                changed.append(key)
        return changed

    def _same(self, key: str, asked: Any, bound: Any) -> bool:
        return bool(asked == bound or (key in self._types and jsonable(self._types[key].coerce(asked)) == bound))
