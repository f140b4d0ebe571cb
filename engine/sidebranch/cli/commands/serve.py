"""The flags of `serve`."""

from typing import Annotated, Any

import typer
from typer import Option

from sidebranch.cli.flags import LOCAL_MODEL, RayAddress, command, needing
from sidebranch.errors import InputError

app = typer.Typer()


@command(
    app,
    "serve",
    "Serve rewards over HTTP, to trainers and rerankers.",
    model_help=f"{LOCAL_MODEL} To serve several, repeat it as NAME=MODEL.",
    hidden=["timeout"],
    takes_several_models=True,
)
def _serve(
    options: dict[str, Any],
    host: Annotated[str, Option(help="0.0.0.0 takes connections from other machines, and needs a key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    no_api_key: Annotated[
        bool, Option("--no-api-key", help="Serve beyond loopback with no key, to anyone who can reach the port.")
    ] = False,
    max_body: Annotated[int, Option(min=1024, help="Bytes in a request, and values in a teacher's reply.")] = 16 << 20,
    max_queue: Annotated[int, Option(min=1, help="Responses that may wait for each reward.")] = 8192,
    replicas: Annotated[int | None, Option(min=1, help="Run this many engines on Ray Serve.")] = None,
    ray_address: RayAddress = None,
) -> None:
    if ray_address and not replicas:
        raise InputError("--ray-address needs --replicas")
    with needing("ray" if replicas else "serve"):
        from sidebranch.cli.serve import run_server
    run_server(options, (host, port), (max_body, max_queue), replicas, ray_address, no_api_key)
