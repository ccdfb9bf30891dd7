"""Examples for supervised fine-tuning."""

from dataclasses import dataclass

from ddp_lab.core.errors import InvalidInput
from ddp_lab.workloads.data.messages import read_messages
from ddp_lab.workloads.data.rows import Column, Layout, fold
from ddp_lab.workloads.data.sources import check_source
from ddp_lab.workloads.data.tables import load_table

__all__ = ["Conversation", "check_source", "exchange", "load_conversations"]


@dataclass(frozen=True)
class Conversation:
    messages: tuple[dict[str, str], ...]  # Role and content. At least one assistant turn, and not first.
    where: str


def exchange(question: str, answer: str, where: str) -> Conversation:
    """One question and its answer."""
    messages = ({"role": "user", "content": question}, {"role": "assistant", "content": answer})
    return Conversation(messages, where)


def load_conversations(
    source: str,
    *,
    config: str | None = None,
    split: str = "train",
    question_column: str = "question",
    answer_column: str = "answer",
    messages_column: str | None = None,
    local_files_only: bool = False,
) -> list[Conversation]:
    """One conversation for each row of a file, folder or hub data set.

    Without `messages_column`, a column called `messages` serves where the question or answer one is absent.
    """
    question = Column(question_column, "workload.question_column")
    answer = Column(answer_column, "workload.answer_column")
    messages = Column(messages_column or "messages", "workload.messages_column")
    if not messages_column and fold(question_column) == fold(answer_column):
        raise InvalidInput(
            f"{question.setting} and {answer.setting} are both {answer_column}. Name two different columns."
        )
    layouts: list[Layout] = [(messages,)] if messages_column else [(question, answer), (messages,)]
    table = load_table(source, layouts, config=config, split=split, local_files_only=local_files_only)
    if table.layout == (messages,):
        return [Conversation(read_messages(row, messages), row.where) for row in table.rows]
    return [exchange(row.text(question), row.text(answer), row.where) for row in table.rows]
