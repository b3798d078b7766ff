"""A local stand-in for the OpenAI and Anthropic APIs. It asks for two tools, and then answers."""

import gzip
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

THOUGHT, ANSWER, MODEL = "The weather tool will know this.", "It is 21° in Oslo.", "mock-2026-01"
CALLS = [("c1", "weather", '{"city": "Oslo"}'), ("c2", "book_flight", '{"to": "Oslo"}')]


def chat(first):
    base = {"id": "r", "created": 1, "model": MODEL}
    usage = {"prompt_tokens": 11, "completion_tokens": 7, "total_tokens": 18}
    calls = [{"id": i, "type": "function", "function": {"name": n, "arguments": a}} for i, n, a in CALLS]
    said = {"content": None, "reasoning_content": THOUGHT, "tool_calls": calls} if first else {"content": ANSWER}
    deltas = [{"role": "assistant", "reasoning_content": THOUGHT}] if first else [{"content": c} for c in ANSWER]
    for index, (call_id, name, arguments) in enumerate(CALLS if first else ()):
        head = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments[:5]}}
        deltas += [
            {"tool_calls": [{"index": index, **part}]} for part in (head, {"function": {"arguments": arguments[5:]}})
        ]
    events = [{**base, "choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    body = {**base, "usage": usage, "choices": [{"index": 0, "message": {"role": "assistant", **said}}]}
    return body, [*events, {**base, "choices": [], "usage": usage}, "[DONE]"]


def responses(first):
    thought = {"type": "reasoning", "id": "t", "summary": [{"type": "summary_text", "text": THOUGHT}]}
    calls = [{"type": "function_call", "id": f"f{i}", "call_id": i, "name": n, "arguments": a} for i, n, a in CALLS]
    text = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ANSWER}]}
    usage = {"input_tokens": 11, "output_tokens": 7}
    body = {"id": "r", "model": MODEL, "output": [thought, *calls] if first else [text], "usage": usage}
    created = {"type": "response.created", "response": {**body, "output": [], "usage": None}}
    return body, [created, {"type": "response.completed", "response": body}]


def messages(first):
    blocks = [{"type": "text", "text": ANSWER}]
    if first:
        blocks = [{"type": "thinking", "thinking": THOUGHT, "signature": "sig"}]
        blocks += [{"type": "redacted_thinking", "data": "opaque"}]
        blocks += [{"type": "tool_use", "id": i, "name": n, "input": json.loads(a)} for i, n, a in CALLS]
    body = {"id": "r", "type": "message", "role": "assistant", "model": MODEL, "content": blocks}
    start = {**body, "content": [], "usage": {"input_tokens": 11, "output_tokens": 1}}
    events = [{"type": "message_start", "message": start}]
    for index, block in enumerate(blocks):
        empty = {name: "" for name in ("text", "thinking", "signature") if name in block}
        deltas = [{"type": f"{name}_delta", name: block[name]} for name in empty]
        if "input" in block:
            empty, text = {"input": {}}, json.dumps(block["input"])
            deltas = [{"type": "input_json_delta", "partial_json": part} for part in (text[:5], text[5:])]
        events += [{"type": "content_block_start", "index": index, "content_block": block | empty}]
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events += [{"type": "content_block_stop", "index": index}]
    events += [{"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 7}}]
    return body | {"usage": {"input_tokens": 11, "output_tokens": 7}}, [*events, {"type": "message_stop"}]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        server.requests += 1
        if server.refusals:
            refusal = {"error": {"message": f"Refused {self.headers['authorization']}"}}
            return self._send(server.refusals.pop(0), json.dumps(refusal).encode())
        api = {"completions": chat, "responses": responses, "messages": messages}[
            self.path.split("?")[0].split("/")[-1]
        ]
        body, events = api(len(request.get("messages") or request["input"]) == 1)
        if not request.get("stream"):
            return self._send(200, json.dumps(body).encode())
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        if server.cut:
            self.send_header("content-length", "999999")
        self.end_headers()
        for event in events[: server.cut]:
            name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
            self.wfile.write(f"{name}data: {event if event == '[DONE]' else json.dumps(event)}\n\n".encode())
            server.may_go_on.wait(20)
        return None

    def _send(self, status, body):
        self.send_response(status)
        headers = {"content-type": "application/json", "content-encoding": "gzip", "retry-after-ms": "1"}
        for name, value in (headers | {"set-cookie": "id=sk-test-secret-cookie"}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(gzip.compress(body))

    def log_message(self, *arguments):
        pass


@contextmanager
def model_server():
    """`refusals` has statuses to answer with first; `cut` ends streams early; `may_go_on` holds them."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.requests, server.refusals, server.cut, server.may_go_on = 0, [], None, threading.Event()
        server.may_go_on.set()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.may_go_on.set()
            server.shutdown()
