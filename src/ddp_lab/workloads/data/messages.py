"""A cell of chat messages, checked and reduced to roles and plain text."""

from ddp_lab.core.errors import InvalidInput, suggest
from ddp_lab.workloads.data.json_rows import parse_json_cell
from ddp_lab.workloads.data.rows import REPEATED, Column, Row, as_text, fold, is_blank

_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_SHAPE = '{"role": "user", "content": "..."}'


def read_messages(row: Row, column: Column) -> tuple[dict[str, str], ...]:
    subject = f"{row.where}: column {column.name!r}"
    cell = row.value(column)
    if isinstance(cell, str | bytes) or cell is REPEATED or is_blank(cell):
        cell = parse_json_cell(row.text(column), subject)
    if not isinstance(cell, list):
        raise InvalidInput(
            f"{subject} is not a list of messages. Write it as [{_SHAPE}, ...], or change {column.setting}."
        )
    messages = tuple(_message(item, f"{row.where}: message {number}") for number, item in enumerate(cell, 1))
    roles = [message["role"] for message in messages]
    if "assistant" not in roles:
        raise InvalidInput(f"{subject} has no assistant message to learn from. Add one, or remove the row.")
    if roles[0] == "assistant":
        raise InvalidInput(f"{subject} begins with the assistant. Put a user or system message before it.")
    return messages


def _message(item: object, subject: str) -> dict[str, str]:
    fields = {fold(key): value for key, value in item.items()} if isinstance(item, dict) else {}
    if not ({"role", "content"} <= fields.keys() or {"from", "value"} <= fields.keys()):
        raise InvalidInput(f"{subject} lacks a role or content. Write it as {_SHAPE}.")
    if fields.get("tool_calls") or fields.get("function_call"):
        raise InvalidInput(f"{subject} has tool calls, which are not supported. Write them into its content.")
    role = fold(as_text(fields.get("role") or fields.get("from"), f"{subject}'s role"))
    role = _SHAREGPT_ROLES.get(role, role)
    if role not in _ROLES:
        raise InvalidInput(f"{subject} has the unknown role {role!r}. {suggest(role, _ROLES)}")
    content = fields.get("content") if fields.get("role") else fields.get("value")
    if isinstance(content, list):
        content = "".join(_text_part(part, subject) for part in content)
    if role == "system" and is_blank(content):
        # Kept, because it is how a data set turns off a chat template's default system prompt.
        return {"role": role, "content": ""}
    return {"role": role, "content": as_text(content, f"{subject}'s content")}


def _text_part(part: object, subject: str) -> str:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"text": str(text), **rest} if rest.get("type") is None:
            return text
    raise InvalidInput(
        f'{subject} has a part that is not text. Keep only parts like {{"type": "text", "text": "..."}}.'
    )
