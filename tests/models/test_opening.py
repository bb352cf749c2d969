"""Configs and files: what is accepted, and what is refused by name."""

import os
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.launching import succeeds
from support.tiny_configs import tiny_config

from shardwise import models

IDS = np.arange(24).reshape(2, 12)
QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    tiny().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"model_type": "gemma"}, "model_type='gemma' is not implemented; the families are deepseek_v3"),
        ("llama", {"quantization_config": {}}, "quantization_config"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type='dynamic'"),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "rope_type='longrope'"),
        ("llama", {"rope_parameters": {"full_attention": {}}}, "one flat dict"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama", {"hidden_size": None}, "hidden_size is missing"),
        ("llama", {"num_hidden_layers": "2"}, "num_hidden_layers must be an integer"),
        ("llama", {"num_key_value_heads": 4}, "num_key_value_heads=4 must divide"),
        ("llama", {"eos_token_id": "</s>"}, "eos_token_id must be an integer"),
        ("mistral", {"layer_types": ["full_attention"] * 2}, "layer_types"),
        ("qwen2", {"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok=6"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"activation_function": "mish"}, "activation_function='mish'"),
    ],
)
def test_a_config_that_is_not_implemented_is_refused_by_name(family, changes, message):
    with pytest.raises(ValueError, match=message):
        models.from_config(tiny_config(family, **changes))


def test_old_configs_mean_the_same_as_new_ones_and_absent_differs_from_null():
    new = tiny_config("mistral")
    old = {key: value for key, value in new.items() if key != "rope_parameters"}
    old |= {"rope_theta": 300, "rope_scaling": {"type": "linear", "factor": 2}, "is_llama_config": True}
    assert models.read_config(old) == models.read_config(new)
    assert models.read_config(new | {"sliding_window": None}).windows == {}
    del new["sliding_window"]
    assert models.read_config(new).windows == {0: 4096, 1: 4096}


def test_the_generation_config_wins(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    config = models.from_pretrained(folder).config
    assert (config.eos_token_ids, config.pad_token_id) == ((7, 8), 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(QUERY), f"lack {QUERY}"),
        (lambda tensors: tensors.update(extra=tensors[QUERY]), "surplus tensors extra"),
        (lambda tensors: tensors.update({QUERY: tensors[QUERY][1:]}), rf"{QUERY} has the shape \(47, 48\)"),
        (lambda tensors: tensors.update({QUERY: tensors[QUERY].astype(np.int8)}), rf"quantized.*{QUERY} \(I8\)"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(folder, change, message):
    rewrite(folder, change)
    with pytest.raises(ValueError, match=message):
        models.from_pretrained(folder)


def test_wrong_folders_are_refused(folder):
    with pytest.raises(ValueError, match="has no revisions"):
        models.from_pretrained(folder, revision="main")
    with pytest.raises(TypeError, match="float dtype"):
        models.from_pretrained(folder, dtype="int8")
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        models.from_pretrained(folder / "missing")
    os.truncate(folder / "model.safetensors", 9000)
    with pytest.raises(ValueError, match=r"model\.safetensors' is damaged"):
        models.from_pretrained(folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="Pickled weights"):
        models.from_pretrained(folder)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"x": "../elsewhere.safetensors"}}')
    with pytest.raises(ValueError, match="files beside it"):
        models.from_pretrained(folder)
    (folder / "config.json").rename(folder / "adapter_config.json")
    with pytest.raises(FileNotFoundError, match="call load_lora"):
        models.from_pretrained(folder)


def test_a_stored_head_unties_the_model_only_if_it_differs(folder):
    logits = models.from_pretrained(folder)(IDS).logits.numpy()
    for factor in (1, 2):
        rewrite(folder, lambda t, n=factor: t.update({"lm_head.weight": n * t["model.embed_tokens.weight"]}))
        model = models.from_pretrained(folder)
        assert (model.lm_head is None) == model.config.tie_word_embeddings == (factor == 1)
        np.testing.assert_allclose(model(IDS).logits.numpy(), factor * logits, atol=1e-5)


def test_old_gpt2_files_open_and_keep_their_names(tiny, tmp_path):
    (model := tiny("gpt2")).save_pretrained(tmp_path)
    bare = {name.removeprefix("transformer."): x for name, x in load_file(tmp_path / "model.safetensors").items()}
    save_file(bare | {"h.0.attn.bias": np.ones((1, 1, 4, 4), np.uint8)}, tmp_path / "model.safetensors")
    (opened := models.from_pretrained(tmp_path)).save_pretrained(tmp_path)
    assert load_file(tmp_path / "model.safetensors").keys() == bare.keys()
    for name, weight in opened.named_parameters():
        np.testing.assert_array_equal(weight.numpy(), model.state_dict()[name].numpy())


def test_weights_are_read_when_first_used_and_converted_in_small_parts(tiny, tmp_path):
    (model := tiny(vocab_size=100_000)).save_pretrained(tmp_path)
    table = model.embed_tokens.weight.numpy()
    tracemalloc.start()
    try:
        opened = models.from_pretrained(tmp_path, dtype="float16")
        assert tracemalloc.get_traced_memory()[1] < table.nbytes / 10
        (tmp_path / "model.safetensors").unlink()
        weight = opened.embed_tokens.weight.detach()
        assert tracemalloc.get_traced_memory()[1] < table.nbytes
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(weight.numpy(), table.astype(np.float16))


def test_a_file_that_is_overwritten_in_place_is_not_read(folder):
    model = models.from_pretrained(folder)
    (folder / "model.safetensors").write_bytes(b"something else")
    with pytest.raises(OSError, match="was overwritten before its weights were read"):
        model(IDS)


@pytest.mark.slow
def test_a_plugin_adds_a_family(tmp_path):
    script = f"""
import dataclasses
import shardwise as sw
from shardwise import models

alpaca = dataclasses.replace(models.families()["llama"], model_type="alpaca", names={{"mlp": "ffn"}})

class Plugin:
    @sw.hookimpl
    def register_families(self):
        return [alpaca]

sw.register(Plugin())
models.from_config({tiny_config("llama", model_type="alpaca")}).save_pretrained({str(tmp_path)!r})
models.from_pretrained({str(tmp_path)!r})
"""
    succeeds("-c", script, warm=True)
    assert "model.layers.1.ffn.up_proj.bias" in load_file(tmp_path / "model.safetensors")
