"""The option `tools` gives each score that the column of that name does."""

import asyncio
import json
import pickle

import pytest
from transformers.utils import get_json_schema
from typer.testing import CliRunner

import sidebranch
from sidebranch import InputError
from sidebranch.cli.app import app
from testing import tiny
from testing.process_models import save_process_model
from tests.text.test_chats import source

TOOLS = [{"type": "function", "function": {"name": "river", "description": "stone", "parameters": {"default": None}}}]
OTHERS = [{"type": "function", "function": {"name": "light", "description": "blue", "parameters": {}}}]
RESPONSES = ["yes", "no river"]


def counts_tools(completions, tools):
    return [len(json.dumps(each)) for each in tools]


def scores(reward, *cells):
    columns = {"tools": list(cells) * (len(RESPONSES) // len(cells))} if cells else None
    return pytest.approx(reward.score("seven?", RESPONSES, columns=columns).tolist(), abs=1e-5)


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint(max_position_embeddings=4096)


@pytest.mark.parametrize(
    "kind", ["scalar", "implicit", "structural", "critique", "judge", "compare", "process", "pair", "function", "sum"]
)
def test_every_kind_that_reads_a_prompt_takes_it(kind, folder, checkpoint, structural, critique, tmp_path):
    judge = {"model": checkpoint(head=False, max_position_embeddings=4096), "min_mass": 0}
    model = {
        "scalar": lambda: folder,
        "implicit": lambda: {"kind": "implicit", "model": judge["model"], "reference": "none"},
        "structural": lambda: structural(branches=["a"], branch={"a": {"instruction": "why"}}, max_new_tokens=4),
        "critique": lambda: critique(instruction="because", max_new_tokens=4),
        "judge": lambda: {"kind": "judge", "criteria": {"right": "Is it right?"}, **judge},
        "compare": lambda: {"kind": "compare", **judge},
        "process": lambda: {"kind": "process", "model": save_process_model(tmp_path, "qwen")},
        "pair": lambda: tiny.save(tmp_path, tiny.make_encoder(head=True), tiny.make_pair_tokenizer()),
        "function": lambda: {"kind": "function", "function": counts_tools},
        "sum": lambda: {"kind": "sum", "part": {"a": {"kind": "scalar", "model": folder}, "b": {"kind": "reasoning"}}},
    }[kind]()
    plain, given = sidebranch.load(model), sidebranch.load(model, tools=TOOLS)
    assert scores(given).expected == scores(plain, TOOLS) != scores(plain, []).expected
    assert given.describe().fingerprint != plain.describe().fingerprint


@pytest.mark.parametrize("where", ["here", "server", "client", "sum of a server"])
def test_a_row_keeps_its_own_tools_and_an_empty_list_means_none(where, folder, serve):
    def load(**options):
        return sidebranch.load(folder, chat_template=source("llama3_1"), **options)

    plain = load()
    reward = {
        "here": lambda: load(tools=TOOLS),
        "server": lambda: sidebranch.load(serve(load(tools=TOOLS)).url),
        "client": lambda: sidebranch.load(serve(load(tools=OTHERS)).url, tools=TOOLS),
        "sum of a server": lambda: sidebranch.load(
            {"kind": "sum", "tools": TOOLS, "part": {"a": {"model": serve(plain).url}}}
        ),
    }[where]()
    assert scores(reward).expected == scores(plain, TOOLS)
    assert scores(reward, None, OTHERS).expected == scores(plain, TOOLS, OTHERS)
    assert scores(reward, [], "[]").expected == scores(plain)
    assert reward(["seven?"] * 2, RESPONSES) == scores(plain, TOOLS)
    assert asyncio.run(reward.ascore("seven?", RESPONSES)).tolist() == scores(plain, TOOLS)
    assert [turn for [turn] in reward.score_turns("seven?", RESPONSES)] == scores(plain, TOOLS)


def test_a_clients_tools_reach_a_served_function_and_count_in_its_fingerprint(folder, serve):
    parts = {"a": {"kind": "scalar", "model": folder}, "b": {"kind": "function", "function": counts_tools}}
    served = sidebranch.load({"kind": "sum", "part": parts})
    plain, given = (sidebranch.load(serve(served).url, tools=tools) for tools in ([], TOOLS))
    assert scores(given).expected == scores(served, TOOLS)
    assert served.describe().fingerprint == plain.describe().fingerprint != given.describe().fingerprint


def test_a_parts_tools_override_its_sums(folder):
    part, plain = {"kind": "scalar", "model": folder}, sidebranch.load(folder)
    parts = {"sums": part, "own": part | {"tools": OTHERS}, "none": part | {"tools": []}}
    found = sidebranch.load({"kind": "sum", "tools": TOOLS, "part": parts}).explain("seven?", RESPONSES)
    for name, tools in {"sums": TOOLS, "own": OTHERS, "none": None}.items():
        assert [each.parts[name] for each in found] == scores(plain, tools)


def test_every_spelling_is_one_reward_and_a_pickle_needs_no_file(folder, recipe, tmp_path, serve):
    (file := tmp_path / "tools.json").write_text(json.dumps(TOOLS), encoding="utf-8-sig")
    anthropic = [{"name": "river", "description": "stone", "input_schema": {"default": None}}]
    spellings = TOOLS, json.dumps(TOOLS), file, str(file), anthropic
    rewards = [sidebranch.load({"kind": "scalar", "model": folder}, tools=tools) for tools in spellings]
    rewards.append(sidebranch.load(recipe(kind="scalar", model=folder, tools="tools.json")))
    assert len({reward.describe().fingerprint for reward in rewards}) == 1
    client = sidebranch.load(serve(sidebranch.load(folder)).url, tools=file)
    file.unlink()
    for reward in rewards[2], rewards[-1], client:
        assert scores(pickle.loads(pickle.dumps(reward))).expected == scores(rewards[0])


def test_a_function_gives_the_schema_that_trl_shows_its_policy(folder):
    def river(stone: int) -> int:
        """Counts.

        Args:
            stone: A number.
        """

    assert scores(sidebranch.load(folder, tools=[river])).expected == scores(
        sidebranch.load(folder), [get_json_schema(river)]
    )
    with pytest.raises(InputError, match=r"tools: .*no docstring"):
        sidebranch.load(folder, tools=[counts_tools])


@pytest.mark.parametrize("tools", [["saw"], '[{"name": ', [{}], "", 3, "absent.json", [{"name": "a", "b": {1}}]])
def test_what_is_no_list_of_schemas_is_refused_at_load(tools):
    with pytest.raises(InputError, match="tools"):
        sidebranch.load({"kind": "reasoning"}, tools=tools)


def test_a_models_folder_cannot_name_tools_outside_it(tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    folder = tiny.save(tmp_path / "model", tiny.make_model())
    tiny.write_recipe(folder / "reward.toml", format_version=1, kind="scalar", model=".", tools="../tools.json")
    with pytest.raises(sidebranch.ModelError, match=r"tools.*outside"):
        sidebranch.load(folder)


def test_the_commands_take_it_and_never_overwrite_its_file(folder, tmp_path, serve):
    (file := tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    (records := tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "seven?", "responses": RESPONSES}))
    plain = sidebranch.load(folder)
    for model in str(folder), serve(plain).url:
        command = ["score", str(records), "--model", model, "--tools", str(file)]
        assert json.loads(CliRunner().invoke(app, command).stdout)["scores"] == scores(plain, TOOLS)
        assert (
            "one of the reward's files" in CliRunner().invoke(app, [*command, "--output", str(file), "--force"]).output
        )
    for template in tiny.CHAT_TEMPLATE, source("qwen2_5"):
        checked = CliRunner().invoke(
            app, ["check", "--model", str(folder), "--tools", str(file), "--chat-template", template]
        )
        assert checked.exit_code == 0, checked.output
