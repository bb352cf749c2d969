"""Reading and checking the data files."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from shardwise.models._tokenizer import IGNORED, Labelled, Tokenizer
from shardwise.scripting import Progress, read_text

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xls", ".xlsx", ".parquet", ".arrow")
_FORMS = 'a line needs "messages", or "prompt" and "completion", or "text"'
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_RESERVED = {"self", "messages", "prompt", "add_generation_prompt"}  # the tokenizer's own arguments
_FAULTS_SHOWN = 10
_JSON_START = re.compile(r"""[\s\ufeff\[]*\{\s*["']""")
# The fields that can hold a part of an example: of a line, and of a message besides its content.
_TEMPLATE_PARTS = ("tools", "documents", "chat_template_kwargs")
_LINE_PARTS = ("messages", "conversations", "prompt", "completion", "text", "system", "functions", *_TEMPLATE_PARTS)
_MESSAGE_PARTS = ("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking", "refusal")


class Example(NamedTuple):
    """A line of a JSONL file, or a whole file of plain text."""

    place: str
    form: str  # "text", "completion" or "chat"
    key: int  # a hash of what the file has, which so is equal for duplicates, and does not depend on the template
    sequences: list[Labelled]
    ignored: tuple[str, ...] = ()  # the line's other fields, such as an id


def read_examples(paths: Iterable[Path], tokenizer: Tokenizer, vocabulary: int) -> list[Example]:
    """Raises a `ValueError` that explains a file's first bad line, and counts the others."""
    examples = []
    for path in paths:
        faults = {}
        for number, line in Progress(_entries(path), f"checking {path.name}", unit="line", delay=2, leave=False):
            place = f"{str(path)!r}, line {number}" if number else repr(str(path))
            try:
                examples.append(_example(place, _parsed(line) if number else {"text": line}, tokenizer, vocabulary))
            except ValueError as error:
                faults[number] = f"{place}: {error}"
        if faults:
            first, *others = faults
            numbers = ", ".join([*map(str, others[:_FAULTS_SHOWN]), *["..."] * (len(others) > _FAULTS_SHOWN)])
            raise ValueError(faults[first] + f". {len(others):,} more line(s) are bad: {numbers}" * bool(others))
    return examples


def _entries(path: Path) -> list[tuple[int, str]]:
    """Each line of JSON with its number; or all of a plain text, as number 0."""
    name = repr(str(path))
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise ValueError(f"{name} is a table; write it as JSONL, in which {_FORMS}")
    text = read_text(path)
    if "\0" in text:
        raise ValueError(f"{name} is not UTF-8 text, since it has zero bytes; save it as UTF-8")
    # Not `splitlines`, which also splits at characters that JSON allows in a string. Joined files have a BOM each.
    lines = [(number, line.lstrip("\ufeff")) for number, line in enumerate(text.split("\n"), 1)]
    lines = [(number, line) for number, line in lines if line.strip()]
    if not lines:
        raise ValueError(f"{name} is empty")
    if path.suffix.lower() not in _JSON_SUFFIXES and not _JSON_START.match(text):
        return [(0, text)]
    if (first := "".join(lines[0][1].split())) in ("[", "{") or first.startswith("[{"):
        raise ValueError(
            f"{name}, line {lines[0][0]}: this is JSON, but not JSONL; put each example on one line of its own, "
            "with no commas between them and no [ ] around them"
        )
    return lines


def _parsed(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(record, dict):
        raise ValueError(f"it is not a JSON object; {_FORMS}")
    return {name: value for name, value in record.items() if value is not None}  # as a table's empty cells are written


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if len({*names}) < len(names):
        raise ValueError(f'one object has "{max(names, key=names.count)}" twice, and the first would be lost')
    return dict(pairs)


def _example(place: str, record: dict[str, Any], tokenizer: Tokenizer, vocabulary: int) -> Example:
    try:
        form, content, sequences = _tokenized(record, tokenizer)
    except UnicodeEncodeError as error:
        raise ValueError(f"it has half of a character, {error.object[error.start]!a}; mend or remove that") from None
    if not any((labels[1:] != IGNORED).any() for _, labels in sequences):
        raise ValueError(
            "it has nothing to learn from" + "; a chat needs an answer of the assistant" * (form == "chat")
        )
    if (largest := max(ids.max() for ids, _ in sequences)) >= vocabulary:
        raise ValueError(f"it has the token {tokenizer.decode([largest])!r}, for which the model has no embedding")
    key = xxhash.xxh3_64_intdigest(json.dumps(content, sort_keys=True).encode())
    return Example(place, form, key, sequences, tuple(name for name in record if name not in _LINE_PARTS))


def _tokenized(record: dict[str, Any], tokenizer: Tokenizer) -> tuple[str, Any, list[Labelled]]:
    """The form, the part of the record that is used, and its tokens. Other fields, such as an id, are ignored."""
    if record.keys() & {"chosen", "rejected"}:
        raise ValueError('preference data cannot be used; make "chosen" the "completion", and remove "rejected"')
    chat = next((name for name in ("messages", "conversations") if name in record), None)
    if chat:
        prompt, answer = [], _messages(record, chat)
    elif isinstance(record.get("prompt"), list) and "completion" in record:
        prompt, answer = _messages(record, "prompt"), _messages(record, "completion")
    elif record.keys() >= {"prompt", "completion"}:
        start, rest = _string(record, "prompt"), _string(record, "completion")
        _require_all_used(record, ["prompt", "completion"])
        return "completion", [start, rest], [tokenizer.label_text(rest, start)]
    elif "text" in record:
        _require_all_used(record, ["text"])
        return "text", record["text"], [tokenizer.label_text(_string(record, "text"))]
    else:
        raise ValueError(f"{_FORMS}; this has {', '.join(map(json.dumps, record)) or 'no fields'}")
    if record.get("system") and [*prompt, *answer][0]["role"] != "system":
        prompt = [_message({"role": "system", "content": record["system"]}, '"system"'), *prompt]
        record = _without(record, "system")
    variables, whole = _template_variables(record), [*prompt, *answer]
    # Many data sets repeat a message in a field of its own, and then nothing is lost.
    contents = [message["content"] for message in whole]
    unrepeated = {name: value for name, value in record.items() if value not in contents}
    _require_all_used(unrepeated, [chat] if chat else ["prompt", "completion"], _TEMPLATE_PARTS)
    sequences = tokenizer.label_chat(answer, prompt, **variables)
    _require_all_rendered(whole, variables, tokenizer)
    return "chat", [prompt, answer, variables], sequences


def _require_all_used(record: dict[str, Any], form: list[str], others: tuple[str, ...] = ()) -> None:
    for name in _LINE_PARTS:
        if record.get(name) and name not in (*form, *others):
            beside = " and ".join(map(json.dumps, form))
            raise ValueError(f'"{name}" would be lost beside {beside}; remove it, or move what it holds into {beside}')


def _require_all_rendered(chat: list[dict[str, Any]], variables: dict[str, Any], tokenizer: Tokenizer) -> None:
    """A template passes over what it does not know. So each part is changed, to see that the text changes too."""

    def text(messages: list[dict[str, Any]], given: dict[str, Any] = variables) -> str | None:
        try:
            return tokenizer.render_chat(messages, **given)
        except ValueError:  # so it does read the part
            return None

    def left_out(part: str, remedy: str) -> ValueError:
        return ValueError(f"the model's chat template leaves out {part}; {remedy}")

    for name in ("tools", "documents"):
        if variables.get(name) and text(chat, _without(variables, name)) == text(chat):
            raise left_out(f'"{name}"', "write them in a message, or remove them")
    marks = {index: f"(mark-{index}-kram)" for index, message in enumerate(chat) if message["content"].strip()}
    marked = text([m | {"content": m["content"] + marks.get(index, "")} for index, m in enumerate(chat)])
    for index, message in enumerate(chat):
        role = message["role"]
        if marked is not None and marks.get(index, "") not in marked:
            raise left_out(f'the "content" of a "{role}" message', "give it another role, or move it into another")
        # An answer is learned as the last turn, since a template may drop the reasoning of earlier ones.
        before, after = chat[:index], [] if role == "assistant" else chat[index + 1 :]
        for name in filter(message.get, _MESSAGE_PARTS):
            shown = text([*before, message, *after])
            if shown is not None and shown == text([*before, _without(message, name), *after]):
                raise left_out(f'"{name}"', 'write that in the "content", or remove it')


def _without(fields: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key != name}


def _string(record: dict[str, Any], name: str) -> str:
    if not isinstance(value := record[name], str):
        raise ValueError(f'"{name}" must be a string, got {_shown(value)}')
    if name != "prompt" and not value.strip():
        raise ValueError(f'"{name}" is empty')
    return value


def _messages(record: dict[str, Any], name: str) -> list[dict[str, Any]]:
    if not isinstance(messages := record[name], list) or not messages:
        raise ValueError(f'"{name}" must be a list of messages, got {_shown(messages)}')
    return [_message(message, f'message {number} of "{name}"') for number, message in enumerate(messages, 1)]


def _message(given: Any, which: str) -> dict[str, Any]:
    """A template would pass over an unknown role, or print `None`, and the run would learn from that in silence."""
    if not isinstance(given, dict):
        raise ValueError(f'{which} must be an object with a "role" and a "content", got {_shown(given)}')
    message = {name: value for name, value in given.items() if value is not None}
    if message.keys() >= {"from", "value"}:
        speaker = str(message.pop("from"))
        message |= {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": message.pop("value")}
    if (role := message.get("role")) not in _ROLES:
        raise ValueError(f'{which} has the role {_shown(role)}; use "system", "user", "assistant" or "tool"')
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f'{which} needs text as its "content", got {_shown(content)}')
    if role == "assistant" and not content.strip() and not message.get("tool_calls"):
        raise ValueError(f"{which} is an empty answer")
    if message.get("weight", 1) != 1:
        raise ValueError(f'{which} has a "weight"; to leave a turn out of the loss, put it in a "prompt"')
    return message | {"content": content}


def _template_variables(record: dict[str, Any]) -> dict[str, Any]:
    variables = record.get("chat_template_kwargs", {})
    if not isinstance(variables, dict) or variables.keys() & _RESERVED:
        raise ValueError(f'"chat_template_kwargs" must be an object of template variables, got {_shown(variables)}')
    for name in ("tools", "documents"):
        if not isinstance(record.get(name, []), list):
            raise ValueError(f'"{name}" must be a list, got {_shown(record[name])}')
        if variables.get(name) and record.get(name, variables[name]) != variables[name]:
            raise ValueError(f'"{name}" is in "chat_template_kwargs" too, and one would be lost; remove one')
    return variables | {name: record[name] for name in ("tools", "documents") if name in record}


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 40 else f"{text[:37]}..."
