"""Tokens, TLS files and models' names: what `serve` takes, and what it refuses before it starts."""

import datetime
import ipaddress
import os
import re
import socket
import ssl
from pathlib import Path

import grpc
import psutil
import pytest
import requests
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import (
    BestAvailableEncryption,
    Encoding,
    NoEncryption,
    PrivateFormat,
)
from google.protobuf.internal import encoder

import pixserve
from pixserve import cli
from pixserve.handlers.errors import SettingsError
from pixserve.serving.hosting import checked_hosting
from tests.servers import metric
from tests.support import eventually, photo, saved, write

KEYS = {
    "RSA": lambda: rsa.generate_private_key(65537, 2048),
    "P-256": lambda: ec.generate_private_key(ec.SECP256R1()),
    "P-521": lambda: ec.generate_private_key(ec.SECP521R1()),
    "Ed25519": ed25519.Ed25519PrivateKey.generate,
}
OLD, PKCS8 = PrivateFormat.TraditionalOpenSSL, PrivateFormat.PKCS8
EC_PARAMETERS = b"-----BEGIN EC PARAMETERS-----\nBggqhkjOPQMBBw==\n-----END EC PARAMETERS-----\n"


def chain_for(key):
    """PEM certificates: the server's, the one that signed it, and the root."""
    keys, now = (
        [key, KEYS["P-256"](), KEYS["P-256"]()],
        datetime.datetime.now(datetime.UTC),
    )
    names, day = [x509.Name.from_rfc4514_string(f"CN={n}") for n in "abc"], datetime.timedelta(1)
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    return [
        x509.CertificateBuilder(names[by], names[n], keys[n].public_key(), 1, now - day, now + day)
        .add_extension(x509.BasicConstraints(True, None) if n else loopback, critical=bool(n))
        .sign(keys[by], hashes.SHA256())
        .public_bytes(Encoding.PEM)
        for n, by in enumerate([1, 2, 2])
    ]


def pem(key, form=PKCS8, encryption=None):
    return key.private_bytes(Encoding.PEM, form, encryption or NoEncryption())


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        ("RSA", OLD),
        ("P-256", OLD),
        pytest.param("RSA", PKCS8, marks=pytest.mark.slow),
        pytest.param("P-521", OLD, marks=pytest.mark.slow),
        pytest.param("Ed25519", PKCS8, marks=pytest.mark.slow),
    ],
)
def test_tls_from_one_untidy_file(tmp_path, kind, form):
    own, middle, root = chain_for(key := KEYS[kind]())
    parts = [b"Bag Attributes\n", own, root, middle, EC_PARAMETERS, pem(key, form)]
    (tmp_path / "all.pem").write_bytes(b"".join(parts).replace(b"\n", b"\r\n"))
    (tmp_path / "root.pem").write_bytes(root)
    # Another's handler, which starts sooner and shows exactly what arrived.
    write(tmp_path / "m/echo.py", "handle = lambda data, _: data and [b''.join(data[0].values())]")
    manifest = '{"runtime": "python", "model": {"modelName": "m", "handler": "echo.py"}}'
    write(tmp_path / "m/MAR-INF/MANIFEST.json", manifest)
    with pixserve.serve({"echo": tmp_path / "m"}, port=0, tls_cert=tmp_path / "all.pem") as server:
        options = {"url": server.prediction_url("echo"), "verify": str(tmp_path / "root.pem")}
        with pytest.MonkeyPatch.context() as patch:  # these certificates have no key identifiers
            patch.setattr("urllib3.util.ssl_.VERIFY_X509_STRICT", 0, raising=False)
            for body in (b"\xffshort", os.urandom(3 * 10**6)):
                assert requests.post(data=body, **options).content == body
                assert requests.post(files={"f": body}, **options).content == body
        for version in (ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3):
            client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            client.load_verify_locations(options["verify"])
            client.minimum_version = client.maximum_version = version
            plain = socket.create_connection(("127.0.0.1", server.port))
            with client.wrap_socket(plain, server_hostname="127.0.0.1") as secure:
                assert secure.version() == version.name.replace("_", ".")


def test_with_a_token_torchserves_own_ports_can_be_read_but_not_used_without_it():
    token, picture = "a-token", saved(photo())
    with pixserve.serve(port=0, token=token, runtime="torch", precision="fp32") as server:
        url, bearer = f"{server.management_url}/models/upscale-x2", f"Bearer {token}"
        described = requests.get(url, params={"customized": "true"}).json()[0]
        assert "SRVGGNetCompact" in str(described["customizedMetadata"])
        java = psutil.Process(server.pid).net_connections()
        ports = {c.laddr.port for c in java if c.status == "LISTEN"}
        config = Path(psutil.Process(server.pid).cwd(), "config.properties").read_text()
        inner = re.search(r"(?m)^management_address=(.*)", config)[1]
        for base in (url, f"{inner}/models/upscale-x2"):
            for headers in ({}, {"Authorization": "Bearer wrong"}):
                assert not requests.put(base, params={"min_worker": 0}, headers=headers).ok
                assert not requests.delete(base, headers=headers).ok
        assert requests.put(url, params={"min_worker": 0}).json()["type"] == "Unauthorized"

        def field(number, content):
            return bytes([number << 3 | 2]) + encoder._VarintBytes(len(content)) + content

        def call(port, method, message, **metadata):
            with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
                send = channel.unary_unary(f"/org.pytorch.serve.grpc.{method}")
                return send(message, metadata=list(metadata.items()), timeout=60)

        predict = "inference.InferenceAPIsService/Predictions"
        name = field(1, b"upscale-x2")
        asked = name + field(3, field(1, b"data") + field(2, picture))
        (managing,) = ports - {server.grpc_port, int(inner.rpartition(":")[2])}
        for refused in [
            (server.grpc_port, predict, asked),
            (managing, "management.ManagementAPIsService/ScaleWorker", name),
        ]:
            with pytest.raises(grpc.RpcError) as raised:
                call(*refused)
            assert raised.value.code() == grpc.StatusCode.PERMISSION_DENIED
        assert b"\x89PNG" in call(server.grpc_port, predict, asked, authorization=bearer)
        assert metric(server, "PixserveImages") == 1 and len(server.worker_pids()) == 1

        options = {"params": {"min_worker": 0}, "headers": {"Authorization": bearer}}
        assert requests.put(url, **options).ok
        eventually(lambda: not server.worker_pids())


def test_wrong_tls_files_get_cause_and_fix(tmp_path):
    own, middle, _ = chain_for(key := KEYS["P-256"]())
    locked = BestAvailableEncryption(b"passphrase")
    for cert, private, said in [
        (own, pem(KEYS["P-256"]()), "does not belong"),
        (own, pem(KEYS["RSA"]()), "does not belong"),
        (middle + own, pem(key), "own certificate first"),
        (pem(key), own, "wrong way round"),
        (own, b"", "no PEM private key"),
        (own, pem(key, PrivateFormat.OpenSSH), "no PEM private key"),
        (ssl.PEM_cert_to_DER_cert(own.decode()), pem(key), "no PEM certificate"),
        (own, pem(key, PKCS8, locked), "passphrase"),
        (own, pem(key, OLD, locked), "passphrase"),
        (own[:200], pem(key), "cut off"),
        (own, pem(key)[:100], "cut off"),
    ]:
        (tmp_path / "cert").write_bytes(cert)
        (tmp_path / "key").write_bytes(private)
        with pytest.raises(SettingsError, match=said):
            pixserve.serve(port=0, tls_cert=tmp_path / "cert", tls_key=tmp_path / "key")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--host 0.0.0.0", "PIXSERVE_TOKEN"),
        ("--host 0.0.0.0 --token=", "cannot be sent"),
        ("--token-file /dev/null", "holds no token"),
        ("--token é", "cannot be sent"),
        ("--token-file absent", "Cannot read absent"),
        ("--tls-key key.pem", "--tls-cert"),
        ("--tls-cert absent.pem", "Cannot read"),
        ("--drain-seconds -1", "0 or more"),
        ("--log-file absent/log", "--log-file"),
        ("--address auto", "--engine ray"),
        ("a=upscale-x2 a=upscale-x2", "same name"),
        ("a=upscale-x2 --name b", "NAME=PATH"),
        ("_=upscale-x2", "cannot be part of a URL"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(monkeypatch, capsys, words, said):
    monkeypatch.setenv("PIXSERVE_TOKEN", "")
    monkeypatch.setattr("pixserve.serving.server.Child", None)
    assert cli.main(["serve", *words.split()]) == 1
    assert said in capsys.readouterr().err


def test_where_the_token_comes_from(monkeypatch):
    def hosting(token=None, no_auth=False):
        return checked_hosting("0.0.0.0", 0, no_auth, token, None, None, 0)

    monkeypatch.setenv("PIXSERVE_TOKEN", "inherited")
    assert hosting().token == "inherited" and "inherited" not in repr(hosting())
    assert hosting("given\r\n").token == "given"
    assert hosting(no_auth=True).token is None
