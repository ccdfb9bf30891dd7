import json

import datasets
import pytest
from PIL import Image

from ddp_lab.core.errors import InvalidInput
from ddp_lab.workloads.data.image_questions import load_image_questions
from ddp_lab.workloads.data.verdicts import Filter

TABLE = "id,image,question,answer,right\nx,a.png,Q0,007,yes\ny,a.png,Q1,1.50,FALSE\nz,b.png,Q2,no,1\nw,b.png,Q3,4,\n"


@pytest.fixture
def write(tmp_path):
    for name, width in (("a.png", 10), ("b.png", 20), ("set/test/png/c.png", 30)):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (width, 5)).save(tmp_path / name)

    def write(name, content):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return str(tmp_path / name)

    return write


def seen(source, **options):
    rows = load_image_questions(str(source), **options).rows
    return [(row.picture.size()[0], row.question, row.answer) for row in rows]


def test_chartqa_is_read_from_all_its_files(write, tmp_path):
    human = write("set/test/test_human.json", [{"imgname": "c.png", "query": "Who?", "label": "5.30"}])
    write("set/test/test_augmented.json", [{"imgname": "c.png", "query": "What?", "label": "2"}])
    write("set/test/._test_human.json", "\0\5")
    expected = [(30, "What?", "2"), (30, "Who?", "5.30")]
    assert seen(tmp_path / "set/test") == seen(tmp_path / "set", split="test") == expected
    assert seen(human) == expected[1:]
    with pytest.raises(InvalidInput, match=r"dataset_split=train is not a split .* Use one of: test"):
        seen(tmp_path / "set")


def test_paths_count_from_the_table_however_they_are_written(write, tmp_path):
    names = ["a.png", str(tmp_path / "b.png"), "set\\test\\png\\c.png", ["a.png"]]
    source = write("rows.jsonl", "\n".join(json.dumps({"Image": name, "ask": "Q", "answer": 1}) for name in names))
    assert [width for width, *_ in seen(source, columns=(None, "ask", None))] == [10, 20, 30, 10]


def test_a_data_set_in_the_hubs_layout_keeps_its_images_inside(tmp_path):
    rows = {"image": [Image.new("RGBA", (12, 5))], "query": ["Q"], "label": [["first", "second"]]}
    datasets.Dataset.from_dict(rows).save_to_disk(tmp_path / "saved")
    assert seen(tmp_path / "saved") == [(12, "Q", "first")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": ""}, "row 1: column 'image' is empty"),
        ({"image": "https://example.org/a.png"}, "holds the URL"),
        ({"image": ["a.png", "b.png"]}, "holds 2 images"),
        ({"image": "gone.png"}, r"row 1: the image .*gone\.png does not exist"),
        ({"image": "set"}, "cannot be read: Is a directory"),
        ({"image": "a.png", "answer": []}, "column 'answer' is empty"),
        ({"file": "a.png"}, r"no column 'image'\. .*set workload\.image_column\.$"),
    ],
)
def test_a_bad_row_is_named(write, row, message):
    with pytest.raises(InvalidInput, match=message):
        seen(write("rows.json", [{"question": "Q", "answer": "A", **row}]))


def test_one_column_cannot_serve_twice(write):
    with pytest.raises(InvalidInput, match="Name three different ones"):
        seen(write("rows.csv", TABLE), columns=(None, "answer", "answer"))


def test_a_column_filters(write):
    data = load_image_questions(write("rows.csv", TABLE), keep=Filter("right"))
    assert ([row.answer for row in data.rows], data.rejected, data.unjudged) == (["007", "no"], 1, 1)


@pytest.mark.parametrize(
    ("name", "verdicts", "key"),
    [
        ("v.csv", "index;correct\n3;True\n0;0\n1.0;1\n1;yes\n", None),
        ("v.json", [{"id": "y", "correct": True}, {"id": "w", "correct": 1}, {"id": "other", "correct": 1}], "id"),
        ("v.csv", "image,question,correct\na.png,Q1,y\nb.png,Q3,y\na.png,Q2,y\n", None),
    ],
)
def test_a_file_of_verdicts_filters(write, name, verdicts, key):
    keep = Filter("correct", write(name, verdicts), key)
    assert [question for _, question, _ in seen(write("rows.csv", TABLE), keep=keep)] == ["Q1", "Q3"]


def test_the_datas_own_index_wins_over_the_position(write):
    source = write("rows.csv", "index,image,question,answer\n1,a.png,Q0,A\n0,a.png,Q1,A\n")
    assert seen(source, keep=Filter("correct", write("v.csv", "index,correct\n1,1\n"))) == [(10, "Q0", "A")]


@pytest.mark.parametrize(
    ("verdicts", "message"),
    [
        ("index,correct\n0,0.7\n", "v.csv:2: column 'correct' holds '0.7', which is no verdict"),
        ("index,correct\n4,1\n", "v.csv:2: index 4 is none of the data's 4 rows"),
        ("index,correct\n0,1\n0,0\n", "v.csv:3: this verdict contradicts that of .*v.csv:2"),
        ("index,correct\n0,0\n", "keeps none of the 4 rows: it rejects 1 and has no verdict on 3"),
        ("index,right\n0,1\n", "no column 'correct'.*workload.filter_column"),
        ("index,correct\n", "has no rows.*workload.filter_file"),
    ],
)
def test_bad_verdicts_are_refused(write, verdicts, message):
    with pytest.raises(InvalidInput, match=message):
        seen(write("rows.csv", TABLE), keep=Filter("correct", write("v.csv", verdicts)))


def test_a_filter_column_that_is_missing_is_refused(write):
    with pytest.raises(InvalidInput, match=r"no column 'rihgt'.*workload\.filter_column"):
        seen(write("rows.csv", TABLE), keep=Filter("rihgt"))
