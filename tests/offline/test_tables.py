"""A table gives the clean file's rows, or an error that names the cause."""

import json

import pytest

from serve_app.errors import RequestError, SettingsError
from serve_app.offline.batch_output import input_hash
from serve_app.offline.batch_rows import BATCH_COLUMNS
from serve_app.offline.data_files import Record, read_records
from serve_app.offline.examples import EVAL_COLUMNS, read_example
from serve_app.settings import parse_settings

CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}]


@pytest.fixture
def read(tmp_path):
    def records(content, name="in.csv", columns=BATCH_COLUMNS, **options):
        (tmp_path / name).write_text(content)
        return list(read_records(tmp_path / name, columns, **options))

    return records


def example(record):
    return read_example(record, parse_settings({"model": "any"}))


def test_a_title_and_the_headers_case_change_nothing(read):
    [record] = read("Support questions\nExported today,\n\n ID ,Prompt\n7,the river\n")
    assert (record.number, record.parse()) == (5, {"id": "7", "prompt": "the river"})


def test_a_rows_hash_is_of_the_table_as_it_was_written(read):
    [record] = read("ID,prompt,source\n7,a,web\n")
    as_stored = Record(2, '{"ID": "7", "prompt": "a", "source": "web"}')
    assert input_hash(record) == input_hash(as_stored)


def test_a_column_of_data_is_no_parameter(read):
    table = "prompt,temperature\nHow warm is it?,21\n"
    with pytest.raises(SettingsError, match="column 'temperature' would not be used.*parameters."):
        read(table)
    assert read(table, ignores_unknown=True)[0].parse() == {"prompt": "How warm is it?"}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", "prompt,Prompt\na,b\n", "two columns are named 'prompt'"),
        ("in.csv", "question,answer\na,b\n", "names a column inputs.*'question,answer'"),
        ("in.csv", 'prompt,id\n"a"b,1\n', "line 2: "),
        ("in.csv", 'prompt,id\na,1\n"b,2\nc,3\n', "line 3: "),
        ("in.csv", "prompt,id\na,b,1\n", "line 2: it has more cells"),
        ("in.tsv", 'id\tprompt\n1\t"a\n2\tb\n3\tc"\n4\td\n', 'line 2: a cell that starts with "'),
    ],
)
def test_what_is_unclear_is_refused(read, name, content, cause):
    with pytest.raises(SettingsError, match=cause):
        read(content, name)


def test_a_tsv_that_a_spreadsheet_has_quoted(read):
    [record] = read('id\tprompt\n1\t"say ""a""\nand b"\n', "in.tsv")
    assert record.parse()["prompt"] == 'say "a"\nand b'


@pytest.mark.parametrize("label", ["False", "FALSE", "0"])
def test_an_answer_to_avoid_is_not_scored(read, label):
    [record] = read(f"prompt,completion,label\na,b,{label}\n", columns=EVAL_COLUMNS)
    with pytest.raises(RequestError, match="answer to avoid"):
        example(record)


def test_a_system_column_in_any_case_opens_the_chat(read):
    [record] = read(f"System\tmessages\nBe kind.\t{json.dumps(CHAT)}\n", "in.tsv", EVAL_COLUMNS)
    assert example(record).whole.messages == [{"role": "system", "content": "Be kind."}, *CHAT]
