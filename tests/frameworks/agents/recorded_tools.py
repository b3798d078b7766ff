"""Each framework's agent with a `@recorded` tool that takes the framework's context. Prints what came of each run."""

import asyncio
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import httpx2

from stepseal import Divergence, Ledger, RecordingTransport, recorded
from tests.frameworks.agents.clients import async_openai

QUESTION = "Weather in Bern and Rome?"
ran = []


@dataclass
class Database:
    password: str = "made-up-password"


def pydantic_ai(url, session_id):
    from pydantic_ai import Agent, RunContext
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    agent = Agent(OpenAIChatModel("mock", provider=OpenAIProvider(openai_client=async_openai(url, True))))

    @agent.tool
    @recorded
    def weather(ctx: RunContext[Database], city: str) -> str:
        ran.append(ctx.deps.password)
        return f"Sunny in {city}"

    return asyncio.run(agent.run(QUESTION, deps=Database())).output


def openai_agents(url, session_id):
    from agents import Agent, OpenAIChatCompletionsModel, RunContextWrapper, Runner, function_tool, set_tracing_disabled

    @function_tool
    @recorded
    async def weather(ctx: RunContextWrapper[Database], city: str) -> str:
        ran.append(ctx.context.password)
        return f"Sunny in {city}"

    set_tracing_disabled(True)
    agent = Agent("desk", model=OpenAIChatCompletionsModel("mock", async_openai(url, True)), tools=[weather])
    return asyncio.run(Runner.run(agent, QUESTION, context=Database())).final_output


def langchain_agent(url, weather):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.memory import InMemorySaver

    sync, other = (
        kind(transport=RecordingTransport(), trust_env=False) for kind in (httpx2.Client, httpx2.AsyncClient)
    )
    model = ChatOpenAI(model="mock", base_url=url, http_client=sync, http_async_client=other)
    return create_agent(model, [weather], context_schema=Database, checkpointer=InMemorySaver())


def langgraph(url, session_id):
    from langchain.tools import InjectedState, ToolRuntime, tool
    from langchain_core.runnables import RunnableConfig

    @tool
    @recorded
    def weather(city: str, runtime: ToolRuntime, config: RunnableConfig, state: Annotated[dict, InjectedState]) -> str:
        """The weather."""
        ran.append(runtime.context.password)
        return f"Sunny in {city}"

    asked, config = {"messages": [QUESTION]}, {"configurable": {"thread_id": session_id}}
    return langchain_agent(url, weather).invoke(asked, config, context=Database())["messages"][-1].content


def interrupts(url, session_id, answer="yes"):
    """Two tools at once, each of which asks twice, and is answered by its interrupt's id."""
    from langchain.tools import tool
    from langgraph.types import Command, interrupt

    @tool
    @recorded
    async def weather(city: str) -> str:
        """The weather."""
        ran.append("asked")
        return f"{interrupt({'look up': city})}, {interrupt('Sure?')}"

    async def run():
        agent, config = langchain_agent(url, weather), {"configurable": {"thread_id": session_id}}
        state, asked = await agent.ainvoke({"messages": [QUESTION]}, config), []
        while waiting := state.get("__interrupt__"):
            asked += sorted(json.dumps(each.value) for each in waiting)
            state = await agent.ainvoke(Command(resume={each.id: answer for each in waiting}), config)
        return [asked, [each.content for each in state["messages"][2:4]]]

    return asyncio.run(run())


def main(url, folder, *runs):
    """Each run is an agent's name, `record` or `rerun`, and any answer to give, joined by colons."""
    said = {}
    with Ledger.open(folder) as ledger:
        for run in runs:
            name, mode, *answer = run.split(":")
            ran.clear()
            try:
                with ledger.session(name, "desk") if mode == "record" else ledger.rerun(name) as block:
                    output = globals()[name](f"{url}/{name}", name, *answer)
            except Divergence as error:
                output = str(error)
            said[run] = {"output": output, "ran": len(ran), "unused": len(getattr(block, "unused", ()))}
    Path(f"{folder}.json").write_text(json.dumps(said), "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
