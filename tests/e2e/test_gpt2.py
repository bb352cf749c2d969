"""examples/gpt2.py on a tiny random checkpoint, against GPT-2's formulas in NumPy. Nothing is downloaded."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import reference
from support.examples import read_log, refusal, run_in_turn
from support.launching import run_python

EXAMPLE, PROMPT = "examples/gpt2.py", "b a d c a f e"
WORDS = "abcdefghijk"
WIDTH, HEADS, LAYERS, POSITIONS = 20, 5, 2, 16


def random_weights():
    rng, shapes = np.random.default_rng(0), {"wte.weight": (len(WORDS), WIDTH), "wpe.weight": (POSITIONS, WIDTH)}
    layers = {"ln_1": (1,), "ln_2": (1,), "attn.c_attn": (1, 3), "attn.c_proj": (1, 1)}
    layers |= {"mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for name, widths in ({f"h.{i}.{n}": w for i in range(LAYERS) for n, w in layers.items()} | {"ln_f": (1,)}).items():
        shapes |= {f"{name}.weight": [WIDTH * n for n in widths], f"{name}.bias": WIDTH * widths[-1]}
    scales = {name: 5 if name == "wpe.weight" else 0.05 if "bias" in name else 0.5 for name in shapes}  # varied text
    return {name: (scales[name] * rng.standard_normal(shape)).astype(np.float32) for name, shape in shapes.items()}


WEIGHTS = random_weights()


def logits_of(ids):
    def linear(x, name):
        return x @ WEIGHTS[f"{name}.weight"] + WEIGHTS[f"{name}.bias"]

    def norm(x, name):
        normed = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return normed * WEIGHTS[f"{name}.weight"] + WEIGHTS[f"{name}.bias"]

    x = WEIGHTS["wte.weight"][ids].astype(float) + WEIGHTS["wpe.weight"][: len(ids)]
    for h in (f"h.{layer}" for layer in range(LAYERS)):
        q, k, v = linear(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn").reshape(len(ids), 3, HEADS, -1).transpose(1, 2, 0, 3)
        scores = np.where(np.tri(len(ids)), q @ k.mT / np.sqrt(WIDTH / HEADS), -np.inf)
        x = x + linear((reference.softmax(scores) @ v).swapaxes(0, 1).reshape(x.shape), f"{h}.attn.c_proj")
        x = x + linear(reference.gelu_tanh(linear(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")), f"{h}.mlp.c_proj")
    return norm(x, "ln_f") @ WEIGHTS["wte.weight"].T


@pytest.fixture
def folder(tmp_path):
    config = {"vocab_size": len(WORDS), "n_positions": POSITIONS, "n_embd": WIDTH, "n_head": HEADS, "n_layer": LAYERS}
    words = {"type": "WordLevel", "vocab": {word: index for index, word in enumerate(WORDS)}, "unk_token": "k"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": words}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", **config}))
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    save_file({f"transformer.{name}": array for name, array in WEIGHTS.items()}, tmp_path / "model.safetensors")
    return tmp_path


@pytest.fixture
def run(folder):
    """`run(ranks, options, ...)` makes a run with each list of options, and returns each one's output and log."""

    def run(ranks, *options):
        logs = [folder / f"{number}.jsonl" for number in range(len(options))]
        common = "--model", folder, "--prompt", PROMPT, "--tokens", 10
        runs = [[*common, "--log", log, *flags] for log, flags in zip(logs, options, strict=True)]
        return [*zip(run_in_turn("gpt2", runs, ranks), map(read_log, logs), strict=True)]

    return run


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "experts"), [(1, 1), (2, 3), (3, 2)])
def test_the_greedy_continuation_with_experts_and_without(run, ranks, experts):
    prompt = [WORDS.index(word) for word in PROMPT.split()]
    logits, ids = logits_of(prompt), list(prompt)
    for _ in range(10):
        ids.append(int(logits_of(ids)[-1].argmax()))
    loss = -np.log(reference.softmax(logits)[np.arange(len(prompt) - 1), prompt[1:]]).mean()
    for printed, (found,) in run(ranks, [], ["--experts", experts]):
        assert (found["prompt_ids"], found["greedy_ids"]) == (prompt, ids[len(prompt) :])
        assert printed.split() == [WORDS[index] for index in found["greedy_ids"]] and len(set(printed.split())) > 1
        assert found["top5_ids"] == np.argsort(-logits[-1])[:5].tolist()
        np.testing.assert_allclose(
            [*found["top5_logits"], found["prompt_loss"]], [*np.sort(logits[-1])[:-6:-1], loss], atol=1e-4
        )


@pytest.mark.slow
def test_fine_tuning_learns_the_same_on_one_rank_and_on_three(folder, run):
    (folder / "text.txt").write_text("b a d c a f e g " * 20)
    options = [["--finetune", folder / "text.txt", "--steps", 25, "--lr", 0.01, "--experts", n] for n in (0, 3)]
    alone, together = ([[entry["loss"] for entry in log[:-1]] for _, log in run(ranks, *options)] for ranks in (1, 3))
    np.testing.assert_allclose(together, alone, atol=2e-3)
    assert all(len(losses) == 25 and losses[-1] < losses[0] / 3 for losses in alone)


@pytest.mark.slow
def test_the_saved_model_continues_as_the_tuned_one_did(folder, run):
    (folder / "text.txt").write_text("b a d c a f e g " * 20)
    tuning = ["--finetune", folder / "text.txt", "--steps", 5, "--lr", 0.01, "--output", folder / "tuned"]
    before, tuned, opened = (log[-1] for _, log in run(2, [], tuning, ["--model", folder / "tuned"]))
    assert opened["greedy_ids"] == tuned["greedy_ids"] and tuned["prompt_loss"] < before["prompt_loss"] - 0.1
    np.testing.assert_allclose(opened["top5_logits"], tuned["top5_logits"], atol=1e-4)


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (None, ["--tokens", 11], "exceed the model's 16 positions"),
        (None, ["--prompt", ""], "--prompt is empty"),
        (None, ["--finetune", "missing.txt"], "No such file"),
        (None, ["--finetune", "{}/model.safetensors"], "is not UTF-8"),
        (None, ["--log", "{}/config.json", "--tokens", 1], "would overwrite"),
        (None, ["--model", "./missing"], "there is no folder"),
        (None, ["--model", "./examples"], "has no config.json"),
        (None, ["--output", "{}"], "exists already"),
        (None, ["--output", "{}/missing/tuned"], "cannot write"),
        (None, ["--output", "{}/tuned", "--experts", 2], "no place for experts"),
        ("config.json", [], "cannot load"),
        ("model.safetensors", [], "cannot load"),
    ],
)
def test_bad_input_gets_one_line(folder, capfd, damage, options, message):
    if damage:
        (folder / damage).write_bytes((folder / damage).read_bytes()[:-9])
    options = [str(option).format(folder) for option in options]
    assert message in refusal("gpt2", "--model", folder, "--prompt", PROMPT, *options)
    assert capfd.readouterr() == ("", "")


def test_a_job_prints_that_line_once(folder):
    options = "--model", folder, "--prompt", PROMPT, "--tokens", 11
    result = run_python(EXAMPLE, *options, ranks=2, warm=True, timeout=120)
    (only_line,) = (result.stdout + result.stderr).splitlines()
    assert result.returncode == 1 and "exceed the model's 16 positions" in only_line
