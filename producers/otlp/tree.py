"""What a span's place in its trace decides: its session, its agent, and whether it repeats another."""

from collections import defaultdict
from typing import Any

import msgspec

from stepseal.producers.otlp.spans import Kind

_MAX_CAUSES = 32  # Passed up through spans that did not fail.


class Node(msgspec.Struct, array_like=True):
    """What is remembered of a span, for those of its trace that come late."""

    parent_id: str | None
    kind: Kind
    session: str | None
    agent: str | None
    has_tokens: bool
    has_messages: bool
    error: str | None
    labels: dict[str, str] = {}
    about: dict[str, Any] = {}
    call_step_id: str | None = None


class Place(msgspec.Struct):
    session: str | None
    agent: str | None
    labels: dict[str, str]
    counts_tokens: bool
    tells_messages: bool
    tells_error: bool
    about: dict[str, Any]
    tool: str | None
    """The nearest tool span above, and how many there are."""
    depth: int
    parent_session: str | None
    told_above: bool


def places(nodes: dict[str, Node], new: set[str]) -> dict[str, Place]:
    """Several layers often describe one model call. The innermost tells it, unless an outer one has.

    `has_tokens` and `has_messages` of a node that is not new say that it did tell them.
    """
    order = _parents_first(nodes)
    in_call: dict[str, set[str]] = defaultdict(set)  # Told by a model span within the same model call.
    below: dict[str, set[str]] = defaultdict(set)  # Told by any span below.
    errors: dict[str, set[str]] = defaultdict(set)
    for span_id, parent_id in reversed(order):
        node = nodes[span_id]
        if parent_id is not None:
            # What is said inside a tool is another conversation.
            below[parent_id] |= (below[span_id] | _tellable(node)) - ({"messages"} if node.kind == "tool" else set())
            if node.kind in ("model", "chain", "other"):
                in_call[parent_id] |= in_call[span_id] | (_tellable(node) if node.kind == "model" else set())
            errors[parent_id].update([node.error] if node.error else sorted(errors[span_id])[:_MAX_CAUSES])

    found: dict[str, Place] = {}
    told_above: dict[str | None, set[str]] = {None: set()}
    for span_id, parent_id in order:
        node, parent = nodes[span_id], found.get(parent_id or "")
        above = told_above[parent_id]
        told_above[span_id] = set() if node.kind == "tool" else above if span_id in new else above | _tellable(node)
        tells = _tellable(node) - above - (in_call if node.kind == "model" else below)[span_id]
        in_tool = parent_id is not None and nodes[parent_id].kind == "tool"
        outer = parent.session if parent and node.session not in (None, parent.session) else None
        found[span_id] = Place(
            session=node.session or (parent.session if parent else None),
            agent=node.agent or (parent.agent if parent else None),
            labels=(parent.labels if parent else {}) | node.labels,
            counts_tokens="tokens" in tells,
            tells_messages="messages" in tells,
            tells_error=node.error is not None and node.error not in errors[span_id],
            about=(parent.about if parent else {}) | node.about,
            tool=parent_id if in_tool else parent.tool if parent else None,
            depth=in_tool + (parent.depth if parent else 0),
            parent_session=outer or (parent.parent_session if parent else None),
            told_above="messages" in above,
        )
    return found


def _tellable(node: Node) -> set[str]:
    return {name for name, has in (("tokens", node.has_tokens), ("messages", node.has_messages)) if has}


def _parents_first(nodes: dict[str, Node]) -> list[tuple[str, str | None]]:
    """Each span with its parent, or with None if that is absent or would close a cycle."""
    children = defaultdict(list)
    for span_id, node in nodes.items():
        children[node.parent_id].append(span_id)
    order: dict[str, str | None] = {}
    for root in [*(span_id for span_id, node in nodes.items() if node.parent_id not in nodes), *nodes]:
        todo: list[tuple[str, str | None]] = [(root, None)]
        while todo:
            span_id, parent_id = todo.pop()
            if span_id not in order:
                order[span_id] = parent_id
                todo += [(child, span_id) for child in children[span_id]]
    return list(order.items())
