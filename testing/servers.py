"""Real servers on loopback: one on a thread, whose reward a test can watch, and the command itself."""

import asyncio
import re
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

import requests
import uvicorn.server
from prometheus_client.parser import text_string_to_metric_families

from sidebranch.cli.serve import make_server
from sidebranch.serving.engines import start_engines
from sidebranch.serving.gate import Limits
from testing.waiting import wait_until


class _AsyncioWithShortSleeps:
    """Stands in for `asyncio` in uvicorn's server, which otherwise spends 0.1 to 0.2 s asleep at every shutdown."""

    def __getattr__(self, name):
        return getattr(asyncio, name)

    def sleep(self, seconds):
        return asyncio.sleep(seconds / 10)


uvicorn.server.asyncio = _AsyncioWithShortSleeps()


class Server:
    def __init__(self, url):
        self.url = url
        self.port = int(url.rpartition(":")[2])

    def ask(self, route, body=None, **options):
        with requests.Session() as session:
            session.trust_env = False  # no proxy
            method = "GET" if body is None and "data" not in options else "POST"
            return session.request(method, self.url + route, json=body, timeout=120, **options)

    def json(self, route, body=None):
        reply = self.ask(route, body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())

    def wait_for_queue(self, count):
        wait_until(lambda: self.metric("sidebranch_waiting_responses") == count)


@contextmanager
def in_a_thread(reward, max_body=1 << 20, max_queue=4096, api_key=None):
    """`reward` may be a dict of rewards on one engine, by name."""
    rewards = reward if isinstance(reward, dict) else {"": reward}
    with socket.create_server(("127.0.0.1", 0)) as listener, start_engines(lambda: rewards) as engines:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = make_server(engines, Limits(max_body, max_queue, api_key))
        handle = Server(f"http://127.0.0.1:{listener.getsockname()[1]}")
        handle.engine = engines.get("")
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        try:
            yield handle
        finally:
            server.should_exit = True
            thread.join(30)


@contextmanager
def as_a_command(model, *flags, program=("-m", "sidebranch"), **options):
    command = [sys.executable, *program, "serve", "--model", model, "--port", 0, *flags]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            lines = []
            for line in process.stderr:
                lines.append(line)
                if line.startswith("Serving"):
                    break
            found = re.search(r"at (http://127\.0\.0\.1:\d+)$", lines[-1])
            assert found, "".join(lines)
            server = Server(found[1])
            server.process = process
            yield server
        finally:
            process.terminate()
            try:
                print(process.communicate(timeout=120)[1])
            finally:
                process.kill()
