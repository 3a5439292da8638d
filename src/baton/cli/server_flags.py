"""The flags that every server has."""

import argparse
import json
import logging
import os
import socket
from collections.abc import Callable, Sequence
from itertools import chain
from urllib.parse import quote

from baton.cli import log_setup
from baton.flags import config_file, parsing
from baton.shared.errors import SetupError
from baton.shared.http.access import Access
from baton.shared.http.cors import Cors
from baton.shared.http.keys import clean_key
from baton.shared.http.server import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE, HttpOptions, listen
from baton.shared.http.tls import Tls, TlsOptions
from baton.supervisor import child

log = logging.getLogger(__name__)

_TIMES = "send_timeout", "drain_timeout", "sse_keep_alive_interval", "header_timeout"
_CORS = "allowed_origins", "allowed_methods", "allowed_headers"
_TLS = "ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"
_FURTHER_KEYS = "BATON_CHILD_KEYS"  # A child's API keys after the first, one on each line.


def _key(variable: str) -> Callable[[str], str]:
    def parse(given: str) -> str:
        try:
            return clean_key(given, f"it (or ${variable})")
        except SetupError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse


def _names(text: str) -> list[str]:
    """vLLM takes a JSON list. One plain name will do too."""
    names = json.loads(text) if text.lstrip().startswith("[") else [text]
    if not all(isinstance(name, str) for name in names):
        raise argparse.ArgumentTypeError("the list must hold strings")
    return [name.rstrip("/") for name in names]


def define(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=parsing.port, default=8000, help="0 takes a free one (default: %(default)s)")
    add(
        "--api-key",
        nargs="+",
        type=_key(API_KEY_VARIABLE),
        metavar="KEY",
        default=os.environ.get(API_KEY_VARIABLE),
        help=f"one is required on every route but the probes (default: ${API_KEY_VARIABLE})",
    )
    add(
        "--admin-key",
        type=_key(ADMIN_KEY_VARIABLE),
        default=os.environ.get(ADMIN_KEY_VARIABLE),
        metavar="KEY",
        help=f"the only key for routes that change the fleet (default: ${ADMIN_KEY_VARIABLE})",
    )
    add("--keyless-metrics", **parsing.SWITCH, help="let /metrics go without a key, as vLLM does")
    add("--root-path", default="", metavar="PATH", help="also serve every route under this path")
    add(
        "--header-timeout",
        type=parsing.positive,
        default=HttpOptions.header_timeout,
        metavar="SECONDS",
        help="cut off a client whose headers take this long (default: %(default)s)",
    )
    add(
        "--send-timeout",
        type=parsing.positive,
        default=HttpOptions.send_timeout,
        metavar="SECONDS",
        help="cut off a client that leaves its stream unread this long (default: %(default)s)",
    )
    add(
        "--drain-timeout",
        "--shutdown-timeout",
        type=parsing.bounded(float, 0),
        default=HttpOptions.drain_timeout,
        metavar="SECONDS",
        help="how long requests may go on after SIGTERM (default: %(default)s)",
    )
    add(
        "--sse-keep-alive-interval",
        type=parsing.bounded(float, 0),
        default=HttpOptions.sse_keep_alive_interval,
        metavar="SECONDS",
        help="break a stream's silence after this long; 0 never does (default: %(default)s)",
    )
    config_file.define(parser)
    log_setup.define(parser)

    add = parser.add_argument_group("TLS").add_argument
    add("--ssl-certfile", metavar="FILE", help="the certificate and its chain, which turn on TLS")
    add("--ssl-keyfile", metavar="FILE", help="its key (default: in the same file)")
    add("--ssl-ca-certs", metavar="FILE", help="the authorities for clients' certificates")
    add("--ssl-cert-reqs", type=int, choices=[0, 1, 2], help="2 requires one, 1 checks any")
    add("--ssl-ciphers", metavar="LIST", help="OpenSSL's names, for TLS 1.2")
    add("--enable-ssl-refresh", **parsing.SWITCH, help="load the files again when they change")

    add = parser.add_argument_group("pages in a browser (CORS)").add_argument
    for name, default in zip(_CORS, ("none", "all", "all"), strict=True):
        flag = f"--{name.replace('_', '-')}"
        add(flag, nargs="+", type=_names, metavar="JSON", help=f"a list (default: {default})")
    add("--allow-credentials", **parsing.SWITCH, help="let pages send cookies")


def with_single_keys_before_model(words: Sequence[str]) -> list[str]:
    """--api-key takes several keys, but only once the model is named. Before that it takes one, so
    that a model which follows it does not become a key."""
    result = list(words)
    is_named = len(result) > 1 and not result[1].startswith("-")
    is_named |= any(word.partition("=")[0] == "--model" for word in result)
    while result[:1] in (["serve"], ["up"]) and not is_named and "--api-key" in result[:-1]:
        at = result.index("--api-key")
        result[at : at + 2] = [f"--api-key={result[at + 1]}"]
    return result


def shared_words(arguments: argparse.Namespace) -> list[str]:
    """Returns the server flags that `baton up` gives to all its processes."""
    words = [f"--{name}={getattr(arguments, name)}" for name in _TIMES]
    return words + log_setup.words(arguments) + ["--keyless-metrics"] * arguments.keyless_metrics


def front_words(arguments: argparse.Namespace) -> list[str]:
    """Returns the server flags that `baton up` gives only to the router, which clients talk to."""
    values = {name: getattr(arguments, name) for name in ("root_path", *_TLS)}
    values |= {name: json.dumps(listed) for name, listed in _cors_lists(arguments).items()}
    switches = "allow_credentials", "enable_ssl_refresh"
    words = [f"--{name}={value}" for name, value in values.items() if value]
    return words + [f"--{name}" for name in switches if getattr(arguments, name)]


def key_variables(access: Access) -> dict[str, str]:
    """The environment that hands the keys to a child. `ps` would show keys given as flags."""
    return {
        API_KEY_VARIABLE: access.own_key or "",
        ADMIN_KEY_VARIABLE: access.admin_key or "",
        _FURTHER_KEYS: "\n".join(access.api_keys[1:]),
    }


def http_options(arguments: argparse.Namespace) -> HttpOptions:
    lists = {name.removeprefix("allowed_"): each for name, each in _cors_lists(arguments).items()}
    root = arguments.root_path.strip("/")
    return HttpOptions(
        _access(arguments),
        **{name: getattr(arguments, name) for name in _TIMES},
        cors=Cors(**lists, credentials=arguments.allow_credentials),
        root_path=f"/{quote(root, safe='/%:@')}" if root else "",
        tls=_tls(arguments),
        plain_listener=child.inherited_plain_listener(),
    )


def _access(arguments: argparse.Namespace) -> Access:
    given = arguments.api_key  # argparse leaves a default outside a list.
    keys = list(given) if isinstance(given, list) else [given]
    keys += os.environ.get(_FURTHER_KEYS, "").split("\n") if child.is_child() else []
    if arguments.admin_key and arguments.admin_key in keys:
        raise SetupError("--admin-key is also an --api-key, so it would guard nothing.")
    keyless = (*Access.keyless_paths, *["/metrics"] * arguments.keyless_metrics)
    return Access(tuple(filter(None, keys)), arguments.admin_key or None, keyless)


def _cors_lists(arguments: argparse.Namespace) -> dict[str, tuple[str, ...]]:
    given = {name: getattr(arguments, name) for name in _CORS}
    return {name: tuple(chain(*lists)) for name, lists in given.items() if lists}


def _tls(arguments: argparse.Namespace) -> Tls | None:
    certfile, keyfile, ca_certs, cert_reqs, ciphers = (getattr(arguments, name) for name in _TLS)
    if not certfile:
        if keyfile or ca_certs or cert_reqs or ciphers or arguments.enable_ssl_refresh:
            raise SetupError("The flags for TLS need --ssl-certfile.")
        return None
    if cert_reqs and not ca_certs:
        raise SetupError("--ssl-cert-reqs needs --ssl-ca-certs, to check the certificates with.")
    if ca_certs and not cert_reqs:
        log.warning("--ssl-ca-certs checks no client without --ssl-cert-reqs 2")
    refresh = arguments.enable_ssl_refresh
    return Tls(TlsOptions(certfile, keyfile, ca_certs, cert_reqs or 0, ciphers, refresh))


def listener(arguments: argparse.Namespace) -> socket.socket:
    return child.inherited_listener() or listen(arguments.host, arguments.port)
