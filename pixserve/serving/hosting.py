"""Where and how a server listens: its address, token and certificate, checked before it starts."""

from __future__ import annotations

import os
import re
import ssl
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from urllib3.util import parse_url

from ..archiver.finding import ForeignArchive, ModelSpec
from ..archiver.model import PathLike
from ..handlers.core.values import quoted
from ..handlers.errors import SettingsError
from .ports import ipv4_address, reserve
from .tokens import HOW_TO_MAKE, UNNAMED, Token, checked_secret, read_tokens

TOKEN_VARIABLE = "PIXSERVE_TOKEN"
DATABASE_VARIABLE = "PIXSERVE_JOBS_DATABASE"


@dataclass(frozen=True)
class Hosting:
    host: str = "127.0.0.1"
    port: int = 8080
    token: str | None = field(default=None, repr=False)
    """What `Authorization: Bearer` must carry, on every route that is not marked as open."""
    tls_cert: Path | None = None
    tls_key: Path | None = None
    drain_seconds: int = 25
    """How long a stop waits for accepted requests. SageMaker kills a container after 30 s."""
    metrics_port: int = 0
    """0 is any free one."""
    jobs_dir: Path | str | None = None
    """A folder, or a place in S3."""
    jobs_database: str | None = field(default=None, repr=False)
    jobs_max_mb: int = 50 * 1024
    jobs_keep_seconds: int = 24 * 3600
    """How long a job is kept once it has ended."""
    default_jobs_dir: Path | None = None
    """Used without `jobs_dir`. With no fixed port there is none, and jobs end with the server."""
    token_file: Path | None = None
    """The file to watch. A pipe is none, since it can be read only once."""
    from_token_file: tuple[Token, ...] = ()
    metrics_host: str = "127.0.0.1"
    cors_origins: tuple[str, ...] = ()
    """Those whose pages may call the server from a browser."""

    @property
    def tokens(self) -> tuple[Token, ...]:
        return (Token(UNNAMED, self.token),) if self.token else self.from_token_file

    def keeping_jobs(
        self, place: PathLike | None, max_mb: int, keep_seconds: int, database: str | None = None
    ) -> Hosting:
        for flag, value in ("--jobs-max-mb", max_mb), ("--jobs-keep-seconds", keep_seconds):
            if value < 1:
                raise SettingsError(f"`{flag}` is {value}, but must be 1 or more.")
        # Not in the cache, which people may delete.
        state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
        usual = Path(state, "pixserve", "jobs", str(self.port)).absolute() if self.port else None
        return replace(
            self,
            jobs_dir=_checked_jobs_dir(place, database),
            jobs_database=None if database is None else checked_database(database),
            jobs_max_mb=max_mb,
            jobs_keep_seconds=keep_seconds,
            default_jobs_dir=usual,
        )

    def url(self, port: int) -> str:
        """Where this machine reaches the server, given the port that it took."""
        return f"{'https' if self.tls_cert else 'http'}://{_from_here(self.host)}:{port}"

    def metrics_url(self, port: int) -> str:
        return f"http://{_from_here(self.metrics_host)}:{port}"


def checked_database(url: object) -> str:
    """No error repeats it, since it may hold a password."""
    text = url.strip() if isinstance(url, str) else ""
    if not re.match(r"postgres(ql)?(\+\w+)?://", text):
        raise SettingsError(
            "`--jobs-database` must be like postgresql://USER:PASSWORD@HOST:PORT/NAME. Leave it "
            "out to keep one server's jobs in SQLite, inside `--jobs-dir`."
        )
    if text.count("@") > 1:  # a part of the password would pass for the host
        raise SettingsError("`--jobs-database` has an @ in a name or a password. Write it as %40.")
    return text


def _checked_jobs_dir(place: PathLike | None, database: str | None) -> Path | str | None:
    if place is None:
        if database is not None:
            raise SettingsError(
                "`--jobs-database` needs a place for the jobs' files that every server reaches. "
                "Add `--jobs-dir` with a folder that they share, or with s3://BUCKET/PREFIX."
            )
        return None
    if not is_url(text := str(place)):
        return Path(place).expanduser().absolute()
    if not re.match(r"(?i)s3://[\w.-]+(/|$)", text):
        raise SettingsError("`--jobs-dir` must be a folder, or like s3://BUCKET/PREFIX.")
    if database is None:
        raise SettingsError("Jobs in S3 need a database. Add `--jobs-database postgresql://...`.")
    return text


def is_url(text: str) -> bool:
    return bool(re.match(r"[A-Za-z][\w+]+://", text))


def _from_here(host: str) -> str:
    return "127.0.0.1" if host == "0.0.0.0" else host


def checked_hosting(
    host: str,
    port: int,
    no_auth: bool,
    token: str | None,
    tls_cert: PathLike | None,
    tls_key: PathLike | None,
    drain_seconds: int,
    metrics_port: int = 0,
    *,
    token_file: PathLike | None = None,
    metrics_host: str = Hosting.metrics_host,
    cors_origins: str | Sequence[str] = (),
) -> Hosting:
    address, metrics_host = ipv4_address(host), str(ipv4_address(metrics_host))
    sources = {"--no-auth": no_auth or None, "--token": token, "--token-file": token_file}
    given = [f"`{flag}`" for flag, value in sources.items() if value is not None]
    if len(given) > 1:
        raise SettingsError(
            f"{given[0]} and {given[1]} exclude each other. Leave out one of the two, whether it "
            "is a flag or a variable."
        )
    if not given:
        token = os.environ.get(TOKEN_VARIABLE) or None
    if not (given or token or address.is_loopback):
        raise SettingsError(
            f"On {host}, anyone who can reach this machine could use the server. Give it a token, "
            f"in {TOKEN_VARIABLE} or with `--token-file`; `openssl rand -hex 32` makes one. "
            "If your network or a proxy in front keeps strangers out, add `--no-auth`."
        )
    path = None if token_file is None else Path(token_file).expanduser()
    from_file = read_tokens(path) if path else ()
    if path and not from_file:
        raise SettingsError(f"{path} holds no token. {HOW_TO_MAKE}")
    if drain_seconds < 0:
        raise SettingsError(f"`--drain-seconds` is {drain_seconds}, but must be 0 or more.")
    if metrics_port:
        if metrics_port == port:
            raise SettingsError("`--metrics-port` and `--port` are the same. Change one.")
        reserve(metrics_host, metrics_port, others=0, flag="--metrics-port")
    origins = [cors_origins] if isinstance(cors_origins, str) else cors_origins
    cert, key = checked_pem_files(tls_cert, tls_key)
    return Hosting(
        host=str(address),
        port=port,
        token=None if token is None else checked_secret(token),
        tls_cert=cert,
        tls_key=key,
        drain_seconds=drain_seconds,
        metrics_port=metrics_port,
        token_file=path.absolute() if path and path.is_file() else None,
        from_token_file=from_file,
        metrics_host=metrics_host,
        cors_origins=tuple(map(checked_origin, origins)),
    )


def checked_origin(text: str) -> str:
    """The origin as a browser would send it, or `*` for any."""
    if text.strip() == "*":
        return "*"
    with suppress(ValueError):
        url = parse_url(text.strip())
        is_bare = url.path in {None, "/"} and not (url.auth or url.query or url.fragment)
        if url.scheme and url.host and is_bare and re.fullmatch(r"[\w.:\[\]-]+", url.host):
            usual = {"http": 80, "https": 443}.get(url.scheme)
            return f"{url.scheme}://{url.host if url.port == usual else url.netloc}"
    raise SettingsError(
        f"The origin is {quoted(text)}, but must be like https://app.example.com or "
        "http://localhost:3000, with no path or wildcard. `*` alone allows every origin."
    )


def distinct_names(models: Sequence[ModelSpec | ForeignArchive]) -> list[str]:
    names = [model.name for model in models]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise SettingsError(f"Two models have the same name, {twice}. Write one as NAME=PATH.")
    return names


_LARGEST_FILE = 2**20


def checked_pem_files(
    cert: PathLike | None, key: PathLike | None
) -> tuple[Path, Path] | tuple[None, None]:
    """Both as absolute paths. One file may hold both."""
    if cert is None:
        if key is not None:
            raise SettingsError("`--tls-key` needs its certificate. Add `--tls-cert`.")
        return None, None
    cert_path, key_path = (Path(path).expanduser().absolute() for path in (cert, key or cert))
    cert_text, key_text = _read(cert_path), _read(key_path)
    if b"-----BEGIN CERTIFICATE-----" not in cert_text:
        if b"-----BEGIN CERTIFICATE-----" in key_text:
            raise SettingsError("`--tls-cert` and `--tls-key` are the wrong way round. Swap them.")
        raise SettingsError(
            f"{cert_path} holds no PEM certificate. Give the file with BEGIN CERTIFICATE in it; "
            "`openssl x509 -inform der` and `openssl pkcs12 -nodes` convert other kinds."
        )
    if b"PRIVATE KEY-----" not in key_text or b"OPENSSH PRIVATE" in key_text:
        raise SettingsError(
            f"{key_path} holds no PEM private key. Give `--tls-key` the certificate's key: the "
            "file with BEGIN PRIVATE KEY, RSA PRIVATE KEY or EC PRIVATE KEY in it."
        )

    def refuse_passphrase() -> str:
        raise SettingsError(
            f"The key in {key_path} has a passphrase. Save it without one: "
            "`openssl pkey -in KEY -out NEW_KEY`."
        )

    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(cert_path, key_path, refuse_passphrase)
    except ssl.SSLError as error:
        raise SettingsError(_explain(error, cert_path, key_path)) from None
    return cert_path, key_path


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_LARGEST_FILE)
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def _explain(error: ssl.SSLError, cert: Path, key: Path) -> str:
    reason = error.reason or ""
    if "MISMATCH" in reason or reason == "NO_CERTIFICATE_ASSIGNED":
        return (
            f"The key in {key} does not belong to the first certificate in {cert}. Give the key "
            "that it was issued for, and put the server's own certificate first in a chain."
        )
    if reason.endswith(("TOO_SMALL", "TOO_WEAK")):
        return f"The certificate in {cert} is too weak ({reason}). Use RSA of 2,048 bits, or EC."
    return f"{cert} or {key} is cut off or damaged. Copy them again."


def is_ray(engine: str, usual: str) -> bool:
    if engine not in {usual, "ray"}:
        raise SettingsError(f"The engine is {quoted(engine)}, but must be {usual} or ray.")
    return engine == "ray"
