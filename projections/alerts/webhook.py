"""Delivery to a webhook, signed in the form of the Standard Webhooks specification."""

import base64
import hmac
import logging
import threading
import time

import httpx

from stepseal.core.errors import InvalidInput

logger = logging.getLogger(__name__)

_MIN_SECRET_BYTES = 16
_TIMEOUT_S = 15
_FIRST_PAUSE_S = 0.5
_ATTEMPTS = 5
_MAX_PAUSE_S = 300


class Webhook:
    def __init__(self, url: str, secret: str) -> None:
        try:
            self._url = httpx.URL(url)
        except (httpx.InvalidURL, TypeError):
            self._url = httpx.URL()
        if self._url.scheme not in ("http", "https") or not self._url.host:
            raise InvalidInput("a webhook's address starts with https:// or http://, and names a host")
        try:
            encoded = secret.removeprefix("whsec_")
            self._key = secret.encode() if encoded == secret else base64.b64decode(encoded, validate=True)
        except ValueError:
            raise InvalidInput("a secret that starts with whsec_ must go on in base64") from None
        if len(self._key) < _MIN_SECRET_BYTES:
            raise InvalidInput(
                f"the webhook needs a secret of at least {_MIN_SECRET_BYTES} bytes: set STEPSEAL_WEBHOOK_SECRET"
            )
        self.host = self._url.host  # The rest of the address often holds a token, so it is never shown.

    def deliver(self, message_id: str, body: bytes, stop: threading.Event) -> bool:
        """Whether the receiver took the message, within a few attempts."""
        with httpx.Client(timeout=_TIMEOUT_S) as client:
            for attempt in range(_ATTEMPTS):
                pause_s = _FIRST_PAUSE_S * 2**attempt
                try:
                    # Streamed, so that the answer's body is never read.
                    with client.stream(
                        "POST", self._url, content=body, headers=self._headers(message_id, body)
                    ) as answer:
                        if answer.is_success:
                            return True
                    problem = f"status {answer.status_code}"
                    if (asked := answer.headers.get("retry-after", "")).isdecimal():
                        pause_s = min(float(asked), _MAX_PAUSE_S)
                except httpx.HTTPError as error:
                    problem = type(error).__name__
                logger.warning("%s did not take the alerts (%s); they are kept", self.host, problem)
                if attempt + 1 == _ATTEMPTS or stop.wait(pause_s):
                    break
        return False

    def _headers(self, message_id: str, body: bytes) -> dict[str, str]:
        now = str(int(time.time()))
        signature = hmac.digest(self._key, f"{message_id}.{now}.".encode() + body, "sha256")
        return {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": now,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
