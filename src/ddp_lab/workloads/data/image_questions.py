"""Questions about images, from ChartQA's folders or from any table."""

import os
from dataclasses import dataclass
from pathlib import Path

from ddp_lab.core.errors import InvalidInput, suggest
from ddp_lab.workloads.data.images import Picture
from ddp_lab.workloads.data.rows import Column, Layout, Row, Table, as_text, fold, listed
from ddp_lab.workloads.data.sources import local_path
from ddp_lab.workloads.data.tables import load_table
from ddp_lab.workloads.data.verdicts import Filter

_SETTINGS = ("workload.image_column", "workload.question_column", "workload.answer_column")
# The plain names, those of ChartQA on the hub, and those of ChartQA's own files.
_USUAL_NAMES = (("image", "question", "answer"), ("image", "query", "label"), ("imgname", "query", "label"))
_CHARTQA_IMAGES = "png"


@dataclass(frozen=True)
class ImageQuestion:
    picture: Picture | None
    question: str
    answer: str
    where: str


@dataclass(frozen=True)
class ImageQuestions:
    rows: list[ImageQuestion]
    rejected: int = 0  # by the filter
    unjudged: int = 0  # left out, since the filter has no verdict on them


def load_image_questions(
    source: str,
    *,
    config: str | None = None,
    split: str = "train",
    columns: tuple[str | None, str | None, str | None] = (None, None, None),
    keep: Filter | None = None,
    local_files_only: bool = False,
) -> ImageQuestions:
    """The rows that `keep` accepts, in their order. No image is opened.

    `columns` names those of the image, the question and the answer. None tries the usual names.
    """
    layouts, path = _layouts(columns), local_path(source)
    if path is not None and (chartqa := _chartqa_folder(path, split)):
        tables, folder = [load_table(str(file), layouts) for file in _json_files(chartqa)], chartqa
    else:
        tables = [load_table(source, layouts, config=config, split=split, local_files_only=local_files_only)]
        folder = Path() if path is None else path if path.is_dir() else path.parent
    if len({table.layout for table in tables}) > 1:
        raise InvalidInput(f"The JSON files in {folder} name their columns differently. Rename them, or give one file.")
    table = Table(tuple(row for table in tables for row in table.rows), tables[0].layout)

    image, question, answer = table.layout
    verdicts: list[bool | None] = keep.judge(table.rows, (image, question)) if keep else [True] * len(table.rows)
    rows = [
        ImageQuestion(_picture(row, image, folder), row.text(question), _answer(row, answer), row.where)
        for row, accepted in zip(table.rows, verdicts, strict=True)
        if accepted
    ]
    return ImageQuestions(rows, rejected=verdicts.count(False), unjudged=verdicts.count(None))


def _layouts(columns: tuple[str | None, ...]) -> list[Layout]:
    layouts = [
        tuple(Column(given or name, setting) for given, name, setting in zip(columns, names, _SETTINGS, strict=True))
        for names in _USUAL_NAMES
    ]
    distinct = [layout for layout in dict.fromkeys(layouts) if len({fold(column.name) for column in layout}) == 3]
    if not distinct:
        raise InvalidInput(
            f"The columns of image, question and answer are {listed(column.name for column in layouts[0])}. "
            f"Name three different ones with {', '.join(_SETTINGS)}."
        )
    return distinct


def _chartqa_folder(path: Path, split: str) -> Path | None:
    """ChartQA has a folder for each split, with JSON files beside png/. `path` is one of them, or their parent."""

    def is_split(folder: Path) -> bool:
        return (folder / _CHARTQA_IMAGES).is_dir() and bool(_json_files(folder))

    if not path.is_dir():
        return None
    if is_split(path):
        return path
    splits = [folder.name for folder in path.iterdir() if is_split(folder)]
    if splits and split not in splits:
        raise InvalidInput(f"workload.dataset_split={split} is not a split of {path}. {suggest(split, splits)}")
    return path / split if splits else None


def _json_files(folder: Path) -> list[Path]:
    # An archive from a Mac has a ._ twin of each file.
    return sorted(file for file in folder.iterdir() if file.suffix.lower() == ".json" and not file.name.startswith("."))


def _picture(row: Row, column: Column, folder: Path) -> Picture:
    subject, value = f"{row.where}: column {column.name!r}", row.value(column)
    if isinstance(value, list):
        if len(value) != 1:
            raise InvalidInput(f"{subject} holds {len(value)} images. Give each row one.")
        (value,) = value
    if isinstance(value, dict) and value.keys() & {"bytes", "path"}:  # as `datasets` stores an image
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return Picture(value, row.where)
    name = as_text(value, subject)
    if "://" in name:
        raise InvalidInput(f"{subject} holds the URL {name}. Download the image, and give its path.")
    spellings = [os.path.expanduser(name), name.replace("\\", "/")]  # as Windows writes a path
    places = [base / spelling for base in (folder, folder / _CHARTQA_IMAGES) for spelling in spellings]
    expected = places[2] if (folder / _CHARTQA_IMAGES).is_dir() and "/" not in spellings[1] else places[0]
    return Picture(next((place for place in places if os.path.exists(place)), expected), row.where)


def _answer(row: Row, column: Column) -> str:
    value = row.value(column)
    if isinstance(value, list):  # the answers that count as right
        value = value[0] if value else None
    return as_text(value, f"{row.where}: column {column.name!r}")
