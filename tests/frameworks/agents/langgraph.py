import httpx2
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_tool_call
from langchain.tools import ToolRuntime, tool
from langchain_core.messages import ToolMessage
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

from examples.frameworks.with_langgraph import record, weather
from stepseal import RecordingTransport

__all__ = ["converse", "record"]


@tool
def book(city: str) -> str:
    """Book a flight."""
    raise RuntimeError("no seats")


@tool
def transfer_to_billing(runtime: ToolRuntime) -> Command:
    """Hand over to billing."""
    done = ToolMessage("Transferred.", tool_call_id=runtime.tool_call_id)
    return Command(goto="billing", graph=Command.PARENT, update={"messages": [*runtime.state["messages"], done]})


@wrap_tool_call
def tell_the_model_of_failures(request, handler):
    try:
        return handler(request)
    except RuntimeError as error:
        return ToolMessage(str(error), tool_call_id=request.tool_call["id"], status="error")


def converse(url, session_id, questions, transport):
    http = httpx2.Client(transport=RecordingTransport() if transport else None, trust_env=False)
    model = ChatOpenAI(model="mock", base_url=url, http_client=http)
    researcher = create_agent(model, system_prompt="You research.", name="researcher")

    @tool
    def research(input: str) -> str:
        """Ask the researcher."""
        return researcher.invoke({"messages": [("user", input)]})["messages"][-1].content

    tools = [weather, book, research, transfer_to_billing]
    graph = StateGraph(MessagesState)
    desk = create_agent(model, tools, system_prompt="Be brief.", name="desk", middleware=[tell_the_model_of_failures])
    graph.add_node("desk", desk, destinations=("billing",))
    graph.add_node("billing", create_agent(model, system_prompt="You handle billing.", name="billing"))
    graph.add_edge(START, "desk")
    agent = graph.compile(InMemorySaver())
    config = {"configurable": {"thread_id": session_id}, "metadata": {"tags": ["canary"], "prompt_version": "7"}}
    for question in questions:
        agent.invoke({"messages": [("user", question)]}, config)
