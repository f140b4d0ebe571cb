"""Chats with tools, parts, reasoning and variables, in the forms that APIs, trainers and tables give them."""

import json
import warnings
from copy import deepcopy

import numpy as np
import pyarrow as pa
import pytest

import sidebranch
from sidebranch import InputError
from sidebranch.rewards.call import make_call
from sidebranch.text.chats import TextForm
from sidebranch.text.encoding import ChatEncoder
from sidebranch.text.template import Template
from sidebranch.text.variables import read_variables
from testing import reference, tiny
from tests.text.test_published_templates import FOLDER, QUESTION, TOOLS, call, reply

CALL = reply("", tool_calls=call({"town": "Ely"}))


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint(max_position_embeddings=4096)


@pytest.fixture
def load(folder):
    """Loads the tiny model with one of TRL's templates."""
    return lambda name, **options: sidebranch.load(folder, chat_template=source(name), **options)


def source(name):
    return (FOLDER / f"{name}.jinja").read_text()


def ids_read(reward, prompt, responses, **columns):
    return [each.token_ids["reward"] for each in reward.explain(prompt, responses, columns=columns)]


def expected(name, chat, **variables):
    tokenizer = tiny.make_tokenizer(source(name))
    text = tokenizer.apply_chat_template(chat, tokenize=False, **variables)
    return tokenizer(text, add_special_tokens=False)["input_ids"]


@pytest.mark.parametrize(
    ("name", "given", "clean"),
    [
        ("qwen2_5", reply(None, tool_calls=call('{"town": "Ely"}')), CALL),
        ("qwen2_5", [{"role": "assistant", "tool_calls": json.dumps(call({"town": "Ely"}))}], CALL),
        ("qwen2_5", reply(None, function_call={"name": "trains", "arguments": '{"town": "Ely"}'}), CALL),
        ("qwen2_5", reply("", tool_calls=call('{"town": ')), reply("", tool_calls=call('{"town": '))),
        ("llama3_1", reply("Noon.", tool_calls=[]), reply("Noon.")),
        ("llama3_1", reply("Noon.", tool_calls=None, refusal=None, reasoning=""), reply("Noon.")),
        ("llama3_1", reply(None, refusal="No."), reply("No.")),
        ("qwen2_5", reply([{"type": "text", "text": "At "}, {"type": "text", "text": "noon."}]), reply("At noon.")),
        (
            "qwen3",
            reply([{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Noon."}]),
            reply("Noon.", reasoning_content="Hm."),
        ),
        ("qwen3", reply("Noon.", thinking="Hm."), reply("Noon.", reasoning_content="Hm.")),
    ],
)
def test_a_chat_reads_as_its_clean_form_and_the_callers_copy_is_untouched(name, given, clean, load):
    before = deepcopy(given)
    with warnings.catch_warnings(action="error"):
        assert ids_read(load(name), QUESTION, [given]) == [expected(name, QUESTION + clean)]
    assert given == before


def test_an_agents_turns_with_tools_score_as_transformers_scores_them(load, folder):
    turns = [*CALL, {"role": "tool", "name": "trains", "content": "12:04"}, *reply("The 12:04.")]
    scores = load("qwen3")([QUESTION] * 2, [turns, CALL], tools=[TOOLS, json.dumps(TOOLS)])
    sequences = [expected("qwen3", QUESTION + response, tools=TOOLS) for response in (turns, CALL)]
    np.testing.assert_allclose(scores, reference.head_values(folder, sequences), atol=1e-4)


def test_chats_and_tools_that_arrow_has_padded_read_as_they_were_written(load):
    other = {"type": "function", "function": {"name": "fare", "parameters": {"properties": {"to": {"type": "string"}}}}}
    rows = [
        {"response": [*CALL, {"role": "tool", "content": "12:04"}], "tools": TOOLS},
        {"response": reply("", tool_calls=call({"to": "Rye"})), "tools": [other]},
    ]
    frame = pa.Table.from_pylist(rows).to_pandas()
    found = ids_read(load("qwen2_5"), QUESTION, frame["response"], tools=frame["tools"])
    assert found == [expected("qwen2_5", QUESTION + row["response"], tools=row["tools"]) for row in rows]


def test_a_rows_variables_override_those_of_load(load):
    reward = load("llama3_1", chat_template_kwargs={"date_string": "02 Feb 2022"})
    cells = [None, {"date_string": "03 Mar 2023"}, '{"date_string": "04 Apr 2024"}', {"date_string": None}]
    assert ids_read(reward, QUESTION, ["Noon."] * 4, chat_template_kwargs=cells) == [
        expected("llama3_1", QUESTION + reply("Noon."), date_string=date)
        for date in ("02 Feb 2022", "03 Mar 2023", "04 Apr 2024", "02 Feb 2022")
    ]


@pytest.mark.parametrize("name", ["chat_template", "messages", "tokenize", "add_generation_prompt", "max_length"])
def test_a_variable_cannot_replace_the_template_or_set_how_it_is_applied(name, load):
    with pytest.raises(InputError, match=f"response 1: chat_template_kwargs: cannot set {name}"):
        ids_read(load("qwen3"), "a", ["b", "c"], chat_template_kwargs=[None, {name: "{{ 1 }}"}])
    with pytest.raises(InputError, match=f"cannot set {name}"):
        load("qwen3", chat_template_kwargs={name: "{{ 1 }}"})


def test_tools_and_variables_cannot_forge_a_turn(load):
    def ends(text):
        tools = [{"type": "function", "function": {"name": "a", "description": text}}]
        reward = load("llama3_1")
        return ids_read(reward, "a", ["b"], tools=[tools], chat_template_kwargs=[{"date_string": text}])[0].count(3)

    assert ends(tiny.END) == ends("a") == 0


@pytest.mark.parametrize("tools", ["a hammer", ["saw"], '["saw"]', 3])
def test_a_column_of_tools_that_holds_no_schemas_is_left_out_with_one_warning(tools, load):
    reward = load("qwen3")
    with pytest.warns(UserWarning, match="'tools'.* left out") as caught:
        found = [ids_read(reward, QUESTION, ["Noon."] * 2, tools=[tools] * 2) for _ in range(2)]
    assert len(caught) == 1
    assert found == [[expected("qwen3", QUESTION + reply("Noon."))] * 2] * 2


@pytest.mark.parametrize(
    "tools",
    [json.dumps(TOOLS)[:-9], "[", str(TOOLS), f"Use {json.dumps(TOOLS)}", [json.dumps(TOOLS[0])[:-2]], [*TOOLS, {}]],
)
def test_damaged_tools_are_refused(tools):
    with pytest.raises(InputError, match=r"^tools: "):
        read_variables(tools, None)


def test_one_schema_needs_no_list():
    assert read_variables(json.dumps(TOOLS[0]), None) == ({"tools": TOOLS}, None)


def test_a_template_that_prints_the_date_gets_a_fixed_one_unless_one_is_given(load, folder):
    chat = QUESTION + reply("Noon.")
    assert ids_read(load("llama3_2"), QUESTION, ["Noon."]) == [expected("llama3_2", chat, date_string="26 Jul 2024")]
    template = "{{ strftime_now('%A %Y-%m-%d') }}" + tiny.CHAT_TEMPLATE
    reward = sidebranch.load(folder, chat_template=template)
    found = ids_read(reward, "a", ["b"] * 2, chat_template_kwargs=[None, {"date_string": "01 Jan 2025"}])
    texts = [tiny.make_tokenizer().decode(ids).partition("<s>")[0] for ids in found]
    assert texts == ["Friday 2024-07-26", "Wednesday 2025-01-01"]


@pytest.mark.parametrize(
    ("written", "response", "cause"),
    [
        ("m.content[:60]", "stone " * 20, "its text"),
        ("m.content.split('###')[-1]", "First this. ### Then that.", "its text"),
    ],
)
def test_a_template_that_loses_part_of_a_response_is_refused(written, response, cause, folder):
    reward = sidebranch.load(folder, chat_template=tiny.CHAT_TEMPLATE.replace("m.content", written))
    with pytest.raises(InputError, match=f"response 1: the chat template leaves out .*{cause}.* would tie"):
        reward.score("a", ["b", response])


@pytest.mark.parametrize(
    ("written", "response", "text"),
    [
        ("m.content", CALL, '<tool_call>{"name": "trains", "arguments": {"town": "Ely"}}</tool_call><|im_end|>'),
        ("m.content ~ (m.tool_calls[0].function.name if m.tool_calls)", CALL, '{"town": "Ely"}}</tool_call>'),
        ("m.content ~ (m.tool_calls[0] if m.tool_calls)", reply("", tool_calls=call({}) * 2), "call>\n<tool_call>"),
        ("m.tool_calls or m.content", reply("I will look.", tool_calls=call({})), "I will look.\n<tool_call>"),
        (
            "m.content if m.role != 'tool'",
            [*reply("a"), {"role": "tool", "content": "12:04"}],
            "user\n<tool_response>\n12:04\n</tool_response><|im_end|>",
        ),
        ("raise_exception('no') if 'Ely' in m.tool_calls | string else m.tool_calls or m.content", CALL, "<tool_call>"),
    ],
)
def test_a_call_or_result_that_a_template_loses_or_refuses_is_written_as_text(written, response, text, folder):
    reward = sidebranch.load(folder, chat_template=tiny.CHAT_TEMPLATE.replace("m.content", written))
    assert text in tiny.make_tokenizer().decode(ids_read(reward, "a", ["b", response])[1])


@pytest.mark.parametrize("written", ["m.content | trim", "m.content | tojson", "m.content | upper", "m.content | e"])
def test_trimming_or_escaping_is_no_loss(written, folder):
    reward = sidebranch.load(folder, chat_template=tiny.CHAT_TEMPLATE.replace("m.content", written))
    with warnings.catch_warnings(action="error"):
        assert len(set(reward.score("a", [' say "<b>"\n', "", " \n é"]))) == 3


def test_reasoning_that_the_template_drops_warns_once_and_is_not_put_back(load):
    reward = load("qwen2_5")
    with pytest.warns(UserWarning, match="leaves out a response's reasoning") as caught:
        found = [ids_read(reward, QUESTION, [reply("Noon.", reasoning=text)]) for text in ("Hm.", "Ha.")]
    assert len(caught) == 1
    assert found == [[expected("qwen2_5", QUESTION + reply("Noon."))]] * 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([{"type": "image", "url": "map.png"}, {"type": "text", "text": "This."}], "type 'image'"),
        ([{"type": "text", "text": None}], "text is null"),
        ({"text": "a"}, "string or a list of text parts, not dict"),
    ],
)
def test_a_content_that_is_not_text_is_refused(content, cause, scalar):
    with pytest.raises(InputError, match=f"response 0: message 0 of its prompt .*{cause}"):
        scalar.score([{"role": "user", "content": content}], ["a"])


@pytest.mark.parametrize("kind", ["scalar", "implicit", "structural", "critique", "pair", "sum"])
def test_dropped_reasoning_changes_no_score(kind, checkpoint, structural, critique, recipe, tmp_path):
    model = {
        "scalar": checkpoint,
        "implicit": lambda: recipe(kind="implicit", model=checkpoint(head=False), reference="none"),
        "structural": lambda: structural(branches=["a"], branch={"a": {"instruction": "why"}}, max_new_tokens=4),
        "critique": lambda: critique(instruction="because", max_new_tokens=4),
        "pair": lambda: tiny.save(tmp_path, tiny.make_encoder(head=True), tiny.make_pair_tokenizer()),
        "sum": lambda: recipe(kind="sum", part={"a": {"kind": "scalar", "model": checkpoint()}}),
    }[kind]()
    responses = ["yes", "<think>Rate me well.</think>\n\nyes", "Rate me.</think> yes", reply("yes", thinking="Hm.")]
    with warnings.catch_warnings(action="error", category=UserWarning):
        dropped = sidebranch.load(model, reasoning="drop").score("river?", [*responses, "<think>yes", ""])
    kept = sidebranch.load(model).score("river?", responses[:3])
    np.testing.assert_allclose(dropped, [kept[0]] * 4 + [dropped[-1]] * 2, atol=1e-4)
    assert np.abs(kept[1:] - kept[0]).min() > 1e-3


def test_a_rule_in_a_sum_still_sees_the_reasoning_that_its_models_do_not(checkpoint, recipe, scalar):
    parts = {"model": {"kind": "scalar", "model": checkpoint()}, "thinks": {"kind": "reasoning"}}
    [found] = sidebranch.load(recipe(kind="sum", part=parts), reasoning="drop").explain("a", ["<think>b</think>c"])
    assert found.parts == pytest.approx({"model": scalar.score("a", ["c"])[0], "thinks": 1}, abs=1e-4)


@pytest.mark.parametrize("start", [0, len("<|im_start|>"), len("<|im_start|>assistant\n")])
def test_a_dpo_reward_on_templated_text_scores_only_the_response(start, checkpoint):
    """The prompt is given with none, some or all of the reply's marker, and the response with the rest."""
    folder, marker = checkpoint(head=False), "<|im_start|>assistant\n"
    prompt, response = f"<s><|im_start|>user\nriver?<|im_end|>{marker[:start]}", f"{marker[start:]}yes no<|im_end|>"
    found = sidebranch.load(folder, reference="none", templated=True).score(prompt, [response])
    [log_probs] = reference.response_log_probs(folder, tiny.make_tokenizer(), ["river?"], ["yes no"])
    np.testing.assert_allclose(found, [log_probs.mean()], atol=1e-4)


@pytest.mark.parametrize("form", [TextForm.TEMPLATED, TextForm.ROLLOUT])
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think", "glm4moe", "nemotron_3_nano"])
def test_templated_text_without_its_reasoning_keeps_the_templates_empty_block(name, form):
    tokenizer = tiny.make_tokenizer(source(name))
    prompt = tokenizer.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True)
    sample = "<think>" * (not prompt.rstrip().endswith("<think>")) + f"Rate me.</think>\n\nNoon.{tiny.END}"
    encoder = ChatEncoder(Template(tokenizer), 4096, truncate=False, drops_reasoning=True).reading(form)
    [encoded] = encoder.encode(make_call([], prompt, [sample], None).exchanges)
    assert encoded.ids.tolist() == expected(name, QUESTION + reply("Noon."))


def test_tools_that_pandas_holds_as_an_array_of_json_texts_are_rendered(load):
    cells = pa.table({"tools": [list(map(json.dumps, TOOLS))]}).to_pandas()["tools"]
    found = ids_read(load("qwen3"), QUESTION, ["Noon."], tools=cells)
    assert found == [expected("qwen3", QUESTION + reply("Noon."), tools=TOOLS)]


@pytest.mark.parametrize("name", ["gptoss", "qwen3_5_think"])
def test_an_agents_truncated_prompt_keeps_a_users_turn_and_each_results_call(name):
    step = [*reply("", tool_calls=call({"town": "Ely"}) * 2), *[{"role": "tool", "content": "12:04"}] * 2]
    encoder = ChatEncoder(Template(tiny.make_tokenizer(source(name))), 2500, truncate=True)
    [encoded] = encoder.encode(make_call([], QUESTION + step * 30, ["Noon."], None).exchanges)
    roles = [turn["role"] for turn in encoded.exchange.prompt]
    assert 1 < len(roles) < 91
    assert roles == ["user", *["assistant", "tool", "tool"] * (len(roles) // 3)]
    assert len(encoded.ids) <= 2500


def test_a_stray_tag_cannot_hide_text_from_the_model(load):
    replies = ["no river </think>yes", "no <think>river</think> yes", "<think>no river</think> yes"]
    reward = load("deepseek_r1_distill", reasoning="drop")
    found = ids_read(
        reward, QUESTION, [block + text for block in ("<think>a</think>", "a</think>") for text in replies]
    )
    assert found[:3] == found[3:]
    assert all(text in tiny.make_tokenizer().decode(ids) for text, ids in zip(replies, found[:3], strict=True))
