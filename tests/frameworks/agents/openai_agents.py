import asyncio

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
from openinference.instrumentation import using_attributes

from examples.frameworks.with_openai_agents import record, weather
from tests.frameworks.agents.clients import async_openai

__all__ = ["converse", "record"]


@function_tool
def book(city: str) -> str:
    """Book a flight."""
    raise RuntimeError("no seats")


def converse(url, session_id, questions, transport):
    model = OpenAIChatCompletionsModel("mock", async_openai(url, transport))
    billing = Agent("billing", instructions="You handle billing.", model=model)
    research = Agent("researcher", instructions="You research.", model=model).as_tool("research", "Ask.")
    agent = Agent("desk", instructions="Be brief.", model=model, tools=[weather, book, research], handoffs=[billing])

    async def ask():
        history = []
        for question in questions:
            history = (await Runner.run(agent, [*history, {"role": "user", "content": question}])).to_input_list()

    with using_attributes(session_id=session_id, tags=["canary"], prompt_template_version="7"):
        asyncio.run(ask())
