"""Runs the commands on a real Ray cluster on this machine. Starting one takes seconds, so the tests share it."""

import asyncio
import json
import os
import pickle
import random
import re
import secrets
import signal
import tomllib
from contextlib import chdir, closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np
import psutil
import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from typer.testing import CliRunner

import sidebranch
from sidebranch.cli.app import app
from sidebranch.cli.pipeline import in_batches
from sidebranch.cluster import joining
from sidebranch.cluster.joining import engine_resources, try_in_a_child
from sidebranch.data.record import Record
from sidebranch.data.tasks import OutputOptions, parse_task
from sidebranch.rewards.call import make_call
from sidebranch.rewards.traits import Traits
from sidebranch.rewards.turns import by_turn
from sidebranch.serving.engines import Answer, LocalEngine
from testing import reference, servers, tiny, traffic
from testing.decisions import option_masses
from testing.waiting import wait_until
from tests.rewards.test_turns import ROLLOUTS

two_cores = pytest.mark.skipif(psutil.cpu_count() < 2, reason="two engines need two cores")


@pytest.fixture(scope="module", autouse=True)
def _ray_for_a_local_cpu_cluster():
    """Ray reads its variables as it is imported, so no test module imports it at the top."""
    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", RAY_AUTH_TOKEN=secrets.token_hex()):
        os.environ.pop("RAY_ADDRESS", None)
        joining._import_ray(None)
        yield


@pytest.fixture(scope="module")
def cluster(checkpoint):
    """The cluster that a command starts, for a dict that names its model from a folder that is then left."""
    keys = {"kind": "sum", "part": {"head": {"kind": "scalar", "model": checkpoint().name, "weight": 2}}}
    on_terminate, working_folder = signal.getsignal(signal.SIGTERM), os.getcwd()
    with chdir(checkpoint().parent), joining.join_cluster({"model": keys}, min(psutil.cpu_count(), 2), None) as started:
        os.chdir(working_folder)
        processes = descendants("raylet") + descendants("gcs_server")
        yield started
    signal.signal(signal.SIGTERM, on_terminate)
    assert not psutil.wait_procs(processes, timeout=60)[1]


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def invoke_on(cluster, *arguments):
    """Runs a command that is handed the shared cluster, in place of one that it starts."""
    with patch.object(joining, "join_cluster", return_value=nullcontext(cluster)):
        return invoke(*arguments, "--model", "that of the cluster", "--workers", cluster.engines)


def descendants(title=""):
    """Returns the processes under this one whose command line holds `title`."""
    found = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found += [child] * (title in " ".join(child.cmdline()))
    return found


def listening(processes):
    addresses = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            addresses |= {socket.laddr.ip for socket in process.net_connections() if socket.status == "LISTEN"}
    return {address.removeprefix("::ffff:") for address in addresses}


def test_each_engine_gets_a_gpu_or_an_even_share_of_cores():
    nodes = [{"CPU": 8.0}, {"CPU": 8.0, "GPU": 2.0}, {"CPU": 8.0}]
    assert engine_resources(nodes, 2, "auto") == {"num_gpus": 1, "num_cpus": 1}
    assert [engine_resources(nodes, engines, "cpu")["num_cpus"] for engines in (1, 3, 4, 24)] == [8, 8, 4, 1]
    with pytest.raises(sidebranch.InputError, match="3 engines need a GPU each, but the Ray cluster has 2"):
        engine_resources(nodes, 3, "auto")


def test_a_prompts_records_share_a_batch_within_a_bound():
    records = (Record({"prompt": prompt, "response": "r"}, "", 1) for prompt in "aaabbcc" + "d" * 10)
    batches = in_batches((parse_task(record, OutputOptions(), False) for record in records), 2, Traits())
    prompts = ["".join(task.prompt[0]["content"] for task in batch) for batch in batches]
    assert prompts == ["aaa", "bb", "cc", "d" * 8, "dd"]


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    """Gives the status and the one line with which `score` ends, and fails if it starts or joins Ray."""
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started"))
    (file := tmp_path / "in.csv").write_text("prompt,response\na,b\n")

    def run(model, *flags):
        result = invoke("score", file, "--model", model, *flags)
        [line] = result.stderr.splitlines()
        return f"{result.exit_code} {line}"

    return run


def test_what_ray_cannot_do_is_refused_before_it_starts(refusal):
    assert re.match("2 .*needs --workers", refusal("m", "--ray-address", "auto"))
    assert re.match("2 .*its own GPU", refusal("m", "--workers", 2, "--device", "cuda:1"))
    assert re.match("2 .*--replicas", refusal("http://127.0.0.1:1", "--workers", 2))


def test_a_model_that_cannot_score_is_refused_before_ray_starts(refusal, checkpoint):
    assert re.match("2 .*no reward head", refusal(checkpoint(head=False), "--workers", 1))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"kind": "scalar", "modle": "m"}, "unknown key 'modle'"),
        ({"kind": "scalar", "model": "./absent"}, "no such folder"),
        ({"kind": "scalar", "model": "."}, "has no config.json"),
        ({"kind": "scalar", "model": "model", "dtype": "int8"}, "dtype must be one of"),
        ({"kind": "implicit", "model": "model", "reference": "./absent"}, "no such folder"),
        ({"kind": "structural", "model": "model", "generator": "./absent"}, "no such folder"),
        ({"kind": "sum", "part": {"a": {"kind": "scalar", "model": "./absent"}}}, "no such folder"),
        ({"kind": "structure", "tags": [1]}, "cannot name a tag"),
    ],
)
def test_a_wrong_recipe_is_refused_before_a_cluster_is_joined(keys, cause, refusal, checkpoint, tmp_path):
    (tmp_path / "model").symlink_to(checkpoint())
    path = tiny.write_recipe(tmp_path / "r.toml", **keys)
    assert re.match(f"2 .*{cause}", refusal(path, "--workers", 1, "--ray-address", "127.0.0.1:1"))


def test_the_machine_that_joins_a_cluster_needs_no_gpu_and_reads_no_weights(checkpoint, monkeypatch):
    monkeypatch.setattr(joining, "_connected", Mock(side_effect=ConnectionAbortedError("the checks have passed")))
    monkeypatch.setattr("sidebranch.checkpoints.checkpoint.Checkpoint.tensor", None)
    options = {"model": checkpoint(), "device": "cuda", "backend": "triton"}
    with pytest.raises(ConnectionAbortedError, match="passed"), joining.join_cluster(options, 1, "theirs"):
        pass


def test_a_process_that_dies_while_it_loads_the_model_is_reported():
    assert "died, with status 9" in str(try_in_a_child(partial(os._exit, 9)))


def test_a_ray_without_the_method_that_is_patched_is_refused(refusal, monkeypatch):
    monkeypatch.delattr("ray._private.node.Node.start_api_server")
    assert re.match(r"1 .*Ray [\d.]+ has no .*start_api_server.*pip install", refusal("m", "--workers", 1))


def test_the_installed_ray_is_one_that_the_project_pins():
    extras = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    [pin] = (each.specifier for each in map(Requirement, extras["ray"]) if each.name == "ray")
    tested = Version(version("ray"))
    assert [f"{tested.major}.{tested.minor + step}" in pin for step in (-1, 0, 1)] == [False, True, False]


def test_a_batch_that_kills_every_worker_ends_the_job_and_names_its_record(monkeypatch):
    from sidebranch.cluster import data

    monkeypatch.setattr(data.ray, "get", lambda value: value)
    tries = SimpleNamespace(count=SimpleNamespace(remote=data._TryCounter().count))
    worker = data._Worker(lambda: sidebranch.load({"kind": "reasoning"}), False, False, tries)
    row = data._pickle_row(
        [parse_task(Record({"prompt": "a", "response": "b"}, "in.csv, record 7", 1), OutputOptions(), False)]
    )
    errors = [outcome.error for _ in range(4) for outcome in data._unpickle_rows(worker(row))[0]]
    assert errors[:3] == [None] * 3
    assert "in.csv, record 7: 3 workers died" in str(errors[3])


def test_a_rollouts_cuts_reach_one_replica_and_come_back_in_order(scalar):
    from sidebranch.cluster.replicas import Replicas

    prompts = ["river", "stone", "light", "river"]
    with closing(LocalEngine(lambda: scalar)) as engine:
        handle = Mock(**{"options.return_value.remote": lambda call, _: engine.score(pickle.loads(pickle.dumps(call)))})
        replicas = Replicas(handle, "name", SimpleNamespace(infos={"": engine.info}, engines=2), "")
        answer = asyncio.run(replicas.score(by_turn(make_call([], prompts, ROLLOUTS, None), engine.info)))
    assert 1 < handle.options.call_count <= 3
    assert answer.evaluation.scores == pytest.approx(np.concatenate(scalar.score_turns(prompts, ROLLOUTS)), abs=1e-5)


def test_a_comparisons_group_reaches_one_replica_whole(checkpoint):
    from sidebranch.cluster.replicas import Replicas

    reward = sidebranch.load({"kind": "compare", "min_mass": 0, "model": checkpoint(head=False)})

    async def score(call, _):
        return Answer(reward.evaluate_and_warn(pickle.loads(pickle.dumps(call))), reward.stats)

    handle = Mock(**{"options.return_value.remote": score})
    replicas = Replicas(handle, "name", SimpleNamespace(infos={"": reward.describe()}, engines=2), "")
    prompts, responses = ["river", "stone", "light"] * 3, tiny.WORDS[:9]
    answer = asyncio.run(replicas.score(make_call([], prompts, responses, None)))
    assert handle.options.call_count > 1
    assert answer.evaluation.scores == pytest.approx(reward.score(prompts, responses), abs=1e-5)


def test_a_new_cluster_stays_on_loopback_and_has_no_api_server(cluster):
    assert listening(descendants()) == {"127.0.0.1"}
    assert not descendants("dashboard.py")  # It would ask for the cloud's metadata.


def test_eval_on_a_worker_gives_the_figures_and_scores_of_this_process(cluster, checkpoint, tmp_path):
    pairs = [{"prompt": "river?", "chosen": word, "rejected": "no"} for word in tiny.WORDS[:8]]
    (file := tmp_path / "in.json").write_text(json.dumps(pairs))
    summary = json.loads(invoke_on(cluster, "eval", file, "--output", tmp_path / "out.jsonl").stdout)
    local = json.loads(invoke("eval", file, "--model", checkpoint(), "--device", "cpu").stdout)
    assert (summary["pairs"], summary["accuracy"]) == (8, local["accuracy"])
    scores = [json.loads(line)["score_chosen"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert scores == pytest.approx(2 * reference.scalar_scores(checkpoint(), ["river?"] * 8, tiny.WORDS[:8]), abs=1e-4)


def test_workers_score_a_folder_of_shards_in_order(cluster, scalar, tmp_path):
    for number, word in enumerate(words := tiny.WORDS[:12]):
        (tmp_path / f"shard-{number}.jsonl").write_text(json.dumps({"prompt": "river?", "response": word}))
    lines = invoke_on(cluster, "score", tmp_path, "--score-field", "mine").stdout.splitlines()
    assert [json.loads(line)["mine"] for line in lines] == pytest.approx(2 * scalar.score("river?", words), abs=1e-4)


def test_a_worker_scores_turns(cluster, scalar, tmp_path):
    (file := tmp_path / "in.json").write_text(json.dumps([{"prompt": "river?", "response": ROLLOUTS[0]}]))
    record = json.loads(invoke_on(cluster, "score", file, "--turns").stdout)
    assert record["turn_scores"] == pytest.approx(2 * scalar.score_turns("river?", ROLLOUTS[:1])[0], abs=1e-4)


@two_cores
def test_with_a_worker_killed_every_record_comes_once_and_in_order(cluster, scalar, serve, tmp_path):
    generator, output, url = random.Random(0), tmp_path / "out.jsonl", serve(scalar).url
    prompts = [tiny.text(generator, 20) for _ in range(200)]
    records = [{"id": i, "prompt": prompts[i // 4], "response": tiny.text(generator, 20)} for i in range(800)]
    records[700]["response"] = "stone " * 5000
    (file := tmp_path / "in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records) + "{torn\n")

    def load():
        """Gives a client, which starts quickly since it imports no torch. The first to reach record 300 is killed."""
        reward = sidebranch.load(url)
        evaluate = reward.evaluate
        (tmp_path / f"worker-{os.getpid()}").touch()

        def evaluate_or_die(call, job):
            if any(exchange.prompt[0]["content"] == prompts[300 // 4] for exchange in call.exchanges):
                with suppress(FileExistsError):
                    (tmp_path / "killed").mkdir()
                    os.kill(os.getpid(), signal.SIGKILL)
            return evaluate(call, job)

        reward.evaluate = evaluate_or_die
        return {"": reward}

    result = invoke_on(replace(cluster, load_all=load), "score", file, "--output", output, "--skip-bad")
    assert (result.exit_code, "Scored 799 responses of 799 records" in result.stderr) == (0, True), result.stderr
    assert (tmp_path / "killed").exists()
    assert len(list(tmp_path.glob("worker-*"))) >= 2
    *results, torn = map(json.loads, output.read_text().splitlines())
    assert [result["id"] for result in results] == list(range(800))
    assert "record 701" in results.pop(700)["sidebranch_error"]
    assert "record 801" in torn["sidebranch_error"]
    expected = scalar.score(*([result[name] for result in results] for name in ("prompt", "response")))
    assert [result["score"] for result in results] == pytest.approx(expected, abs=1e-4)


@two_cores
def test_replicas_keep_a_teachers_group_on_one_replica(cluster, checkpoint):
    import ray

    folder, generator = checkpoint(head=False), np.random.default_rng(0)
    prompts = generator.integers(4, 352, (6, 100)).tolist() * 4
    responses = generator.integers(4, 352, (24, 40)).tolist()
    sequences = [prompt + response for prompt, response in zip(prompts, responses, strict=True)]
    expected = reference.log_probs(folder, sequences)
    flags = "--reference", "none", "--dtype", "float32", "--ray-address", ray.get_runtime_context().gcs_address
    with servers.as_a_command(folder, "--replicas", 2, *flags) as server:
        body = {"sampling_params": {"max_new_tokens": 0}, "return_logprob": True, "logprob_start_len": 0}
        outputs = [server.json("/generate", body | {"input_ids": ids}) for ids in sequences[:12]]
        outputs += server.json("/generate", body | {"input_ids": sequences[12:]})
        for output, right in zip(outputs, expected, strict=True):
            assert [row[0] for row in output["meta_info"]["input_token_logprobs"][1:]] == pytest.approx(right, abs=1e-4)
        assert server.metric("sidebranch_computed_tokens_total") < 1.1 * reference.distinct_tokens(sequences)

        remote = sidebranch.load(server.url)
        for result, right in zip(remote.log_probs(prompts, responses, top_k=2), expected, strict=True):
            assert result.values == pytest.approx(right[-40:], abs=1e-4)
        with pytest.raises(sidebranch.InputError, match=r"^response 5: .*token id 352"):
            remote.log_probs(prompts[:6], [*responses[:5], [352]])
    wait_until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"])


def test_a_replica_serves_several_rewards(cluster, checkpoint):
    import ray

    folders, address = {"a": checkpoint(), "b": checkpoint(seed=1)}, ray.get_runtime_context().gcs_address
    flags = "--model", f"b={folders['b']}", "--replicas", 1, "--ray-address", address
    with servers.as_a_command(f"a={folders['a']}", *flags) as server:
        for count, (name, folder) in enumerate(folders.items(), 1):
            prompts, responses = ["river?"] * count, tiny.WORDS[:count]
            scores = sidebranch.load(f"{server.url}/{name}").score(prompts, responses)
            assert scores == pytest.approx(reference.scalar_scores(folder, prompts, responses), abs=1e-4)
            assert server.metric("sidebranch_scores_count", reward=name) == count
        assert server.ask("/health").status_code == 200


@two_cores
def test_replicas_answer_typed_questions_where_the_state_is_cached(cluster, checkpoint, tmp_path):
    import ray

    folder = checkpoint(head=False)
    recipe = tiny.write_recipe(tmp_path / "judge.toml", kind="judge", model=folder, min_mass=0, dtype="float32")
    question = {"type": "score", "instructions": "How deep?", "criteria": ["dry", "deep"]}
    bodies = [{"state": f"{word} " + "the river " * 60, "questions": {"q": question}} for word in tiny.WORDS[:6]]
    flags = "--replicas", 2, "--ray-address", ray.get_runtime_context().gcs_address
    with servers.as_a_command(recipe, *flags) as server:
        computed = []
        for _ in range(2):
            scores = [server.json("/v1/systemone", body)["answers"]["q"]["score"] for body in bodies]
            computed.append(server.metric("sidebranch_computed_tokens_total"))
        masses = [option_masses(folder, body)["q"] for body in bodies]
        assert scores == pytest.approx([deep / (dry + deep) for dry, deep in masses], abs=1e-4)
        assert computed[0] - (computed[1] - computed[0]) >= 6 * 120  # No state was computed again.
        reply = server.ask("/v1/systemone", bodies[0] | {"state": "stone " * 5000})
        assert (reply.status_code, "max_length" in reply.text) == (400, True)
    wait_until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"])


@two_cores
def test_replicas_at_a_ray_address_keep_a_prompt_on_one_replica_and_survive_a_kill(cluster, checkpoint):
    import ray

    tokenizer, generator, address = tiny.make_tokenizer(), random.Random(0), ray.get_runtime_context().gcs_address
    with servers.as_a_command(checkpoint(), "--replicas", 2, "--ray-address", address) as server:
        for route in ("/v1/score", "/get_reward", "/classify"):
            prompts, before = (
                [tiny.text(generator, 80) for _ in range(4)],
                server.metric("sidebranch_computed_tokens_total"),
            )
            pairs = [(prompt, response) for response in tiny.WORDS[:6] for prompt in prompts]
            scores = [traffic.score_in(server.json(route, traffic.request(route, tokenizer, *pair))) for pair in pairs]
            assert scores == pytest.approx(reference.scalar_scores(checkpoint(), *zip(*pairs, strict=True)), abs=1e-4)
            distinct = reference.distinct_tokens(reference.chat_ids(tokenizer, *pair) for pair in pairs)
            assert server.metric("sidebranch_computed_tokens_total") - before < 1.1 * distinct

        remote, (prompts, responses) = sidebranch.load(server.url), tiny.candidates(prompts=8, responses=1)
        with pytest.raises(sidebranch.InputError, match=r"^response 2: with its prompt"):
            remote.score(["a", "b", "a"], ["a", "b", "stone " * 5000])
        first, _ = replicas = descendants("ServeReplica")
        assert not psutil.Process(server.process.pid).children()  # It has started no cluster.
        assert listening(set(descendants()) - set(replicas)) == {"127.0.0.1"}
        assert {replica.nice() for replica in replicas} == {psutil.Process().nice()}
        deep = {"role": "user", "content": "a", "x": json.loads("[" * 700 + "]" * 700)}
        assert server.ask("/v1/score", {"prompts": [deep], "responses": ["b"]}).status_code == 400
        first.kill()
        expected = reference.scalar_scores(checkpoint(), prompts, responses)
        assert remote.score(prompts, responses) == pytest.approx(expected, abs=1e-4)
        assert server.json("/health") == {"status": "ok"}
        server.process.terminate()
        assert server.process.wait(120) == 0
    # The command leaves the cluster running, and as it found it.
    wait_until(lambda: not descendants("ServeReplica") and not descendants("ServeController"))
    wait_until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"])


@two_cores
def test_a_tensor_parallel_engine_runs_in_a_placement_group_and_survives_a_ranks_death(cluster, checkpoint, tmp_path):
    import ray

    from sidebranch.cluster.replicas import start_replicas

    def load():
        assert ray.util.get_current_placement_group().bundle_specs == [{"CPU": 2}]
        reward = sidebranch.load(folder, tensor_parallel=2)
        if not (marker := tmp_path / "killed").exists():  # The first worker loses a rank, and Ray must replace it.
            marker.touch()
            reward.engine.runners[0].group.ranks.processes[1].kill()
        return {"": reward}

    folder = checkpoint()
    split = joining.Cluster(load, 1, {"num_gpus": 0, "num_cpus": 2}, {"": sidebranch.load(folder).describe()}, ranks=2)
    expected = pytest.approx(reference.scalar_scores(folder, ["river?"], ["yes"]), abs=1e-4)
    (file := tmp_path / "in.json").write_text(json.dumps([{"prompt": "river?", "response": "yes"}]))
    assert [json.loads(invoke_on(split, "score", file).stdout)["score"]] == expected
    with start_replicas(split) as replicas:
        assert asyncio.run(replicas[""].score(make_call([], "river?", ["yes"], None))).evaluation.scores == expected
        assert len(descendants("runtime.parallel.processes")) == 2
    wait_until(lambda: not descendants("runtime.parallel.processes"))
    wait_until(lambda: {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"})
