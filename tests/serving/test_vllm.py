"""The routes and fields of vLLM's score, rerank and pooling schemas."""

import numpy as np
import pytest
from transformers import AutoTokenizer

import sidebranch
from testing import reference

DOCUMENTS = ["yes", "no", "maybe"]
CHAT = [{"role": "user", "content": "river?"}, {"role": "assistant", "content": "yes"}]
BODIES = {
    "/score": {"text_1": "river?", "text_2": "yes"},
    "/v1/score": {"queries": "river?", "documents": "yes"},
    "/rerank": {"query": "river?", "documents": "yes"},
    "/classify": {"messages": CHAT},
    "/pooling": {"messages": CHAT},
}
OPTIONAL = (
    *("model", "user", "use_activation", "activation", "softmax", "normalize", "truncate_prompt_tokens", "task"),
    *("truncation_side", "chat_template", "chat_template_kwargs", "tools", "instruction", "mm_processor_kwargs"),
    *("cache_salt", "dimensions", "top_n", "return_documents", "max_tokens_per_doc", "encoding_format"),
)


@pytest.fixture
def right(checkpoint):
    return reference.scalar_scores(checkpoint(), ["river?"] * 3, DOCUMENTS)


def sigmoid(values):
    return 1 / (1 + np.exp(-values))


def only_score(reply):
    [item] = reply.get("data") or reply["results"]
    return np.ravel(next(item[key] for key in ("score", "relevance_score", "probs", "data") if key in item))[0]


def test_score_takes_each_pair_of_names_and_gives_the_sigmoid(serve, scalar, right):
    server = serve(scalar)
    for route in ("/score", "/v1/score"):
        for first, second in ("text_1", "text_2"), ("data_1", "data_2"), ("queries", "documents"), ("queries", "items"):
            for queries in ("river?", ["river?"], ["river?"] * 3):
                data = server.json(route, {first: queries, second: DOCUMENTS})["data"]
                assert [(item["index"], item["object"]) for item in data] == [(index, "score") for index in range(3)]
                assert [item["score"] for item in data] == pytest.approx(sigmoid(right), abs=1e-4)


def test_the_three_rerank_routes_give_raw_scores_for_each_form_of_document(serve, scalar, right):
    server, documents = (
        serve(scalar),
        ["yes", {"text": "no", "id": 7}, {"content": [{"type": "text", "text": "maybe"}]}],
    )
    for route in ("/rerank", "/v1/rerank", "/v2/rerank"):
        results = server.json(route, {"query": "river?", "documents": documents})["results"]
        assert [each["document"]["text"] for each in results] == [DOCUMENTS[at] for at in np.argsort(-right)]
        assert [each["relevance_score"] for each in results] == pytest.approx(sorted(right)[::-1], abs=1e-4)


def test_each_name_of_the_activation_is_honoured_and_nulls_and_unknown_fields_are_ignored(serve, scalar, right):
    server = serve(scalar)
    for route, body in BODIES.items():
        for name in ("use_activation", "activation", "softmax", "normalize"):
            for value, score in ((False, right[0]), (True, sigmoid(right[0]))):
                assert only_score(server.json(route, body | {name: value})) == pytest.approx(score, abs=1e-4)
        default = right[0] if route == "/rerank" else sigmoid(right[0])
        harmless = {"priority": 0, "request_id": "a", "max_tokens_per_query": 0, "add_special_tokens": False, "x": 1}
        reply = server.json(route, body | dict.fromkeys(OPTIONAL) | harmless)
        assert only_score(reply) == pytest.approx(default, abs=1e-4)


def test_a_field_that_would_change_the_tokens_is_refused_by_name(serve, scalar):
    server = serve(scalar)
    for route, body in BODIES.items():
        for fields, cause in [
            ({"truncate_prompt_tokens": 5}, "truncate_prompt_tokens"),
            ({"truncate_prompt_tokens": -1, "truncation_side": "left"}, "truncation_side"),
            ({"max_tokens_per_doc": 5}, "max_tokens_per_doc"),
            ({"max_tokens_per_query": 5}, "max_tokens_per_query"),
            ({"padding": "max_length"}, "padding"),
            ({"add_generation_prompt": True}, "add_generation_prompt"),
            ({"continue_final_message": True}, "continue_final_message"),
            ({"chat_template": "a"}, "chat_template is not supported"),
            ({"chat_template_kwargs": {"chat_template": "a"}}, "cannot set chat_template"),
            ({"chat_template_kwargs": {"add_generation_prompt": True}}, "cannot set add_generation_prompt"),
        ]:
            reply = server.ask(route, body | fields)
            assert (reply.status_code, cause in reply.text) == (400, True), (route, reply.text)


def test_a_body_that_could_be_misread_is_refused(serve, scalar):
    server, image = serve(scalar), {"content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    for route, body, cause in [
        ("/score", {"text_1": ["a", "b"], "text_2": DOCUMENTS}, "2 queries for 3 documents"),
        ("/score", {"text_1": "a"}, "text_1 and text_2"),
        ("/score", {"text_1": "a", "text_2": [1, 2]}, "token ids are not taken"),
        ("/score", {"text_1": "a", "text_2": CHAT}, "is a chat's message"),
        ("/rerank", {"query": "a", "documents": ["b", image]}, "response 1: message 0 of it has a part"),
        ("/v1/score", {"prompts": "a", "responses": ["b"], "softmax": True}, "unknown field 'softmax'"),
        ("/classify", {"messages": CHAT, "add_special_tokens": True}, "add_special_tokens"),
        ("/classify", {"input": "a", "chat_template_kwargs": {"tone": "a"}}, "input is templated already"),
    ]:
        reply = server.ask(route, body)
        assert (reply.status_code, cause in reply.text) == (400, True), reply.text


def test_tools_and_variables_reach_the_template_on_each_route(serve, qwen_like):
    server, tools = serve(sidebranch.load(qwen_like, dtype="float32")), [{"function": {"name": "tide"}}]
    tokenizer = AutoTokenizer.from_pretrained(qwen_like)
    text = tokenizer.apply_chat_template(CHAT, tools=tools, tone="Calm.", instruction="Judge.", tokenize=False)
    [right] = reference.head_values(qwen_like, [tokenizer(text)["input_ids"]])
    for route, body in BODIES.items():
        variables, fields = {"tone": "Calm."}, {"tools": tools, "softmax": False}
        (variables if "messages" in body else fields)["instruction"] = "Judge."
        reply = server.json(route, body | fields | {"chat_template_kwargs": variables})
        assert only_score(reply) == pytest.approx(right, abs=1e-4)
