"""A server's certificate."""

import logging
import os
import ssl
import time
from dataclasses import dataclass

from baton.shared.errors import SetupError

log = logging.getLogger(__name__)

_CHECK_SECONDS = 1


@dataclass(frozen=True)
class TlsOptions:
    certfile: str
    keyfile: str | None = None  # None if the key is in `certfile`
    ca_certs: str | None = None  # which a client's certificate must come from
    cert_reqs: int = ssl.CERT_NONE
    ciphers: str | None = None
    refresh: bool = False

    @property
    def files(self) -> list[str]:
        return list(filter(None, (self.certfile, self.keyfile, self.ca_certs)))


class Tls:
    """A server's TLS context. The constructor raises a `SetupError` if a file is unusable."""

    def __init__(self, options: TlsOptions) -> None:
        self._options = options
        self._versions, self._checked = _versions(options), time.monotonic()
        self._context = _load(options)

    def context(self) -> ssl.SSLContext:
        """Returns the context for a new connection. With `refresh`, that follows the files."""
        if self._options.refresh and time.monotonic() - self._checked >= _CHECK_SECONDS:
            before, self._checked = self._versions, time.monotonic()
            self._versions = _versions(self._options)
            if self._versions != before:
                self._renew()
        return self._context

    def _renew(self) -> None:
        try:
            self._context = _load(self._options)
            log.info("The TLS certificate was renewed")
        except SetupError as error:
            log.warning("%s The earlier certificate stays.", error)


def _versions(options: TlsOptions) -> list[tuple[int, int, int]] | None:
    try:
        return [(s.st_ino, s.st_ctime_ns, s.st_size) for s in map(os.stat, options.files)]
    except OSError:
        return None


def _load(options: TlsOptions) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(options.cert_reqs)
    try:
        # Without a password, OpenSSL would ask the terminal for an encrypted key's.
        context.load_cert_chain(options.certfile, options.keyfile, password="")
        if options.ca_certs:
            context.load_verify_locations(options.ca_certs)
        if options.ciphers:
            context.set_ciphers(options.ciphers)
    except OSError as error:
        raise SetupError(
            f"Cannot set up TLS from {', '.join(options.files)}: {error.strerror or error}. The "
            "--ssl flags need PEM files, and a key without a password that fits the certificate."
        ) from None
    return context
