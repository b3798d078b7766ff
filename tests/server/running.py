"""A real server on loopback, in a thread of this process."""

import socket
import threading
import time
from contextlib import contextmanager

import httpx
import uvicorn

from stepseal import Ledger
from stepseal.server.app import create_app
from stepseal.server.connections import Connection

PLAIN = {"timeout": 60, "trust_env": False, "verify": False}  # There is no TLS, and loading certificates is slow.


class Server:
    def __init__(self, ledger, app, url, http, uvicorn):
        self.ledger, self.app, self.url, self.http, self.uvicorn = ledger, app, url, http, uvicorn
        self._tokens = {}

    def token(self, name, *roles):
        """The key of `name`, made on first use. Its role is its name unless you give others."""
        if name not in self._tokens:
            self._tokens[name] = self.ledger.create_api_key(name, roles or name)
        return self._tokens[name]

    def headers(self, name, purpose=None):
        return {"Authorization": f"Bearer {self.token(name)}"} | ({"Stepseal-Purpose": purpose} if purpose else {})

    def call(self, name, method, path, purpose=None, headers=None, **options):
        return self.http.request(method, path, headers=self.headers(name, purpose) | (headers or {}), **options)

    def open(self, name, *roles, **settings):
        return Ledger.open(self.url, token=self.token(name, *roles), **settings)


@contextmanager
def running(ledger, **options):
    """`options` are those of `create_app`."""
    app = create_app(ledger._service, **options)
    server = uvicorn.Server(uvicorn.Config(app, http=Connection, log_config=None, access_log=False))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            while not server.started:
                assert thread.is_alive(), "the server failed to start"
                time.sleep(0.01)
            with httpx.Client(base_url=url, **PLAIN) as http:
                yield Server(ledger, app, url, http, server)
        finally:
            server.should_exit = True
            thread.join()
