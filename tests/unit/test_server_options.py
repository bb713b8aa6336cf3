"""The server file, the variables and the file of tokens, without a server."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pixserve import cli
from pixserve.cli.server_options import OTHER_FLAGS, gather
from pixserve.handlers.errors import RateLimited, SettingsError
from pixserve.serving.gateway.access import Access
from pixserve.serving.gateway.tracing import _exporters
from pixserve.serving.hosting import checked_origin
from pixserve.serving.server_file import SERVER_FLAGS, read_server_file
from pixserve.serving.tokens import Rate, Token, parse_tokens, read_tokens
from tests.support import write


def test_every_flag_has_a_variable():
    flags = vars(cli._parser().parse_args(["serve"])).keys() - {"action", "settings"}
    assert flags == SERVER_FLAGS.keys() | OTHER_FLAGS.keys()


def test_a_flag_outranks_a_variable_and_both_the_file(tmp_path, monkeypatch):
    text = """
        port: 1
        drain-seconds: 1
        jobs_max_mb: 1
        no_auth: yes
        jobs_dir: kept
        models:
          up: {model: upscale-x2, max_side: 9, workers: 3, threads: 2}
    """
    variables = {"PORT": "2", "DRAIN_SECONDS": "2", "TOKEN": "secret", "WORKERS": "1", "HOST": ""}
    variables |= {"METRICS_PORT": "tcp://10.0.0.1:8082", "MODELS": "a=x.pt 'b=y z.pt'"}
    for name, value in variables.items():
        monkeypatch.setenv(f"PIXSERVE_{name}", value)
    flags = {"server_file": write(tmp_path / "s.yaml", text), "port": 0, "no_auth": False}
    assert gather(flags | {"settings": {"max_side": "5"}}, {"host": "0.0.0.0", "port": 4}) == {
        **{"port": 0, "drain_seconds": 2, "jobs_max_mb": 1, "host": "0.0.0.0", "token": "secret"},
        **{"jobs_dir": str(tmp_path / "kept"), "workers": "1", "settings": {"max_side": "5"}},
        "models": [{"name": "up", "model": "upscale-x2", "threads": 2}, "a=x.pt", "b=y z.pt"],
    }


@pytest.mark.parametrize(("name", "value"), [("PORT", "http"), ("HOST", "::"), ("NO_AUTH", "2")])
def test_a_wrong_variable_is_named(monkeypatch, name, value):
    monkeypatch.setenv(f"PIXSERVE_{name}", value)
    with pytest.raises(SettingsError, match=f"PIXSERVE_{name}.*must be"):
        gather({}, {})


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ("prot: 80", "line 2: .*Did you mean port"),
        ("port: 99999", "line 2: port is 99999"),
        ("max_side: 9", "line 2: .*belongs to a model"),
        ("version: 2", "line 2: .*Upgrade"),
        ("token: 12345", "line 2: .*quotes"),
        ("token: a|no_auth: true", "line 3: .*exclude"),
        ("log-file: a|log_file: b", "line 3: .*twice"),
        ("tls_cert: absent.pem", "line 2: .*no file"),
        ("cors_origin: [example.com]", "line 2: .*must be like"),
        ("models: [upscale-x2]", "line 2: .*NAME: MODEL"),
        ("models:|  a: upscale-x2|  b: absent.pt", "line 4: .*no file"),
        ("models:|  a b: upscale-x2", "line 3: .*URL"),
        ("models:|  no: upscale-x2", "line 3: .*quotes"),
        ("models:|  a:|    max_side: 9", "line 3: a has no `model`"),
        ("models:|  a:|    model: upscale-x2|    max_sied: 9", "line 5: .*Did you mean max_side"),
        ("models:|  a:|    model: upscale-x2|    max_side: wide", "line 5: .*whole number"),
        ("models:|  a:|    model: upscale-x2|    port: 9", "line 5: .*belongs to the server"),
        ("models:|  a: upscale-x2| b: c", "line 4 is not valid YAML"),
    ],
)
def test_a_mistake_names_the_file_and_the_line(tmp_path, lines, said):
    with pytest.raises(SettingsError, match=f"^server.yaml {said}"):
        read_server_file(write(tmp_path / "server.yaml", "# ours\n" + lines.replace("|", "\n")))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_tokens_stay_text_however_the_file_was_saved(tmp_path, encoding):
    text = "web: 0123\r\nno: 1e5  # a partner\r\nc:\r\n\tToken: 1.50\r\n\tRate: 1,000 per day\r\n"
    (file := tmp_path / "tokens").write_bytes(text.encode(encoding))
    assert read_tokens(file) == (
        *(Token("web", "0123"), Token("no", "1e5")),
        Token("c", "1.50", Rate(1000, "day")),
    )
    file.write_bytes(" a#{lone}*token\r\n".encode(encoding))
    assert read_tokens(file) == (Token("default", "a#{lone}*token"),)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a: hush\nb: hush", "line 2: .*same token as a"),
        ("a: hush hush", "line 1: .*header"),
        ("a:\nb: hush", "line 1: .*header"),
        ("a: *hush", "line 1 is not valid"),
        ("a: {hush: 1}", "unknown key"),
        ("a: {rate: 1/s}", "no `token`"),
        ("a: {token: hush, rate: 60}", "like 60/minute"),
        ("a: {token: hush, rate: 0/day}", "like 60/minute"),
        ("a b: hush", "line 1: A token's name"),
        ("hush\nhush", "neither"),
    ],
)
def test_a_mistake_among_tokens_is_named_and_none_is_quoted(tmp_path, text, said):
    with pytest.raises(SettingsError, match=said) as raised:
        read_tokens(write(tmp_path / "tokens", text))
    assert "hush" not in str(raised.value)


def test_what_an_edit_leaves_behind_is_never_a_token(tmp_path):
    assert parse_tokens(tmp_path / "tokens", b"#gone", were_named=True) == ()
    with pytest.raises(SettingsError, match="neither"):
        parse_tokens(tmp_path / "tokens", b"web", were_named=True)


@given(st.integers(1, 9), st.lists(st.floats(0, 30), max_size=60))
def test_a_rate_is_kept_and_retry_after_is_enough(most, pauses):
    token, clock, admitted = Token("a", "b", Rate(most, "minute")), [0.0], []
    access = Access([token])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pixserve.serving.gateway.access.monotonic", lambda: clock[0])
        for pause in pauses:
            clock[0] += pause
            try:
                access.charge(token)
            except RateLimited as refusal:
                assert len(admitted) >= most
                clock[0] += refusal.retry_seconds + 1e-6
                access.charge(token)
            admitted.append(clock[0])
    for index, first in enumerate(admitted):
        assert len(admitted) - index <= most * (1 + (admitted[-1] - first) / 60) + 1e-6


def test_an_origin_is_read_as_a_browser_sends_it():
    typed = ["HTTPS://App.Example.com:443/", "http://localhost:3000", "capacitor://localhost", "*"]
    assert list(map(checked_origin, typed)) == ["https://app.example.com", *typed[1:]]
    for wrong in "example.com", "https://a.com/app", "https://*.a.com", "null", "http://a:b":
        with pytest.raises(SettingsError, match="must be like"):
            checked_origin(wrong)


def test_nothing_is_traced_unless_a_variable_asks():
    address = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"}
    assert _exporters({"OTEL_SERVICE_NAME": "a"}) == []
    assert _exporters(address | {"OTEL_SDK_DISABLED": "TRUE"}) == []
    assert _exporters(address | {"OTEL_TRACES_EXPORTER": "none"}) == []
    assert _exporters(address | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}) == ["otlp_proto_grpc"]
