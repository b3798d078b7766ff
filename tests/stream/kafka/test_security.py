"""One broker of our own, because the shared one has no TLS and must not be restarted."""

import ipaddress
import json
from datetime import UTC, datetime, timedelta

import pytest
from confluent_kafka.admin import AdminClient, ScramCredentialInfo, ScramMechanism, UserScramCredentialUpsertion
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from stepseal import ConfigurationError, LogUnavailable
from stepseal.stream.kafka.security import sasl_mechanism, tls_context
from tests.brokers import HOST, LocalBroker, free_port, require_local_broker
from tests.sites import Site, step
from tests.stream.kafka.test_worker import get, is_healthy
from tests.waiting import until


def write_certificate(path):
    """Self-signed, with its key in the same file."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, path.stem)])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(HOST))]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(private + certificate.public_bytes(pem))
    return path


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    require_local_broker()
    folder, port = tmp_path_factory.mktemp("secured"), free_port()
    server, client = write_certificate(folder / "server.pem"), write_certificate(folder / "client.pem")
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": server,
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": client,
        "listener.name.sasl_ssl.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "SCRAM-SHA-512",
        "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": (
            "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        ),
    }
    with LocalBroker(folder, listeners={"SASL_SSL": port}, properties=properties) as broker:
        admin = AdminClient({"bootstrap.servers": broker.address})
        user = UserScramCredentialUpsertion("agents", ScramCredentialInfo(ScramMechanism.SCRAM_SHA_512, 4096), b"right")
        admin.alter_user_scram_credentials([user])["agents"].result()
        del admin
        broker.secure_address = f"{HOST}:{port}"
        broker.client = {
            "security.protocol": "SASL_SSL",
            "sasl.mechanism": "SCRAM-SHA-512",
            "sasl.username": "agents",
            "sasl.password": "right",
            "ssl.ca.location": str(server),
            "ssl.certificate.location": str(client),
            "ssl.key.location": str(client),
        }
        yield broker


@pytest.mark.kafka
@pytest.mark.timeout(600)
def test_every_client_gets_in_with_scram_and_tls_and_again_after_a_broker_restart(secured, tmp_path):
    file, port = tmp_path / "client.properties", free_port()
    file.write_text("".join(f"{name}={value}\n" for name, value in secured.client.items()))
    # Also the first `init` that this broker has seen, when it has no group coordinator yet.
    with Site.on_kafka(secured.secure_address, tmp_path, 1, kafka_config=file, timeout_s=60) as site:
        worker, ledger = site.start("worker", "--metrics-port", port), site.open()
        assert ledger.log_step(**step(content="before")).wait() == "sealed"
        assert ledger.status()["worker_running"]

        secured.kill()
        queued = ledger.log_step(**step(content="during"))
        with pytest.raises(LogUnavailable):
            ledger.flush(0.2)
        assert get(port, "/metrics").status_code == 200
        secured.start()

        assert queued.wait() == "sealed"
        assert [each.content for each in ledger.replay_session("s").steps] == ["before", "during"]
        until(lambda: is_healthy(port))
        assert "is stuck" not in worker.output.read_text()
        assert worker.poll() is None


@pytest.mark.kafka
@pytest.mark.parametrize(
    ("setting", "cause"), [("sasl.password", "invalid credentials"), ("ssl.ca.location", "certificate verify failed")]
)
def test_a_wrong_password_or_authority_is_named_as_the_cause(secured, cli, monkeypatch, setting, cause):
    wrong = secured.client["ssl.key.location"] if setting == "ssl.ca.location" else "mistaken"
    monkeypatch.setenv("STEPSEAL_KAFKA", json.dumps(secured.client | {setting: wrong}))
    monkeypatch.setenv("STEPSEAL_TIMEOUT_S", "3")
    result = cli("status", at=f"kafka://{secured.secure_address}/x")
    assert result.code == 3
    assert cause in result.err
    assert "mistaken" not in result.err


def test_settings_that_faust_cannot_follow_are_refused():
    with pytest.raises(ConfigurationError, match="not GSSAPI"):
        sasl_mechanism({"security.protocol": "sasl_ssl", "sasl.mechanism": "GSSAPI"})
    with pytest.raises(ConfigurationError, match="give PEM files"):
        tls_context({"security.protocol": "ssl", "ssl.keystore.location": "client.p12"})
