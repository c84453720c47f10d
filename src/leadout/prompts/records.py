"""From one record of a file to its prompts. It is a data set's row, or a request as a client sent it."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeGuard

from leadout.errors import PromptError
from leadout.prompts.messages import Message, Prompt

EVIDENT_COLUMNS = ("prompt", "question", "text", "messages", "conversations")
INSTRUCTION = "instruction"
INSTRUCTION_INPUTS = ("input", "context")
ANSWERS = ("output", "response")
ID_KEYS = ("id", "custom_id", "question_id", "request_id")

_BODY_KEYS = ("body", "request", "request_body", "proxy_server_request", "params", "payload")
"""Where batch files and proxies keep a request."""
_URL_KEYS = ("url", "path", "endpoint", "uri", "route")
_CHAT_COLUMNS = ("messages", "conversations")
_LIST = re.compile(r"\s*\[\s*[{\]]")
_BESIDE_TEXT = ("system", "response_format")
_EVIDENT_LISTS = ("prompts", "questions", "texts")
_MESSAGE_KEYS = ({"role", "content"}, {"from", "value"})
_SPEAKERS = ("system", "developer", "user", "human", "assistant", "gpt")
_MAX_WRAPPERS = 3
_MAX_LISTED_COLUMNS = 20

Json = dict[str, Any]


class Record(NamedTuple):
    origin: str
    value: object
    """As it was parsed, or the PromptError that kept it from being."""


class Row(NamedTuple):
    prompt: Prompt
    id: str | int | float | None = None
    answer: Message | None = None
    """What the assistant said to it, where the record holds that."""

    def transcript(self) -> Prompt:
        """With the whole answer as its last message, since `Prompt.reply` has no room for calls."""
        if not self.answer:
            return self.prompt
        return replace(self.prompt, messages=(*self.prompt.messages, self.answer), reply="")


def rows_from(record: Record, field: str | None) -> list[Row]:
    """One row, unless it is a request for several completions."""
    origin, value = record
    if isinstance(value, PromptError):
        raise value
    if not isinstance(value, dict):
        return [_row_of_value(value, origin)]
    given = lower_keys(value)
    row_id = next((given[key] for key in ID_KEYS if isinstance(given.get(key), str | int | float)), None)
    rows = _rows_of_object(value, field, origin)
    return rows if row_id is None else [row._replace(id=row_id) for row in rows]


def prompt_from(record: object, field: str | None, origin: str) -> Prompt:
    """Of one column alone, for a world, whose other columns are its own."""
    if not isinstance(record, dict):
        return prompt_from_value(record, origin)
    value = _column_value(record, choose_column(list(record), field, origin), origin)
    system = lower_keys(record).get("system") if is_conversation(value) else None
    return _row_of_value(value, origin, {"system": system}).prompt


def prompt_from_value(value: object, origin: str) -> Prompt:
    return _row_of_value(value, origin).prompt


def _rows_of_object(record: Json, field: str | None, origin: str) -> list[Row]:
    from leadout.prompts import requests  # Which loads pydantic, and `--help` would wait for that.

    layers, field = _layers(record, field)
    body, given = layers[-1], lower_keys(layers[-1])
    named = None if field is None else field.strip().casefold()
    url = next((str(layer[key]) for layer in layers[::-1] for key in _URL_KEYS if key in layer), "")
    api = requests.api_of(body, url if len(layers) > 1 else None)
    if api and named in (None, api.prompt_param):
        return requests.rows_of(api, body, origin, layers[:-1])
    if _is_instruction(given, named):
        parts = [given[INSTRUCTION], *(given.get(key) for key in INSTRUCTION_INPUTS)]
        texts = [_as_text(part) for part in parts if part is not None]
        value: object = "\n\n".join(text for text in texts if text.strip())
    elif field is None and isinstance(turns := given.get("turns"), list) and not _has_column(body):
        value = turns if is_conversation(turns) or not turns else turns[0]  # The rest need a reply.
    else:
        value = _column_value(body, choose_column(list(body), field, origin), origin)
    return [_row_of_value(value, origin, given)]


def _column_value(record: Json, column: str, origin: str) -> object:
    """Databases and Parquet files often keep a list of messages as JSON text."""
    value = record[column]
    if not (column.strip().casefold() in _CHAT_COLUMNS and isinstance(value, str) and _LIST.match(value)):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise PromptError(f"{origin} has messages that are not valid JSON.") from None


def _row_of_value(value: object, origin: str, beside: Json | None = None) -> Row:
    if value is None or value == []:
        raise PromptError(f"{origin} is empty.")
    if isinstance(value, str):
        prompt = Prompt.of(value, origin)
        if not beside or beside.keys().isdisjoint(_BESIDE_TEXT):
            return Row(prompt)
        value, beside = prompt.as_dicts(), {key: beside.get(key) for key in _BESIDE_TEXT}
    if not is_conversation(value):
        raise PromptError(f"{origin} is neither text nor a list of messages, each with a role and content.")
    from leadout.prompts.requests import dataset_row

    return dataset_row(value, beside or {}, origin)


def _layers(record: Json, field: str | None) -> tuple[list[Json], str | None]:
    """The objects from the record down to the one that holds the prompt, and the field within that."""
    layers = [record]
    while field is not None:
        names = list(layers[-1])
        step, _, rest = (field, "", "") if prompt_columns(names, field) else field.partition(".")
        if len(found := prompt_columns(names, step)) != 1:
            return layers, field
        inner = _as_object(layers[-1][found[0]])
        # Text stays text, even if it is JSON, unless it is evidently a request.
        if inner is None or not (rest or "model" in inner or inner is layers[-1][found[0]]):
            return layers, field
        layers.append(inner)
        field = rest or None
    return [*layers, *_wrapped(layers[-1], _MAX_WRAPPERS)], None


def _wrapped(record: Json, depth: int) -> list[Json]:
    """The way down to a request that this holds. Some proxies repeat its messages beside it."""
    for key in _BODY_KEYS if depth else ():
        if (inner := _as_object(record.get(key))) is None:
            continue
        below = _wrapped(inner, depth - 1)
        holds_prompt = not inner.keys().isdisjoint(("messages", "prompt", "input"))
        if below or (holds_prompt and ("model" in inner or not _has_column(record))):
            return [inner, *below]
    return []


def _as_object(value: object) -> Json | None:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    return value if isinstance(value, dict) else None


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _is_instruction(given: Json, field: str | None) -> bool:
    """Alpaca's layout. Beside an output, its `text` is the whole example, with the answer."""
    if INSTRUCTION not in given or field is not None:
        return INSTRUCTION in given and field == INSTRUCTION
    others = given.keys() & set(EVIDENT_COLUMNS)
    return not others or (others == {"text"} and not given.keys().isdisjoint(("input", *ANSWERS)))


def _has_column(record: Json) -> bool:
    return bool(prompt_columns(list(record), None))


def listed_records(record: Record, field: str | None) -> Sequence[object] | None:
    """The records that a file's only value lists, or None if the value is itself a record."""
    document = record.value
    if isinstance(document, dict):
        if "model" in document and not document.keys().isdisjoint(("messages", "input", "max_tokens")):
            return None
        if names := prompt_columns(list(document), field):
            document = document[names[0]] if len(names) == 1 else None
        else:
            document = _only_list(document)
    return document if isinstance(document, list) and not is_conversation(document) else None


def _only_list(document: Json) -> list[object] | None:
    lists = [(key, value) for key, value in document.items() if isinstance(value, list)]
    if len(lists) != 1 or _wrapped(document, _MAX_WRAPPERS) or INSTRUCTION in document:
        return None
    key, items = lists[0]
    # Bare strings beside other keys could as well be the tags or choices of a single record.
    evident = (len(document) == 1 and key != "turns") or key.casefold() in _EVIDENT_LISTS
    return items if evident or not any(isinstance(item, str) for item in items) else None


def prompt_columns(names: Sequence[str], field: str | None) -> list[str]:
    """The names that could be the prompt's column."""
    if field in names:
        return [name for name in names if name == field]
    wanted = EVIDENT_COLUMNS if field is None else (field.strip().casefold(),)
    return [name for name in names if name.strip().casefold() in wanted]


def choose_column(names: Sequence[str], field: str | None, origin: str) -> str:
    found = prompt_columns(names, field)
    if len(found) == 1:
        return found[0]
    if found:
        fix = "Rename one" if len(set(found)) < len(found) else "Choose one with --field"
        raise PromptError(f"{origin} has several columns that could be the prompt: {_list(found)}. {fix}.")
    missing = "no evident prompt column" if field is None else f"no column {field!r}"
    raise PromptError(f"{origin} has {missing}. Its columns are {_list(names)}. Choose one with --field.")


def is_conversation(value: object) -> TypeGuard[list[object]]:
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    first = lower_keys(value[0])
    return any(first.keys() >= keys for keys in _MESSAGE_KEYS) or role_name(first) in _SPEAKERS


def role_name(turn: Json) -> str:
    role = turn.get("role", turn.get("from"))
    return role.strip().casefold() if isinstance(role, str) else ""


def lower_keys(record: Json) -> Json:
    return {key.strip().casefold(): value for key, value in record.items()}


def _list(names: Sequence[str]) -> str:
    listed = ", ".join(repr(name[:40]) for name in names[:_MAX_LISTED_COLUMNS]) or "none"
    return listed if len(names) <= _MAX_LISTED_COLUMNS else f"{listed} and more"
