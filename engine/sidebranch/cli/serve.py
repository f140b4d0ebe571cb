"""`serve`: takes the port, starts the engines, and answers until a signal, after which it drains."""

import gc
import logging
import signal
import socket
import sys
from contextlib import ExitStack, closing
from ipaddress import ip_address
from typing import Any

import uvicorn

from sidebranch.api.loading import load
from sidebranch.cli.flags import needing
from sidebranch.cluster.joining import join_cluster
from sidebranch.errors import InputError
from sidebranch.progress import print_warning
from sidebranch.rewards.connection import read_api_key
from sidebranch.serving.app import make_app
from sidebranch.serving.engines import Engines
from sidebranch.serving.gate import Limits
from sidebranch.serving.local import LocalEngine

_KEEP_ALIVE_SECONDS = 300  # This is longer than clients keep theirs, or they would send on a closing connection.
_DRAIN_SECONDS = 600  # A client that never reads its reply must not hold the server for ever.
_BACKLOG = 4096
# A step gives up the interpreter at every kernel. Beside a thread that is busy with text, it waits this long each time.
_SWITCH_SECONDS = 0.0001


def run_server(
    options: dict[str, Any], address: tuple[str, int], sizes: tuple[int, int], replicas: int | None, ray: str | None
) -> None:
    limits, options = Limits(*sizes, read_api_key(options["api_key"])), options | {"api_key": None}
    logging.basicConfig(format="sidebranch: %(message)s")
    with ExitStack() as stack:
        listener = stack.enter_context(_bind(*address))
        engines: Engines
        if replicas:
            with needing("ray"):
                cluster = stack.enter_context(join_cluster(options, replicas, ray))
                from sidebranch.cluster.replicas import start_replicas
            engines = stack.enter_context(start_replicas(cluster))
        else:
            engines = stack.enter_context(closing(LocalEngine(lambda: load(**options))))
        server = make_server(engines, limits)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # After its drain, uvicorn raises it again.
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup ignores it.
                signal.signal(number, server.handle_exit)
        listener.listen(_BACKLOG)
        host, port = listener.getsockname()[:2]
        if limits.api_key is None and not ip_address(host).is_loopback:
            print_warning("anyone who can reach this port may use it; set --api-key")
        print(f"Serving {engines.info.name} at http://{f'[{host}]' if ':' in host else host}:{port}", file=sys.stderr)
        gc.freeze()  # A full collection stops every thread, and need not look at the libraries and the model again.
        stack.callback(gc.unfreeze)  # Otherwise Triton's bindings report leaks at exit.
        sys.setswitchinterval(_SWITCH_SECONDS)
        server.run([listener])


def make_server(engines: Engines, limits: Limits) -> uvicorn.Server:
    quiet: dict[str, Any] = {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none"}
    timeouts: dict[str, Any] = {"timeout_keep_alive": _KEEP_ALIVE_SECONDS, "timeout_graceful_shutdown": _DRAIN_SECONDS}
    return uvicorn.Server(uvicorn.Config(make_app(engines, limits), backlog=_BACKLOG, **timeouts, **quiet))


def _bind(host: str, port: int) -> socket.socket:
    """Binds before the model loads, so that a port in use fails at once. Until it listens, connections are refused."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {host!r}, port {port}: {error}") from None
    return listener
