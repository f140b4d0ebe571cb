import csv
import gzip
import io
import json
from unittest import mock

import pandas
import pyarrow.parquet
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sidebranch import InputError
from sidebranch.data import decoding, json_records
from sidebranch.data.fields import make_reader

RECORDS = [{"prompt": "a\u2028b", "response": "é 🙂"}, {"prompt": "]", "response": '"}\n'}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@pytest.fixture
def read(tmp_path):
    def read(content, name="in"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [record.fields for record in make_reader().read(str(tmp_path / name))]

    return read


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n".join(LINES) + "\r\n",
        "\r".join(LINES),
        "\n\n" + "\n  \n".join(LINES) + "\n\n",
        json.dumps(RECORDS),
        "\ufeff " + json.dumps(RECORDS, indent=2).replace("\n", "\r\n"),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    ],
)
def test_files_as_people_save_them_read_alike(content, read):
    assert read(content) == RECORDS


@settings(max_examples=40)
@given(st.lists(st.dictionaries(st.text(max_size=3), VALUES, max_size=3), min_size=1, max_size=4), st.integers(1, 9))
@example([*RECORDS, {"a": [-1.5e-7, float("-inf"), 2**70, None, True, False, {}, [], "\ud800\\"]}], 1)
def test_where_a_chunk_ends_does_not_matter(records, chunk):
    for text in (json.dumps(records), json.dumps(records, indent=1), "\n".join(map(json.dumps, records))):
        with mock.patch.object(json_records, "_LARGEST_CHUNK", chunk):
            assert [record.fields for record in json_records.read_json(iter(text), "in")] == records


def test_an_array_holds_whatever_pythons_json_writes(read):
    records = [{"text": "\ud800 \udc80", "large": 2**70, "unbounded": float("inf")}]
    assert read(json.dumps(records)) == records


def test_an_array_is_not_read_whole():
    stream = io.BytesIO(json.dumps(RECORDS * 50_000).encode())
    records = json_records.read_json(decoding.decode_lines(stream), "in")
    next(records)
    assert stream.tell() < len(stream.getvalue()) / 10


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "in: holds no records"),
        (" [ ] ", "in: holds no records"),
        ('{"a": 1}\n\n{"a": oops}\n{"a": 1}', r"record 2 \(line 3\): not valid JSON"),
        ('{"a": 1}\n{"a": "torn', r"record 2 \(line 2\): not valid JSON: Unterminated"),
        ('{"a": 1\n{"a": 2}\n', r"record 1 \(line 1\): not valid JSON"),
        ('[{"a": 1},\n"text"]', r"record 2 \(line 2\): expected a JSON object"),
        ('[{"a": 1} {"a": 2}]', "expected a comma"),
        ('[{"a": 1}', "ends before the array does"),
        ('[{"a": 1}]\n[{"a": 2}]', "more after the array"),
        ("prompt,response\na,b", "found 'prompt,response'"),
        ('{"a": 1, "a": 2}', "'a' more than once"),
        ('{"a": 1}\n{"a": "é"}'.encode("latin-1"), r"record 2 \(line 2\): is not UTF-8"),
        ('{"a": 1}'.encode("utf-16"), "is not UTF-8"),
        ('{"a": 1}'.encode("utf-16-le"), "is not UTF-8"),
        pytest.param('{"a": ' + "[" * 100 + "]" * 100 + "}", "limit is 100 levels", id="just too deep"),
        pytest.param('{"a": ' + "[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_file_names_the_record_and_the_cause(content, cause, read):
    with pytest.raises(InputError, match=cause):
        read(content)


@pytest.mark.parametrize("piece", [1, 5, 1 << 16])
@pytest.mark.parametrize("bad", [b"\xe9", b"\xf0\x9f", b"\0"])
def test_a_bad_byte_costs_only_its_record_wherever_a_line_is_split(piece, bad, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_LONGEST_PIECE", piece)
    monkeypatch.setattr(json_records, "_LARGEST_CHUNK", piece)
    texts = ["é🙂".encode(), b"a" + bad, "🙂é".encode(), bad]
    objects = [b'{"prompt": "%s"}' % text for text in texts]
    for name, lines in (("in.jsonl", objects), ("in.csv", [b"prompt", *(b'"\n%s"' % text for text in texts)])):
        (tmp_path / name).write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(lines))
        records = list(make_reader().read(str(tmp_path / name), keep_bad=True))
        assert [bool(record.fault) for record in records] == [False, True, False, True]
        assert [record.fields["prompt"].strip() for record in records[::2]] == ["é🙂", "🙂é"]
    (tmp_path / "in.json").write_bytes(b"[%s]" % b",".join(objects))
    with pytest.raises(InputError, match=r"record 2 \(line 1\)"):
        list(make_reader().read(str(tmp_path / "in.json")))


def test_a_bad_byte_changes_nothing_in_the_next_record(tmp_path):
    """U+FEFF is a byte-order mark only at the start of a file."""
    (tmp_path / "in.csv").write_bytes(b"prompt\n\xe9\n" + "\ufeffyes\n".encode())
    bad, good = make_reader().read(str(tmp_path / "in.csv"), keep_bad=True)
    assert bad.fault
    assert good.fields == {"prompt": "\ufeffyes"}


def test_a_record_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(json_records, "MAX_RECORD_CHARACTERS", 1000)
    assert len(read(json.dumps([{"a": "x" * 900}] * 3))) == 3
    with pytest.raises(InputError, match="limit of 1,000 characters"):
        read(json.dumps({"a": "x" * 1000}))


def table(rows, separator=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, **options).writerows(rows)
    return text.getvalue()


ROWS = [list(RECORDS[0]), *(list(record.values()) for record in RECORDS)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *[("in.csv", table(ROWS, separator)) for separator in ",;\t|"],
        ("in.TSV", table(ROWS, "\t", lineterminator="\n", quoting=csv.QUOTE_ALL)),
        ("in.csv", "\ufeffsep=;\r\n" + table([["Prompt", ""], ["My run, 2026", ""], [], *ROWS], ";")),
        ("in.csv", table([ROWS[0], ["", ""], ROWS[1], [], ROWS[0], ROWS[2], [" ", ""]])),
        ("in.csv", table([[*row, "", ""] for row in ROWS])),
        ("in.csv", 'prompt, response\na\u2028b, é 🙂\n], """}\n"'),
        ("in.csv.gz", gzip.compress(table(ROWS).encode())),
        ("in.jsonl.gz", gzip.compress("\n".join(LINES).encode())),
        ("in.parquet", pandas.DataFrame(RECORDS).to_parquet()),
        ("in.parquet.gz", gzip.compress(pandas.DataFrame(RECORDS).to_parquet())),
    ],
    ids=lambda value: value if value[:3] == "in." else "",
)
def test_tables_as_people_save_them_read_alike(name, content, read):
    assert read(content, name) == RECORDS


def test_a_cell_is_text_unless_it_holds_a_chat_or_its_field_is_a_list(read):
    chat = [{"role": "user", "content": "a"}]
    for record in (
        {"prompt": chat, "response": '["just", "text"]', "id": "007"},
        {"prompt": "[1]", "responses": ["a", "b"], "labels": [1, 0.5]},
        {"prompt": "", "chosen": ["a"], "rejected": ["b", "c"], "score_chosen": [1]},
        {"prompt": "4.10", "chosen": '["a"]', "rejected": "no"},
    ):
        cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
        assert read(table([list(record), cells]), "in.csv") == [record]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", "\n", "holds no records"),
        ("in.csv", "prompt,response\n", "holds no records"),
        ("in.csv", "a,b\n1,2", "header with a field such as prompt or response.*'a,b'"),
        ("in.csv", "prompt,response,prompt\n1,2,3", "line 1: has the column 'prompt' more than once"),
        ("in.csv", 'title\nprompt,response\n"a\nb",c\nd,e,f', r"record 2 \(line 5\): has 3 cells"),
        ("in.csv", 'prompt,response\na,"open\nb,c', r"record 1 \(line 2\): .*must end with one"),
        ("in.csv", "prompt,response\na,é".encode("cp1252"), r"record 1 \(line 2\): is not UTF-8"),
        ("in.csv", table(ROWS).encode("utf-16"), "is not UTF-8"),
        ("in.csv", table([["prompt", "responses"], ["a", "['b' ... 'c']"]]), "responses cell must be JSON"),
        ("in.csv", table([["prompt", "response"], ["[{'role': 'user', 'cont", "b"]]), "prompt cell must be JSON"),
        ("in.csv", table([["chosen", "rejected"], ["['it's']", ["b"]]]), "chosen cell must be JSON"),
        ("in.csv", "score_chosen;score_rejected\n0,5;1", "decimal points"),
        ("in.csv", "prompt,responses\na," + "[" * 100_000, "nested too deeply"),
        ("in.tsv", 'prompt\tresponse\na\t"To be\nb\tc\nd\t5"', "look like rows"),
        ("in.jsonl", gzip.compress(b"{}"), "name it .gz"),
        ("in.jsonl.gz", gzip.compress(b"{}")[:-3], "cannot be decompressed"),
        ("in.jsonl.gz", "{}", "cannot be decompressed"),
        ("in.parquet", "{}", "cannot be read as Parquet"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_bad_table_names_the_record_and_the_cause(name, content, cause, read):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read(content, name)


def test_a_cell_that_holds_a_table_is_not_taken_for_the_header(read):
    for header in (["prompt", "response"], ["question", "reply"]):
        rows = [header, ["a", "b"], ["c", "Sure:\nprompt,response,label\nhi,hello,1\n| Question | Input | Label |"]]
        assert read(table(rows), "in.csv") == [dict(zip(header, row, strict=True)) for row in rows[1:]]


def test_parquet_numbers_read_as_they_print_and_nan_is_a_gap(read):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"answer": pyarrow.array([0.1, float("nan")], pyarrow.float32())}), sink)
    assert read(sink.getvalue(), "in.parquet") == [{"answer": 0.1}, {"answer": None}]
