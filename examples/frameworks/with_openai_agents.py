"""Record an agent of the OpenAI Agents SDK. `using_session` names the session.

pip install "stepseal[otel]" openai-agents openinference-instrumentation-openai-agents
"""

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
from openai import AsyncOpenAI
from openinference.instrumentation import using_session
from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import stepseal


def record(ledger: stepseal.Ledger) -> TracerProvider:
    provider = TracerProvider(resource=Resource.create({"service.name": "desk", "service.version": "1.4.0"}))
    provider.add_span_processor(BatchSpanProcessor(stepseal.SpanExporter(ledger)))
    # As the only processor, it also ends the SDK's upload of traces to OpenAI.
    OpenAIAgentsInstrumentor().instrument(tracer_provider=provider, exclusive_processor=True)
    return provider


@function_tool
def weather(city: str) -> str:
    """The weather in a city."""
    return f"Rain in {city}"


if __name__ == "__main__":
    with stepseal.Ledger.open() as ledger:
        provider = record(ledger)
        agent = Agent("desk", model=OpenAIChatCompletionsModel("gpt-4o-mini", AsyncOpenAI()), tools=[weather])
        with using_session("chat-1"):
            Runner.run_sync(agent, "Weather in Oslo?")
        provider.shutdown()  # Before the ledger closes.
