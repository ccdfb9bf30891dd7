import socket

import datasets
import huggingface_hub.constants
import pandas as pd
import pytest

from ddp_lab.core.errors import InvalidInput
from ddp_lab.workloads.data.conversations import load_conversations

CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main-train.parquet}
  - {split: test, path: main-test.parquet}
- config_name: extra
  data_files:
  - {split: train, path: extra-train.parquet}
---
"""


@pytest.fixture(autouse=True)
def own_cache_and_no_network(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("used the network"))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "set").mkdir()
    return tmp_path / "set"


@pytest.fixture
def with_configs(folder):
    (folder / "README.md").write_text(CARD)
    for name in ("main-train", "main-test", "extra-train"):
        pd.DataFrame({"question": "q", "answer": [name, "last"]}).to_parquet(folder / f"{name}.parquet")
    return folder


def answers(source, **options):
    return [c.messages[1]["content"] for c in load_conversations(str(source), **options)]


def test_config_and_split(with_configs):
    assert answers(with_configs, config="extra") == ["extra-train", "last"]
    assert answers(with_configs, config="main", split="test[:1]") == ["main-test"]
    assert load_conversations(str(with_configs), config="main")[1].where == f"{with_configs} (train), row 2"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "main.*workload.dataset_config=null"),
        ({"config": "mian"}, "main.*workload.dataset_config=mian"),
        ({"config": "main", "split": "dev"}, "test.*workload.dataset_split=dev"),
    ],
)
def test_unknown_config_or_split(with_configs, options, message):
    with pytest.raises(InvalidInput, match=message):
        answers(with_configs, **options)


def test_csv_in_a_folder_keeps_its_spelling(folder):
    (folder / "train.csv").write_text("question;answer\na;007\nb;NA\n")
    (folder / "test.csv").write_text("question,answer\nc,1.50\n")
    assert answers(folder) == ["007", "NA"]
    assert answers(folder, split="test") == ["1.50"]
    with pytest.raises(InvalidInput, match=r"dataset_split=tset is not a split .* test"):
        answers(folder, split="tset")


def test_folder_from_save_to_disk(folder):
    rows = datasets.Dataset.from_dict({"question": ["q"], "answer": [7]})
    datasets.DatasetDict(train=rows).save_to_disk(str(folder))
    assert answers(folder) == answers(folder / "train") == ["7"]


def test_empty_folder(folder):
    with pytest.raises(InvalidInput, match="Check the data files in that folder"):
        answers(folder)


def test_local_files_only_stays_off_the_network():
    before = huggingface_hub.constants.HF_HUB_OFFLINE
    with pytest.raises(InvalidInput, match=r"workload\.dataset=org/set .*workload\.local_files_only=false"):
        answers("org/set", local_files_only=True)
    assert before == huggingface_hub.constants.HF_HUB_OFFLINE


@pytest.mark.parametrize("error", [ConnectionError("No route"), FileNotFoundError("No such data set")])
def test_hub_failures(monkeypatch, error):
    def fail(name, config, split):
        assert (name, config, split) == ("org/set", "main", "test")
        raise error

    monkeypatch.setattr(datasets, "load_dataset", fail)
    with pytest.raises(InvalidInput, match=f"org/set could not be loaded: {error}. Check the name"):
        answers("org/set", config="main", split="test")
