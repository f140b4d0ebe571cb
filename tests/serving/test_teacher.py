import json
import math
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pytest

import sidebranch
from sidebranch import InputError, ModelError
from sidebranch.rewards.log_probs import LogProbs
from sidebranch.serving import queue, streaming
from sidebranch.serving.teacher import rows
from testing import reference, traffic
from testing.waiting import wait_until

RANDOM = np.random.default_rng(0)
PROMPT = RANDOM.integers(4, 352, 200).tolist()
RESPONSES = [RANDOM.integers(4, 352, 10 + number).tolist() for number in range(8)]
SEQUENCES = [PROMPT + response for response in RESPONSES]
TEACHER_ROUTES = ["/v1/completions", "/inference/v1/generate", "/generate"]
ROUTES = [*TEACHER_ROUTES, "/v1/log_probs"]


def request(route, ids, k=1, sampling=None, **fields):
    """Returns the body that the route's usual client sends."""
    vllm = {"max_tokens": 1, "temperature": 1.0, "top_p": 1.0, "prompt_logprobs": k} | (sampling or {})
    sglang = {"temperature": 0, "max_new_tokens": 0, "skip_special_tokens": False} | (sampling or {})
    start = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": k}
    return {
        "/v1/completions": {"model": "any", "prompt": ids, **vllm},
        "/inference/v1/generate": {"model": "any", "token_ids": ids, "sampling_params": vllm},
        "/generate": {"input_ids": ids, "sampling_params": sglang, **start},
        "/v1/log_probs": {"prompt_ids": [5], "response_ids": [ids], "top_k": k},
    }[route] | fields


def actual_values(reply):
    """Reads the actual tokens' values as prime-rl and slime do: from the first entry of each row."""
    if "meta_info" in reply:
        return [entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]]
    first, *others = reply.get("prompt_logprobs") or reply["choices"][0]["prompt_logprobs"]
    assert first is None
    return [next(iter(row.values()))["logprob"] for row in others]


def tables(folder, sequences, temperature=1.0):
    """Returns transformers' log-probabilities for each sequence, as [tokens - 1, vocabulary]."""
    model = reference.language_model(folder)
    return [reference.distributions(model, ids, temperature)[:-1] for ids in sequences]


def assert_rows(table, ids, values, top_ids, top_values):
    """Compares the top k by value, so that near ties may come in either order."""
    top_ids = np.array(top_ids, int)
    np.testing.assert_allclose(np.ravel(values), table[range(len(ids)), ids], atol=1e-4)
    np.testing.assert_allclose(top_values, -np.sort(-table)[:, : top_ids.shape[1]], atol=1e-4)
    np.testing.assert_allclose(top_values, np.take_along_axis(table, top_ids, 1), atol=1e-4)


@pytest.fixture
def folder(checkpoint):
    return checkpoint(head=False)


@pytest.fixture
def teacher(folder):
    return sidebranch.load(folder, reference="none", dtype="float32")


@pytest.mark.parametrize(("k", "chunk_size"), [(100, 0), (1, 3)])
def test_trls_own_client_gets_transformers_values(k, chunk_size, serve, teacher, folder, monkeypatch, caplog):
    from trl.generation import vllm_client

    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda: True)  # Only its weight updates use vLLM.
    monkeypatch.setenv("no_proxy", "*")
    client = vllm_client.VLLMClient(serve(teacher, api_key="secret").url.replace("//", "//user:secret@"))
    found = client.get_sequence_logprobs(SEQUENCES, [200] * 8, k, temperature=0.7, chunk_size=chunk_size)
    names = ("actual_logprobs", "logprob_token_ids", "logprobs")
    for index, table in enumerate(tables(folder, SEQUENCES)):  # vLLM applies no temperature to these rows.
        assert_rows(table[199:], RESPONSES[index], *(found[name][index] for name in names))
    assert caplog.text.count("temperature does not apply") == 1


@pytest.mark.parametrize("k", [0, 1, 100])
def test_a_row_has_the_actual_token_first_and_then_the_top_k(k, serve, teacher, folder):
    ids, route = SEQUENCES[0], "/inference/v1/generate"
    reply = serve(teacher).json(route, request(route, ids, k))
    assert (reply["choices"][0]["token_ids"], reply["usage"]["completion_tokens"]) == ([], 0)
    [table] = tables(folder, [ids])
    for token, row, right in zip(ids[1:], reply["prompt_logprobs"][1:], table, strict=True):
        top = np.argsort(-right)[:k].tolist()
        assert next(iter(row)) == str(token)
        assert [entry["logprob"] for entry in row.values()] == pytest.approx(right[list(map(int, row))], abs=1e-4)
        actual, *others = (entry["rank"] for entry in row.values())
        assert actual == (top.index(token) + 1 if token in top else k + 1 if k else None)
        assert others == [rank for rank in range(1, k + 1) if rank != actual]


@pytest.mark.parametrize("start", [0, 200, 209])
def test_sglangs_rows_start_with_a_null_at_logprob_start_len(start, serve, teacher, folder):
    outputs = serve(teacher).json("/generate", request("/generate", SEQUENCES[:2], 3, logprob_start_len=start))
    for ids, output, table in zip(SEQUENCES[:2], outputs, tables(folder, SEQUENCES[:2]), strict=True):
        (first, *actual), (no_top, *top) = (output["meta_info"][f"input_{name}_logprobs"] for name in ("token", "top"))
        assert (first, no_top, output["text"]) == ([None, ids[start], None], None, "")
        assert [entry[1] for entry in actual] == ids[start + 1 :]
        top = np.array(top, float).reshape(-1, 3, 3)
        assert_rows(table[start:], ids[start + 1 :], [entry[0] for entry in actual], top[..., 1], top[..., 0])


@pytest.mark.parametrize("threads", [1, 8])
@pytest.mark.parametrize("route", TEACHER_ROUTES)
def test_a_groups_separate_requests_compute_their_prompt_once(route, threads, serve, folder, checkpoint):
    server = serve(sidebranch.load(folder, reference=checkpoint(head=False, seed=1), dtype="float32"))
    group = [PROMPT + ids for ids in np.random.default_rng(1).integers(4, 352, (8, 64)).tolist()]
    with ThreadPoolExecutor(threads) as pool:
        replies = list(pool.map(lambda ids: server.json(route, request(route, ids, 5)), group))
    for reply, right in zip(replies, reference.log_probs(folder, group), strict=True):
        assert actual_values(reply) == pytest.approx(right, abs=1e-4)
    assert 200 < server.metric("sidebranch_computed_tokens_total") <= 1.1 * reference.distinct_tokens(group)
    assert server.metric("sidebranch_responses_total") == 8
    wait_until(lambda: server.metric("sidebranch_requests_total", route=route, status="200") == 8)
    assert actual_values(server.json(route, request(route, [7]))) == []


@pytest.mark.parametrize("k", [0, 7])
def test_our_client_splits_a_call_and_gets_transformers_values(k, serve, folder, checkpoint):
    other = checkpoint(head=False, seed=1)
    server = serve(sidebranch.load(folder, reference=other, dtype="float32"), max_body=1100, max_queue=6)
    client = sidebranch.load(server.url)
    responses = [*RESPONSES, []]
    for prompts in (PROMPT, [PROMPT[: 100 + index] for index in range(9)]):
        found = client.log_probs(prompts, responses, top_k=np.int64(k), temperature=0.5)
        sequences = [(PROMPT if prompts is PROMPT else prompts[index]) + ids for index, ids in enumerate(responses)]
        expected = (tables(model, sequences, 0.5) for model in (folder, other))
        for result, ids, table, others in zip(found, responses, *expected, strict=True):
            start = len(table) - len(ids)
            assert_rows(table[start:], ids, result.values, result.top_ids, result.top_values)
            np.testing.assert_allclose(result.reference_values, others[start:][range(len(ids)), ids], atol=1e-4)
            assert (result.top_ids.shape, result.top_ids.dtype) == ((len(ids), k), np.int32)
            assert all(array.flags.writeable for array in vars(result).values())
    assert server.metric("sidebranch_requests_total", route="/v1/log_probs") > 4
    assert client.stats.computed_tokens == server.metric("sidebranch_computed_tokens_total")


def test_our_client_names_the_response_at_fault(serve, teacher):
    client = sidebranch.load(serve(teacher, max_body=5000, max_queue=2).url)
    assert client.log_probs([5], []) == []
    assert client.log_probs([5], [[6]])[0].reference_values is None
    for bad, k, cause in [([352], 0, "token id 352"), ([6] * 1024, 0, "max_length"), ([6] * 50, 100, "--max-body")]:
        with pytest.raises(InputError, match=f"^response 3: .*{cause}"):
            client.log_probs([5], [[6], [7], [8], bad], top_k=k)
    client.evaluator._served = "that of another reward"
    with pytest.raises(ModelError, match="now serves a reward with other files"):
        client.log_probs([5], [[6]])


def test_any_arrow_reader_can_read_our_route(serve, teacher, folder):
    server = serve(teacher)
    reply = server.ask("/v1/log_probs", {"prompt_ids": PROMPT, "response_ids": RESPONSES[:1], "top_k": 2})
    columns = pa.ipc.open_stream(reply.content).read_all().to_pydict()
    assert_rows(tables(folder, SEQUENCES[:1])[0][199:], RESPONSES[0], **columns)
    assert not list(pa.ipc.open_stream(server.ask("/v1/log_probs", {"prompt_ids": [5], "response_ids": []}).content))


@pytest.mark.parametrize("route", ROUTES)
def test_bad_input_is_refused_with_its_cause(route, serve, teacher):
    server = serve(teacher, max_body=20_000)
    cases = [
        (request(route, "some text"), 400, "not text" if route in TEACHER_ROUTES else "ids"),
        (request(route, [5, 1.5]), 400, "whole numbers"),
        (request(route, [5, True]), 400, "whole numbers"),
        (request(route, [5, -100]), 400, "outside the vocabulary"),
        (request(route, [5, 352]), 400, "token id 352"),
        (request(route, [5] * 1025), 400, "max_length"),
        (request(route, [5, 6], -1), 400, "greater than or equal to 0"),
        (request(route, [5, 6], 257), 400, "less than or equal to 256"),
        (request(route, [5] * 200, 100), 413, "the limit is 20,000"),
    ]
    unsupported = {"stream": True, "echo": True, "n": 2, "lora_path": "a", "image_data": ["a"], "new_field": 0}
    cases += [(request(route, [5, 6], **{name: value}), 400, name) for name, value in unsupported.items()]
    if route in TEACHER_ROUTES:
        most = "max_new_tokens" if route == "/generate" else "max_tokens"
        cases += [(request(route, [5, 6], sampling={most: count}), 400, "generates nothing") for count in (2, -1, None)]
        cases += [(request(route, [5, 6], sampling={"prompt_logprob_start": 1}), 400, "prompt_logprob_start")]
        cases += [(request(route, []), 400, "is empty"), (request(route, None), 400, "only token ids")]
    if route == "/generate":
        cases += [
            (request(route, [5, 6], logprob_start_len=start), 400, "logprob_start_len") for start in (-1, 2, None)
        ]
    elif route in TEACHER_ROUTES:
        cases += [(request(route, [5, 6], None), 400, "prompt_logprobs is required")]
    else:  # The prompt counts for each response.
        cases += [({"prompt_ids": [5] * 1000, "response_ids": [[]] * 21}, 413, "needs 21,000 values")]
    for body, status, cause in cases:
        reply = server.ask(route, body)
        assert (reply.status_code, cause in reply.text) == (status, True), reply.text
    assert server.ask(route, request(route, [5, 6], stream=False, n=1, image_data=None)).status_code == 200


def test_the_routes_need_the_key_and_an_implicit_reward(serve, scalar):
    server = serve(scalar, api_key="secret")
    for route in ROUTES:
        assert server.ask(route, request(route, [5, 6])).status_code == 401
        reply = server.ask(route, request(route, [5, 6]), headers={"Authorization": "Bearer secret"})
        assert (reply.status_code, "--reference none" in reply.text) == (400, True)
    with pytest.raises(InputError, match="only an implicit reward"):
        sidebranch.load(server.url, api_key="secret").log_probs([5], [[6]])


@contextmanager
def unread_reply(server):
    """Asks for 40 MB of JSON, more than sockets can buffer, and reads only its first bytes."""
    body = request("/v1/completions", [PROMPT] * 20, 256)
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(traffic.raw("/v1/completions", json.dumps(body).encode()))
        assert connection.recv(100).startswith(b"HTTP/1.1 200")
        yield


def test_an_unread_reply_holds_its_share_of_memory_until_its_client_leaves(serve, teacher, monkeypatch):
    monkeypatch.setattr(queue, "_VALUES_HELD", 1)
    server = serve(teacher)
    with unread_reply(server):
        for route, status in [("/generate", 503), ("/v1/log_probs", 429)]:
            reply = server.ask(route, request(route, PROMPT, 256))
            assert (reply.status_code, "Retry-After" in reply.headers) == (status, True)
        server.json("/generate", request("/generate", PROMPT))  # Small requests have their own share.
    wait_until(lambda: server.metric("sidebranch_requests_total", status="499") == 1)
    server.json("/generate", request("/generate", PROMPT, 256))

    monkeypatch.setattr(streaming, "_UNREAD_SECONDS", 0.05)
    with unread_reply(server):
        wait_until(lambda: server.metric("sidebranch_requests_total", status="499") == 2)
        assert server.ask("/v1/log_probs", request("/v1/log_probs", PROMPT, 256)).status_code == 200


class TestWithHeldSteps:
    @pytest.fixture
    def scalar(self, teacher):
        """Makes `held` hold the teacher's steps."""
        return teacher

    def test_sequences_fill_the_queue_and_a_dropped_connection_cancels_them(self, serve, held):
        server, route = serve(held, max_queue=16), "/v1/completions"
        assert server.ask(route, request(route, [[5, 6]] * 17)).status_code == 413
        body = request(route, RANDOM.integers(4, 352, (16, 1000)).tolist())
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(traffic.raw(route, json.dumps(body).encode()))
            wait_until(lambda: held.plans)
            assert server.ask(route, request(route, [5, 6])).status_code == 503
        server.wait_for_queue(0)
        held.let.release(10_000)
        server.json(route, request(route, [5, 6, 7]))
        assert [len(plan.read_rows) for plan in held.plans[1:]] == [2]


def test_the_json_holds_each_float32_exactly():
    values = np.array([-0.0, -1e-30, -3, -1 / 3, -3e38, -math.inf], np.float32)
    result = LogProbs(values, np.empty((6, 0), np.int32), np.empty((6, 0), np.float32))
    text = b"".join(rows.write_rows(rows.sglang_rows, np.arange(6, dtype=np.int32), result))
    assert np.array([entry[0] for entry in json.loads(b"[" + text[1:] + b"]")], np.float32).tolist() == [
        *values[:5].tolist(),
        -9999,
    ]


def test_the_model_list_gives_the_length_that_trl_checks_a_rollout_against(serve, teacher):
    assert serve(teacher).json("/v1/models")["data"][0]["max_model_len"] == 1024
