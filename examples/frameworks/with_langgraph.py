"""Record a LangGraph agent. Its thread id is the session.

pip install "stepseal[otel]" langchain langchain-openai openinference-instrumentation-langchain
"""

from langchain.agents import create_agent
from openinference.instrumentation.langchain import LangChainInstrumentor
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import stepseal


def record(ledger: stepseal.Ledger) -> TracerProvider:
    provider = TracerProvider(resource=Resource.create({"service.name": "desk", "service.version": "1.4.0"}))
    provider.add_span_processor(BatchSpanProcessor(stepseal.SpanExporter(ledger)))
    LangChainInstrumentor().instrument(tracer_provider=provider)
    return provider


def weather(city: str) -> str:
    """The weather in a city."""
    return f"Rain in {city}"


if __name__ == "__main__":
    with stepseal.Ledger.open() as ledger:
        provider = record(ledger)
        agent = create_agent("openai:gpt-4o-mini", [weather], name="desk")
        agent.invoke({"messages": [("user", "Weather in Oslo?")]}, {"configurable": {"thread_id": "chat-1"}})
        provider.shutdown()  # Before the ledger closes.
