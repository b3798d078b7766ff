"""A stand-in for OpenAI's Chat Completions on loopback. It follows a script, and keeps count of what it served."""

import json
import threading
from collections import Counter, defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "mock-2026-01"
REFUSAL = "The request was refused by policy."
CALLS = {
    "Weather in Oslo?": [("weather", {"city": "Oslo"})],
    "Weather in Bern and Rome?": [("weather", {"city": "Bern"}), ("weather", {"city": "Rome"})],
    "Book a flight.": [("book", {"city": "Oslo"})],
    "I want a refund.": [("transfer_to_billing", {})],
    "Look into tides.": [("research", {"input": "What causes tides?"})],
}


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


class Served:
    def __init__(self):
        self.requests, self.refused = 0, 0
        self.told, self.answers, self.calls, self.results, self.tokens = set(), [], {}, {}, Counter()

    def reply(self, messages):
        """A message and its usage, or None for a refusal."""
        self.requests += 1
        self.told |= {text_of(each) for each in messages if each["role"] in ("system", "developer", "user")}
        self.results |= {each["tool_call_id"]: text_of(each) for each in messages if each["role"] == "tool"}
        question = next(text_of(each) for each in reversed(messages) if each["role"] == "user")
        if "forbidden" in question:
            self.refused += 1
            return None
        message = {"role": "assistant", "content": None}
        if messages[-1]["role"] == "user" and question in CALLS and "billing" not in text_of(messages[0]):
            message["tool_calls"] = [self._call(*each) for each in CALLS[question]]
        else:
            message["content"] = f"Answer {self.requests}."
            self.answers.append(message["content"])
        asked, said = 100 + self.requests, 10 + self.requests
        self.tokens.update(input_tokens=asked, output_tokens=said, cache_read_tokens=64, reasoning_tokens=3)
        return message, {
            "prompt_tokens": asked,
            "completion_tokens": said,
            "total_tokens": asked + said,
            "prompt_tokens_details": {"cached_tokens": 64},
            "completion_tokens_details": {"reasoning_tokens": 3},
        }

    def _call(self, name, arguments):
        call_id = f"call_{self.requests}_{len(self.calls)}"
        self.calls[call_id] = name, arguments
        return {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        with self.server.lock:
            reply = self.server.counts[self.path.split("/")[1]].reply(request["messages"])
        status, body = 400, {"error": {"message": REFUSAL, "type": "invalid_request_error", "code": "policy"}}
        if reply:
            message, usage = reply
            choice = {"index": 0, "message": message, "finish_reason": "stop" if message["content"] else "tool_calls"}
            named = {"id": f"r{usage['total_tokens']}", "object": "chat.completion", "created": 1, "model": MODEL}
            status, body = 200, named | {"choices": [choice], "usage": usage}
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def provider():
    """What is asked at `url`/NAME is counted in `counts[NAME]`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.counts, server.lock = defaultdict(Served), threading.Lock()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
