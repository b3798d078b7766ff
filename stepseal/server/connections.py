"""Uvicorn waits for ever for a request, and for a response to be read. This gives a client's silence a limit."""

import asyncio

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from stepseal.server.limits import CLIENT_BYTES, RECEIVING_S, SENDING_S


class Connection(H11Protocol):
    """Counts only the time in which the server waits for the client, and starts again whenever that gets on."""

    tick_s = 1.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._ticks = self._received_bytes = self._unsent_bytes = 0
        self._timer = self.loop.call_later(self.tick_s, self._tick)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._received_bytes += len(data)
        if self._received_bytes >= CLIENT_BYTES:  # A byte now and then is no progress.
            self._ticks = self._received_bytes = 0
        super().data_received(data)

    def resume_writing(self) -> None:
        self._ticks = 0
        super().resume_writing()

    def on_response_complete(self) -> None:
        self._ticks = 0
        super().on_response_complete()

    def _tick(self) -> None:
        before, self._unsent_bytes = self._unsent_bytes, self.transport.get_write_buffer_size()
        waiting = self._unsent_bytes == before if self._unsent_bytes else self._awaits_request()
        self._ticks = self._ticks + 1 if waiting else 0
        if self._ticks >= (RECEIVING_S if self._unsent_bytes else SENDING_S):
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(self.tick_s, self._tick)

    def _awaits_request(self) -> bool:
        if self.conn.their_state is h11.SEND_BODY:
            return self.cycle.response_complete or not (self.flow.read_paused or self.cycle.waiting_for_100_continue)
        return self.conn.their_state is h11.IDLE
