"""What a token may be, wherever it comes from, and which ones outlast a mistake in their file."""

import json

import pytest

from pixserve import cli
from pixserve.handlers.errors import SettingsError
from pixserve.serving import tokens
from pixserve.serving.tokens import Rate, Token, read_tokens
from tests.support import write

SECRET, OTHER = "c41e07d95ab3f628", "7fa2d0c68e1b5349"
NO_SECRETS = [
    *("~", "---", "...", "{}", "[]", '""', "''", "null", "NULL", "None", "false", "0", "TODO"),
    *("#revoked", f"#{SECRET}", f";{SECRET}", "revoked", "xxxx", "****", "!!null", "*alias"),
    *("${NAME}", "$NAME", "$(pass)", "a-${NAME}", "%NAME%", "{{token}}", "<token>", "YOUR_TOKEN"),
    *("60/minute", "2027-01-31", "web:", f"token:{SECRET}", f'"{SECRET}"'),
]


@pytest.fixture
def refusal(monkeypatch, capsys):
    """What `serve` says. It fails the test if a server would have started."""

    def serve(*words):
        assert cli.main(["serve", *map(str, words)]) == 1
        return capsys.readouterr().err

    monkeypatch.setattr("pixserve.api.Server", lambda *_, **__: pytest.fail("It started."))
    return serve


@pytest.mark.parametrize("word", NO_SECRETS)
def test_what_stands_in_a_secrets_place_starts_no_server(word, refusal, tmp_path, monkeypatch):
    quoted = json.dumps(word)
    said = [
        refusal("--token-file", write(tmp_path / "tokens", text))
        for text in (word, f"a: {OTHER}\nweb: {quoted}", f"web:\n  token: {quoted}")
    ]
    said += [refusal(f"--token={word}")]
    said += [refusal("--server-file", write(tmp_path / "server.yaml", f"token: {quoted}"))]
    monkeypatch.setenv("PIXSERVE_TOKEN", word)
    for text in [*said, refusal()]:
        assert "token" in text and SECRET not in text and OTHER not in text


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (f"token: {SECRET}\nrate: 60/minute", "line 1: `token` stands where"),
        (f"name: web\ntoken: {SECRET}", "line 1: `name` stands where"),
        (f"user: alice\nToken: {SECRET}", "line 2: `token` stands where"),
        (f"web:\n  token: {SECRET}\nrate: 600", "line 3: `rate` stands where"),
        (f"backend: {SECRET}\nweb: null", "line 2: .*no value"),
        (f"backend: {SECRET}\nweb: #revoked", "line 2"),
        (f"web:\n  token: {SECRET}\n  Token: {OTHER}", "twice"),
        (f"{SECRET}: backend", "wrong way round"),
        (f"backend:{SECRET}", "space after the colon"),
        (f"PIXSERVE_TOKEN={SECRET}", "space after the colon"),
        (f"web: {{token: a, rate: {SECRET}}}", "like 60/minute"),
    ],
)
def test_a_slip_in_the_files_shape_is_no_token(tmp_path, text, said):
    with pytest.raises(SettingsError, match=said) as raised:
        read_tokens(write(tmp_path / "tokens", text))
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize(
    "secret",
    [SECRET, "+k/9Zw==", "-_Qx3", "eyJh.eyJz.c2ln", "007", "p@ss!w0rd#$%", "nullable"],
)
def test_what_makers_of_secrets_give_is_taken(tmp_path, secret):
    file = tmp_path / "tokens"
    assert read_tokens(write(file, f" {secret}\n\n")) == (Token("default", secret),)
    assert read_tokens(write(file, f"token: {secret}")) == (Token("token", secret),)
    text = f"---\nbackend: {OTHER}\nweb:\n  token: {secret}\n  rate: 60/minute\n"
    expected = Token("backend", OTHER), Token("web", secret, Rate(60, "minute"))
    assert read_tokens(write(file, text)) == expected


@pytest.mark.parametrize(
    "secret", ["change-me", "CHANGEME", "TOKEN", "5d0c8e7b41f2a9c3", "9b1e47aa06d3c852"]
)
def test_a_token_that_a_manual_has_shown_is_refused(tmp_path, secret):
    with pytest.raises(SettingsError, match=r"anyone can read.*openssl"):
        read_tokens(write(tmp_path / "tokens", f"website:\n  token: {secret}"))


@pytest.mark.parametrize(
    ("rest", "stays"),
    [
        (f"web: {OTHER}  # a partner", True),
        (f"web: {{token: '{OTHER}', rate: often}}", True),
        (f"web:{OTHER}", True),
        (f"# web: {OTHER}", False),
        (f"web: #{OTHER}", False),
        (f"web: new  # was {OTHER}", False),
        (f"// web: {OTHER}", False),
        (f";web: {OTHER}", False),
        (f"#web:\n  token: {OTHER}", False),
        (f"web: {OTHER}-revoked", False),
        (f"web: x{OTHER}", False),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_mistake_keeps_only_the_tokens_that_still_stand(rest, stays, encoding):
    known = Token("backend", SECRET), Token("web", OTHER)
    content = f"backend: {SECRET}\r\n[oops\r\n{rest}\r\n".encode(encoding)
    assert tokens.still_in(content, known) == known[: 1 + stays]
