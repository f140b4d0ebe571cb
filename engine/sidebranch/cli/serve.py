"""`serve` binds the port, starts the engines, and serves until a signal, after which it drains open requests."""

import gc
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from ipaddress import ip_address
from typing import Any

import uvicorn

from sidebranch.api.several import load_rewards
from sidebranch.cli.flags import needing
from sidebranch.cli.open_files import allow_more_connections
from sidebranch.cluster.joining import join_for_rewards
from sidebranch.errors import InputError
from sidebranch.progress import escaped
from sidebranch.rewards.calling import ABANDONED
from sidebranch.rewards.connection import read_api_key
from sidebranch.serving.app import make_app
from sidebranch.serving.engines import Engines, start_engines
from sidebranch.serving.gate import Limits
from sidebranch.serving.names import read_models

_KEEP_ALIVE_SECONDS = 300  # longer than clients' keep-alive, or they would send on a closing connection
_DRAIN_SECONDS = 600  # A client that never reads its reply must not hold the server for ever.
_LINGER_SECONDS = 5
_BACKLOG = 4096
# Python's thread switch interval. The engine releases the GIL at every kernel launch, and if another thread is busy
# processing text, the engine waits this long to get the GIL back.
_SWITCH_SECONDS = 0.0001


class _EscapingFormatter(logging.Formatter):
    """Escapes control characters, since a logged error may quote a client's text."""

    def format(self, record: logging.LogRecord) -> str:
        return escaped(super().format(record))


def run_server(
    options: dict[str, Any],
    address: tuple[str, int],
    sizes: tuple[int, int],
    replicas: int | None,
    ray: str | None,
    no_api_key: bool,
) -> None:
    limits = Limits(*sizes, read_api_key(options["api_key"]))
    models = read_models(options["model"])
    options = {name: value for name, value in options.items() if name not in ("model", "api_key")}
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter("sidebranch: %(message)s"))
    logging.basicConfig(handlers=[handler])
    allow_more_connections()
    with ExitStack() as stack:
        listener = stack.enter_context(_bind(*address, may_be_public=no_api_key or limits.api_key is not None))
        engines: Mapping[str, Engines]
        if replicas:
            with needing("ray"):
                cluster = stack.enter_context(join_for_rewards(models, options, replicas, ray))
                from sidebranch.cluster.replicas import start_replicas
            engines = stack.enter_context(start_replicas(cluster))
        else:
            engines = stack.enter_context(start_engines(lambda: load_rewards(models, options)))
        server = make_server(engines, limits)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # uvicorn re-raises these after draining.
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # Respect nohup.
                signal.signal(number, server.handle_exit)
        listener.listen(_BACKLOG)
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        print(f"Serving {escaped(', '.join(each.info.name for each in engines.values()))} at {url}", file=sys.stderr)
        gc.freeze()  # A full garbage collection pauses every thread, so exclude the libraries and the model from it.
        stack.callback(gc.unfreeze)  # Otherwise Triton's bindings report leaks at exit.
        sys.setswitchinterval(_SWITCH_SECONDS)
        server.run([listener])
    # If a user's reward function was left running, force an exit, since Python would wait for its threads.
    if ABANDONED.is_set():
        timer = threading.Timer(_LINGER_SECONDS, os._exit, [0])
        timer.daemon = True
        timer.start()


def make_server(engines: Mapping[str, Engines], limits: Limits) -> uvicorn.Server:
    quiet: dict[str, Any] = {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none"}
    timeouts: dict[str, Any] = {"timeout_keep_alive": _KEEP_ALIVE_SECONDS, "timeout_graceful_shutdown": _DRAIN_SECONDS}
    return uvicorn.Server(uvicorn.Config(make_app(engines, limits), backlog=_BACKLOG, **timeouts, **quiet))


def _bind(host: str, port: int, may_be_public: bool) -> socket.socket:
    """Returns a socket that is bound but not yet listening, so it still refuses connections.

    The port is bound before the model loads, so that a port in use is reported at once.
    """
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not may_be_public and not ip_address(address[0]).is_loopback:
            raise InputError(
                f"--host {host} lets other machines connect, and there is no key; set SIDEBRANCH_API_KEY or "
                "--api-key, or pass --no-api-key to serve anyone who can reach the port"
            )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {host!r}, port {port}: {error}") from None
    return listener
