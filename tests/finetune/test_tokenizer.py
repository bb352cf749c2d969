"""Tokenizers and chat templates."""

import json
from datetime import date

import pytest
from support.tiny_chat import BOS, END, EOS, TEMPLATE, chat, write_tokenizer

from shardwise import models

TURNS = chat("red cat", "blue dog", "one", "two 月")
MARKED = (
    "{% for m in messages %}\n  <{{ m.role }}>{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<end>"
    "{% endgeneration %}{% else %}{{ m.content }}{% endif %}|{% endfor %}"
)
# As Qwen3's does, it keeps the reasoning of the last turn alone.
FORGETFUL = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content if loop.last else m.content.split('!')[-1] }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
WITH_TOOLS = (
    "{{ tools | tojson(indent=1) }}{{ documents }}{{ unknown }}{{ eos_token }}\n"
    "  {% for m in messages %}\n{% if loop.index > 2 %}{% break %}{% endif %}{{ m | tojson }}\n  {% endfor %}"
)
TOOLS = [{"name": "<é>", "about": "a & b"}]


@pytest.fixture
def load(tmp_path):
    return lambda *template, **settings: models.load_tokenizer(write_tokenizer(tmp_path, *template, **settings))


def learned(tokenizer, example):
    """The text, and the part of it that the loss counts."""
    ids, labels = example
    assert ((labels == ids) | (labels == -100)).all()
    return tokenizer.decode(ids), tokenizer.decode(labels[labels >= 0])


def test_a_text_has_one_first_token_and_one_last_and_is_never_truncated(load):
    tokenizer = load()
    for text in ("red cat, 月 and moon", "<s>red cat, 月 and moon</s>"):
        ids, labels = tokenizer.label_text(text)
        assert tokenizer.decode(ids) == "<s>red cat, 月 and moon</s>" and (labels[1:] == ids[1:]).all()
    assert tokenizer.encode_chat(TURNS).count(BOS) == 1


def test_a_completion_counts_from_the_token_that_has_its_first_character(load):
    tokenizer = load()
    assert learned(tokenizer, tokenizer.label_text("green", prompt="月 red ")) == ("<s>月 red green</s>", " green</s>")


def test_only_the_assistants_turns_count_with_their_end(load):
    tokenizer = load(pad_token="<end>")
    (example,) = tokenizer.label_chat([*TURNS, {"role": "user", "content": "sun"}])
    assert learned(tokenizer, example) == (tokenizer.render_chat(TURNS), "blue dog<end>\ntwo 月<end>\n")
    (example,) = tokenizer.label_chat(TURNS[3:], prompt=TURNS[:3])
    assert learned(tokenizer, example)[1] == "two 月<end>\n"
    assert (tokenizer.end_of_turn_id(), tokenizer.eos_token_id) == (END, EOS)


def test_a_templates_own_marks_decide(load):
    tokenizer = load(MARKED)
    assert learned(tokenizer, *tokenizer.label_chat(TURNS))[1] == "blue dog<end>two 月<end>"
    assert learned(tokenizer, *tokenizer.label_chat(TURNS[3:], prompt=TURNS[:3]))[1] == "two 月<end>"


def test_a_turn_that_the_template_later_rewrites_is_an_example_of_its_own(load):
    tokenizer = load(FORGETFUL)
    examples = tokenizer.label_chat(chat("a", "hm!b", "c", "d", "e", "oh!f"))
    assert [learned(tokenizer, example) for example in examples] == [
        ("<user>a<end><assistant>hm!b<end>", "hm!b<end>"),
        (
            "<user>a<end><assistant>b<end><user>c<end><assistant>d<end><user>e<end><assistant>oh!f<end>",
            "d<end>oh!f<end>",
        ),
    ]


def test_a_generation_prompt_may_end_in_what_a_recorded_turn_lacks(load):
    tokenizer = load(TEMPLATE.replace("%}<assistant>", "%}<assistant>[think]"))
    assert learned(tokenizer, *tokenizer.label_chat(TURNS[:2]))[1] == "blue dog<end>\n"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages | length }}" + TEMPLATE, "changes the text of the first 3 message"),
        ("{{ raise_exception('roles must alternate') }}", "refuses these messages: roles must alternate"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% for %}", "not valid Jinja"),
        (None, "no chat template"),
    ],
)
def test_a_template_that_cannot_be_used_says_why(load, template, message):
    with pytest.raises(ValueError, match=message):
        load(template).label_chat(TURNS)


def test_which_template_is_used(tmp_path):
    write_tokenizer(tmp_path, [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}])
    tokenizer = models.load_tokenizer(tmp_path)
    assert (tokenizer.render_chat(TURNS), tokenizer.render_chat(TURNS, tools=TOOLS)) == ("plain", "tools")
    (tmp_path / "chat_template.jinja").write_text("{{ strftime_now('%d %B') }}")
    assert models.load_tokenizer(tmp_path, today=date(2020, 2, 29)).render_chat(TURNS) == "29 February"


def test_tokens_that_only_the_configs_name(load, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": [END, EOS]}))
    tokenizer = load(eos_token=None, added_tokens_decoder={"290": {"content": "<tool>", "special": True}})
    assert tokenizer.eos_token_id == END and tokenizer.encode("<tool>") == [BOS, 290]


def test_a_stream_has_whole_characters_as_soon_as_they_are_complete(load):
    tokenizer = load()
    ids = tokenizer.encode("é月🙂<end>x月", add_special_tokens=False)
    assert len(ids) == 2 + 3 + 4 + 1 + 1 + 3
    assert [*tokenizer.decode_stream(ids[:-1], after=tokenizer.encode("月月月"))] == ["é", "月", "🙂", "x"]


def test_a_missing_or_damaged_file_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"no tokenizer\.json"):
        models.load_tokenizer(tmp_path)
    (write_tokenizer(tmp_path) / "tokenizer.json").write_text("{")
    with pytest.raises(ValueError, match=r"tokenizer\.json' is damaged"):
        models.load_tokenizer(tmp_path)


@pytest.mark.slow
@pytest.mark.xdist_group("finetune")  # so that one worker imports transformers
@pytest.mark.parametrize("template", [TEMPLATE, MARKED, FORGETFUL, WITH_TOOLS], ids=range(4))
def test_transformers_gives_the_same(transformers, tmp_path, template):
    ours = models.load_tokenizer(write_tokenizer(tmp_path, template))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for options in ({}, {"add_generation_prompt": True, "tools": TOOLS}):
        assert ours.render_chat(TURNS, **options) == theirs.apply_chat_template(TURNS, tokenize=False, **options)
        assert ours.encode_chat(TURNS, **options) == theirs.apply_chat_template(TURNS, **options)["input_ids"]
    assert ours.encode("red cat, 月") == theirs.encode("red cat, 月")
    if template == MARKED:
        mask = theirs.apply_chat_template(TURNS, return_assistant_tokens_mask=True)["assistant_masks"]
        assert [*(ours.label_chat(TURNS)[0][1] >= 0)] == mask
