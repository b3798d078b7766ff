import json
from datetime import UTC, datetime, timedelta

import pytest

from tests.sites import step


@pytest.fixture
def deals(embedded):
    def deal(name, outcome, *rounds):
        at = datetime(2024, 1, 1, tzinfo=UTC)
        for n, (decision, confidence, cited) in enumerate(rounds, 1):
            reasoning = {"decision": decision, "confidence": confidence, "considerations": cited}
            metrics = {"llm_tokens": 100, "latency_ms": 10 * n, "cost": 1, "odd_ms": "NaN"}
            yield step(name, "thinking", "reasoning", reasoning=reasoning, metrics=metrics, created_at=at)
        yield step(name, outcome, "session_end", created_at=at + timedelta(seconds=10 * len(rounds)))

    embedded.log_steps(
        [
            *deal(
                "a",
                "won",
                ("counter", 0.5, ["Margin", "Rival price"]),
                ("counter", "70%", ["margin "]),
                ("accept", 0.9, []),
            ),
            *deal("b", "won", ("accept", "High", "Margin")),
            *deal("c", "lost", ("reject", None, None)),
            step("d", "go()", "tool_call", name="go"),
            step("d", "no", "tool_result", name="go", error="timeout"),
            step("d", "go()", "tool_call", name="go"),
            step("d", "yes", "tool_result", name="go"),
        ]
    )
    return embedded


def rows(figures, *names):
    return [tuple(each[name] for name in names) for each in figures]


def test_every_figure_matches_a_count_by_hand(deals):
    figures = json.loads(json.dumps(deals.analyze(terms=["RIVAL", "margin", "confidence"]), allow_nan=False))
    assert (figures["sessions"], figures["steps"], figures["average_rounds"]) == (4, 12, 1.25)
    assert rows(figures["outcomes"], "outcome", "rate", "average_rounds")[:2] == [("won", 0.5, 2), ("lost", 0.25, 1)]
    assert figures["outcomes"][0]["average_duration_s"] == 20
    assert rows(figures["decisions"], "decision", "share", "average_round", "final_in", "average_rounds") == [
        ("accept", 0.4, 2, 2, 2),
        ("counter", 0.4, 1.5, 0, None),
        ("reject", 0.2, 1, 1, 1),
    ]
    assert rows(figures["considerations"], "consideration", "count", "share") == [
        ("Margin", 3, 0.5),
        ("Rival price", 1, 0.25),
    ]
    assert rows(figures["terms"], "term", "share") == [("margin", 0.5), ("RIVAL", 0.25), ("confidence", 0)]
    assert figures["confidence"]["mean"] == pytest.approx(0.7)
    assert figures["confidence"]["words"] == [{"word": "high", "count": 1}]
    assert rows(figures["tokens"], "metric", "total") == [("llm_tokens", 500)]
    assert rows(figures["latency"], "metric", "p50", "p95", "max") == [("latency_ms", 10, pytest.approx(28), 30)]
    assert rows(figures["tools"], "tool", "calls", "error_rate", "commonest_error") == [("go", 2, 0.5, "timeout")]


def test_a_filter_and_top_narrow_the_figures(deals):
    figures = deals.analyze(outcome="won", top=1)
    assert (figures["sessions"], figures["tool_errors"]) == (2, 0)
    assert rows(figures["decisions"], "decision", "share") == [("accept", 0.5)]


def test_an_error_step_that_answers_a_call_is_a_tool_error(embedded):
    call = {"name": "pay", "tool_call_id": "1"}
    embedded.log_steps([step("a", "", "tool_call", **call), step("a", "down", "error", **call), step("a", "", "error")])
    assert rows(embedded.analyze()["tools"], "tool", "errors", "commonest_error") == [("pay", 1, "down")]


def test_a_decision_is_read_from_wherever_a_step_states_it(embedded):
    embedded.log_steps(
        [
            step("a", "approve", "decision"),
            step("b", {"decision": "approve"}, "conclusion"),
            step("c", "Long text", "conclusion", metadata={"decision": "approve"}),
            step("d", "Only text", "conclusion"),
        ]
    )
    assert rows(embedded.analyze()["decisions"], "decision", "count") == [("approve", 3)]


def test_an_error_rate_is_a_share_even_where_calls_were_not_logged(embedded):
    failure = {"session_id": "s", "agent_id": "a", "step_type": "error", "content": "down", "tool_call_id": "1"}
    embedded.log_steps([failure | {"name": "uncalled"}, *[failure | {"name": "retried"}] * 3])
    embedded.log_step(**failure | {"name": "retried", "step_type": "tool_call"})
    assert {each["tool"]: each["error_rate"] for each in embedded.analyze()["tools"]} == {"uncalled": 1, "retried": 1}
