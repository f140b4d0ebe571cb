"""Parquet files and `datasets` folders give back the records that were put in."""

import datetime
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidebranch import InputError
from sidebranch.data.fields import make_reader
from sidebranch.data.json_values import parse_json
from sidebranch.data.parquet import write_parquet
from sidebranch.data.record import as_written
from tests.data.test_files import VALUES
from tests.data.test_published_shapes import calling, turn


def tool(**properties):
    return {"type": "function", "function": {"name": "map", "parameters": {"properties": properties}}}


RECORDS = [
    {"response": [calling(town="Lima")], "tools": [tool(town={"type": "string"})], "chat_template_kwargs": {"a": 1}},
    {"response": [calling(zoom=2)], "tools": [tool(zoom={"type": "integer"})], "chat_template_kwargs": {"b": 2}},
]


def read(path):
    return [record.fields for record in make_reader().read(str(path))]


def test_padding_leaves_chats_and_tools_at_any_depth_and_no_other_field(tmp_path):
    records = [record | {"deep": [record], "meta": {"note": None, "n": 1}} for record in RECORDS]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "in.parquet")
    assert pq.read_table(tmp_path / "in.parquet").to_pylist() != records
    assert read(tmp_path / "in.parquet") == records


def test_the_json_type_is_decoded_and_keeps_its_nulls(tmp_path):
    records = [
        {"response": [calling(town=None)], "n": {"a": 1}},
        {"response": [turn("assistant", "[1]")], "n": {"a": "b"}},
    ]
    data = datasets.Dataset.from_list(records, on_mixed_types="use_json")
    data.to_parquet(tmp_path / "in.parquet")
    data.save_to_disk(tmp_path / "folder")
    assert "arrow.json" in str(pq.read_schema(tmp_path / "in.parquet"))
    assert read(tmp_path / "in.parquet") == read(tmp_path / "folder") == records


def test_a_damaged_value_of_the_json_type_spoils_only_its_record(tmp_path):
    pq.write_table(pa.table({"a": pa.array(["{", "1"], pa.json_())}), tmp_path / "in.parquet")
    first, second = make_reader().read(str(tmp_path / "in.parquet"), keep_bad=True)
    assert ("'a' is marked as JSON" in first.fault, second.fields) == (True, {"a": 1})


def test_a_folder_gives_its_shards_in_order_and_a_lone_split(tmp_path):
    data = datasets.Dataset.from_dict({"n": range(30)}).shuffle(seed=0)
    data.save_to_disk(tmp_path / "shards", num_shards=11)
    datasets.DatasetDict(test=data).save_to_disk(tmp_path / "one")
    assert read(tmp_path / "shards") == read(tmp_path / "one") == data.to_list()


def test_a_folder_that_is_no_single_data_set_is_refused(tmp_path):
    data = datasets.Dataset.from_dict({"n": [1]})
    datasets.DatasetDict(train=data, test=data).save_to_disk(tmp_path / "two")

    def assert_refused(path, cause):
        with pytest.raises(InputError, match=cause):
            read(tmp_path / path)

    assert_refused("two", "2 splits; give one of them: .*two/train, .*two/test")
    assert_refused("", "has no state.json")
    [shard] = (tmp_path / "two/test").glob("*.arrow")
    shard.write_bytes(shard.read_bytes()[:-20])
    assert_refused("two/test", "cannot be read as a data set")
    shard.unlink()
    assert_refused("two/test", "cannot be read as a data set.*No such file")
    (tmp_path / "two/test/state.json").write_text(json.dumps({"_data_files": [{"filename": "../train/a.arrow"}]}))
    assert_refused("two/test", "names within that folder")


def written(folder, *batches):
    with (folder / "out.parquet").open("wb") as file:
        write_parquet(file, batches)
    return folder / "out.parquet"


def test_a_column_has_its_plain_type_unless_that_would_change_a_value(tmp_path):
    plain = {"score": 1, "prompt": [turn("user", "a")], "day": datetime.date(2026, 1, 2), "late": None}
    first = plain | {"response": [calling(n=1, town=None)], "mixed": 1, "empty": {}, "odd": "\ud800", "big": 2**70}
    second = first | {"score": 0.5, "late": "a", "response": [calling(n=1.5)], "mixed": "1"}
    path = written(tmp_path, [first], [second])
    assert repr(read(path)) == repr([first | {"score": 1.0}, second])
    assert {field.name for field in pq.read_schema(path) if field.type != pa.json_()} == set(plain)


@settings(max_examples=40)
@given(st.lists(st.fixed_dictionaries({"a": VALUES, "tools": VALUES}), min_size=1, max_size=3))
def test_any_records_read_back_from_parquet(tmp_path_factory, records):
    assert (
        read(written(tmp_path_factory.getbasetemp(), records[:1], records[1:] or records[:1]))[: len(records)]
        == records
    )


def test_a_response_that_is_a_number_keeps_its_spelling(tmp_path):
    rows = [parse_json('{"response": 4.10, "responses": [4.10, 4], "steps": 2.5}'), {"response": 4, "responses": [1]}]
    with (tmp_path / "out.parquet").open("wb") as file:
        write_parquet(file, [rows])
    first, second = (record.fields for record in make_reader().read(str(tmp_path / "out.parquet")))
    found = [first["response"], *first["responses"], second["response"]]
    assert list(map(as_written, found)) == ["4.10", "4.10", "4", "4"]
    assert pq.read_table(tmp_path / "out.parquet")["steps"].to_pylist() == [2.5, None]
