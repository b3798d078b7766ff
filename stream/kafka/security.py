"""The user's librdkafka security settings, in the terms of aiokafka, which is Faust's client."""

import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stepseal.core.errors import ConfigurationError
from stepseal.stream.kafka.tokens import Tokens

_UNSUPPORTED = ("ssl.keystore.location", "ssl.key.pem", "ssl.certificate.pem", "ssl.crl.location")


def aiokafka_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    mechanism = sasl_mechanism(settings)
    return {
        "security_protocol": str(settings.get("security.protocol", "PLAINTEXT")).upper(),
        "ssl_context": tls_context(settings),
        "sasl_mechanism": mechanism or "PLAIN",
        "sasl_plain_username": settings.get("sasl.username"),
        "sasl_plain_password": settings.get("sasl.password"),
        "sasl_oauth_token_provider": Tokens(settings, _trusting) if mechanism == "OAUTHBEARER" else None,
    }


def tls_context(settings: Mapping[str, Any]) -> ssl.SSLContext | None:
    if not str(settings.get("security.protocol", "")).upper().endswith("SSL"):
        return None
    for name in _UNSUPPORTED:
        if name in settings:
            raise ConfigurationError(
                f"the worker can't use {name}; give PEM files as ssl.certificate.location and ssl.key.location"
            )
    context = _trusting(settings.get("ssl.ca.location"), settings.get("ssl.ca.pem"))
    try:
        if certificate := settings.get("ssl.certificate.location"):
            context.load_cert_chain(certificate, settings.get("ssl.key.location"), settings.get("ssl.key.password"))
    except OSError as error:
        raise ConfigurationError(f"can't load the TLS certificates: {error}") from None
    verify = str(settings.get("enable.ssl.certificate.verification", True)).lower() != "false"
    context.check_hostname = verify and settings.get("ssl.endpoint.identification.algorithm") != "none"
    context.verify_mode = ssl.CERT_REQUIRED if verify else ssl.CERT_NONE
    return context


def sasl_mechanism(settings: Mapping[str, Any]) -> str | None:
    if not str(settings.get("security.protocol", "")).upper().startswith("SASL"):
        return None
    mechanism = str(settings.get("sasl.mechanism") or settings.get("sasl.mechanisms") or "GSSAPI").upper()
    if mechanism not in ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"):
        raise ConfigurationError(f"the worker supports PLAIN, SCRAM, OAUTHBEARER and TLS certificates; not {mechanism}")
    return mechanism


def _trusting(location: str | None, pem: str | None) -> ssl.SSLContext:
    """`location` is a file, a folder as `openssl rehash` leaves it, or "probe" for the system's authorities."""
    location = None if location == "probe" else location
    file, folder = (None, location) if location and Path(location).is_dir() else (location, None)
    try:
        return ssl.create_default_context(cafile=file, capath=folder, cadata=pem)
    except OSError as error:
        raise ConfigurationError(f"can't load the TLS certificates: {error}") from None
