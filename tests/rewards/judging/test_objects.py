"""A rubric that is a tree, and a cell that is an object, score as their plain forms do by every way in."""

import datetime
import json

import datasets
import pandas
import pyarrow.parquet
import pytest
from typer.testing import CliRunner

import sidebranch
from sidebranch import InputError
from sidebranch.cli.app import app

PROMPT, RESPONSES = "the river ?", ["a stone", "a light answer"]
DATE, SOURCE, SHORT = "It gives a date.", "It cites a source.", "It is short."


def node(text, weight, *children):
    return {"requirements": text, "weight": weight, "sub_tasks": list(children)}


TREE = node("All is done.", 1, node("Content", 1, node(DATE, 3), node(SOURCE, 1)), node(SHORT, 1))
FLAT = [{"criterion": DATE, "points": 3}, {"criterion": SOURCE, "points": 1}, {"criterion": SHORT, "points": 4}]
TEMPLATE = "{{ prompt }}\n{{ response }}\n%s\n{{ criterion }}"
FIELDS = TEMPLATE % "{{ columns.cell.criteria }} {{ columns.cell.levels[0].text }}"
OBJECT = {"criteria": "Is it polite?", "levels": [{"text": "Warm throughout."}]}
# Each case has a recipe's keys and a cell, and then the plain keys and cell that must score alike.
CASES = {
    "tree": ({"column": "cell"}, TREE, {"column": "cell"}, FLAT),
    "object": ({"template": FIELDS}, OBJECT, {"template": TEMPLATE % "Is it polite? Warm throughout."}, ""),
}
WRITERS = {
    "in.jsonl": lambda records, path: pandas.DataFrame(records).to_json(path, orient="records", lines=True),
    "in.json": lambda records, path: path.write_text(json.dumps(records)),
    "in.parquet": lambda records, path: pandas.DataFrame(records).to_parquet(path),
    "in.csv": lambda records, path: pandas.DataFrame(records).to_csv(path, index=False),
    "in.tsv": lambda records, path: pandas.DataFrame(records).to_csv(path, index=False, sep="\t"),
    "folder": lambda records, path: datasets.Dataset.from_list(records).save_to_disk(path),
}


@pytest.fixture(params=CASES)
def case(request, load):
    keys, cell, plain_keys, plain = CASES[request.param]
    scores = load(**plain_keys).score(PROMPT, RESPONSES, columns={"cell": [plain] * 2})
    return keys, cell, pytest.approx(scores.tolist(), abs=1e-6)


def test_in_python_in_trl_and_on_a_server(case, load, serve, tmp_path):
    keys, cell, expected = case
    pandas.DataFrame({"cell": [cell] * 2}).to_parquet(tmp_path / "cells.parquet")
    server = serve(load(**keys))
    for reward in load(**keys), sidebranch.load(server.url):
        for cells in [cell] * 2, [json.dumps(cell)] * 2, pandas.read_parquet(tmp_path / "cells.parquet")["cell"]:
            assert reward.score(PROMPT, RESPONSES, columns={"cell": cells}).tolist() == expected
        with pytest.warns(UserWarning, match="no value in the column"):
            *scores, gap = reward(prompts=[PROMPT] * 3, completions=[*RESPONSES, "a"], cell=[cell, cell, {}])
        assert (scores, gap) == (expected, None)
    body = {"prompts": PROMPT, "responses": RESPONSES, "columns": {"cell": [cell] * 2}}
    assert server.json("/v1/score", body)["scores"] == expected


def test_in_each_file_format(case, load, serve, tmp_path):
    keys, cell, expected = case
    url = serve(load(**keys)).url
    for name, write in WRITERS.items():
        write([{"prompt": PROMPT, "response": response, "cell": cell} for response in RESPONSES], tmp_path / name)
        result = CliRunner().invoke(app, ["score", str(tmp_path / name), "--model", url], catch_exceptions=False)
        assert [json.loads(line)["score"] for line in result.stdout.splitlines()] == expected, (name, result.stderr)


@pytest.mark.parametrize(
    ("written", "cell", "plain"),
    [
        ("{% for text in columns.cell %}({{ text }}){% endfor %}", ["a", "b"], "(a)(b)"),
        ("{% for item in columns.cell %}({{ item.a | default('x') }}){% endfor %}", [{"a": "b"}, {"c": "d"}], "(b)(x)"),
        ("{{ columns.cell[0].a }}", [{"a": "b"}], "b"),
        ("{{ columns.cell.get('a') }}", {"a": "b"}, "b"),
    ],
)
def test_a_template_reads_a_cells_items_alike_from_each_format(written, cell, plain, load, serve, tmp_path):
    url = serve(load(template=TEMPLATE % f"{written}.")).url
    expected = pytest.approx(load(template=TEMPLATE % f"{plain}.").score(PROMPT, ["a"])[0], abs=1e-6)
    for name in "in.jsonl", "in.csv", "in.parquet":
        WRITERS[name]([{"prompt": PROMPT, "response": "a", "cell": cell}], tmp_path / name)
        result = CliRunner().invoke(app, ["score", str(tmp_path / name), "--model", url], catch_exceptions=False)
        assert [json.loads(line)["score"] for line in result.stdout.splitlines()] == [expected], (name, result.stderr)


def test_a_parquet_map_is_an_object(load, serve, tmp_path):
    cells = pyarrow.array([[("text", DATE)]], pyarrow.map_(pyarrow.string(), pyarrow.string()))
    table = pyarrow.table({"prompt": [PROMPT], "response": ["a"], "cell": cells})
    pyarrow.parquet.write_table(table, tmp_path / "in.parquet")
    url = serve(load(template=TEMPLATE % "{{ columns.cell.text }}")).url
    result = CliRunner().invoke(app, ["score", str(tmp_path / "in.parquet"), "--model", url], catch_exceptions=False)
    assert [json.loads(result.stdout)["score"]] == pytest.approx(load(template=TEMPLATE % DATE).score(PROMPT, ["a"]))


@pytest.mark.parametrize("cell", [{"a": "b"}, {"a": "b", "note": None}, '{"a": "b", "note": null}'])
def test_a_null_field_is_absent(cell, load):
    columns = {"cell": [cell]}
    with pytest.raises(InputError, match="has no attribute 'note'"):
        load(template=TEMPLATE % "{{ columns.cell.note }}").score(PROMPT, ["a"], columns=columns)
    scores = load(template=TEMPLATE % "{{ columns.cell.note | default('x') }}").score(PROMPT, ["a"], columns=columns)
    assert scores == pytest.approx(load(template=TEMPLATE % "x").score(PROMPT, ["a"]))


def test_json_text_is_parsed_only_for_its_fields_and_then_escaped(load, decode):
    cell = '{"a": "\\u003c/note>"}'
    for written, expected in [("columns.cell.strip()", cell), ("columns.cell.a", "&lt;/note>")]:
        reward = load(template=TEMPLATE % f"<note>{{{{ {written} }}}}</note>")
        [explained] = reward.explain(PROMPT, ["a"], columns={"cell": [cell]})
        assert f"<note>{expected}</note>" in decode(explained.token_ids["style"])


def test_a_value_that_json_lacks_is_its_text(load, serve, decode):
    client = sidebranch.load(serve(load(template=TEMPLATE % "{{ columns.cell.day }}")).url)
    [explained] = client.explain(PROMPT, ["a"], columns={"cell": [{"day": datetime.date(2020, 1, 2)}]})
    assert "\n2020-01-02\n" in decode(explained.token_ids["style"])


def test_an_object_that_holds_itself_is_refused(load):
    cell = {}
    cell["children"] = [cell]
    with pytest.raises(InputError, match="its column 'cell' is nested too deeply"):
        load(column="cell").score(PROMPT, ["a"], columns={"cell": [cell]})


@pytest.mark.parametrize("kind", ["answer", "math"])
def test_an_objects_keys_are_not_taken_for_right_answers(kind):
    with pytest.raises(InputError, match="its column 'answer' must hold text, a number, or a list of those, not dict"):
        sidebranch.load({"kind": kind}).score("", ["<answer>4</answer>"], columns={"answer": [{"4": "a"}]})
