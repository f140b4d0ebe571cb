"""Rollouts in the forms of Anthropic's API, OpenAI's two APIs and LLaMA-Factory, each beside its plain form."""

import csv
import json
from copy import deepcopy

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel, ConfigDict
from typer.testing import CliRunner

import sidebranch
from sidebranch import InputError
from sidebranch.cli.app import app
from sidebranch.text.chats import as_chat
from sidebranch.text.variables import read_variables
from tests.text.test_chats import expected, ids_read, source

ASK = [{"role": "user", "content": "Is the shop open?"}]
ARGUMENTS = {"c1": {"day": "Monday"}, "c2": {"town": "Ely", "late": True}}
PARAMETERS = {"type": "object", "properties": {"day": {"type": "string", "default": None}}}
FUNCTION = {"name": "hours", "description": "Opening hours.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]


class Sdk(BaseModel):
    """An SDK's objects are pydantic models."""

    model_config = ConfigDict(extra="allow")


def says(content, role="assistant", **fields):
    return {"role": role, "content": content, **fields}


def call(key, name="hours", arguments=None):
    return {"type": "function", "id": key, "function": {"name": name, "arguments": arguments or ARGUMENTS[key]}}


def texts(*values, kind="text", key="text"):
    return [{"type": kind, key: value} for value in values]


def tool_use(key):
    return {"type": "tool_use", "id": key, "name": "hours", "input": ARGUMENTS[key]}


def tool_result(key, content):
    return {"type": "tool_result", "tool_use_id": key, "content": content}


def function_call(key):
    return {"type": "function_call", "call_id": key, "name": "hours", "arguments": json.dumps(ARGUMENTS[key])}


def output(key, value):
    return {"type": "function_call_output", "call_id": key, "output": value}


def thought(text):
    return {"type": "reasoning", "id": "rs", "summary": texts(text, kind="summary_text")}


def message_item(text):
    return says(texts(text, kind="output_text"), type="message", id="msg", status="completed")


def values(*parts, role="assistant"):
    return says([{"type": kind, "value": value} for kind, value in parts], role, loss_weight=1.0)


PLAIN = [
    says("Let me look.", reasoning_content="Check.", tool_calls=[call("c1"), call("c2")]),
    says("total 12\n34 items", "tool", tool_call_id="c1"),
    says("9 to 5", "tool", tool_call_id="c2"),
    says("Yes, until five."),
]
ANTHROPIC = [
    says(
        [
            {"type": "thinking", "thinking": "Check.", "signature": "abc"},
            {"type": "redacted_thinking", "data": "abc"},
            *texts("Let me ", "look."),
            tool_use("c1"),
            tool_use("c2"),
        ]
    ),
    says([tool_result("c1", texts("total 12", "34 items")), tool_result("c2", texts("9 to 5"))], "user"),
    says(texts("Yes, until five.")),
]
RESPONSES = [
    thought("Check."),
    message_item("Let me look."),
    function_call("c1"),
    function_call("c2"),
    output("c1", "total 12\n34 items"),
    output("c2", "9 to 5"),
    message_item("Yes, until five."),
]
LLAMA_FACTORY = [
    values(
        ("reasoning", "Check."),
        ("text", "Let me look."),
        *(("tool_call", json.dumps(call(key)["function"])) for key in ARGUMENTS),
    ),
    values(("text", "total 12"), ("text", "34 items"), role="tool"),
    values(("text", "9 to 5"), role="tool"),
    values(("text", "Yes, until five.")),
]
FORMS = {
    "anthropic": (ANTHROPIC, [{"input_schema": PARAMETERS, "name": "hours", "description": "Opening hours."}]),
    "responses": (RESPONSES, [{"parameters": PARAMETERS, "type": "function", "strict": None} | FUNCTION]),
    "llama-factory": (LLAMA_FACTORY, TOOLS),
}


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint(max_position_embeddings=4096)


@pytest.fixture(scope="module")
def reward(folder):
    return sidebranch.load(folder, chat_template=source("qwen3"))


def clean(chat):
    return as_chat(chat, "assistant", "it")


@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_the_tokens_of_its_plain_form_and_is_left_untouched(form, reward):
    rollout, tools = FORMS[form]
    before = deepcopy(FORMS[form])
    ids = ids_read(reward, ASK, [rollout, [Sdk(**each) for each in rollout]], tools=[tools, json.dumps(tools)])
    assert ids == [expected("qwen3", ASK + PLAIN, tools=TOOLS)] * 2
    assert ids_read(reward, ASK + rollout + ASK, ["No."]) == [expected("qwen3", [*ASK, *PLAIN, *ASK, says("No.")])]
    assert reward([ASK], [rollout], tools=[tools]) == reward([ASK], [PLAIN], tools=[TOOLS])
    assert FORMS[form] == before
    assert clean(clean(rollout)) == clean(rollout)


@pytest.mark.parametrize("form", FORMS)
def test_a_form_that_arrow_has_padded_reads_as_it_was_written(form):
    table = pa.table({"response": [FORMS[form][0]]})
    for padded in table["response"].to_pylist()[0], table.to_pandas()["response"][0]:
        assert clean(padded) == clean(FORMS[form][0])


def test_a_calls_name_comes_first_whatever_an_sdks_order():
    [turn] = clean([says(None, tool_calls=[{"function": {"arguments": "{}", "name": "hours"}}])])
    assert list(turn["tool_calls"][0]["function"]) == ["name", "arguments"]


def test_a_null_argument_stays_where_nothing_shows_padding():
    use = tool_use("c1") | {"input": {"day": None}, "caller": None}
    assert clean([says([use])]) == [says("", tool_calls=[call("c1", arguments={"day": None})])]


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        (ANTHROPIC, PLAIN),
        (RESPONSES, PLAIN),
        ([says(texts("total 12", "34 items"), "tool")], [says("total 12\n34 items", "tool")]),
        ([output("c1", texts("12", "34", kind="input_text"))], [says("12\n34", "tool", tool_call_id="c1")]),
        ([says([*texts("12"), tool_use("c1"), *texts("34")])], [says("12\n34", tool_calls=[call("c1")])]),
        (
            [says([tool_result("c1", "42") | {"is_error": True}, *texts("Go on.")], "user")],
            [says("42", "tool", tool_call_id="c1", is_error=True), says("Go on.", "user")],
        ),
        (
            [says([tool_use("c1"), tool_result("c1", "42"), *texts("Done.")])],
            [says("", tool_calls=[call("c1")]), says("42", "tool", tool_call_id="c1"), says("Done.")],
        ),
        (
            [says([tool_result("c1", None)], tool_calls=[call("c1")])],
            [says("", tool_calls=[call("c1")]), says("", "tool", tool_call_id="c1")],
        ),
        (
            [says([tool_use("c1"), tool_use("c2")], tool_calls=[call("c1")])],
            [says("", tool_calls=PLAIN[0]["tool_calls"])],
        ),
        ([says([tool_use("c1")] * 2)], [says("", tool_calls=[call("c1")] * 2)]),
        ([says("So."), function_call("c1")], [says("So.", tool_calls=[call("c1")])]),
        ([thought("Hm."), says("So."), says("Yes.")], [says("So.", reasoning_content="Hm."), says("Yes.")]),
        ([says("So."), thought("Hm."), says("Yes.")], [says("So."), says("Yes.", reasoning_content="Hm.")]),
        (
            [thought("A."), function_call("c1"), thought("B."), says("So."), function_call("c2")],
            [says("So.", reasoning_content="A.\n\nB.", tool_calls=[call("c1"), call("c2")])],
        ),
        (
            [thought("Short.") | {"content": texts("Long.", kind="reasoning_text")}],
            [says("", reasoning_content="Long.")],
        ),
        ([{"type": "reasoning", "summary": [], "encrypted_content": "abc"}, says("Yes.")], [says("Yes.")]),
        ([function_call("c1") | {"namespace": "shop"}], [says("", tool_calls=[call("c1", "shop.hours")])]),
        ([function_call("c1") | {"arguments": '{"da'}], [says("", tool_calls=[call("c1", arguments='{"da')])]),
        ([function_call("c1") | says(None)], [says("", tool_calls=[call("c1")])]),
        (
            [
                {"type": "custom_tool_call", "call_id": "c1", "name": "sh", "input": "ls"},
                {"type": "custom_tool_call_output", "call_id": "c1", "output": "a.py"},
            ],
            [says("", tool_calls=[call("c1", "sh", {"input": "ls"})]), says("a.py", "tool", tool_call_id="c1")],
        ),
        (
            [says(None, tool_calls=[{"id": "c1", "type": "custom", "custom": {"name": "sh", "input": "ls"}}])],
            [says("", tool_calls=[call("c1", "sh", {"input": "ls"})])],
        ),
        (
            [
                says(
                    None,
                    tool_calls=[{"id": "c1", "type": "custom", "name": "sh", "namespace": "os", "arguments": "ls"}],
                )
            ],
            [says("", tool_calls=[call("c1", "os.sh", {"input": "ls"})])],
        ),
        ([says([12, 34], "tool")], [says("[12, 34]", "tool")]),
        ([says([{"title": "é", "text": "a"}], "tool")], [says('[{"title": "é", "text": "a"}]', "tool")]),
        ([output("c1", {"open": True})], [says('{"open": true}', "tool", tool_call_id="c1")]),
        ([says("Well.", refusal="No.", annotations=[], audio=None)], [says("Well.\nNo.")]),
        (says(texts("Yes."), type="message", model="m", stop_reason="end_turn", usage={}), [says("Yes.")]),
    ],
)
def test_the_clean_form(given, plain):
    assert clean(given) == plain


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"type": "web_search_call", "action": {"query": "a"}}, "item of the type 'web_search_call'"),
        (says([{"type": "server_tool_use", "name": "web_search"}]), "type 'server_tool_use'"),
        (says([tool_result("c1", [{"type": "image"}])], "user"), "type 'image'"),
        (output("c1", [{"type": "input_image"}]), "type 'input_image'"),
        (output("c1", None), "no output"),
        (says([tool_result("c1", [tool_use("c2")])], "user"), "type 'tool_use'"),
        (says([tool_use("c1")], "user"), "tool_use part, but its role is 'user'"),
        (says([{"type": "tool_use", "input": {}}]), "name is null"),
        (values(("image_url", "a.png")), "type 'image_url'"),
        (values(("tool_call", '{"name": ')), "not the JSON of a name"),
        (says(None, audio={"transcript": "Yes."}), "has audio"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(message, cause):
    with pytest.raises(InputError, match=f"message 7 of it .*{cause}"):
        clean([*RESPONSES, message])


def test_a_custom_tools_schema_is_a_function_of_one_text():
    parameters = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    plain = [{"type": "function", "function": {"name": "sh", "parameters": parameters}}]
    for tool in {"type": "custom", "name": "sh"}, {"type": "custom", "custom": {"name": "sh"}}:
        assert read_variables([tool], None) == ({"tools": plain}, None)


def test_message_objects_are_responses_but_a_rollout_is_not_a_list_of_them(reward):
    messages = [Sdk(**says("Yes.", refusal=None, annotations=[], tool_calls=None)), PLAIN[0]]
    # The reference kernels do not give the same bits on a warm cache.
    scores = pytest.approx(reward.score(ASK, ["Yes.", PLAIN[:1]]).tolist(), abs=1e-5)
    assert reward.score(ASK[0], messages).tolist() == scores
    assert reward([ASK] * 2, messages) == scores
    assert reward.score(ASK, [messages[0], PLAIN[:1]]).tolist() == scores
    for one in PLAIN, ANTHROPIC, RESPONSES[:2], messages[0]:
        with pytest.raises(InputError, match="put a single string or chat in a list"):
            reward.score(ASK, one)


def test_a_rule_gives_no_credit_for_a_tools_text():
    rule = sidebranch.load({"kind": "answer"})
    rollouts = [
        [says([tool_use("c1")]), says([tool_result("c1", "42")], "user")],
        [says([tool_use("c1"), tool_result("c1", "42")])],
        [function_call("c1"), output("c1", "42")],
        [message_item("42")],
    ]
    assert rule.score(ASK, rollouts, columns={"answer": ["42"] * 4}).tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("form", FORMS)
def test_a_forms_turns_score_as_the_plain_turns_do(form, reward):
    found, plain = reward.score_turns(ASK, [FORMS[form][0], PLAIN])
    assert len(plain) == 2
    assert found.tolist() == plain.tolist()


def write(path, record):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist([record]), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([record, map(json.dumps, record.values())])
    else:
        path.write_text(json.dumps(record))


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".csv"])
@pytest.mark.parametrize("form", FORMS)
def test_every_shape_of_record_scores_as_its_plain_form(form, suffix, folder, reward, tmp_path):
    rollout, tools = FORMS[form]
    tools = json.dumps(tools) if suffix == ".parquet" else tools  # Arrow cannot tell a null default from padding.
    ask, last = [says(texts(ASK[0]["content"]), "user")], rollout[-1]
    whole, short = reward.score(ASK, [PLAIN, PLAIN[-1:]], columns={"tools": [TOOLS] * 2})
    (template := tmp_path / "template.jinja").write_text(source("qwen3"))
    cases = [
        ({"prompt": ask, "response": rollout}, {"score": whole}),
        ({"prompt": ask, "response": last}, {"score": short}),
        ({"prompt": ask, "responses": [last, last]}, {"scores": [short, short]}),
        ({"prompt": ask, "responses": [rollout, [last]]}, {"scores": [whole, short]}),
        ({"prompt": ask, "chosen": rollout, "rejected": last}, {"score_chosen": whole, "score_rejected": short}),
        ({"messages": ask + rollout}, {"score": whole}),
        (
            {"chosen_messages": ask + rollout, "rejected_messages": [*ask, last]},
            {"score_chosen": whole, "score_rejected": short},
        ),
    ]
    for number, (record, scores) in enumerate(cases):
        write(path := tmp_path / f"{number}{suffix}", record | {"tools": tools})
        result = CliRunner().invoke(app, ["score", str(path), "--model", str(folder), "--chat-template", str(template)])
        assert result.exit_code == 0, result.output
        found = json.loads(result.stdout)
        assert all(found[name] == pytest.approx(value, abs=1e-4) for name, value in scores.items()), record
