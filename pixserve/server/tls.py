"""Checks a certificate and its key before anything starts, for either engine."""

from __future__ import annotations

import ssl
from pathlib import Path

from ..archiver.model import PathLike
from ..handlers.errors import SettingsError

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
