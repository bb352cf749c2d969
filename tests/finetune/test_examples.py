"""Reading, checking, fitting, splitting and packing the data."""

import json
from collections import Counter

import numpy as np
import pytest
from support.tiny_chat import VOCABULARY, WORDS, chat, write_jsonl, write_tokenizer

from shardwise import models
from shardwise._finetune.batches import Batches, fit, hold_out, pack, row_length
from shardwise._finetune.examples import read_examples

GOOD = json.dumps({"text": "red cat"})
ANSWER = {"role": "assistant", "content": "b"}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return models.load_tokenizer(write_tokenizer(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture
def read(tmp_path, tokenizer, monkeypatch):
    def read(content, name="a.jsonl", vocabulary=VOCABULARY):
        if isinstance(content, list):
            write_jsonl(tmp_path / name, content)
        else:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_examples([(tmp_path / name).relative_to(tmp_path)], tokenizer, vocabulary)

    monkeypatch.chdir(tmp_path)
    return read


def targets(examples):
    return [label for e in examples for _, labels in e.sequences for label in labels[1:] if label >= 0]


@pytest.mark.parametrize(
    ("record", "learned"),
    [
        ({"text": "a\u2028b", "id": 7, "messages": None}, "a\u2028b</s>"),
        ({"prompt": "a", "completion": " b"}, " b</s>"),
        ({"prompt": "a", "messages": chat("a", "b"), "system": "", "tools": []}, "b<end>\n"),
        ({"messages": chat("a", "b", "c", "d")}, "b<end>\nd<end>\n"),
        ({"prompt": chat("a", "b", "c"), "completion": [{"role": "assistant", "content": "d"}]}, "d<end>\n"),
        ({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}, "b<end>\n"),
        ({"messages": chat("a", [{"type": "text", "text": "b"}])}, "b<end>\n"),
    ],
)
def test_what_each_form_teaches(read, tokenizer, record, learned):
    assert tokenizer.decode(targets(read([record]))) == learned


@pytest.mark.parametrize("name", ["a.jsonl", "A.JSON", "a.txt"])
def test_files_as_windows_saves_and_joins_them(read, tokenizer, name):
    examples = read(f"\ufeff{GOOD}\r\n\r\n \t\r\n\ufeff{GOOD}", name)
    assert [example.place for example in examples] == [f"'{name}', line 1", f"'{name}', line 4"]
    assert tokenizer.decode(targets(examples)) == "red cat</s>" * 2


def test_a_system_prompt_beside_the_chat_is_its_first_message(read, tokenizer):
    (example,) = read([{"system": "c", "messages": chat("a", "b")}])
    assert tokenizer.decode(example.sequences[0][0]) == "<s><system>c<end>\n<user>a<end>\n<assistant>b<end>\n"


def test_jsonl_is_known_by_its_contents_and_other_fields_are_listed(read):
    examples = read('{ "prompt": "a", "completion": "b", "id": 1 }\n' * 2, "a.txt")
    assert [(example.form, example.ignored) for example in examples] == [("completion", ("id",))] * 2


def test_a_chat_is_refused_only_for_what_its_template_leaves_out(tmp_path):
    template = (
        "{{ tools or '' }}{% for m in messages if m.role != 'developer' %}<{{ m.role }}>"
        "{{ m.reasoning_content if loop.last }}{{ m.content | tojson if m.role == 'tool' else m.content | trim }}<end>"
        "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
    )
    tokenizer = models.load_tokenizer(write_tokenizer(tmp_path, template))
    turns = [*chat(" a "), ANSWER | {"reasoning_content": "c"}, {"role": "tool", "content": '"d"'}, ANSWER]
    records = [{"messages": turns, "tools": [{}]}, {"messages": [{"role": "developer", "content": "a"}, *turns]}]
    with pytest.raises(ValueError, match=r'line 2: .* leaves out the "content" of a "developer" message; [^.]*$'):
        read_examples([write_jsonl(tmp_path / "a.jsonl", records)], tokenizer, VOCABULARY)


def test_plain_text_is_one_document(read, tokenizer):
    assert tokenizer.decode(targets(read("\ufeff{one}\r\n\r\ntwo\r\n", "a.txt"))) == "{one}\n\ntwo\n</s>"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a', "not valid JSON at column 10"),
        ('"a"', "not a JSON object"),
        ('{"text": "a", "text": "b"}', '"text" twice'),
        (r'{"text": "\ud83d"}', "half of a character"),
        ({"question": "a", "prompt": "b"}, 'a line needs "messages".*this has "question", "prompt"'),
        ({"text": 5}, '"text" must be a string, got 5'),
        ({"prompt": "a", "completion": " "}, '"completion" is empty'),
        ({"prompt": chat("a"), "completion": "b"}, '"completion" must be a list'),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "preference data"),
        ({"messages": chat("a")}, "needs an answer of the assistant"),
        ({"messages": chat("a", "")}, "message 2 .* is an empty answer"),
        ({"messages": chat(None, "b")}, 'message 1 .* needs text as its "content", got null'),
        ({"messages": chat([{"type": "image"}], "b")}, "message 1 .* needs text"),
        ({"messages": [{"role": "Bot", "content": "a"}]}, 'the role "Bot"'),
        ({"messages": [*chat("a"), {"role": "assistant", "content": "b", "weight": 0}]}, 'has a "weight"'),
        ({"messages": [*chat("a"), {"role": "assistant", "tool_calls": [{}]}]}, 'leaves out "tool_calls"'),
        ({"messages": ["a"]}, "must be an object"),
        ({"messages": chat("a", "b"), "tools": "[]"}, '"tools" must be a list'),
        ({"system": "c", "prompt": "a", "completion": "b"}, '"system" would be lost beside "prompt" and "completion"'),
        ({"system": "c", "messages": [{"role": "system", "content": "d"}, *chat("a", "b")]}, '"system" would be lost'),
        ({"text": "a", "completion": "b"}, '"completion" would be lost beside "text"'),
        ({"text": "a", "tools": [{}]}, '"tools" would be lost'),
        ({"messages": chat("a", "b", "c"), "completion": "d"}, '"completion" would be lost beside "messages"'),
        ({"messages": chat("a", "b"), "tools": [{"name": "c"}]}, 'leaves out "tools"'),
        ({"messages": chat("a", "b"), "documents": [{"text": "c"}]}, 'leaves out "documents"'),
        ({"messages": [*chat("a"), ANSWER | {"reasoning_content": "c"}]}, 'leaves out "reasoning_content"'),
        (
            {"prompt": [*chat("a"), ANSWER | {"function_call": {"name": "c"}}], "completion": chat("d", "e")},
            "function_",
        ),
    ],
)
def test_a_bad_line_is_named_by_number(read, line, message):
    with pytest.raises(ValueError, match=rf"^'a\.jsonl', line 3: .*{message}"):
        read(f"{GOOD}\n\n{line if isinstance(line, str) else json.dumps(line)}\n{GOOD}\n")


def test_all_bad_lines_are_counted(read):
    with pytest.raises(ValueError, match=r"line 2: .*\. 11 more line\(s\) are bad: 4, 6, .*, 22, \.\.\.$"):
        read(f"{GOOD}\n{{}}\n" * 12)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (" \n", "a.txt", "is empty"),
        ("prompt,completion\na,b\n", "a.csv", "is a table"),
        (f"[\n{GOOD}\n]", "a.json", "not JSONL"),
        (f"[{GOOD}]", "a.txt", "not JSONL"),
        (f"[ {GOOD} ]", "a.txt", "not JSONL"),
        (json.dumps({"text": "a"}, indent=2), "a.txt", "not JSONL"),
        (json.dumps([{"text": "a"}], indent=2), "a.txt", "not JSONL"),
        ("red".encode("utf-16-le"), "a.txt", "not UTF-8"),
        (f"{GOOD}\n".encode() + '{"text": "é"}'.encode("cp1252"), "a.jsonl", "not UTF-8 in line 2"),
    ],
)
def test_a_file_of_another_kind_is_refused(read, content, name, message):
    with pytest.raises((ValueError, SystemExit), match=message):
        read(content, name)


def test_a_token_that_the_model_lacks(read):
    with pytest.raises(ValueError, match=r"line 1: .* no embedding"):
        read([{"text": " ".join(WORDS)}], vocabulary=270)


def test_a_long_text_is_split_and_every_token_is_predicted_once(read):
    examples = read("0123456789" * 10, "a.txt")
    pieces, notices = fit(examples, 16)
    assert targets(pieces) == targets(examples) and max(len(piece.sequences[0][0]) for piece in pieces) == 16
    assert notices == ["1 text(s) split into pieces of 16 tokens, with nothing lost"]


def test_what_is_cut_or_dropped_is_counted(read):
    lengths = [(2, 2), (4, 10), (20, 1), (5, 10)]  # in tokens, besides the first and the last
    examples = read([{"prompt": "1" * prompt, "completion": "2" * answer} for prompt, answer in lengths])
    fitted, notices = fit(examples, 10)
    assert [len(example.sequences[0][0]) for example in fitted] == [6, 10, 10]
    assert notices == [
        "2 example(s) cut at 10 tokens, losing 13; first 'a.jsonl', line 2",
        "1 example(s) dropped, whose prompt alone fills a row; first 'a.jsonl', line 3",
        "the longest has 23 tokens; raise --max-length to keep more",
    ]
    assert fit(examples, 23)[1] == []


def test_the_default_length_cuts_nothing_within_the_models_limit(read):
    examples = read([{"prompt": "1" * 700, "completion": "2"}, {"text": "3" * 5000}])
    assert (row_length(examples, 4096), row_length(examples[1:], 4096), row_length(examples, 100)) == (704, 512, 100)


def test_the_validation_part_shares_no_example_with_the_training_part(read):
    examples = read([{"text": str(number % 30), "id": number} for number in range(90)])
    training, validation = hold_out(examples, 0.1, seed=0)
    assert (len(training), len(validation)) == (81, 9)
    assert not {(*targets([e]),) for e in training} & {(*targets([e]),) for e in validation}
    assert {e.place for e in hold_out(examples[::-1], 0.1, seed=0)[1]} == {e.place for e in validation}
    assert {e.place for e in hold_out(examples, 0.1, seed=1)[1]} != {e.place for e in validation}
    assert [*map(len, hold_out(examples[:1], 0.5, seed=0)), *map(len, hold_out(examples, 0, seed=0))] == [1, 0, 90, 0]


def test_packing_keeps_each_example_whole_and_apart(read):
    rng = np.random.default_rng(0)
    examples = read([{"text": str(number) * rng.integers(1, 14)} for number in range(100)])
    rows = pack(examples, 32, seed=0)
    found = Counter()
    for ids, labels, positions, filled in zip(*rows, strict=True):
        starts = np.flatnonzero(positions == 0)
        assert (labels[starts] == -100).all() and (labels[filled:] == -100).all()
        assert (np.delete(labels, starts)[: filled - (starts < filled).sum()] >= 0).all()
        found.update((*document,) for document in np.split(ids[:filled], starts[starts < filled][1:]))
    assert found == Counter((*example.sequences[0][0],) for example in examples)
    assert rows.targets == len(targets(examples)) and rows.filled.sum() > 0.95 * rows.ids.size

    batches = Batches(rows, 7, seed=0)
    steps = [batches.of_step(step).ids.tolist() for step in range(1, 2 * batches.per_epoch + 1)]
    first, second = (
        [row for step in steps[start:][: batches.per_epoch] for row in step] for start in (0, len(steps) // 2)
    )
    assert first != second and sorted(first) == sorted(second) == sorted(rows.ids.tolist())
