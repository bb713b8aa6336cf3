"""MODEL as a URL or a Hugging Face address, against a server on loopback."""

import base64
import hashlib
import json
import logging
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pixserve.archiver import hub, remote
from pixserve.handlers.errors import ModelError
from tests.architectures.real_hub import fetch_or_skip
from tests.support import UPSCALER, photo, quickly

WEIGHTS = UPSCALER.read_bytes()
SHA256 = hashlib.sha256(WEIGHTS).hexdigest()
COMMIT = "c0ffee01" * 5
HUB_HEADERS = {"X-Repo-Commit": COMMIT, "ETag": '"1"'}


@contextmanager
def web_server():
    """`pages` maps a path to a body, or to (status, headers, body). `asked` records requests."""
    site = SimpleNamespace(pages={}, asked=[], headers=None)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            site.asked.append((self.path, self.headers["Authorization"]))
            site.headers = self.headers
            page = site.pages.get(self.path, (404, {}, b""))
            if isinstance(page, bytes):
                page = 200, {"Content-Length": len(page), **HUB_HEADERS}, page
            self.send_response(page[0])
            for header in page[1].items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(page[2] if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        site.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield site
        finally:
            server.shutdown()


@pytest.fixture
def site(empty_cache, monkeypatch):
    with web_server() as site:
        monkeypatch.setenv("HF_ENDPOINT", site.url)
        monkeypatch.setenv("HF_TOKEN", "hf_dummy")
        yield site


def files_in(folder):
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())


def test_a_url_is_fetched_once_with_progress(site, capsys):
    site.pages["/x2.pt"] = WEIGHTS
    for _ in range(2):
        assert quickly(f"{site.url}/x2.pt#sha256={SHA256.upper()}")(photo()).size == (112, 80)
    assert "x2.pt: 100%" in capsys.readouterr().err
    assert site.asked == [("/x2.pt", None)]


@pytest.mark.parametrize("victim", ["x2.pt", "record.json"])
@pytest.mark.parametrize("content", [None, b"", b"[]", bytes(len(WEIGHTS))], ids=type)
def test_a_damaged_cache_is_mended(site, empty_cache, victim, content, caplog):
    site.pages["/x2.pt"] = WEIGHTS
    remote.fetch(f"{site.url}/x2.pt")
    (path,) = empty_cache.rglob(victim)
    path.unlink() if content is None else path.write_bytes(content)
    assert remote.fetch(f"{site.url}/x2.pt").read_bytes() == WEIGHTS
    assert ("cache is damaged" in caplog.text) == ((victim, content) != ("record.json", None))


@pytest.mark.parametrize(
    ("page", "hint"),
    [
        ((404, {}, b""), "404 Not Found. Check the address"),
        ((401, {}, b""), "401 Unauthorized.*may read it"),
        ((503, {}, b""), "503.*Try again"),
        ((200, {"Content-Length": 9000}, b"\x80" * 10), "cut off after 10 of 9,000 bytes"),
        ((200, {"Transfer-Encoding": "chunked"}, b"ff\r\n\x80\x02"), "cut off"),
        ((200, {}, WEIGHTS[:5000]), "cut off"),
        (b"\n<!DOCTYPE html><title>Sign in", "web page.*the file itself"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS.*the file itself"),
        (b"", "empty"),
        (WEIGHTS + b"!", f"SHA-256 is .*, not {SHA256}"),
        ((302, {"Location": "/x2.pt"}, b""), "redirects lead nowhere"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_download_is_explained_and_never_kept(site, empty_cache, page, hint):
    site.pages["/x2.pt"] = page
    with pytest.raises(ModelError, match=hint):
        remote.fetch(f"{site.url}/x2.pt#sha256={SHA256}")
    assert not files_in(empty_cache)


def test_a_redirect_cannot_leave_http(site):
    site.pages["/x2.pt"] = 302, {"Location": site.url.replace("http", "ftp")}, b""
    with pytest.raises(ModelError, match="from http to ftp"):
        remote.fetch(f"{site.url}/x2.pt")


@pytest.mark.parametrize(
    ("address", "hint"),
    [
        ("gs://bucket/x.pt", "no http, https, hf or s3 address"),
        ("http:///x.pt", "not a valid address"),
        ("http://127.0.0.1:port/x.pt", "not a valid address"),
        ("hf://only-a-name", "hf://OWNER/REPO/FILE"),
        ("{url}/x.pt#sha256=abc", "64 hex digits"),
        ("hf://a/b#sha256=" + SHA256, "include="),
    ],
)
def test_a_wrong_address_is_explained(site, address, hint):
    with pytest.raises(ModelError, match=hint):
        quickly(address.format(url=site.url))
    assert not site.asked


@pytest.mark.parametrize(
    ("typed", "sent", "suggested", "name"),
    [
        ("/my é (1).pt", "/my%20%C3%A9%20(1).pt", None, "my_1_.pt"),
        ("/..%2F..%2Fx.pt", "/..%2F..%2Fx.pt", None, "x.pt"),
        ("/get?id=1/2", "/get?id=1/2", "../../4x Sharp.pth", "4x_Sharp.pth"),
        ("/" + "n" * 300 + ".pt", "/" + "n" * 300 + ".pt", None, "n" * 97 + ".pt"),
        ("/%2E%2E", "/%2E%2E", None, "model"),
        ("", "/", None, "model"),
    ],
    ids=range(6),
)
def test_odd_file_names_stay_in_the_cache(site, empty_cache, typed, sent, suggested, name):
    headers = {"Content-Disposition": f'attachment; filename="{suggested}"'} if suggested else {}
    site.pages[sent] = 200, headers, WEIGHTS
    path = remote.fetch(site.url + typed)
    assert (path.name, path.parents[3], path.read_bytes()) == (name, empty_cache, WEIGHTS)


def test_credentials_go_to_their_own_server_alone_and_are_never_shown(
    site, empty_cache, capsys, caplog
):
    caplog.set_level(logging.DEBUG)
    secret = site.url.replace("//", "//me:s3cret%2F@")
    with web_server() as elsewhere:
        site.pages["/a.pt?sig=s3cret"] = 308, {"Location": "/b"}, b""
        site.pages["/b"] = 302, {"Location": f"{elsewhere.url}/c"}, b""
        elsewhere.pages["/c"] = WEIGHTS
        for _ in range(2):
            assert remote.fetch(f"{secret}/a.pt?sig=s3cret").name == "a.pt"
    basic = f"Basic {base64.b64encode(b'me:s3cret/').decode()}"
    assert [sent for _, sent in site.asked + elsewhere.asked] == [basic, basic, None]
    with pytest.raises(ModelError, match=f"{site.url}/gone.pt: ") as refused:
        quickly(f"{secret}/gone.pt?sig=s3cret")
    record = next(empty_cache.rglob("record.json")).read_text()
    assert "s3cret" not in f"{refused.value} {capsys.readouterr()} {caplog.text} {record}"


def test_each_host_is_reached_through_the_proxy_unless_no_proxy_names_it(site, monkeypatch):
    with web_server() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("http://", "me:p%40ss@"))
        url = site.url.replace("127.0.0.1", "localhost")
        proxy.pages[f"{url}/a%20b.pt"] = 302, {"Location": f"{site.url}/b"}, b""
        site.pages["/b"] = WEIGHTS
        assert remote.fetch(f"{url}/a b.pt").read_bytes() == WEIGHTS
    assert proxy.headers["Proxy-Authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    assert site.asked == [("/b", None)] and "Proxy-Authorization" not in site.headers


@given(st.text("/?#@:%a1 ", max_size=6))
def test_no_password_is_shown_however_it_is_spelt(odd):
    assert "s3cret" not in remote.shown(f"https://me:s3cret{odd}@host/a.pt?to=a@b&key=s3cret")


def test_a_path_with_an_at_sign_is_shown_whole():
    for url in ("http://[::1]:80/@me/a.pt", "https://host/a@2x.pt", "hf://a/b@v1/c.pt"):
        assert remote.shown(url) == url


def test_an_openvino_model_brings_its_weights(site):
    site.pages["/m%201.xml?v=2"] = b'<?xml version="1.0"?><net name="m"><layer type="Const"/></net>'
    with pytest.raises(ModelError, match=r"m%201\.bin.*404"):
        remote.fetch(f"{site.url}/m%201.xml?v=2")
    site.pages["/m%201.bin?v=2"] = b"1234"
    assert remote.fetch(f"{site.url}/m%201.xml?v=2").with_suffix(".bin").read_bytes() == b"1234"


def test_an_onnx_model_brings_its_external_data(site):
    weight = onnx.TensorProto(name="w", data_location=onnx.TensorProto.EXTERNAL)
    weight.external_data.add(key="location", value="data/w 1")
    model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], [weight]))
    site.pages["/me/net/resolve/main/onnx/m.onnx"] = model.SerializeToString()
    site.pages["/me/net/resolve/main/onnx/data/w%201"] = b"1234"
    assert (remote.fetch("hf://me/net/onnx/m.onnx").parent / "data/w 1").read_bytes() == b"1234"


@pytest.mark.parametrize(
    ("address", "revision"),
    [
        ("hf://me/net/x2/a b.pt", "main"),
        ("hf://me/net@v1.0/x2/a b.pt", "v1.0"),
        ("hf://me/net@refs/pr/3/x2/a%20b.pt", "refs%2Fpr%2F3"),
        ("https://huggingface.co/me/net/blob/main/x2/a%20b.pt", "main"),
        ("https://hf.co/me/net/resolve/refs%2Fpr%2F3/x2/a%20b.pt?download=true", "refs%2Fpr%2F3"),
    ],
)
def test_a_hub_file_by_any_of_its_addresses(site, address, revision):
    path = f"/me/net/resolve/{revision}/x2/a%20b.pt"
    assert hub.parse(address).url() == site.url + path
    site.pages[path] = WEIGHTS
    assert remote.fetch(address).read_bytes() == WEIGHTS
    assert set(site.asked) == {(path, "Bearer hf_dummy")}
    assert "torch" not in site.headers["User-Agent"]  # as it is with telemetry on


def test_a_hub_file_shows_progress_and_the_token_stays_with_the_hub(site, capsys):
    with web_server() as store:
        headers = {"Location": f"{store.url}/blob", **HUB_HEADERS}
        site.pages["/me/net/resolve/main/a.pt"] = 302, headers, b""
        store.pages["/blob"] = WEIGHTS
        assert remote.fetch(f"hf://me/net/a.pt#sha256={SHA256}").read_bytes() == WEIGHTS
    assert store.asked == [("/blob", None)] and "a.pt: 100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("page", "hint"),
    [
        ((404, {}, b""), "404.*HF_TOKEN"),
        ((401, {"X-Error-Code": "GatedRepo"}, b""), "401.*HF_TOKEN"),
        ((503, {}, b""), "503.*Try again"),
        ((200, {}, b"plain file server"), "not a Hub.*HF_ENDPOINT"),
        (b"<html>Sign in", "web page"),
        (b"other weights", "SHA-256"),
    ],
)
def test_a_bad_hub_download_is_explained_and_never_kept(site, empty_cache, page, hint):
    site.pages["/me/net/resolve/main/a.pt"] = page
    with pytest.raises(ModelError, match=hint):
        remote.fetch(f"hf://me/net/a.pt#sha256={SHA256}")
    assert not files_in(empty_cache)


@pytest.mark.parametrize("address", ["{url}/a.pt", "hf://me/net/a.pt", "hf://me/net"])
def test_a_server_that_is_down_is_explained(empty_cache, monkeypatch, address):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", url := f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(ModelError, match=r"refused.*the network"):
            remote.fetch(address.format(url=url))


@pytest.mark.parametrize("file", ["a.pt", ""])
def test_a_download_of_release_0_1_is_used_without_a_request(site, empty_cache, file):
    key = hashlib.sha256(f"{site.url}/me/net/resolve/main/{file}#".encode()).hexdigest()
    folder, name = empty_cache / "downloads" / key[:24], file or "net/a.pt"
    (folder / "files" / name).parent.mkdir(parents=True)
    (folder / "files" / name).write_bytes(WEIGHTS)
    record = {"version": 1, "model": file or "net", "files": {name: SHA256}}
    (folder / "record.json").write_text(json.dumps(record))
    assert remote.fetch(f"hf://me/net/{file}") == folder / "files" / record["model"]
    assert not site.asked


def repository(site, *names):
    listing = {"id": "me/net", "sha": COMMIT, "siblings": [{"rfilename": name} for name in names]}
    site.pages["/api/models/me/net/revision/main"] = json.dumps(listing).encode()
    site.pages |= {f"/me/net/resolve/{COMMIT}/{name}": name.encode() for name in names}


def test_a_repository_comes_as_a_folder_with_one_copy_of_its_weights(site):
    wanted = ["1_Pooling/config.json", "model.safetensors", "vocab.txt"]
    repository(site, *wanted, ".gitattributes", "tf_model.h5", "pytorch_model.bin", "onnx/m.onnx")
    folder = remote.fetch("hf://me/net")
    assert (folder.name, files_in(folder)) == ("net", wanted)
    site.asked.clear()
    assert remote.fetch("https://huggingface.co/me/net/tree/main") == folder and not site.asked
    assert files_in(remote.fetch("hf://me/net#include=onnx/*,*.txt")) == [
        "onnx/m.onnx",
        "vocab.txt",
    ]
    with pytest.raises(ModelError, match="It holds 1_Pooling"):
        remote.fetch("hf://me/net#include=*.gguf")


@pytest.mark.parametrize("name", ["../out.txt", "/out.txt", "a/../../out.txt"])
def test_a_listed_path_cannot_leave_the_folder(site, tmp_path, name):
    repository(site, f"a/{name}")
    with pytest.raises(ModelError, match="leaves the model's folder"):
        remote.fetch("hf://me/net")
    assert not files_in(tmp_path)


def test_a_file_from_the_real_hub(empty_cache):
    path = fetch_or_skip("hf://sentence-transformers/all-MiniLM-L6-v2/config.json")
    assert json.loads(path.read_bytes())["hidden_size"] == 384
