import csv
import io
import json
import subprocess
import sys
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddp_lab.core.errors import InvalidInput
from ddp_lab.workloads.data.conversations import check_source, load_conversations

A, B = '{"question": "a", "answer": "1.50"}', '{"question": "b", "answer": "NA"}'


def pairs(path, **options):
    return [tuple(m["content"] for m in c.messages) for c in load_conversations(str(path), **options)]


def write(folder, suffix, text):
    path = folder / f"d.{suffix}"
    path.write_bytes(text.encode())
    return path


@pytest.mark.parametrize(
    ("suffix", "text", "places"),
    [
        ("csv", "question,answer\na,1.50\nb,NA", (":2", ":3")),
        ("CSV", " Question ; ANSWER\r\na;1.50\r\n;\r\n\r\nb;NA\r\n", (":2", ":5")),
        ("tsv", "answer\tquestion\n1.50\ta\nNA\tb\n", (":2", ":3")),
        ("csv", "sep=:\nquestion:answer\na:1.50\nb:NA\n", (":3", ":4")),
        ("csv", '"My set\nMade,today\n\nquestion,answer\na,1.50\nb,NA\n', (":5", ":6")),
        ("csv", "Messages,\nquestion,answer\na,1.50\nb,NA\n", (":3", ":4")),
        ("csv", ',question,answer,note,,\n0,a,1.50,"x\ny",,\n1,b,NA,,,\n', (":2", ":4")),
        ("csv", 'question, answer\na, "1.50",\nquestion,answer\nb,NA\n', (":2", ":4")),
        ("jsonl", f"\n{A}\n\n{{}}\n\ufeff{B}", (":2", ":5")),
        ("jsonl", f'{{" Question": "a",\n"ANSWER": 1.50}}\n{B}', (":1", ":3")),
        ("jsonl", f"[{A}, {B}]", (", row 1", ", row 2")),
        ("json", f"{A}\n{B}\n", (":1", ":2")),
        ("json", f'{{"tags": ["x"], "data": [{A}, null, {B}]}}', (", row 1", ", row 3")),
    ],
)
def test_untidy_files_give_the_same_examples(tmp_path, suffix, text, places):
    path = write(tmp_path, suffix, text)
    assert pairs(path) == [("a", "1.50"), ("b", "NA")]
    assert [c.where for c in load_conversations(str(path))] == [f"{path}{place}" for place in places]


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("csv", "", "d.csv has no rows"),
        ("csv", "question,answer\n,\n", "d.csv has no rows"),
        ("csv", "Title\nprompt;reply\na;b\n", r":2: .* found are: 'prompt', 'reply'.*question_column"),
        ("csv", 'answer\n"x\ny, z"\n', r":1: there is no column 'question', nor .* found are: 'answer'\."),
        ("csv", "question,answer\na,1\nb, \n", ":3: column 'answer' is empty"),
        ("csv", "question,answer\na,1,5\n", ":2: .* has 2 columns .* this row has 3"),
        ("csv", "question,answer,\na,1,5\n", ":2: .* has 2 columns .* this row has 3"),
        ("csv", "question,answer,note\na,1,\nb,c,2,\n", ":3: .* this row has 4"),
        ("csv", "id,question,answer,note\n1,a,x\n", ":2: .* this row has 3"),
        ("csv", 'question,answer\na,"1\nb,2\n', ":2: a quoted cell .* not closed"),
        ("csv", 'question,answer\na,"1\nb,"2"\n', ":2: a quoted cell .* not closed"),
        ("csv", "question,answer,answer\na,1,2\n", ":1: the header has 'answer' twice"),
        ("csv", "question,Answer,ANSWER\na,1,2\n", "answer_column=answer fits the columns"),
        ("csv", "a,1\nquestion,answer\nz,2\n", ":1: this looks like a row of data"),
        ("jsonl", "\n", "has no rows"),
        ("jsonl", f"{A}\n{{'question': 1}}", ":2: this line is not valid JSON"),
        ("jsonl", f"{A[:-1]}\n{B}", ":2: the value that starts on line 1 is not valid JSON"),
        ("jsonl", f'{A}\n{{"question": "b"}}', ":2: there is no column 'answer'"),
        ("jsonl", f"{A}\n[1]", ":2: this row is a list"),
        ("jsonl", '{"question": "a", "answer": NaN}', ":1: column 'answer' is empty"),
        ("jsonl", '{"question": "a", "answer": [1]}', ":1: column 'answer' holds a list"),
        ("jsonl", r'{"question": "\ud83d", "answer": 1}', ":1: column 'question' .* not text"),
        ("jsonl", r'{"question": "a\u0000", "answer": 1}', ":1: column 'question' .* not text"),
        ("json", f'[{A}, {{"question": 1, "answer": 2, "answer": 3}}]', "row 2: .* given twice"),
        ("json", f"[{A}, 3]", "row 2: this row is a single value"),
        ("json", '[{"q": 1, "a": 2}]', "row 1: .* found are: 'q', 'a'"),
        ("json", f'{{"train": [{A}], "test": [{B}]}}', "several lists of objects: 'train', 'test'"),
        ("json", f'{{"data": [{A}], "data": [{B}]}}', "'data' is given twice"),
        pytest.param("json", "[" * 100_000, "nested too deeply", id="deep"),
        ("parquet", "", "has no rows"),
        ("parquet", "question,answer\n", "not a readable Parquet file"),
        ("xlsx", "", "unknown format"),
    ],
)
def test_refusals_name_the_place_and_the_cause(tmp_path, suffix, text, message):
    path = write(tmp_path, suffix, text)
    with pytest.raises(InvalidInput, match=message) as caught:
        load_conversations(str(path))
    assert str(path) in str(caught.value)


def test_other_column_names(tmp_path):
    path = write(tmp_path, "csv", "Frage;Antwort\nWer?;007\n")
    assert pairs(path, question_column="frage", answer_column="antwort") == [("Wer?", "007")]
    with pytest.raises(InvalidInput, match="Name two different columns"):
        pairs(path, question_column="frage", answer_column="Frage")


def test_a_very_long_cell(tmp_path):
    limit, long = csv.field_size_limit(), "x" * 300_000
    assert pairs(write(tmp_path, "csv", f"question,answer\n{long},1\n")) == [(long, "1")]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("answers", "text"),
    [
        (pa.array([72]), "72"),
        (pa.array([72.0]), "72"),
        (pa.array([0.1], pa.float32()), "0.1"),
        (pa.array([Decimal("1.50")]), "1.50"),
        (pa.array([True]), "true"),
        (pa.array([date(2024, 2, 1)]), "2024-02-01"),
        (pa.array(["é".encode()]), "é"),
    ],
)
def test_typed_parquet_answers(tmp_path, answers, text):
    pq.write_table(pa.table({"question": ["q"], "answer": answers}), tmp_path / "d.parquet")
    assert pairs(tmp_path / "d.parquet") == [("q", text)]


@pytest.mark.parametrize(("second", "message"), [("answer", "row 2: column 'answer' is empty"), ("question", "twice")])
def test_parquet_refusals(tmp_path, second, message):
    pq.write_table(pa.table([["a", "b"], [1.0, float("nan")]], ["question", second]), tmp_path / "d.parquet")
    with pytest.raises(InvalidInput, match=message):
        pairs(tmp_path / "d.parquet")


CELLS = st.text("ab 07.,;|\t\n\"'\\{}é一🙂\u2028\x85\x0c", min_size=1, max_size=12).map(str.strip).filter(bool)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(
    rows=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5),
    suffix=st.sampled_from(["csv", "tsv", "json", "jsonl", "parquet"]),
    delimiter=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_round_trip(tmp_path_factory, rows, suffix, delimiter, encoding, newline):
    path = tmp_path_factory.getbasetemp() / f"round_trip.{suffix}"
    objects = [{"question": question, "answer": answer} for question, answer in rows]
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(objects), path)
    else:
        text = io.StringIO()
        if suffix == "json":
            json.dump(objects, text, indent=1, ensure_ascii=False)
        elif suffix == "jsonl":
            text.writelines(json.dumps(item, ensure_ascii=False) + "\n" for item in objects)
        else:
            csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([objects[0].keys(), *rows])
        path.write_text(text.getvalue(), encoding=encoding, newline=newline)
    assert pairs(path) == rows


@pytest.mark.parametrize("source", ["gone.jsonl", "data/gone.CSV", "a.xlsx", "./gone", "a/b/c", "gone/"])
@pytest.mark.parametrize("function", [check_source, load_conversations])
def test_a_missing_path_is_not_a_hub_name(tmp_path, monkeypatch, function, source):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidInput, match=f"workload.dataset={source} does not exist"):
        function(source)


def test_check_source(tmp_path):
    for source in ("openai/gsm8k", "org/set-v1.5", tmp_path, write(tmp_path, "jsonl", "")):
        check_source(str(source))
    with pytest.raises(InvalidInput, match=r"Did you mean d\.jsonl"):
        check_source(str(tmp_path / "d.json"))
    for source in ("", "s3://bucket/d.csv"):
        with pytest.raises(InvalidInput, match="is not a data set"):
            check_source(source)


def test_text_files_need_no_heavy_library(tmp_path):
    script = (
        "import sys; from ddp_lab.workloads.data import conversations, word_problems;"
        "conversations.load_conversations(sys.argv[1]);"
        "print({'torch', 'pandas', 'pyarrow', 'datasets'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, write(tmp_path, "jsonl", A)], text=True)
    assert output == "set()\n"
