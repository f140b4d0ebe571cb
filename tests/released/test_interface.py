"""A program written against a release keeps working. Additions are allowed."""

import math
import os
from contextlib import ExitStack
from functools import cache

import pytest

from testing.servers import in_a_thread
from tests.released import programs
from tests.released.records import assert_kept, differences, read

INTERFACE, PYTHON, COMMANDS, HTTP = map(read, ("interface", "python", "commands", "http"))


@pytest.fixture(scope="module")
def server():
    """Gives the server of a recorded reward, which starts at its first use."""
    with ExitStack() as stack:

        @cache
        def start(name):
            served = HTTP["served"][name]
            return stack.enter_context(in_a_thread(programs.load(served["model"], **served["options"])))

        yield start


def assert_accepts(released, today):
    """A parameter may become optional or take a wider range, and a new one must be optional."""
    for name, form in released.items():
        assert name in today, f"{name} is gone"
        free = {"min", "max", *(["required", "default"] if form["required"] else [])}
        assert_kept({name: {key: value for key, value in form.items() if key not in free}}, today)
        assert today[name].get("min", -math.inf) <= form.get("min", -math.inf), name
        assert today[name].get("max", math.inf) >= form.get("max", math.inf), name
    assert not [name for name, form in today.items() if form["required"] and name not in released]


@pytest.mark.parametrize("name", INTERFACE["signatures"])
def test_a_function_takes_its_released_parameters(name):
    assert_accepts(INTERFACE["signatures"][name], programs.signatures()[name])


def test_every_command_takes_its_released_arguments_and_flags():
    today = programs.flags()
    for command, released in INTERFACE["flags"].items():
        assert_accepts(released, today[command])


@pytest.mark.parametrize("name", PYTHON)
def test_a_python_program_gets_what_it_got(name):
    assert_kept(PYTHON[name], programs.PYTHON[name]())


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_gives_its_released_status_and_fields(name):
    case = COMMANDS[name]["case"]
    if "/dev/full" in case["line"] and not os.path.exists("/dev/full"):
        pytest.skip("this system has no device that is always full")
    assert_kept(COMMANDS[name]["gave"], programs.ran(**case))


def test_every_route_takes_its_released_fields(server):
    today = programs.routes(server("scalar"))
    for route, released in HTTP["routes"].items():
        assert_accepts(released, today[route])


@pytest.mark.parametrize("name", HTTP["requests"])
def test_a_request_gets_its_released_reply(server, name):
    case = HTTP["requests"][name]
    assert_kept(case["gave"], programs.asked(server(case["reward"]), case["route"], case["body"]))


def test_a_body_that_cannot_be_served_gets_its_released_error(server):
    assert_kept(HTTP["refusals"], programs.refusals(server("scalar")))


def test_metrics_keep_their_names_and_labels(server):
    assert_kept(HTTP["metrics"], programs.metrics(server("scalar")))


@pytest.mark.parametrize(
    ("today", "is_kept"),
    [
        ({"scores": [0.500009], "id": "any", "index": 1, "added": 0}, True),
        ({"scores": [0.50002], "id": "any", "index": 1}, False),
        ({"scores": [math.nan], "id": "any", "index": 1}, False),
        ({"scores": [0.5, 0.5], "id": "any", "index": 1}, False),
        ({"scores": [0.5], "id": 7, "index": 1}, False),
        ({"scores": [0.5], "id": "any", "index": True}, False),
        ({"scores": [0.5], "id": "any"}, False),
    ],
)
def test_the_comparison_allows_only_additions_and_rounding(today, is_kept):
    assert any(differences({"scores": [0.5], "id": "<text>", "index": 1}, today)) != is_kept
