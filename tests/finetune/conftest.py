import contextlib
import importlib
import io
import json
import signal
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support.tiny_chat import EOS, VOCABULARY, WORDS, chat, write_jsonl, write_tokenizer

import shardwise as sw
from shardwise import models
from shardwise._cli.main import main

CONFIG = {
    "model_type": "granitemoe",
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 48,
    "attention_multiplier": 0.25,
    "attention_dropout": 0.1,  # which the commands must leave off
    "initializer_range": 0.3,
    "bos_token_id": 0,
    "eos_token_id": EOS,
}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random model in bfloat16, and chats and texts whose counted tokens differ widely in number."""
    folder = tmp_path_factory.mktemp("tiny")
    sw.manual_seed(0)
    models.from_config(CONFIG, dtype="bfloat16").save_pretrained(folder / "model")
    write_tokenizer(folder / "model")
    rng = np.random.default_rng(0)
    phrases = [" ".join(rng.choice(WORDS, rng.integers(1, 5))) for _ in range(40)]
    records = [{"messages": chat(phrase, "月 ship")} for phrase in phrases[:28]] + [{"text": p} for p in phrases[28:]]
    data = write_jsonl(folder / "data.jsonl", records)

    def arguments(output, *flags):
        return ["finetune", folder / "model", "--data", data, "--output", output, "--validation", 0.2, *flags]

    return SimpleNamespace(model=folder / "model", data=data, records=records, arguments=arguments)


@pytest.fixture(scope="session")
def shardwise():
    """Runs a command in this process. A failure's message is its `status`."""

    def run(*arguments):
        out, err, name, handler = io.StringIO(), io.StringIO(), sys.argv[0], signal.getsignal(signal.SIGINT)
        try:
            with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
                status = main([*map(str, arguments)])
        except SystemExit as parting:
            status = parting.code
        finally:
            sys.argv[0] = name
            signal.signal(signal.SIGINT, handler)
        return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())

    return run


@pytest.fixture(scope="session")
def transformers():
    return importlib.import_module("transformers")


@pytest.fixture(scope="session")
def logged():
    """The values under a name in a run's log, as (step, value)."""

    def read(output, name="loss"):
        lines = map(json.loads, (output / "log.jsonl").read_text().splitlines())
        return np.array([(line["step"], line[name]) for line in lines if name in line])

    return read
