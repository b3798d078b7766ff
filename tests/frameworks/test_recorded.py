"""`@recorded` tools inside real frameworks: recorded without their context, and re-run."""

import asyncio
import json
from pathlib import Path

import pytest

from stepseal import Ledger, recorded
from tests.frameworks.provider import provider
from tests.frameworks.test_frameworks import PYTHON, run

pytestmark = pytest.mark.outside


def agents(python, folder, *runs):
    with provider() as server:
        run([python, "-m", "tests.frameworks.agents.recorded_tools", server.url, folder, *runs])
    requests = {name: served.requests for name, served in server.counts.items()}
    return json.loads(Path(f"{folder}.json").read_text("utf-8")), requests


@pytest.fixture(scope="module")
def done(python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded") / "ledger"
    runs = [f"{name}:{mode}" for name in [*PYTHON, "interrupts"] for mode in ("record", "rerun")]
    said, requests = agents(python, folder, *runs, "interrupts:rerun:no")
    with Ledger.open(folder) as ledger:
        yield said, requests, ledger


@pytest.mark.parametrize("name", PYTHON)
def test_a_context_argument_is_not_stored_and_the_session_reruns(done, name):
    said, requests, ledger = done
    assert said[f"{name}:record"] == {"output": "Answer 2.", "ran": 2, "unused": 0}
    assert (said[f"{name}:rerun"], requests[name]) == ({"output": "Answer 2.", "ran": 0, "unused": 0}, 2)
    steps = ledger.replay_session(name).steps
    starts = [step for step in steps if step.step_type == "tool_start"]
    assert sorted((step.input for step in starts), key=str) == [{"city": "Bern"}, {"city": "Rome"}]
    assert not any(b"made-up-password" in step.body or "arguments_changed" in step.metadata for step in steps)


def test_an_interrupt_is_no_error_and_reruns(done):
    said, requests, ledger = done
    asked = ['{"look up": "Bern"}', '{"look up": "Rome"}', '"Sure?"', '"Sure?"']
    assert said["interrupts:record"] == {"output": [asked, ["yes, yes"] * 2], "ran": 6, "unused": 0}
    assert (said["interrupts:rerun"], requests["interrupts"]) == (said["interrupts:record"] | {"ran": 0}, 2)
    assert "it was resumed with another answer" in said["interrupts:rerun:no"]["output"]
    steps = ledger.replay_session("interrupts").steps
    assert [step.error for step in steps if step.error] == []
    assert sum(bool(step.metadata.get("paused")) for step in steps) == 4


def test_sessions_in_which_version_0_1_0_stored_the_context_rerun(python, tmp_path):
    with Ledger.open(tmp_path / "ledger") as ledger:
        ledger.log_steps(json.loads(Path(__file__).with_name("recorded-0.1.0.json").read_text("utf-8")))
        assert ledger.query("FROM steps WHERE contains(input, 'made-up-password')")
    said, requests = agents(python, tmp_path / "ledger", "openai_agents:rerun", "langgraph:rerun")
    assert (list(said.values()), requests) == ([{"output": "Answer 2.", "ran": 0, "unused": 0}] * 2, {})


def test_pydantic_ais_request_for_approval_is_no_error_and_reruns(embedded):
    from pydantic_ai import Agent, ApprovalRequired, DeferredToolRequests, DeferredToolResults, RunContext
    from pydantic_ai.models.test import TestModel

    agent, ran = Agent(TestModel(), output_type=[str, DeferredToolRequests]), []

    @agent.tool
    @recorded
    def refund(ctx: RunContext[None], amount: int) -> str:
        ran.append(amount)
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        return "refunded"

    async def converse():
        first = await agent.run("Refund me.")
        approved = DeferredToolResults(approvals={call.tool_call_id: True for call in first.output.approvals})
        return (await agent.run(message_history=first.all_messages(), deferred_tool_results=approved)).output

    for block in (lambda: embedded.session("s", "a"), lambda: embedded.rerun("s")):
        with block():
            assert "refunded" in asyncio.run(converse())
    results = embedded.replay_session("s").steps[1::2]
    assert (len(ran), [(step.error, step.metadata.get("paused")) for step in results]) == (
        2,
        [(None, True), (None, None)],
    )


def test_an_mcp_tools_context_is_not_stored(embedded):
    from mcp import Client
    from mcp.server.mcpserver import Context, MCPServer

    server = MCPServer("tools")

    @server.tool()
    @recorded
    async def double(number: int, ctx: Context) -> int:
        return 2 * number

    async def call():
        async with Client(server) as client:
            await client.call_tool("double", {"number": 2})

    with embedded.session("s", "a"):
        asyncio.run(call())
    assert [(step.input, step.content) for step in embedded.replay_session("s").steps] == [
        ({"number": 2}, 'double({"number":2})'),
        (None, 4),
    ]
