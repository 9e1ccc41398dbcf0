"""TLS on both ports, with a token or a client certificate."""

import os
from pathlib import Path

import pulsar
import pytest
from support import PATIENCE_SECONDS, numbers_of, publish, receive

FILES = Path(os.environ["SECURE_FILES"])
URLS = [os.environ["PULSAR_TLS_URL"], os.environ["PULSAR_HTTPS_URL"]]


def token() -> pulsar.Authentication:
    return pulsar.AuthenticationToken((FILES / "admin.jwt").read_text().strip())


def certificate(name: str) -> pulsar.Authentication:
    return pulsar.AuthenticationTLS(str(FILES / f"{name}.pem"), str(FILES / f"{name}.key"))


def connect(url: str, login: pulsar.Authentication, seconds: int) -> pulsar.Client:
    return pulsar.Client(
        url,
        authentication=login,
        tls_trust_certs_file_path=str(FILES / "ca.pem"),
        tls_validate_hostname=True,
        operation_timeout_seconds=seconds,
        logger=pulsar.ConsoleLogger(pulsar.LoggerLevel.Warn),
    )


@pytest.mark.parametrize("url", URLS, ids=["binary", "https"])
@pytest.mark.parametrize("login", [token(), certificate("admin")], ids=["token", "certificate"])
def test_small_and_large_messages_cross(url: str, login: pulsar.Authentication, topic: str) -> None:
    client = connect(url, login, PATIENCE_SECONDS)
    consumer, producer = client.subscribe(topic, "s"), client.create_producer(topic)
    publish(producer, range(100))
    assert numbers_of(receive(consumer, 100)) == list(range(100))
    large = os.urandom(3 << 20)
    producer.send(large)
    assert receive(consumer, 1)[0].data() == large
    client.close()


@pytest.mark.parametrize("url", URLS, ids=["binary", "https"])
def test_a_certificate_from_another_ca_gets_nowhere(url: str, topic: str) -> None:
    client = connect(url, certificate("forged"), 1)
    with pytest.raises(pulsar.PulsarException):
        client.create_producer(topic)
    client.close()
