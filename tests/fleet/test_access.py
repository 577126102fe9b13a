"""Addresses, credentials and TLS, against a real server."""

import base64
import json
import shutil
import subprocess
from functools import partial

import nacl.signing
import nkeys
import pytest

from dnsguard.config import Fleet
from dnsguard.errors import InputError
from dnsguard.fleet.connection import probe
from dnsguard.fleet.forwarder import Forwarder
from tests.helpers.lab import wait_for
from tests.helpers.support import ROOT, refusal, run

SAMPLE = ROOT / "pcaps" / "ordinary.pcap"


def forward(command, url, *options):
    return command("forward", SAMPLE, "--to", url, "--sensor", "north", *options)


def written(path, text):
    path.write_text(text)
    return path


def key_pair(prefix):
    return nkeys.from_seed(nkeys.encode_seed(bytes(nacl.signing.SigningKey.generate()), prefix))


def signed(issuer, subject, **facts):
    def encoded(content):
        return base64.urlsafe_b64encode(content).rstrip(b"=")

    claims = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode()}
    parts = {"typ": "JWT", "alg": "ed25519-nkey"}, claims | {"nats": facts | {"version": 2}}
    body = b".".join(encoded(json.dumps(part).encode()) for part in parts)
    return (body + b"." + encoded(issuer.sign(body))).decode()


def test_a_password_comes_from_a_file_or_the_address_and_is_never_shown(server, tmp_path):
    server.start('authorization {user: north, password: "s3cr:t@"}')
    good = written(tmp_path / "good", "north:s3cr:t@\r\n")
    bad = written(tmp_path / "bad", "north:s3cr-typo")
    told = [
        forward(run, server.url, "--credentials", good).stderr,
        forward(run, server.url.replace("//", "//north:s3cr:t%40@")).stderr,
        forward(refusal, "nats://north:s3cr@host:port"),
        forward(refusal, server.url, "--credentials", bad),
        refusal("run", "--from", server.url, "--credentials", bad, "--state", tmp_path / "state"),
    ]
    assert "s3cr" not in "".join(told)
    assert all(server.url in line and str(bad) in line for line in told[3:])
    assert "Give --credentials" in forward(refusal, server.url)


def test_a_token(server, tmp_path):
    server.start("authorization {token: t0ken}")
    forward(run, server.url, "--credentials", written(tmp_path / "token", "t0ken\n"))
    probe(Fleet(server.url, str(tmp_path / "token")))
    with pytest.raises(InputError, match="Authorization"):
        probe(Fleet(server.url))


def test_a_seed_whose_user_may_speak_only_for_its_own_sensor(server, tmp_path):
    user = key_pair(nkeys.PREFIX_BYTE_USER)
    allowed = '["dnsguard.queries.north", "$JS.API.STREAM.*.DNSGUARD"]'
    permissions = f'{{publish: {allowed}, subscribe: ["_INBOX_north.>"]}}'
    entry = f"{{nkey: {user.public_key.decode()}, permissions: {permissions}}}"
    server.start(f"authorization {{users: [{entry}]}}")
    options = "--credentials", written(tmp_path / "seed", user.seed.decode())
    forward(run, server.url, *options)
    assert "south" in forward(refusal, server.url, *options, "--sensor", "south")


def test_a_creds_file(server, tmp_path):
    operator, user = key_pair(nkeys.PREFIX_BYTE_OPERATOR), key_pair(nkeys.PREFIX_BYTE_USER)
    system, account = (key_pair(nkeys.PREFIX_BYTE_ACCOUNT) for _ in range(2))
    free = dict.fromkeys(("subs", "data", "payload"), -1)
    limits = free | dict.fromkeys(("conn", "disk_storage", "streams", "consumer"), -1)
    accounts = {
        system.public_key.decode(): signed(operator, system, type="account"),
        account.public_key.decode(): signed(operator, account, type="account", limits=limits),
    }
    server.start(
        f'operator: "{signed(operator, operator, type="operator")}"\nresolver: MEMORY\n'
        f"system_account: {system.public_key.decode()}\nresolver_preload: {json.dumps(accounts)}"
    )
    blocks = {"NATS USER JWT": signed(account, user, type="user", **free)}
    blocks["USER NKEY SEED"] = user.seed.decode()
    text = "".join(f"-----BEGIN {k}-----\n{v}\n------END {k}------\n\n" for k, v in blocks.items())
    forward(run, server.url, "--credentials", written(tmp_path / "north.creds", text))


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls_with_certificates_on_both_sides(server, tmp_path):
    for name in ("own", "other"):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
        command += f" -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        command += f" -keyout {name}.key -out {name}.pem"
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    own, key, other = (tmp_path / name for name in ("own.pem", "own.key", "other.pem"))
    server.start(f'tls {{cert_file: "{own}", key_file: "{key}", ca_file: "{own}", verify: true}}')
    forward(run, server.url, "--tls-ca", own, "--tls-cert", own, "--tls-key", key)
    # The server may hang up before its reason arrives, which makes for a warning and another try.
    assert "--tls-cert" in forward(partial(run, status=2), server.url, "--tls-ca", own).stderr
    assert "certificate verify failed" in forward(refusal, server.url, "--tls-ca", other)
    assert str(key) in forward(refusal, server.url, "--tls-ca", key)


def test_a_server_without_tls_or_jetstream_is_refused(server):
    server.start(has_jetstream=False)
    assert "has TLS" in forward(refusal, server.url.replace("nats:", "tls:"))
    assert "no JetStream" in forward(refusal, server.url)


def test_an_address_where_nothing_listens_is_named(server, caplog):
    with Forwarder(Fleet(server.url), "north") as forwarder:
        wait_for(lambda: server.url in caplog.text)
        with pytest.raises(InputError, match=f"{server.url}.*Check the address"):
            forwarder.connection.check(patience=0)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["forward", SAMPLE], "--to"),
        (["forward", SAMPLE, "--to", "localhost:4222", "--sensor", "a"], "nats://HOST:PORT"),
        (["forward", SAMPLE, "--to", "nats://127.0.0.1:1", "--sensor", "a.>"], "sensor must"),
        (["run", "--from", "nats://127.0.0.1:1", "--interface", "lo"], "only source"),
    ],
)
def test_bad_usage_gets_one_line(arguments, cause):
    assert cause in refusal(*arguments)
