"""A teacher's log-probabilities beside vLLM's engine and its server, and their memory. All HTTP is on loopback.

vLLM is asked as trainers' clients ask it, with `prompt_logprobs` and one new token, and then it skips its prefix cache.
Its runs are long, so a short trial picks its fastest setting, and only that one runs the jobs.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from statistics import median

import numpy as np
import pytest
from trl.generation import vllm_client

import sidebranch
from bench.memory import peak_growth
from bench.models import MODEL
from bench.test_serving import COMPUTED
from bench.vllm_processes import engines_for_each_setting, vllm_server
from performance.figures import Figure
from sidebranch.benchmark.comparison import Comparison, Rounds, alternate, compare
from sidebranch.benchmark.tolerances import within
from sidebranch.benchmark.workloads import Pattern, TeacherWorkload
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.planning.request import common_prefix
from sidebranch.rewards.log_probs import LogProbs
from testing import reference, servers, tiny

# A shape is a prompt's tokens, the number of its responses, and each one's tokens.
LONG_PROMPT = 1024, 8, 128
LONG_RESPONSES = 100, 4, 512
TRIAL = 1024, 2, 128
WARM_UP = 100, 2, 20
SERVED_TOP_K = 100  # TRL's default

load_teacher = partial(sidebranch.load, reference="none", device="cpu", dtype="float32")
serve_teacher = partial(servers.as_a_command, MODEL, "--reference", "none", "--device", "cpu", "--dtype", "float32")


def draw_texts(shape, prompts=1):
    prompt, count, response = shape
    return Pattern("implicit", (prompt, prompt), count, (response, response), (1, 1)).make(prompts)


def draw_jobs(shape, top_k, count=1):
    """Returns jobs of one prompt each, which differ, so that each meets a cold cache."""
    return TeacherWorkload.of(draw_texts(shape, count), Checkpoint(MODEL).tokenizer, top_k).by_prompt()


def as_sequences(job):
    """Returns whole sequences and their prompts' lengths, which is how vLLM's clients hold a job."""
    sequences = [prompt + response for prompt, response in zip(job.prompts, job.responses, strict=True)]
    return sequences, list(map(len, job.prompts))


def ask_reward(reward, job):
    results = reward.log_probs(job.prompts, job.responses, top_k=job.top_k)
    return {key: np.concatenate([vars(each)[key] for each in results]) for key in ("values", "top_ids", "top_values")}


def ask_engine(engine, job):
    return engine.log_probs(*as_sequences(job), job.top_k)


def ask_trl(client, job, **options):
    return client.get_sequence_logprobs(*as_sequences(job), top_logprobs=job.top_k, **options)


def rows_of_trl(reply):
    keys = {"values": "actual_logprobs", "top_ids": "logprob_token_ids", "top_values": "logprobs"}
    rows = {ours: np.concatenate(reply[theirs]) for ours, theirs in keys.items()}
    return rows | {"values": rows["values"][:, 0]}


def require_same_rows(ours, theirs):
    """Checks the values, the top values, and the top ids, which may differ only where two tokens are tied."""
    agreements = {"values": within(ours["values"], theirs["values"])}
    if np.size(theirs["top_ids"]) or np.size(ours["top_ids"]):
        agreements["top values"] = within(ours["top_values"], theirs["top_values"])
        is_same = ours["top_ids"][:, :, None] == np.array(theirs["top_ids"])[:, None, :]  # [rows, our k, their k]
        # An id that they lack must be tied with their last one.
        ranks = np.where(is_same.any(2), is_same.argmax(2), -1)
        agreements["top ids"] = within(ours["top_values"], np.take_along_axis(np.array(theirs["top_values"]), ranks, 1))
    for name, agreement in agreements.items():
        print(f"{name}: within {agreement.difference:.1e}")
        agreement.require()


def require_same_rounds(ours, theirs, read=dict):
    for our_reply, their_reply in zip(ours.scores, theirs.scores, strict=True):
        require_same_rows(read(our_reply), read(their_reply))


def on_each(items, ask):
    """Returns a run that takes the next job, or the next client, each time."""
    return partial(next, map(ask, items))


def distinct_tokens(job):
    sequences = [np.array(ids) for ids in sorted(as_sequences(job)[0])]
    return sum(map(len, sequences)) - sum(common_prefix(*neighbours) for neighbours in pairwise(sequences))


def add_speed_up(report, row, comparison, target):
    [theirs] = comparison.baselines.values()
    report.add_speed_ups("teacher", row, comparison, vllm=(comparison.baselines, target))
    report.add("teacher", row, vllm_seconds=Figure(median(theirs.seconds), "s"))


@pytest.fixture(scope="module")
def teacher():
    reward = load_teacher(MODEL, templated=True)
    for top_k in (0, SERVED_TOP_K):
        ask_reward(reward, *draw_jobs(WARM_UP, top_k))
    return reward


@pytest.fixture(scope="module")
def engine(teacher, pytestconfig):
    """vLLM's engine in its fastest setting. It starts after the teacher, which downloads the model."""
    with engines_for_each_setting(MODEL, "float32", "log_probs", pytestconfig) as engines:
        for each in engines.values():
            ask_engine(each, *draw_jobs(WARM_UP, 32))
        [job] = draw_jobs(TRIAL, 32)
        trial = alternate({name: partial(ask_engine, each, job) for name, each in engines.items()}, rounds=2)
        print(*(f"{name}: {median(rounds.seconds):.2f} s" for name, rounds in trial.items()), sep="\n")
        yield engines[Comparison(Rounds(), trial).fastest()]


@pytest.fixture(scope="module")
def server():
    with serve_teacher() as started:
        yield started


@pytest.fixture(scope="module")
def new_jobs():
    """Returns a function that gives jobs which our server has not seen, since no route clears its cache."""
    used = 0

    def take(count, top_k=SERVED_TOP_K):
        nonlocal used
        used += count
        return draw_jobs(LONG_PROMPT, top_k, used + 1)[-count:]  # The first prompt starts as the warm-up's does.

    return take


@pytest.fixture
def connect(monkeypatch):
    """Returns a function that gives TRL's client for a server, after one call that warms the server up."""
    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda: True)  # Only its weight updates use vLLM.
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def client_of(server):
        client = vllm_client.VLLMClient(server.url)
        ask_trl(client, draw_jobs(WARM_UP, SERVED_TOP_K, 2)[1])  # The first prompt starts as the timed job's does.
        return client

    return client_of


def test_the_actual_tokens_and_the_dpo_reward(teacher, engine, rounds, report):
    """With no reference, the DPO reward is the mean of the same values, so one run of vLLM serves both."""
    texts = draw_texts(LONG_PROMPT)
    [job] = draw_jobs(LONG_PROMPT, 0)

    def dpo_reward():
        teacher.clear_cache()
        return teacher.score(texts.prompts, texts.responses)

    runs = {"actual": partial(ask_reward, teacher, job), "vLLM": partial(ask_engine, engine, job), "dpo": dpo_reward}
    results = alternate(runs, rounds, reset=teacher.clear_cache)
    vllm = results.pop("vLLM")
    require_same_rounds(results["actual"], vllm)
    within(results["dpo"].scores, np.reshape(vllm.scores[0]["values"], (len(job.responses), -1)).mean(1)).require()
    for row, target in {"actual": 5.5, "dpo": 6}.items():
        add_speed_up(report, row, Comparison(results[row], {"vLLM": vllm}), target)


@pytest.mark.parametrize(("row", "shape", "target"), [("top", LONG_PROMPT, 5), ("long_responses", LONG_RESPONSES, 1.4)])
def test_the_top_32(row, shape, target, teacher, engine, rounds, report):
    [job] = draw_jobs(shape, 32)
    baselines = {"vLLM": partial(ask_engine, engine, job)}
    comparison = compare(partial(ask_reward, teacher, job), baselines, rounds, reset=teacher.clear_cache)
    require_same_rounds(comparison.ours, comparison.baselines["vLLM"])
    add_speed_up(report, row, comparison, target)


def test_trls_client_on_both_servers(engine, connect, rounds, report):
    """The times include the client's reading of the JSON. Each round has a new server of ours, for a cold cache."""
    [job] = draw_jobs(LONG_PROMPT, SERVED_TOP_K)
    with vllm_server(MODEL, "float32", engine.setting, "--max-logprobs", SERVED_TOP_K) as vllm, ExitStack() as stack:
        with vllm.awake():
            their_client = connect(vllm)

        def ask_vllm():
            with vllm.awake():
                return ask_trl(their_client, job)

        clients = [connect(stack.enter_context(serve_teacher())) for _ in range(rounds)]
        comparison = compare(on_each(clients, partial(ask_trl, job=job)), {"vLLM": ask_vllm}, rounds)
    require_same_rounds(comparison.ours, comparison.baselines["vLLM"], rows_of_trl)
    add_speed_up(report, "served", comparison, 3)


@pytest.mark.parametrize(("row", "at_once"), [("one_by_one", 1), ("at_once", 8)])
def test_separate_requests_share_their_prompt(row, at_once, server, teacher, connect, new_jobs, report):
    client = connect(server)
    [job] = new_jobs(1)
    before = server.metric(COMPUTED)
    reply = ask_trl(client, job, chunk_size=1, max_concurrent_requests=at_once)
    computed = server.metric(COMPUTED) - before
    require_same_rows(rows_of_trl(reply), ask_reward(teacher, job))
    assert computed > 0.9 * distinct_tokens(job), "the server's cache was not cold"
    report.add("teacher_costs", row, measured=Figure(computed / distinct_tokens(job), "%", at_most=1.1))


def test_our_client_against_the_call_in_process(server, teacher, new_jobs, rounds, report):
    client = sidebranch.load(server.url)
    ask_reward(client, *draw_jobs(WARM_UP, SERVED_TOP_K))
    jobs = new_jobs(rounds)
    baselines = {"in process": on_each(jobs, partial(ask_reward, teacher))}
    comparison = compare(on_each(jobs, partial(ask_reward, client)), baselines, rounds, reset=teacher.clear_cache)
    require_same_rounds(comparison.ours, comparison.baselines["in process"])
    report.add("teacher_costs", "client", measured=Figure.speed_up(comparison, at_least=0.85, unit="%"))


def measure_memory(folder, prompt, responses):
    reward = load_teacher(folder)
    reward.log_probs(prompt, [responses[0][:2]], top_k=SERVED_TOP_K)  # The weights are read, and the kernels compile.
    reward.clear_cache()
    return peak_growth(partial(reward.log_probs, prompt, responses, top_k=SERVED_TOP_K))


def test_memory_with_a_large_vocabulary(report, tmp_path):
    """The model has SmolLM2-135M's width and two layers. Its KV, 25 MB, is counted too. All logits would be 4.9 GB."""
    vocabulary = 150_000
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    model = tiny.make_model(
        head=False,
        vocab_size=vocabulary,
        num_hidden_layers=2,
        max_position_embeddings=2048,
        tie_word_embeddings=True,
        **sizes,
    )
    prompt = [1]
    responses = np.random.default_rng(0).integers(vocabulary, size=(8, 1024)).tolist()
    # A new process has no freed memory that the call could reuse unseen.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        results, growth = process.submit(measure_memory, tiny.save(tmp_path, model), prompt, responses).result()
    assert [each.top_ids.shape for each in results] == [(1024, SERVED_TOP_K)] * 8
    checked = 128  # transformers holds every logit of the rows that are checked.
    last = results[-1]
    first_rows = LogProbs(last.values[:checked], last.top_ids[:checked], last.top_values[:checked])
    reference.assert_log_probs(first_rows, model, prompt, responses[-1][:checked], SERVED_TOP_K)
    report.add("teacher_costs", "memory", measured=Figure(round(growth), "MB", at_most=300))
