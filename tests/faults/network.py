"""A TCP proxy on loopback, to stand between clients and a broker and go wrong."""

import socket
import threading
from contextlib import contextmanager, suppress

from tests.brokers import HOST, LocalBroker, free_port


class Proxy:
    """`rewrite` may change what the broker answers, a read at a time."""

    def __init__(self, target_port):
        self.port, self._target = free_port(), (HOST, target_port)
        self.rewrite = bytes
        self._flowing = {"requests": threading.Event(), "answers": threading.Event()}
        self._open, self._silenced, self._losing, self._refusing = set(), set(), False, False
        for flowing in self._flowing.values():
            flowing.set()
        self._listener = socket.create_server((HOST, self.port), backlog=512)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        _end(self._listener, *self._open)

    @contextmanager
    def stalled(self, *directions):
        """Bytes wait, and arrive late. With only answers stalled, the broker acts and its client doesn't hear."""
        for direction in directions or self._flowing:
            self._flowing[direction].clear()
        try:
            yield
        finally:
            for flowing in self._flowing.values():
                flowing.set()

    @contextmanager
    def lost(self):
        """Bytes vanish, and connections of that time stay open and silent for good, as when a firewall forgets them."""
        self._losing = True
        self._silenced.update(self._open)
        try:
            yield
        finally:
            self._losing = False

    @contextmanager
    def cut(self):
        """Connections end at once."""
        self._refusing = True
        _end(*self._open)
        try:
            yield
        finally:
            self._refusing = False

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        with client, suppress(OSError), socket.create_connection(self._target) as broker:
            self._open.add(client)
            if self._losing:
                self._silenced.add(client)
            if not self._refusing:
                answers = threading.Thread(target=self._carry, args=("answers", client, broker, client), daemon=True)
                answers.start()
                self._carry("requests", client, client, broker)
                _end(client, broker)
                answers.join()
        self._open.discard(client)
        self._silenced.discard(client)

    def _carry(self, direction, client, source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**18):
                self._flowing[direction].wait()
                if client not in self._silenced:
                    sink.sendall(self.rewrite(data) if direction == "answers" else data)
        if client not in self._silenced:
            _end(sink)


def _end(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


class ProxiedBroker(LocalBroker):
    """`address` is direct. Clients that start from `proxied_address` reach the whole cluster only through proxies."""

    def __init__(self, dir, *, listeners=None, properties=None, controller_ports=None, node_id=1, **more):
        port, behind, controller_ports = free_port(), free_port(), controller_ports or [free_port()]
        self.proxy = Proxy(behind)
        self.proxied_address = f"{HOST}:{self.proxy.port}"
        ports = {"PLAINTEXT": port, **(listeners or {})}
        direct = ",".join(f"{name}://{HOST}:{number}" for name, number in ports.items())
        protocols = [f"{name}:{name}" for name in ports] + ["PROXIED:PLAINTEXT", "CONTROLLER:PLAINTEXT"]
        properties = {
            "listeners": f"{direct},PROXIED://{HOST}:{behind},CONTROLLER://{HOST}:{controller_ports[node_id - 1]}",
            "advertised.listeners": f"{direct},PROXIED://{self.proxied_address}",
            "listener.security.protocol.map": ",".join(protocols),
            **(properties or {}),
        }
        super().__init__(
            dir, port=port, properties=properties, controller_ports=controller_ports, node_id=node_id, **more
        )

    def __exit__(self, *exc_info):
        super().__exit__(*exc_info)
        self.proxy.close()
