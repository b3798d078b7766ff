"""Record a pydantic-ai agent. Its conversation id is the session.

pip install "stepseal[otel]" "pydantic-ai-slim[openai]"
"""

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from pydantic_ai import Agent
from pydantic_ai.models.instrumented import InstrumentationSettings

import stepseal


def record(ledger: stepseal.Ledger) -> TracerProvider:
    provider = TracerProvider(resource=Resource.create({"service.name": "desk", "service.version": "1.4.0"}))
    provider.add_span_processor(BatchSpanProcessor(stepseal.SpanExporter(ledger)))
    Agent.instrument_all(InstrumentationSettings(tracer_provider=provider))
    return provider


def weather(city: str) -> str:
    """The weather in a city."""
    return f"Rain in {city}"


if __name__ == "__main__":
    with stepseal.Ledger.open() as ledger:
        provider = record(ledger)
        agent = Agent("openai-chat:gpt-4o-mini", name="desk", tools=[weather])
        agent.run_sync("Weather in Oslo?", conversation_id="chat-1")
        provider.shutdown()  # Before the ledger closes.
