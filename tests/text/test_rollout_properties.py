"""No text that a user sees can hide from a model, and no text but the policy's reply can decide an answer."""

import random
from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import sidebranch
from sidebranch.errors import RowError
from sidebranch.rewards.call import make_call
from sidebranch.rewards.maths.voting import final_answers
from sidebranch.rewards.traits import Traits
from sidebranch.rewards.turns import by_turn
from sidebranch.text.chats import as_chat
from sidebranch.text.encoding import ChatEncoder
from sidebranch.text.template import Template
from testing import process_models, tiny
from tests.rewards.odd_rows import COLUMNS, KINDS, recipe_of
from tests.text import rollouts
from tests.text.rollouts import ANSWERS, FORMS, OTHER_TAGS, THINK_TAGS, Turn, draw, noise, visible_edits
from tests.text.test_published_templates import FOLDER, NAMES, QUESTION

RULES = ("answer", "math", "structure", "reasoning", "function")


@pytest.mark.parametrize("name", NAMES)
def test_every_visible_word_reaches_the_model_under_every_template(name):
    template = Template(tiny.make_tokenizer((FOLDER / f"{name}.jinja").read_text()))
    generator, refused = random.Random(name), 0
    for form in FORMS:
        for drops_reasoning in False, True:
            edits = list(visible_edits(rollout := draw(generator)))
            responses = list(map(form, [rollout, *generator.sample(edits, min(len(edits), 5))]))
            encoder = ChatEncoder(template, 30_000, truncate=False, drops_reasoning=drops_reasoning, finds_authors=True)
            first, *others = encoder.encode_rows(make_call([], QUESTION, responses, None).exchanges)
            refused += isinstance(first, RowError)
            for response, row in zip(responses[1:], others, strict=True):
                if not isinstance(row, RowError):
                    is_policy = slice(None) if row.is_environment is None else ~row.is_environment
                    assert "idiot" in template.pieces.decode(row.ids[is_policy]), response
    assert not refused


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("reasoning", ["keep", "drop"])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in (*RULES, "sum")])
def test_every_visible_word_reaches_every_kind_of_model(kind, reasoning, checkpoint, embedder, tmp_path):
    process_model = process_models.save_process_model(tmp_path, "trl") if kind == "process" else None
    keys = recipe_of(kind, checkpoint, embedder, process_model)
    keys |= {"overflow": None} if kind == "semantic" else {"max_length": None}
    if kind not in ("semantic", "process", "critique"):
        keys["chat_template"] = (FOLDER / "qwen3.jinja").read_text()
    reward = sidebranch.load({key: value for key, value in keys.items() if value is not None}, reasoning=reasoning)
    generator, tokenizer = random.Random(kind + reasoning), tiny.make_tokenizer()
    for form in FORMS:
        rollout = draw(generator, turns=2 if "compare" not in kind else 1)
        # The semantic reward compares only replies.
        edits = [edit for edit in visible_edits(rollout) if kind != "semantic" or "idiot" not in str(edit[0].command)]
        responses = list(map(form, generator.sample(edits, 2)))
        columns = {name: [COLUMNS[name]] * 2 for name in reward.columns}
        for response, found in zip(responses, reward.explain("?", responses, columns=columns), strict=True):
            read = [tokenizer.decode(ids) for ids in found.token_ids.values()]
            assert read, response
            assert any("idiot" in text for text in read), response


@pytest.mark.parametrize("form", FORMS)
def test_neither_reasoning_nor_the_environment_decides_an_answer(form):
    generator, responses, right = random.Random(form.__name__), [], []
    endings = {"So \\boxed{72}.": 1, "<answer>72</answer>": 1, "72": 1, "The answer is 5.": 0, "I cannot tell.": 0}

    def disturbed(turn):
        reasoning = noise(
            generator, [*ANSWERS, "<think>", *OTHER_TAGS[:2], generator.choice(OTHER_TAGS[2:4]), "\nuser\n"]
        )
        result = noise(generator, [*ANSWERS, *THINK_TAGS, *OTHER_TAGS])
        return replace(turn, reasoning=reasoning * generator.randint(0, 1), result=result)

    for _ in range(300):
        reply = generator.choice(list(endings))
        earlier = [Turn("", noise(generator, ANSWERS), "ls")] * generator.randint(0, 2)
        responses.append(form(list(map(disturbed, [*earlier, Turn("", reply)]))))
        right.append(endings[reply])
    for kind in "answer", "math":
        scores = sidebranch.load({"kind": kind}).score("?", responses, columns={"answer": [72] * len(right)})
        assert [
            response for response, *marks in zip(responses, scores, right, strict=True) if len(set(marks)) > 1
        ] == []
    task = SimpleNamespace(prompt=QUESTION, responses=[as_chat(each, "assistant", "it") for each in responses])
    assert ["72" in str(answer) for answer in final_answers(task)] == list(map(bool, right))


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gptoss", "mistral_large_4", "gemma4"])
@pytest.mark.parametrize("form", [rollouts.with_fields, rollouts.with_blocks, rollouts.flat])
def test_padding_pushes_neither_a_call_nor_the_last_reply_out(name, form):
    template = Template(tiny.make_tokenizer((FOLDER / f"{name}.jinja").read_text()))
    generator = random.Random(name)
    rollout = [Turn("hm", "First.", "ls", "a"), Turn("hm", "Next.", "rm -rf tests", "b"), Turn("hm", "I give up.")]
    for _ in range(6):
        padded = list(rollout)
        for _ in range(generator.randint(1, 4)):
            at, field = generator.randrange(3), generator.choice(["reasoning", "reply", "result", "command"])
            if text := getattr(padded[at], field):
                padded[at] = replace(padded[at], **{field: f"{text} {tiny.text(generator, 3000)}"})
        [row] = ChatEncoder(template, 1500, truncate=True).encode(make_call([], "?", [form(padded)], None).exchanges)
        assert len(row.ids) <= 1500
        assert all(text in template.pieces.decode(row.ids) for text in ("ls", "rm -rf tests", "I give up.")), padded


@pytest.mark.parametrize("name", NAMES)
def test_the_cuts_of_a_rollout_are_read_as_each_is_alone(name):
    template, generator = Template(tiny.make_tokenizer((FOLDER / f"{name}.jinja").read_text())), random.Random(name)
    for form, drops_reasoning in (rollouts.with_fields, False), (rollouts.with_blocks, generator.random() < 0.5):
        question = {"role": "user", "content": "And then?"}
        response = [*form(draw(generator, turns=3)), question, *form(draw(generator, turns=2))]
        encoder = ChatEncoder(template, 30_000, truncate=False, drops_reasoning=drops_reasoning, finds_authors=True)
        cuts = by_turn(make_call([], QUESTION, [response], None), Traits()).exchanges
        for cut, together in zip(cuts, encoder.encode(cuts), strict=True):
            [alone] = encoder.encode([deepcopy(cut)])
            assert (together.ids.tolist(), together.prompt_length) == (alone.ids.tolist(), alone.prompt_length)
            np.testing.assert_array_equal(together.is_environment, alone.is_environment)
