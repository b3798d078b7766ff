"""Delivery to a webhook, signed in the form of the Standard Webhooks specification."""

import base64
import hmac
import logging
import threading
import time

import httpx
import tenacity

from stepseal.core.errors import InvalidInput

logger = logging.getLogger(__name__)

_MIN_SECRET_BYTES = 16
_MIN_DECODED_BYTES = 10  # A shorter key could be found from its signature, and most of the secret with it.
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
        self._keys, self._first_only = _keys(secret), False
        if len(self._keys[0]) < _MIN_SECRET_BYTES:
            raise InvalidInput(
                f"the webhook needs a secret of at least {_MIN_SECRET_BYTES} bytes: set STEPSEAL_WEBHOOK_SECRET"
            )
        self.host = self._url.host  # The rest of the address often holds a token, so it is never shown.

    def deliver(self, message_id: str, body: bytes, stop: threading.Event) -> bool:
        """Whether the receiver took the message, within a few attempts."""
        attempts = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda refusal: refusal is not None),
            stop=tenacity.stop_after_attempt(_ATTEMPTS) | tenacity.stop_when_event_set(stop),
            wait=_pause_s,
            sleep=stop.wait,  # type: ignore[arg-type]
            retry_error_callback=lambda _: httpx.Headers(),
        )
        with httpx.Client(timeout=_TIMEOUT_S) as client:
            return attempts(lambda: httpx.Headers() if stop.is_set() else self._post(client, message_id, body)) is None

    def _post(self, client: httpx.Client, message_id: str, body: bytes) -> httpx.Headers | None:
        """None if the message was taken; otherwise the headers of the refusal."""
        try:  # Streamed, so that the answer's body is never read.
            with client.stream("POST", self._url, content=body, headers=self._headers(message_id, body)) as answer:
                if answer.is_success:
                    return None
            # A receiver that compares the whole header takes only one signature, so the next try has the other form.
            self._first_only = not self._first_only
            problem, headers = f"status {answer.status_code}", answer.headers
        except httpx.HTTPError as error:
            problem, headers = type(error).__name__, httpx.Headers()
        logger.warning("%s did not take the alerts (%s); they are kept", self.host, problem)
        return headers

    def _headers(self, message_id: str, body: bytes) -> dict[str, str]:
        now = str(int(time.time()))
        keys = self._keys[:1] if self._first_only else self._keys
        signatures = (hmac.digest(key, f"{message_id}.{now}.".encode() + body, "sha256") for key in keys)
        return {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": now,
            "webhook-signature": " ".join(f"v1,{base64.b64encode(each).decode()}" for each in signatures),
        }


def _keys(secret: str) -> list[bytes]:
    """Receivers read a secret without the prefix in two ways: as its bytes, and as base64. Each gets a signature."""
    encoded = secret.removeprefix("whsec_")
    if encoded != secret:
        try:
            return [base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)]
        except ValueError:
            raise InvalidInput("a secret that starts with whsec_ must go on in base64") from None
    try:  # As the Standard Webhooks library does, which skips other characters.
        decoded = base64.b64decode(secret + "==")
    except ValueError:
        decoded = b""
    return [secret.encode(), decoded] if len(decoded) >= _MIN_DECODED_BYTES else [secret.encode()]


def _pause_s(state: tenacity.RetryCallState) -> float:
    asked = state.outcome.result().get("retry-after", "") if state.outcome else ""
    return min(float(asked), _MAX_PAUSE_S) if asked.isdecimal() else _FIRST_PAUSE_S * 2.0 ** (state.attempt_number - 1)
