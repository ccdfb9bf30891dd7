import json

import pandas as pd
import pytest

from ddp_lab.core.errors import InvalidInput
from ddp_lab.workloads.data.conversations import load_conversations

USER, ASSISTANT = {"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}


def load(folder, row, **options):
    (folder / "d.jsonl").write_text(json.dumps(row))
    return load_conversations(str(folder / "d.jsonl"), **options)[0].messages


def test_messages_in_csv_and_parquet(tmp_path):
    chat = [{"role": "system", "content": ""}, USER, ASSISTANT, USER, ASSISTANT]
    pd.DataFrame({"Messages": [json.dumps(chat)]}).to_csv(tmp_path / "d.csv", index=False)
    pd.DataFrame({"messages": [chat]}).to_parquet(tmp_path / "d.parquet")
    for name in ("d.csv", "d.parquet"):
        assert [c.messages for c in load_conversations(str(tmp_path / name))] == [tuple(chat)]


@pytest.mark.parametrize(
    "chat",
    [
        [{"Role": "User", "Content": "2+2?", "name": "x"}, {"role": "assistant", "content": 4}],
        [{"role": "user", "content": [{"type": "text", "text": "2+"}, "2", {"text": "?"}]}, ASSISTANT],
        [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": "4"}],
    ],
)
def test_other_spellings(tmp_path, chat):
    assert load(tmp_path, {"messages": chat}) == (USER, ASSISTANT)


def test_question_and_answer_win_unless_the_messages_column_is_named(tmp_path):
    row = {"question": "q", "answer": "a", "messages": [USER, ASSISTANT]}
    assert load(tmp_path, row) == ({"role": "user", "content": "q"}, {"role": "assistant", "content": "a"})
    assert load(tmp_path, row, messages_column="messages") == (USER, ASSISTANT)
    with pytest.raises(InvalidInput, match=r"no column 'chat'.*workload\.messages_column"):
        load(tmp_path, row, messages_column="chat")


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        (None, "is empty"),
        ("[{'role': 'user'}]", "is not valid JSON"),
        (USER, "is not a list of messages"),
        ([], "no assistant message"),
        ([USER], "no assistant message"),
        ([ASSISTANT, USER, ASSISTANT], "begins with the assistant"),
        ([USER, "4"], "message 2 lacks a role or content"),
        ([USER, {**ASSISTANT, "role": "asistant"}], "Did you mean assistant"),
        ([USER, {**ASSISTANT, "content": " "}], "message 2's content is empty"),
        ([USER, {**ASSISTANT, "tool_calls": [{}]}], "tool calls"),
        ([{**USER, "content": [{"type": "image"}]}, ASSISTANT], "a part that is not text"),
    ],
)
def test_refusals(tmp_path, chat, message):
    with pytest.raises(InvalidInput, match=f"d.jsonl:1: .*{message}"):
        load(tmp_path, {"id": 1, "messages": chat})
