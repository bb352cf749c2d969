"""A tiny tokenizer with a chat template, and data for it."""

import json

import tokenizers
from tokenizers import decoders, pre_tokenizers, processors, trainers

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SPECIAL = ["<s>", "</s>", "<end>", "<system>", "<user>", "<assistant>"]
BOS, EOS, END = 0, 1, 2
VOCABULARY = 290
WORDS = ["red", "green", "blue", "cat", "dog", "ship", "one", "two", "three", "sun", "moon"]


def write_tokenizer(folder, template=TEMPLATE, **settings):
    """Bytes and a few merges. As Llama's does, it puts <s> before a text."""
    codec = tokenizers.Tokenizer(tokenizers.models.BPE())
    codec.pre_tokenizer, codec.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": SPECIAL, "initial_alphabet": alphabet, "show_progress": False}
    codec.train_from_iterator([" ".join(WORDS)], trainers.BpeTrainer(vocab_size=VOCABULARY, **options))
    codec.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    codec.enable_truncation(5)  # which must not be obeyed
    folder.mkdir(exist_ok=True)
    codec.save(str(folder / "tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "</s>"}}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template, **special, **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def chat(*turns):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(turns)]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), "utf-8")
    return path
