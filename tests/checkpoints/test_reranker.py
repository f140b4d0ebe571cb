import json

import pytest
import torch
from sentence_transformers import CrossEncoder

import sidebranch
from sidebranch import ModelError
from sidebranch.benchmark.check import check_model
from testing import tiny

QUERY, DOCUMENTS = "the river ?", ["a stone", "seven blue <think>a</think> 42", ""]
TEMPLATE = (
    "{{ mood }}{% for role in ['system', 'query', 'document'] %}<|im_start|>"
    "{{ messages | selectattr('role', 'eq', role) | map(attribute='content') | join }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_end|>\n{% endif %}"
)


def save(folder, template=tiny.CHAT_TEMPLATE, **options):
    tokenizer = tiny.make_tokenizer(template)
    tokenizer.add_tokens(["yes", "no"])
    return tiny.save(folder, model := tiny.make_model("qwen3", head=False, **options), tokenizer), model, tokenizer


@pytest.mark.parametrize("is_tied", [False, True])
def test_qwen3_reranker_is_told_by_its_name_and_read_as_on_its_card(is_tied, tmp_path, serve):
    folder, model, tokenizer = save(tmp_path / "Qwen3-Reranker-0.6B", tie_word_embeddings=is_tied)

    def expected(instruction="Given a web search query, retrieve relevant passages that answer the query"):
        opening = (
            "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct"
            ' provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
        )
        ending = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
        texts = [
            f"{opening}<Instruct>: {instruction}\n<Query>: {QUERY}\n<Document>: {each}{ending}" for each in DOCUMENTS
        ]
        logits = [model(torch.tensor([tokenizer.encode(text)])).logits[0, -1].detach() for text in texts]
        yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
        return pytest.approx([float(row[yes] - row[no]) for row in logits], abs=1e-4)

    reward = sidebranch.load(folder)
    assert reward.score(QUERY, DOCUMENTS) == expected()
    assert reward.stats.computed_tokens < reward.stats.input_tokens / 2
    assert next(check_model({"model": folder})).holds
    chat = [{"role": "system", "content": "Find stones"}, {"role": "user", "content": QUERY}]
    assert reward.score(chat, DOCUMENTS) == expected("Find stones")
    turns = [{"role": "assistant", "tool_calls": [{"function": {"name": "depth"}}]}, {"role": "tool", "content": "9"}]
    document = '<Document>: <tool_call>{"name": "depth"}</tool_call>\n<tool_response>\n9\n</tool_response><|im_end|>'
    assert document in tokenizer.decode(reward.explain(QUERY, [turns])[0].token_ids["reward"])
    with pytest.warns(UserWarning, match="truncated"):
        [cut] = sidebranch.load(folder, max_length=400, overflow="truncate").explain(QUERY, ["stone " * 900])
    assert tokenizer.decode(cut.token_ids["reward"]).endswith("</think>\n\n")
    body = {"query": QUERY, "documents": DOCUMENTS, "instruction": "Find rivers"}
    results = sorted(serve(reward).json("/rerank", body)["results"], key=lambda result: result["index"])
    assert [result["relevance_score"] for result in results] == expected("Find rivers")


@pytest.mark.filterwarnings("ignore:.*runs on transformers itself")
@pytest.mark.parametrize(("backend", "label"), [("auto", None), ("transformers", None), ("auto", [-1, 1])])
def test_a_classifier_that_was_converted_from_it_scores_alike(backend, label, tmp_path):
    original, model, tokenizer = save(tmp_path / "Qwen3-Reranker-0.6B")
    no, yes = model.lm_head.weight.data[tokenizer.convert_tokens_to_ids(["no", "yes"])]
    classifier = tiny.make_model("qwen3", num_labels=2 if label else 1)
    classifier.model, classifier.score.weight.data = model.model, torch.stack([no, yes] if label else [yes - no])
    folder = tiny.save(tmp_path / "Qwen3-Reranker-0.6B-seq-cls", classifier, tokenizer)
    job = "why is the sea salty", ["Rivers carry minerals to it.", "Owls hunt at night."]
    scores = sidebranch.load(folder, backend=backend, label=label).score(*job)
    assert scores == pytest.approx(sidebranch.load(original).score(*job), abs=1e-4)
    if backend == "auto" and not label:
        assert next(check_model({"model": folder})).holds


@pytest.fixture
def cross_encoder(tmp_path):
    folder, _, _ = save(tmp_path / "plain", TEMPLATE)
    encoder = CrossEncoder(str(folder), device="cpu", prompts={"a": "Find stones"}, default_prompt_name="a")
    encoder[0].processing_kwargs = {"chat_template": {"add_generation_prompt": True, "mood": "blue"}}
    return encoder


@pytest.mark.parametrize("has_false_token", [True, False])
def test_sentence_transformers_layout_gives_its_scores(has_false_token, cross_encoder, tmp_path):
    cross_encoder[1].true_token_id, cross_encoder[1].false_token_id = 77, 0 if has_false_token else None
    cross_encoder.save(str(folder := tmp_path / "saved"))
    pairs = [(QUERY, document) for document in DOCUMENTS]
    expected = CrossEncoder(str(folder), device="cpu").predict(pairs, batch_size=1, activation_fn=torch.nn.Identity())
    assert sidebranch.load(folder).score(QUERY, DOCUMENTS) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("1_LogitScore/config.json", {"true_token_id": 9999}, "lacks a token"),
        ("sentence_bert_config.json", {"do_lower_case": True}, "do_lower_case is not supported"),
        ("sentence_bert_config.json", {"modality_config": {}}, "no chat template"),
    ],
)
def test_what_would_change_its_score_is_refused(file, change, cause, cross_encoder, tmp_path):
    cross_encoder.save(str(folder := tmp_path / "saved"))
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | change))
    with pytest.raises(ModelError, match=cause):
        sidebranch.load(folder)
