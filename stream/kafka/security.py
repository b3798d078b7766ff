"""The user's librdkafka security settings, in the terms of Faust's client."""

import ssl
from collections.abc import Mapping
from typing import Any

from stepseal.core.errors import ConfigurationError

_UNSUPPORTED = ("ssl.keystore.location", "ssl.key.pem", "ssl.certificate.pem", "ssl.crl.location")


def tls_context(settings: Mapping[str, Any]) -> ssl.SSLContext | None:
    if not str(settings.get("security.protocol", "")).upper().endswith("SSL"):
        return None
    for name in _UNSUPPORTED:
        if name in settings:
            raise ConfigurationError(
                f"the worker can't use {name}; give PEM files as ssl.certificate.location and ssl.key.location"
            )
    authority = settings.get("ssl.ca.location")
    try:
        context = ssl.create_default_context(
            cafile=None if authority == "probe" else authority, cadata=settings.get("ssl.ca.pem")
        )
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
    if mechanism not in ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"):
        raise ConfigurationError(f"the worker supports SASL PLAIN and SCRAM, and TLS certificates; not {mechanism}")
    return mechanism
