import json
from collections import Counter
from contextlib import ExitStack

import pytest
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from pydantic_ai import Agent
from pydantic_ai.models.instrumented import InstrumentationSettings
from pydantic_ai.models.test import TestModel

from stepseal import Ledger, LogUnavailable, recorded
from stepseal.producers.otlp.exporter import SpanExporter
from tests.server.running import running
from tests.waiting import until

TURN = ["Weather?", 'weather({"city": "a"})', "Rain in a", "Mild."]
TOOL = {"gen_ai.tool.name": "find", "session.id": "s", "output.value": "found"}


def exporting(ledger, processor=SimpleSpanProcessor, **options):
    provider = TracerProvider(**options)
    provider.add_span_processor(processor(SpanExporter(ledger)))
    return provider


def weather(city: str) -> str:
    return f"Rain in {city}"


def ask(ledger, question, history=None, tool=weather):
    """As a process of its own would."""
    provider = exporting(ledger, BatchSpanProcessor)
    agent = Agent(TestModel(custom_output_text="Mild."), tools=[tool])
    agent.instrument = InstrumentationSettings(tracer_provider=provider)
    result = agent.run_sync(question, message_history=history, conversation_id="s")
    provider.shutdown()
    return result.all_messages()


def said(ledger):
    return [
        row["content"] for row in ledger.query("SELECT content FROM steps WHERE session_id = 's' ORDER BY step_number")
    ]


def test_a_conversation_that_a_later_process_continues_is_recorded_once(ledger):
    history = ask(ledger, "Weather?")
    until(lambda: said(ledger) == TURN)
    ask(ledger, "Sure?", history)
    until(lambda: len(said(ledger)) > len(TURN) + 1)
    assert said(ledger) == [*TURN, "Sure?", "Mild."]


def test_a_writers_key_is_enough_and_a_step_without_consent_blocks_no_other(embedded, caplog):
    with running(embedded) as server, server.open("writer") as remote:
        tracer = exporting(remote).get_tracer("t")
        tracer.start_span("find", attributes=TOOL | {"stepseal.subject_id": "ann", "stepseal.purpose": "care"}).end()
        ask(remote, "Weather?")
    assert said(embedded) == TURN and "a step is not recorded" in caplog.text


def test_steps_wait_out_an_outage(embedded, monkeypatch):
    def down(steps):
        raise LogUnavailable("down")

    provider = exporting(embedded)
    with monkeypatch.context() as patch:
        patch.setattr(embedded, "log_steps", down)
        provider.get_tracer("t").start_span("find", attributes=TOOL).end()
        assert said(embedded) == []
    assert until(lambda: said(embedded)) == ["find()", "found"]
    provider.shutdown()


@pytest.mark.parametrize("is_remote", [True, False])
def test_a_span_waits_for_its_parent_only_if_that_is_in_this_process_and_only_until_shutdown(embedded, is_remote):
    provider = exporting(embedded)
    parent = trace.NonRecordingSpan(trace.SpanContext(1, 1, is_remote, trace.TraceFlags(1)))
    provider.get_tracer("t").start_span("find", trace.set_span_in_context(parent), attributes=TOOL).end()
    assert len(said(embedded)) == 2 * is_remote
    provider.shutdown()
    assert said(embedded) == ["find()", "found"]


def test_attributes_that_the_sdk_dropped_leave_a_note(embedded):
    provider = exporting(embedded, span_limits=SpanLimits(max_span_attributes=3))
    provider.get_tracer("t").start_span(
        "find", attributes={"a": 1, "b": 2, "gen_ai.tool.name": "find", "c": 3, "d": 4}
    ).end()
    provider.shutdown()
    [note] = embedded.query("SELECT content FROM steps WHERE step_type = 'note'")
    assert note["content"].startswith("2 attributes of the span 'find' were dropped")


def test_a_recorded_tool_is_not_recorded_again_from_its_span(embedded):
    provider = exporting(embedded)
    agent = Agent(TestModel(custom_output_text="Mild."), tools=[recorded(weather)])
    agent.instrument = InstrumentationSettings(tracer_provider=provider)
    with embedded.session("s", "a"):
        result = agent.run_sync("Weather?", conversation_id="s")
    provider.shutdown()
    steps = embedded.replay_session("s").steps
    types = Counter(step.step_type for step in steps if step.step_type != "model_call")
    assert types == {"observation": 1, "tool_call": 1, "tool_result": 1, "conclusion": 1}
    assert sum((step.metrics or {}).get("input_tokens", 0) for step in steps) == result.usage.input_tokens


@pytest.mark.parametrize("route", ["exporter", "server"])
def test_the_ledgers_redaction_comes_before_staging_and_keys(tmp_path, route):
    def keys(secret):
        with Ledger.open(tmp_path / secret[-1], redact="secrets") as ledger, ExitStack() as stack:
            exporter = SpanExporter(ledger)
            if route == "server":
                server = stack.enter_context(running(ledger))
                exporter = OTLPSpanExporter(f"{server.url}/v1/traces", headers=server.headers("writer"))
            provider = TracerProvider()
            provider.add_span_processor(SimpleSpanProcessor(exporter))
            provider.get_tracer("t").start_span("find", attributes=TOOL | {"input.value": secret}).end()
            provider.shutdown()
            call = until(lambda: ledger.query("SELECT * FROM steps WHERE step_type = 'tool_call'"))[0]
        assert call["content"] == "find([redacted])" and json.loads(call["metadata"])["redacted"]
        return call["idempotency_key"].split(":")[2:]

    assert keys("ghp_" + "a" * 36) == keys("ghp_" + "b" * 36)


@pytest.mark.parametrize("processor", [SimpleSpanProcessor, BatchSpanProcessor])
def test_the_spans_of_a_rerun_or_a_fork_add_nothing_to_the_recorded_session(embedded, processor):
    provider, tool = exporting(embedded, processor), recorded(weather)

    def agent(found):
        with embedded.session("s", "a"):
            tool("Oslo")
            provider.get_tracer("t").start_span("find", attributes=TOOL | {"output.value": found}).end()

    agent("first")
    with embedded.rerun("s"):
        agent("re-run")
    with embedded.fork("s", at=0, into="other"):
        agent("fork")
    agent("later")
    provider.shutdown()
    assert [each for each in said(embedded) if each in ("first", "re-run", "fork", "later")] == ["first", "later"]
