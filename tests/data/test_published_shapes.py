"""Each published shape gives the chat that it stands for, however its file was saved."""

import json

import datasets
import pandas
import pytest
from trl.data_utils import extract_prompt

from sidebranch import InputError
from sidebranch.data.fields import make_reader
from sidebranch.data.record import Record
from sidebranch.data.tasks import as_given, column_values, read_task
from sidebranch.training.pairs import read_pairs


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def said(speaker, value):
    return {"from": speaker, "value": value}


def calling(**arguments):
    return turn("assistant", "", tool_calls=[{"type": "function", "function": {"name": "map", "arguments": arguments}}])


ASKED = [turn("user", "Name a river.\nIn Perú")]
LONG = [turn("user", "Hi"), turn("assistant", 'It\'s "me".'), *ASKED]
SYSTEM = turn("system", "Be brief.")
YES, NO = [turn("assistant", "Ucayali")], [turn("assistant", "Nile")]
FUNCTION = {"name": "map", "parameters": {"type": "object", "properties": {"town": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
PAIR = {"chosen": "Ucayali", "rejected": "Nile"}
ALPACA = {"instruction": "Name a river.", "input": "In Perú"}
SHAREGPT = [said("human", "Hi"), said("gpt", 'It\'s "me".'), said("human", ASKED[0]["content"])]
CALL = said("function_call", '{"name": "map", "arguments": {"town": "Lima"}}')
MARKED = 'Hi\n<extra_id_1>Assistant\nIt\'s "me".\n<extra_id_1>User\nName a river.\nIn Perú'

# Each has a record, and its prompt, responses and tools.
SHAPES = {
    "Alpaca pair": (ALPACA | PAIR | {"output": "unread"}, ASKED, [YES, NO], None),
    "Alpaca with no input": ({"instruction": "Hi", "input": "", "output": "Nile"}, LONG[:1], [NO], None),
    "Alpaca with history": (
        ALPACA | {"system": "Be brief.", "history": [["Hi", 'It\'s "me".']], "output": "Nile"},
        [SYSTEM, *LONG],
        [NO],
        None,
    ),
    "LLaMA-Factory chats": ({"chosen_messages": LONG + YES, "rejected_messages": LONG + NO}, LONG, [YES, NO], None),
    "ShareGPT pair": (
        {"conversations": SHAREGPT, "chosen": said("gpt", "Ucayali"), "rejected": CALL, "system": "Be brief."}
        | {"tools": json.dumps([FUNCTION])},
        [SYSTEM, *LONG],
        [YES, [calling(town="Lima")]],
        TOOLS,
    ),
    "ShareGPT chat": (
        {
            "conversations": [
                said("system", "Be brief."), SHAREGPT[2], CALL, said("observation", "7"), said("gpt", "Nile")
            ],
            "system": "unread",
        },
        [SYSTEM, *ASKED, calling(town="Lima"), turn("tool", "7")],
        [NO],
        None,
    ),
    "OpenAI": (
        {"input": {"messages": LONG, "tools": TOOLS}, "preferred_output": YES, "non_preferred_output": [calling(n=1)]},
        LONG,
        [YES, [calling(n=1)]],
        TOOLS,
    ),
    "HelpSteer3": (
        {"context": LONG, "response1": "Nile", "response2": "Ucayali", "overall_preference": 2},
        LONG,
        [YES, NO],
        None,
    ),
    "HelpSteer2": (
        {"prompt": MARKED, "response_1": "Ucayali", "response_2": "Nile", "preference_strength": -1},
        LONG,
        [YES, NO],
        None,
    ),
    "TRL implicit": (
        {"chosen": "A river:\nUcayali", "rejected": "A river:\nNile", "id": "a b", "model": "m-7b"},
        [turn("user", "A river:\n")],
        [YES, NO],
        None,
    ),
    "TRL whole chats": ({"chosen": LONG + YES, "rejected": LONG + NO, "tools": TOOLS}, LONG, [YES, NO], TOOLS),
    "candidates": ({"prompt": LONG, "responses": ["Ucayali", "Nile"]}, LONG, [YES, NO], None),
}  # fmt: skip


def with_json_cells(records):
    return pandas.DataFrame(records).map(lambda cell: json.dumps(cell) if isinstance(cell, list | dict) else cell)


WRITERS = {
    "in.json": lambda records, path: path.write_text(json.dumps(records, indent=1)),
    "json-cells.csv": lambda records, path: with_json_cells(records).to_csv(path),
    "pandas.csv": lambda records, path: pandas.DataFrame(records).to_csv(path, index=False),
    "pandas.parquet": lambda records, path: pandas.DataFrame(records).to_parquet(path),
    "excel.csv": lambda records, path: pandas.DataFrame(records).to_csv(
        path, index=False, sep=";", decimal=",", encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "nan.json": lambda records, path: path.write_text(json.dumps(pandas.DataFrame(records).to_dict("records"))),
    "datasets.jsonl": lambda records, path: datasets.Dataset.from_list(records).to_json(path),
    "datasets.csv": lambda records, path: datasets.Dataset.from_list(records).to_csv(path),
    "datasets-folder": lambda records, path: datasets.Dataset.from_list(records).save_to_disk(path),
}


def tasks_in(path, *mappings):
    return [read_task(record) for record in make_reader(None, mappings).read(str(path))]


def task_of(fields, needs_prompt=True):
    return read_task(Record(fields, "in", 0), needs_prompt)


@pytest.fixture
def saved(tmp_path):
    def saved(records, name="in.json"):
        WRITERS[name](records, tmp_path / name)
        return tmp_path / name

    return saved


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_shape_gives_its_chat_however_it_was_saved(shape, name, saved):
    record, *expected = SHAPES[shape]
    [task] = tasks_in(saved([record], name))
    assert [task.prompt, task.responses, task.variables.get("tools")] == expected
    assert not task.is_draw


@pytest.mark.parametrize("name", ["pandas.parquet", "pandas.csv", "excel.csv", "nan.json"])
def test_one_table_may_mix_shapes(name, saved):
    shapes = ("Alpaca pair", "Alpaca with history", "HelpSteer3", "HelpSteer2", "ShareGPT chat", "OpenAI")
    if name == "pandas.parquet":  # Arrow cannot hold Alpaca's input and OpenAI's in one column.
        shapes = shapes[:-1]
    tasks = tasks_in(saved([SHAPES[shape][0] for shape in shapes], name))
    assert [(task.prompt, task.responses) for task in tasks] == [SHAPES[shape][1:3] for shape in shapes]


def test_an_empty_cell_is_still_an_empty_response(saved):
    [task] = tasks_in(saved([{"prompt": "?", "response": "", "output": "unread"}], "pandas.csv"))
    assert task.responses == [[turn("assistant", "")]]
    [task] = tasks_in(saved([ALPACA | {"chosen": "Ucayali", "rejected": "", "output": "unread"}], "pandas.csv"))
    assert task.responses == [YES, [turn("assistant", "")]]


def test_a_turn_that_a_spreadsheet_cut_short_is_not_scored_as_text(saved):
    record = {"conversations": SHAREGPT, "chosen": str(said("gpt", "Ucayali"))[:-4], "rejected": said("gpt", "Nile")}
    with pytest.raises(InputError, match="chosen cell must be JSON"):
        tasks_in(saved([record], "pandas.csv"))


def test_a_table_that_pandas_saved_by_columns_is_refused_with_the_remedy(tmp_path):
    pandas.DataFrame([ALPACA | PAIR] * 2).to_json(tmp_path / "in.json")
    with pytest.raises(InputError, match="orient='records'"):
        tasks_in(tmp_path / "in.json")


CALLS = [{"prompt": ASKED, "response": [calling(**arguments)]} for arguments in ({"town": "Lima"}, {"zoom": "far"})]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["in.json", "pandas.csv", "pandas.parquet", "datasets-folder"])
def test_calls_with_different_arguments_gain_no_nulls(name, saved):
    assert [task.responses for task in tasks_in(saved(CALLS, name))] == [[call["response"]] for call in CALLS]


@pytest.mark.parametrize("name", ["datasets.csv", "datasets.jsonl"])
def test_padding_that_a_text_file_cannot_tell_from_a_null_warns_once(name, saved):
    with pytest.warns(UserWarning, match="record 1 .*argument 'zoom' as null") as caught:
        tasks = tasks_in(saved(CALLS, name))
    assert (len(caught), tasks[0].responses) == (1, [[calling(town="Lima", zoom=None)]])


@pytest.mark.filterwarnings("error::UserWarning")
def test_padding_that_shows_in_a_text_file_is_removed(saved):
    records = [{"messages": call["prompt"] + call["response"]} for call in CALLS]
    tasks = tasks_in(saved(records, "datasets.jsonl"))
    assert [task.responses for task in tasks] == [[call["response"]] for call in CALLS]


@pytest.mark.parametrize("shape", ["HelpSteer3", "HelpSteer2", "OpenAI"])
@pytest.mark.parametrize("system", ["Be brief.", [{"type": "text", "text": "Be brief."}]])
def test_a_system_field_opens_the_prompt_of_any_shape(shape, system):
    record, prompt, *_ = SHAPES[shape]
    assert task_of(record | {"system": system}).prompt == (prompt if prompt[0] == SYSTEM else [SYSTEM, *prompt])


def test_a_system_text_is_read_once_and_leaves_a_functions_responses_as_they_were():
    rendered = "<system>Be brief.<user>Hi"
    assert task_of({"prompt": rendered, "system": "Be brief."} | PAIR).prompt == [turn("user", rendered)]
    given = as_given(task_of({"prompt": "Hi", "system": "Be brief."} | PAIR))
    assert given == ([SYSTEM, LONG[0]], list(PAIR.values()))


@pytest.mark.parametrize("prompt", ["Is French hard?", "Frenchmen eat what?"])
def test_a_system_text_that_the_prompt_only_mentions_is_still_read(prompt):
    task = task_of({"prompt": prompt, "system": "French"} | PAIR)
    assert task.prompt == [turn("system", "French"), turn("user", prompt)]


def test_alpacas_prompt_stays_whole_when_output_is_mapped(saved):
    [task] = tasks_in(saved([ALPACA | {"output": "unread", "sample": "Nile"}]), "output=sample")
    assert (task.prompt, task.responses) == (ASKED, [NO])


@pytest.mark.parametrize(
    "texts", [("The sky is blue.", "The sky is green."), ("Q: Why?\nSo.", "Q: Why?\nNo."), ("a b  c", "a b  d")]
)
def test_an_implicit_prompt_is_trls(texts):
    record = dict(zip(PAIR, texts, strict=True))
    task = task_of(record)
    assert [chat[0]["content"] for chat in (task.prompt, *task.responses)] == list(extract_prompt(record).values())


def test_an_implicit_prompt_never_ends_inside_a_word():
    task = task_of({"chosen": "It is green", "rejected": "It is grey"})
    assert [chat[0]["content"] for chat in (task.prompt, *task.responses)] == ["It is", " green", " grey"]


def test_a_function_call_may_think_first_and_call_several():
    calls = [{"name": "map", "arguments": {"n": n}} for n in (1, 2)]
    task = task_of(
        {"conversations": [SHAREGPT[0], said("function_call", f"<think>\nHm\n</think>\n{json.dumps(calls)}")]}
    )
    expected = [{"type": "function", "function": call} for call in calls]
    assert task.responses == [[turn("assistant", "", reasoning_content="Hm", tool_calls=expected)]]


ALIKE = {"chosen": "The river is long.", "rejected": "The river is short."}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (ALIKE | {"question": "Nile?"}, "'question' could be that.*--field prompt=question"),
        (ALIKE | {"post": "Tell me about it"}, "'post' could be that"),
        (ALIKE | {"task": {"text": "尼罗河"}}, "'task' could be that"),
        (ALIKE | {"prompt": None}, "prompt must be a string"),
        (PAIR, "do not start with the same words"),
        ({"conversations": [said("narrator", "a"), said("gpt", "b")]}, "a turn from 'narrator'"),
        ({"conversations": SHAREGPT}, "end in a turn from gpt"),
        ({"conversations": SHAREGPT[:2]} | PAIR, "only the prompt"),
        ({"conversations": [SHAREGPT[0], said("function_call", "map()")]}, "must be JSON with a name"),
        ({"conversations": [SHAREGPT[0], said("gpt", None)]}, "must be text, not null"),
        (ALPACA | {"output": "a", "history": ["Hi", "Ho"]}, "history must be a list of"),
        (ALPACA | {"output": ["a", "b"]}, "must be one string"),
        (SHAPES["HelpSteer3"][0] | {"overall_preference": "first"}, "overall_preference must be a number"),
        (SHAPES["HelpSteer2"][0] | {"preference_strength": None}, "preference_strength must be a number"),
        ({"prompt": "?", "response_1": "a", "response_2": "b"}, "needs prompt and preference_strength"),
        ({"preferred_output": YES, "non_preferred_output": NO}, "needs input"),
        (SHAPES["OpenAI"][0] | {"input": '{"messages": [{"ro'}, "input cell must be JSON"),
    ],
)
def test_a_doubtful_record_is_refused_with_its_cause(fields, cause):
    with pytest.raises(InputError, match=cause):
        task_of(fields)


def test_where_no_prompt_is_needed_responses_stay_whole():
    task = task_of(ALIKE, needs_prompt=False)
    assert (task.prompt, [chat[0]["content"] for chat in task.responses]) == ([], list(ALIKE.values()))


def test_a_mapping_that_leaves_out_a_filled_input_warns_once(saved):
    path = saved([ALPACA | PAIR | {"input": ""}, ALPACA | PAIR, ALPACA | {"output": "Nile"}])
    with pytest.warns(UserWarning, match="record 2 .*leaves out its input") as caught:
        tasks = tasks_in(path, "prompt=Instruction")
    assert len(caught) == 1
    assert [task.prompt for task in tasks] == [[turn("user", "Name a river.")]] * 3


def test_mapping_a_pair_leaves_conversations_as_its_prompt(saved):
    path = saved([{"dialog": SHAREGPT, "good": said("gpt", "Ucayali"), "bad": "Nile"}])
    [task] = tasks_in(path, "conversations=dialog", "chosen=good", "rejected=bad")
    assert (task.prompt, task.responses) == (LONG, [YES, NO])


NESTED = {"task": {"text": "Hi"}, "samples": [{"text": "Nile", "p": 0.5}, {"text": "Ucayali", "p": 1.5}], "a.b": "Ho"}


@pytest.mark.parametrize("name", WRITERS)
def test_a_mapping_may_be_an_expression_and_an_exact_name_comes_first(name, saved):
    path = saved([NESTED | {"a": {"b": "unread"}}], name)
    [task] = tasks_in(path, "prompt=task.text", "responses=samples[].text")
    assert (task.prompt, task.responses) == (LONG[:1], [NO, YES])
    [task] = tasks_in(path, "prompt=a.b", "chosen=max_by(samples, &p).text", "rejected=samples[?p < `1`].text")
    assert (task.prompt, task.responses) == ([turn("user", "Ho")], [YES, NO])


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("samples[].text", r"responses\[0\] must be a string"),
        ("samples[?p].text", r"responses\[0\] must be a string"),
        ("sample[].text", r"has no field 'sample\[\].text'"),
        ("samples[.text", "fails as a JMESPath expression"),
        ("abs(samples)", "fails as a JMESPath expression"),
        ("samples", "message 0 of responses|name their text"),
    ],
)
def test_an_expression_never_drops_a_sample_in_silence(expression, cause, saved):
    with pytest.raises(InputError, match=cause):
        tasks_in(saved([{"prompt": "?", "samples": [{"p": 1}, {"text": "a", "p": 1}]}]), f"responses={expression}")


@pytest.mark.parametrize("name", WRITERS)
def test_a_list_of_answers_is_a_list_and_an_interval_is_text(name, saved):
    [task] = tasks_in(saved([{"prompt": "?", "response": "a", "answer": ["4", "it's four"], "range": "[1, 2]"}], name))
    as_text = [task.record.fields["answer"]] * name.endswith(".csv")
    expected = {"answer": ["4", "it's four", *as_text], "range": "[1, 2]"}
    assert column_values(task.record, ["answer", "range"]) == expected


def test_training_pairs_carry_the_variables_and_leave_out_draws(saved):
    draw = SHAPES["HelpSteer3"][0] | {"overall_preference": 0}
    path = saved([SHAPES["OpenAI"][0] | {"chat_template_kwargs": '{"enable_thinking": false}'}, draw])
    with pytest.warns(UserWarning, match="left out 1 draws"):
        pairs, _ = read_pairs(make_reader(), str(path), 0, 0)
    assert [exchange.variables for exchange in pairs.exchanges] == [{"enable_thinking": False, "tools": TOOLS}] * 2
    with pytest.raises(InputError, match="no usable pairs: in all 1, neither"):
        read_pairs(make_reader(), str(saved([draw])), 0, 0)


def test_a_table_may_mix_pairs_with_single_responses(saved):
    tasks = tasks_in(saved([{"prompt": "?", "response": "Nile"}, {"prompt": "?"} | PAIR], "pandas.csv"))
    assert [task.responses for task in tasks] == [[NO], [YES, NO]]


TRANSCRIPTS = {name: f"\n\nHuman: Hi\n\nAssistant: {text}" for name, text in PAIR.items()}


@pytest.mark.parametrize(
    "records",
    [
        [{"prompt": "Hi", "response": "Nile"}, {"messages": LONG[:1] + NO}],
        [{"prompt": "Hi"} | PAIR, TRANSCRIPTS],
    ],
)
def test_an_empty_prompt_cell_is_a_gap_in_a_row_that_has_its_prompt_elsewhere(records, saved):
    first, second = tasks_in(saved(records, "pandas.csv"))
    assert (second.prompt, second.responses) == (first.prompt, first.responses)


@pytest.mark.parametrize(
    "record",
    [{"question": "?", "response_A": "a", "response_B": "b", "label": "A>B"}, {"problem": "?", "steps": ["a"]}],
)
def test_a_mapped_prompt_replaces_the_one_that_a_shape_names(record, saved):
    [task] = tasks_in(saved([record | {"translated": "Hi"}]), "prompt=translated")
    assert task.prompt == LONG[:1]


def test_a_mapped_prompt_that_is_not_read_warns(saved):
    with pytest.warns(UserWarning, match="has no effect"):
        tasks_in(saved([{"messages": ASKED + NO, "question": "Hi"}]), "prompt=question")


@pytest.mark.parametrize("cell", ["| input | output |", '"| input | output |"'])
def test_a_table_in_a_response_is_not_taken_for_the_header(cell, tmp_path):
    (tmp_path / "in.csv").write_text(f"answer,response\n4,four\n5,{cell}\n6,six\n")
    records = make_reader().read(str(tmp_path / "in.csv"))
    assert [record.fields["answer"] for record in records] == ["4", "5", "6"]
