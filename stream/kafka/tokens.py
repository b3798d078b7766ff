"""OAUTHBEARER tokens for aiokafka, from the settings with which librdkafka gets its own."""

import asyncio
import base64
import ssl
import time
from collections.abc import Callable, Mapping
from typing import Any

import httpx
from aiokafka.abc import AbstractTokenProvider

from stepseal.core.errors import ConfigurationError
from stepseal.core.values import dumps

_PREFIX = "sasl.oauthbearer."
_REQUEST_TIMEOUT_S = 10
_RENEW_AT = 0.8  # Of a token's life.
_UNSTATED_LIFE_S = 60


class Tokens(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, settings: Mapping[str, Any], trust: Callable[[Any, Any], ssl.SSLContext]) -> None:
        self._own = {
            name.removeprefix(_PREFIX).removeprefix("client.credentials."): str(value)
            for name, value in settings.items()
            if name.startswith(_PREFIX)
        }
        self._extensions = _pairs(self._own.get("extensions", ""), ",")
        self._token, self._renew_at = "", 0.0
        if callback := settings.get("oauth_cb"):
            self._get = lambda: self._from_callback(callback)
        elif str(settings.get("enable.sasl.oauthbearer.unsecure.jwt")).lower() == "true":
            self._get = self._unsigned
        elif {"token.endpoint.url", "client.id", "client.secret"} <= self._own.keys():
            tls = trust(settings.get("https.ca.location"), settings.get("https.ca.pem"))
            self._get = lambda: self._from_endpoint(tls)
        else:
            raise ConfigurationError(
                f"for OAUTHBEARER, the worker needs {_PREFIX}method=oidc, with {_PREFIX}token.endpoint.url, "
                f"{_PREFIX}client.id and {_PREFIX}client.secret"
            )

    async def token(self) -> str:
        if time.monotonic() >= self._renew_at:
            self._token, life_s = await asyncio.to_thread(self._get)
            self._renew_at = time.monotonic() + life_s * _RENEW_AT
        return self._token

    def extensions(self) -> dict[str, str]:
        return self._extensions

    def _from_endpoint(self, tls: ssl.SSLContext) -> tuple[str, float]:
        own = self._own
        form = {"grant_type": "client_credentials"} | ({"scope": own["scope"]} if "scope" in own else {})
        client = own["client.id"], own["client.secret"]
        try:
            reply = httpx.post(
                own["token.endpoint.url"], data=form, auth=client, verify=tls, timeout=_REQUEST_TIMEOUT_S
            )
            granted = reply.raise_for_status().json()
            return granted["access_token"], float(granted.get("expires_in", _UNSTATED_LIFE_S))
        except (httpx.HTTPError, ValueError, KeyError, TypeError) as error:
            raise ConnectionError(f"got no OAuth token: {error!r}") from None  # So that aiokafka tries again.

    def _from_callback(self, callback: Callable[[str | None], Any]) -> tuple[str, float]:
        token, expires_at, *more = callback(self._own.get("config"))
        self._extensions = more[1] if more[1:] else {}
        return token, expires_at - time.time()

    def _unsigned(self) -> tuple[str, float]:
        """What a broker that is set up for development takes."""
        config, now = _pairs(self._own.get("config", ""), None), int(time.time())
        life_s = int(config.get("lifeSeconds", 3600))
        claims = {config.get("principalClaimName", "sub"): config.get("principal"), "iat": now, "exp": now + life_s}
        if "scope" in config:
            claims[config.get("scopeClaimName", "scope")] = config["scope"].split(",")  # type: ignore[assignment]
        parts = (base64.urlsafe_b64encode(dumps(part)).rstrip(b"=").decode() for part in ({"alg": "none"}, claims))
        return "{}.{}.".format(*parts), life_s


def _pairs(text: str, separator: str | None) -> dict[str, str]:
    return {name.strip(): value for name, _, value in (each.partition("=") for each in text.split(separator) if each)}
