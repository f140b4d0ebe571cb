import atexit
import gc
import importlib.util
import json
import os
import re
import shutil
import threading
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

if "PYTEST_XDIST_WORKER" in os.environ:  # The other cores are for the other workers.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch
import typer.testing
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports triton

import transformers

import sidebranch
from sidebranch.runtime.placement import choose_placement
from testing import tiny
from testing.families import save_family

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")
# By default the garbage collector runs after every 700 new objects, and importing the libraries creates millions.
gc.set_threshold(50_000)
# Otherwise `CliRunner.invoke` builds the parsers of all the commands again at every call.
typer.testing._get_command = cache(typer.testing._get_command)

# The tests that only `-m slow` and CI run, by the start of their ids.
SLOW = (
    # GPU rehearsals and Ray clusters.
    "tests/cuda/",
    "tests/tools/test_gpu_check.py",
    "tests/cluster/test_ray.py",
    # Long runs of published models. Quick tests make the same comparisons on tiny models.
    "tests/models/test_adapters.py::test_smollm2_writes",
    "tests/rewards/test_semantic.py::test_published_models",
)


def pytest_collection_finish():
    gc.freeze()  # A full garbage collection would otherwise walk every imported library again.
    atexit.register(gc.unfreeze)  # Triton would report its frozen objects as leaks.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item, nextitem):
    """After each file's tests, exempts the libraries that they imported from later garbage collections."""
    result = yield
    if nextitem and nextitem.path != item.path:
        gc.collect()
        gc.freeze()
    return result


@pytest.fixture(scope="session")
def triton_device():
    """Where the Triton kernels run: on a GPU, or else in the strict interpreter."""
    if importlib.util.find_spec("triton") is None:
        pytest.skip("Triton exists for Linux only")
    if torch.cuda.is_available():
        return "cuda"
    from tests.cuda import strict

    strict.install()
    return "cpu"


@pytest.fixture
def cpu_ops():
    """The kernels that a CPU runs by default."""
    return choose_placement("cpu", "auto", "auto").ops


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a tiny model, built once for each set of `tiny.make_model` arguments. Do not change it."""
    folders = {}

    def get(*arguments, **options):
        key = repr((arguments, options))
        if key not in folders:
            folders[key] = tiny.save(tmp_path_factory.mktemp("model"), tiny.make_model(*arguments, **options))
        return folders[key]

    return get


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """The same for any family of transformers, by the arguments of `save_family`."""

    @cache
    def save(name, head=False, options="{}"):
        if name == "mamba" and transformers.__version__.startswith("5.5."):
            pytest.skip("This transformers downloads Mamba's kernels whenever it builds one")
        return save_family(tmp_path_factory.mktemp(name), name, head, **json.loads(options))

    return lambda name, head=False, **options: save(name, head, json.dumps(options))


@pytest.fixture
def recipe(tmp_path):
    """Writes a recipe from keyword arguments, and gives its path."""
    return partial(tiny.write_recipe, tmp_path / "recipe.toml", dtype="float32")


@pytest.fixture
def structural(recipe, checkpoint):
    """The same for a structural reward, by default of one tiny backbone whose texts end at every length."""
    model = checkpoint(tie_word_embeddings=True, **tiny.STOPS)
    return partial(recipe, kind="structural", model=model, generator=model, max_new_tokens=12, trained=True)


@pytest.fixture
def critique(recipe, checkpoint):
    return partial(recipe, kind="critique", model=checkpoint(tie_word_embeddings=True, **tiny.STOPS), max_new_tokens=12)


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    return tiny.save_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture
def semantic(recipe, embedder):
    return partial(recipe, kind="semantic", model=embedder)


@pytest.fixture
def four_parts(tmp_path, embedder):
    """The example's recipe, with a tiny embedder."""
    path = shutil.copytree(Path(__file__).parents[1] / "docs/examples", tmp_path / "examples") / "grpo.toml"
    path.write_text(re.sub('(?m)^model = ".*"', f'model = "{embedder}"\ndtype = "float32"', path.read_text()))
    return path


@pytest.fixture
def serve():
    pytest.importorskip("fastapi")  # The reference GPU's software has none.
    from testing import servers

    with ExitStack() as stack:
        yield lambda reward, **limits: stack.enter_context(servers.in_a_thread(reward, **limits))


@pytest.fixture
def scalar(checkpoint):
    return sidebranch.load(checkpoint(), dtype="float32")


@pytest.fixture
def held(scalar, serve):
    """A reward whose steps each wait to be let. It lists their plans, and the responses that have been submitted."""
    [runner], scalar.plans, scalar.submitted, scalar.let = scalar.engine.runners, [], [], threading.Semaphore(0)
    launch, submit = runner.launch, scalar.engine.submit

    def held_launch(plan):
        scalar.plans.append(plan)
        assert scalar.let.acquire(timeout=60)
        launch(plan)

    def watched_submit(requests, job):
        futures = submit(requests, job)
        scalar.submitted += futures
        return futures

    runner.launch, scalar.engine.submit = held_launch, watched_submit
    yield scalar
    scalar.let.release(10_000)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the tests in `SLOW`, before `-m` selects among the tests."""
    for item in items:
        if item.nodeid.startswith(SLOW):
            item.add_marker(pytest.mark.slow)
