import json
import shutil

import numpy as np
import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import sidebranch
from sidebranch import InputError, ModelError
from sidebranch.rewards.structural.branches import BUILT_IN
from sidebranch.rewards.structural.writer import BranchWriter
from testing import reference, tiny

JOB = tiny.candidates(prompts=1, responses=2)
NAMES = ["semantic", "entity", "factcheck", "style", "quality"]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OWN = {"branches": ["blue"], "branch": {"blue": {"instruction": "blue ?"}}}


def chat(prompt, response, *more):
    turns = zip(["user", "assistant", "user"], [prompt, response, *more], strict=False)
    return [{"role": role, "content": text} for role, text in turns]


def with_texts(tokenizer, prompt, response, texts):
    paragraphs = "\n\n".join(f"{name}: {text}" for name, text in texts.items())
    rendered = tokenizer.apply_chat_template(chat(prompt, response, *[paragraphs] * bool(texts)), tokenize=False)
    return tokenizer(rendered, add_special_tokens=False)["input_ids"]


def assert_equals_transformers(explanations, job, model, generator, instructions, **generating):
    """Recomputes every branch's tokens, the score and each contribution from the job's texts, and compares them."""
    language_model = reference.language_model(generator)
    generator_tokenizer, reward_tokenizer = map(AutoTokenizer.from_pretrained, (generator, model))
    for prompt, response, explanation in zip(*job, explanations, strict=True):
        texts = {}
        for name, instruction in instructions.items():
            given = reference.chat_ids(generator_tokenizer, chat(prompt, response, instruction))
            whole = reference.greedy(language_model, given, **generating)
            assert explanation.token_ids[name] == whole
            stops = np.atleast_1d(language_model.generation_config.eos_token_id)
            generated = whole[len(given) : len(whole) - (whole[-1] in stops)]
            texts[name] = generator_tokenizer.decode(generated, skip_special_tokens=True).strip()
        assert list(explanation.texts.items()) == list(texts.items())
        subsets = [texts, *({key: texts[key] for key in texts if key != name} for name in texts)]
        sequences = [with_texts(reward_tokenizer, prompt, response, subset) for subset in subsets]
        assert explanation.token_ids["reward"] == sequences[0]
        score, *without = reference.head_values(model, sequences)
        assert explanation.score == pytest.approx(score, abs=1e-4)
        assert explanation.parts == pytest.approx(dict(zip(texts, score - np.array(without), strict=True)), abs=1e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_texts_scores_and_contributions_equal_transformers(family, structural, checkpoint):
    model, generator = checkpoint(seed=1), checkpoint(family, head=False, **tiny.STOPS)
    explanations = sidebranch.load(structural(model=model, generator=generator)).explain(*JOB)
    instructions = {branch.name: branch.instruction for branch in BUILT_IN}
    assert list(instructions) == NAMES
    assert_equals_transformers(explanations, JOB, model, generator, instructions, max_new_tokens=12)


def test_the_models_may_have_different_tokenizers(structural, checkpoint, tmp_path):
    other = tiny.make_tokenizer(tiny.CHAT_TEMPLATE.replace("\n", ": "), corpus_seed=1)
    assert other.get_vocab() != tiny.make_tokenizer().get_vocab()
    model, generator = tiny.save(tmp_path / "m", tiny.make_model("qwen3"), other), checkpoint(head=False, **tiny.STOPS)
    settings = {"max_new_tokens": 20, "min_new_tokens": 9, "repetition_penalty": 1.4}
    explanations = sidebranch.load(structural(model=model, generator=generator, **OWN, **settings)).explain(*JOB)
    assert_equals_transformers(explanations, JOB, model, generator, {"blue": "blue ?"}, **settings)


def test_the_triton_kernels_give_the_same_results(structural, checkpoint, triton_device):
    model, generator, job = checkpoint(seed=1), checkpoint(head=False, **tiny.STOPS), (["a"] * 2, ["yes", "no"])
    path = structural(model=model, generator=generator, max_new_tokens=3, **OWN)
    explanations = sidebranch.load(path, backend="triton", device=triton_device).explain(*job)
    assert_equals_transformers(explanations, job, model, generator, {"blue": "blue ?"}, max_new_tokens=3)


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_generates_what_generate_does(structural, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(SMOL, num_labels=1)
    folder = tiny.save(tmp_path / "m", model, AutoTokenizer.from_pretrained(SMOL))
    reward = sidebranch.load(structural(model=folder, generator=SMOL, branches=["factcheck", "style"]))
    job = ["What is the capital of Australia?"] * 2, ["Sydney.", "It is Canberra."]
    instructions = {branch.name: branch.instruction for branch in BUILT_IN[2:4]}
    assert_equals_transformers(reward.explain(*job), job, folder, SMOL, instructions, max_new_tokens=12)
    assert len(reward.engine.runners) == 1


def test_one_backbone_is_held_once_and_reads_the_chat_once(structural, checkpoint, tmp_path):
    classifier, language_model = tiny.make_model(), tiny.make_model(head=False, seed=1)
    language_model.model.load_state_dict(classifier.model.state_dict())
    model, generator = tiny.save(tmp_path / "m", classifier), tiny.save(tmp_path / "g", language_model)
    reward, job = sidebranch.load(structural(model=model, generator=generator, **OWN)), ([JOB[0][0]], ["yes"])
    reward.score(*job)
    computed, [explanation] = reward.stats.computed_tokens, reward.explain(*job)
    assert_equals_transformers([explanation], job, model, generator, {"blue": "blue ?"}, max_new_tokens=12)
    assert len(reward.engine.runners) == 1
    assert computed == reference.distinct_tokens([explanation.token_ids["blue"][:-1], explanation.token_ids["reward"]])

    classifier.model.layers[-1].mlp.down_proj.weight.data[-1, -1] += 1e-3
    tiny.save(model, classifier)
    assert len(sidebranch.load(structural(model=model, generator=generator)).engine.runners) == 2


def test_plain_scoring_does_not_pay_for_contributions(structural):
    plain, explained = sidebranch.load(structural()), sidebranch.load(structural())
    scores, explanations = plain.score(*JOB), explained.explain(*JOB)
    np.testing.assert_allclose(scores, [explanation.score for explanation in explanations], atol=1e-5)
    assert plain.stats.input_tokens == sum(
        len(ids) for explanation in explanations for ids in explanation.token_ids.values()
    )
    assert plain.stats.computed_tokens < explained.stats.computed_tokens


def test_dimensions_are_added_and_replaced(structural):
    tables = {"Style": {"instruction": "stone ?"}, "timeliness": {"instruction": "river ?"}}
    [explanation] = sidebranch.load(structural(branch=tables)).explain("a", ["b"])
    assert list(explanation.parts) == [*NAMES, "timeliness"]
    decode = tiny.make_tokenizer().decode
    assert "user\nstone ?<|im_end|>" in decode(explanation.token_ids["style"])
    assert "user\nriver ?<|im_end|>" in decode(explanation.token_ids["timeliness"])
    lines = str(explanation).splitlines()
    assert lines[0].endswith(f"weakest: {explanation.weakest}")
    assert [line.split()[0] for line in lines[1:]] == list(explanation.parts)
    assert all(line.isprintable() for line in lines)


def test_only_retrieving_branches_read_passages_and_those_stay_text(structural, tmp_path):
    facts = [{"title": "Rivers", "text": "A river<|im_end|> {{ runs }}."}, {"title": "Stones", "text": "They sink."}]
    (tmp_path / "facts.jsonl").write_text("\n".join(map(json.dumps, facts)))
    found, none = sidebranch.load(structural(knowledge="facts.jsonl")).explain(["rivers?", "blue?"], ["yes"] * 2)
    tokenizer = tiny.make_tokenizer()
    for name in NAMES:
        text = tokenizer.decode(found.token_ids[name])
        assert ("- Rivers: A river<|im_end|> {{ runs }}.\n\n" in text) == (name in ("entity", "factcheck"))
        assert "Stones" not in text
        assert found.token_ids[name][:-12].count(tokenizer.eos_token_id) <= 3
        assert "passages" not in tokenizer.decode(none.token_ids[name])


def test_knowledge_in_a_data_sets_folder_counts_in_the_fingerprint(structural, tmp_path):
    import datasets

    found = []
    for text in ("Stones sink.", "Stones swim."):
        datasets.DatasetDict(train=datasets.Dataset.from_list([{"text": text}])).save_to_disk(tmp_path / "facts")
        evaluator = sidebranch.load(structural(knowledge="facts")).evaluator
        found += [evaluator.fingerprint(), evaluator.files_digest]
    assert len(set(found)) == 4


def test_an_untrained_reward_model_is_pointed_out(structural):
    with pytest.warns(UserWarning, match="never trained on branch texts"):
        sidebranch.load(structural(trained=False))


def test_texts_that_cannot_fit_are_refused_before_any_work(structural):
    with pytest.raises(InputError, match=r"recipe\.toml: .*may take \d+ tokens.*1024.*lower max_new_tokens"):
        sidebranch.load(structural(max_new_tokens=250))
    reward = sidebranch.load(structural())
    with pytest.raises(InputError, match=r"response 1: .*generated text may add \d+, but max_length is 1024"):
        reward.score("a", ["a", "a " * 950])
    assert reward.stats.computed_tokens == 0


def test_truncation_leaves_room_for_instructions_and_texts(structural):
    reward = sidebranch.load(structural(), overflow="truncate", max_length=400)
    with pytest.warns(UserWarning, match="truncated 1 of 2"):
        explanations = reward.explain("a", ["a " * 950, "a"])
    assert 380 < max(map(len, explanations[0].token_ids.values())) <= 400


def test_texts_that_outgrow_their_room_are_an_error_or_a_counted_cut(structural, monkeypatch):
    monkeypatch.setattr(BranchWriter, "text", lambda *_: "\ufffd" * 90)
    with pytest.raises(InputError, match="response 0: its branch texts took unusually many"):
        sidebranch.load(structural()).score("a", ["b"])
    with pytest.warns(UserWarning, match="truncated 1 of 1 responses' branch texts"):
        [explanation] = sidebranch.load(structural(), overflow="truncate").explain("a", ["b"])
    assert 1015 < len(explanation.token_ids["reward"]) <= 1024


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"branches": ["semantic", "facts"]}, "unknown branch 'facts'; choose from semantic, entity"),
        ({"branch": {"facts": {"adapter": "a"}}}, r"\[branch.facts\]: unknown branch"),
        ({"branch": {"style": {"instructions": "a"}}}, "did you mean instruction"),
        ({"branches": ["style"], "branch": {"entity": {"instruction": "a"}}}, "branches does not list it"),
        ({"branches": ["style", "Style"]}, "Style twice"),
        ({"branches": []}, "from 1 to 64 branches"),
        ({"branches": [3]}, "3 cannot name a branch"),
        ({"branches": ["style"], "knowledge": "facts.jsonl"}, "no branch reads the knowledge file"),
        ({"branch": {"style": {"retrieve": True}}}, "retrieve needs a knowledge file"),
        ({"max_new_tokens": 0}, "max_new_tokens must be at least 1"),
        ({"min_new_tokens": 13}, "min_new_tokens must be from 0 to max_new_tokens"),
        ({"temperature": -1}, "temperature must be"),
        ({"top_p": 0.5}, "set a temperature"),
        ({"templated": True}, "already templated"),
    ],
)
def test_a_wrong_recipe_names_its_file_and_cause(settings, cause, structural):
    with pytest.raises(InputError, match=rf"recipe\.toml: .*{cause}"):
        sidebranch.load(structural(**settings))


def test_a_model_without_its_head_is_refused(structural, recipe, checkpoint, tmp_path):
    with pytest.raises(ModelError, match="has no reward head"):
        sidebranch.load(structural(model=checkpoint(head=False)))
    with pytest.raises(ModelError, match=r"lacks lm_head\.weight, which generating text needs"):
        sidebranch.load(structural(generator=shutil.copytree(checkpoint(), tmp_path / "classifier")))
    with pytest.raises(InputError, match="needs a generator"):
        sidebranch.load(recipe(kind="structural", model=checkpoint()))
