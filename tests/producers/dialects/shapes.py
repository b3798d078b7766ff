"""Made-up replies in each dialect, with the calls and results that they hold. OpenAI's and Anthropic's are checked
against their SDKs' types."""

import base64
import json
import struct
import zlib


def item(kind, **fields):
    return {"type": kind, "id": f"id_{kind}", "status": "completed", **fields}


SHELL = {"commands": ["rm -rf /data"]}
PATCH = {"type": "delete_file", "path": "a.txt"}
CLICK = {"type": "click", "button": "left", "x": 1, "y": 2}
EXEC = {"type": "exec", "command": ["ls"], "env": {}}
SEARCH = {"type": "search", "query": "tides"}
MCP = {"name": "drop", "server_label": "wiki", "arguments": '{"page": "old"}'}
CODE = {"code": "1+1", "container_id": "k"}
LOGS = [{"type": "logs", "logs": "2"}]
# An item; the tool, its arguments; and the result and error, if the provider ran it.
RESPONSES_ITEMS = [
    (item("function_call", call_id="c", name="track", arguments='{"n": 1}'), "track", {"n": 1}, None),
    (item("custom_tool_call", call_id="c", name="sql", input="DROP t"), "sql", "DROP t", None),
    (item("shell_call", call_id="c", action=SHELL), "shell", SHELL, None),
    (item("local_shell_call", call_id="c", action=EXEC), "local_shell", EXEC, None),
    (item("apply_patch_call", call_id="c", operation=PATCH), "apply_patch", PATCH, None),
    (item("computer_call", call_id="c", action=CLICK, pending_safety_checks=[]), "computer", CLICK, None),
    (item("computer_call", call_id="c", actions=[CLICK], pending_safety_checks=[]), "computer", [CLICK], None),
    (item("web_search_call", action=SEARCH), "web_search", SEARCH, ("completed", None)),
    (item("web_search_call", action=SEARCH, status="failed"), "web_search", SEARCH, ("failed", "failed")),
    (item("web_search_call", action=SEARCH, status="searching"), "web_search", SEARCH, None),
    (item("file_search_call", queries=["q"], results=[{"text": "x"}]), "file_search", {"queries": ["q"]}, ("x", None)),
    (item("code_interpreter_call", **CODE, outputs=LOGS), "code_interpreter", {"code": "1+1"}, (LOGS, None)),
    (item("image_generation_call", result="AAAA", size="auto"), "image_generation", {"size": "auto"}, ("AAAA", None)),
    (item("mcp_call", **MCP, output="gone"), "drop", {"page": "old"}, ("gone", None)),
]


def responses_reply(*items, **fields):
    usage = {"input_tokens": 100, "output_tokens": 9, "input_tokens_details": {"cached_tokens": 80}}
    return {"object": "response", "id": "r", "model": "m", "output": list(items), "usage": usage, **fields}


ANTHROPIC = {
    "type": "message",
    "id": "msg",
    "role": "assistant",
    "model": "m",
    "content": [
        {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "tides"}},
        {
            "type": "web_search_tool_result",
            "tool_use_id": "s1",
            "content": {"type": "web_search_tool_result_error", "error_code": "max_uses_exceeded"},
        },
        {"type": "tool_use", "id": "t1", "name": "refund", "input": {"order": 17}},
    ],
    "usage": {
        "input_tokens": 4,
        "cache_read_input_tokens": 100_000,
        "cache_creation_input_tokens": 2000,
        "output_tokens": 9,
    },
}
GEMINI_USAGE = {
    "promptTokenCount": 100,
    "cachedContentTokenCount": 80,
    "candidatesTokenCount": 4,
    "thoughtsTokenCount": 5,
}
GEMINI_PARTS = [
    {"text": "Hm.", "thought": True},
    {"text": "On it."},
    {"functionCall": {"name": "refund", "args": {"order": 17}}, "thoughtSignature": "c2ln"},
]
GEMINI = {
    "candidates": [{"content": {"role": "model", "parts": GEMINI_PARTS}, "finishReason": "STOP"}],
    "usageMetadata": GEMINI_USAGE,
    "modelVersion": "m",
}
GEMINI_EVENTS = [
    {"candidates": [{"content": {"role": "model", "parts": [part]}}]}
    for part in (GEMINI_PARTS[0], {"text": "On "}, {"text": "it."})
] + [GEMINI | {"candidates": [{"content": {"parts": GEMINI_PARTS[2:]}, "finishReason": "STOP"}]}]
BEDROCK_USAGE = {"inputTokens": 20, "cacheReadInputTokens": 80, "outputTokens": 9, "totalTokens": 109}
BEDROCK_BLOCKS = [
    {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "sig"}}},
    {"text": "On it."},
    {"toolUse": {"toolUseId": "t1", "name": "refund", "input": {"order": 17}}},
]
BEDROCK = {
    "output": {"message": {"role": "assistant", "content": BEDROCK_BLOCKS}},
    "stopReason": "tool_use",
    "usage": BEDROCK_USAGE,
}
BEDROCK_EVENTS = [
    ("messageStart", {"role": "assistant"}),
    ("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"reasoningContent": {"text": "Hm."}}}),
    ("contentBlockDelta", {"contentBlockIndex": 1, "delta": {"text": "On "}}),
    ("contentBlockDelta", {"contentBlockIndex": 1, "delta": {"text": "it."}}),
    ("contentBlockStart", {"contentBlockIndex": 2, "start": {"toolUse": {"toolUseId": "t1", "name": "refund"}}}),
    ("contentBlockDelta", {"contentBlockIndex": 2, "delta": {"toolUse": {"input": '{"order"'}}}),
    ("contentBlockDelta", {"contentBlockIndex": 2, "delta": {"toolUse": {"input": ": 17}"}}}),
    ("messageStop", {"stopReason": "tool_use"}),
    ("metadata", {"usage": BEDROCK_USAGE}),
]


def sse(*events):
    return b"".join(f"data: {each if each == '[DONE]' else json.dumps(each)}\n\n".encode() for each in events)


def aws_frame(name, payload):
    fields = {":event-type": name, ":message-type": "event"}
    headers = b"".join(
        bytes([len(key)]) + key.encode() + b"\x07" + struct.pack(">H", len(value)) + value.encode()
        for key, value in fields.items()
    )
    body = json.dumps(payload).encode()
    frame = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    frame += struct.pack(">I", zlib.crc32(frame)) + headers + body
    return frame + struct.pack(">I", zlib.crc32(frame))


def aws_chunk(event):
    return aws_frame("chunk", {"bytes": base64.b64encode(json.dumps(event).encode()).decode()})
