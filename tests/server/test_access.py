"""Other machines need a token and TLS."""

import datetime
import ipaddress
import socket

import pytest
import requests
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from medcss import Site
from medcss.errors import ConfigError
from medcss.server.settings import ServerSettings
from tests.server.conftest import refusal, submit

TOKEN = "0123456789abcdef0123456789abcdef"


@pytest.fixture
def tls(tmp_path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=medcss"), datetime.timedelta(days=1)
    names = [x509.DNSName("medcss.hospital.example"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(x509.SubjectAlternativeName(names), False).sign(key, hashes.SHA256())
    pem, files = serialization.Encoding.PEM, {"certificate": tmp_path / "cert.pem", "key": tmp_path / "key.pem"}
    files["certificate"].write_bytes(certificate.public_bytes(pem))
    files["key"].write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    return files


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_any_address_but_loopback_needs_both(host, tls):
    for half in ({}, {"token": TOKEN}, tls):
        with pytest.raises(ConfigError, match="needs a token and TLS"):
            ServerSettings(host, **half)
    assert TOKEN not in repr(ServerSettings(host, token=TOKEN, **tls))


def test_wrong_options_are_refused_before_it_listens(medcss, tls, tmp_path):
    def error(*options, port=0):
        return medcss("serve", site, "--port", port, *options, code=1).err

    site = Site.create(tmp_path / "site").store.path
    (tmp_path / "token").write_text("\n")
    assert "at least 20" in error("--token-file", tmp_path / "token")
    assert "go together" in error("--key", tls["key"])
    assert "two PEM files" in error("--certificate", tls["key"], "--key", tls["key"])
    assert "--hours" in error("--hours", "nan")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another --port" in error(port=taken.getsockname()[1])


def test_the_client_logs_in_with_the_token_over_tls(serve, tls, tmp_path):
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    options = ["--token-file", tmp_path / "token", "--certificate", tls["certificate"], "--key", tls["key"]]
    server = serve(Site.create(tmp_path / "site").store.path, *options)
    client = server.client()
    assert server.url.startswith("https://") and client.auth_enabled() and not client.auth_valid_token()
    assert "401" in refusal(client.info) and "401" in refusal(submit, client, tmp_path, 0, ["liver"])
    assert "401" in refusal(client.auth_token, "anyone", TOKEN[:-1] + "é")

    client.update_auth(client.auth_token("anyone", TOKEN))
    assert client.auth_valid_token() and submit(client, tmp_path, 0, ["liver"])["drawn"] == ["liver"]

    with requests.Session() as session:
        session.trust_env, session.verify = False, str(tls["certificate"])
        for host, status in (("MEDCSS.hospital.example:8000", 200), ("other.hospital.example", 421)):
            headers = {"Host": host, "Authorization": f"Bearer {TOKEN}"}
            assert session.get(f"{server.url}/info/", headers=headers).status_code == status
    assert TOKEN not in server.log
