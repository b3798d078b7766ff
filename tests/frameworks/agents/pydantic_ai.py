import asyncio

from pydantic_ai import Agent, ModelRetry, RunContext, ToolOutput
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from examples.frameworks.with_pydantic_ai import record, weather
from tests.frameworks.agents.clients import async_openai

__all__ = ["converse", "record"]


def book(city: str) -> str:
    """Book a flight."""
    raise ModelRetry("no seats")


def converse(url, session_id, questions, transport):
    model = OpenAIChatModel("mock", provider=OpenAIProvider(openai_client=async_openai(url, transport)))
    billing = Agent(model, name="billing", instructions="You handle billing.")
    researcher = Agent(model, name="researcher", instructions="You research.")

    async def research(context: RunContext, input: str) -> str:
        """Ask the researcher, in a conversation of its own."""
        return (await researcher.run(input, usage=context.usage)).output

    async def transfer_to_billing(context: RunContext) -> str:
        """An output function is pydantic-ai's handoff."""
        return (await billing.run(message_history=context.messages[:-1], conversation_id=session_id)).output

    agent = Agent(
        model,
        name="desk",
        instructions="Be brief.",
        tools=[weather, book, research],
        output_type=[str, ToolOutput(transfer_to_billing, name="transfer_to_billing")],
        metadata={"tags": ["canary"], "prompt_version": "7"},
    )

    async def ask():
        history = None
        for question in questions:
            history = (await agent.run(question, message_history=history, conversation_id=session_id)).all_messages()

    asyncio.run(ask())
