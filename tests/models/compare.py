"""Compares Shardwise with what oracle.py has written, on the ranks that run this. It imports no PyTorch.

    python -m models.compare FOLDER LAYOUT:CHECK,CHECK ...

It prints, as JSON, how each check failed for each family, or null.
"""

import json
import sys
import traceback
from pathlib import Path

import numpy as np
from support.tiny_configs import FAMILIES, tiny_config

import shardwise as sw
from shardwise import models

MESHES = {
    "alone": None,
    "dp": {"dp": -1},  # which splits the experts too
    "tp": {"tp": -1},
    "ep": {"ep": -1},
    "widths": {"ep": 1, "tp": -1},  # of the experts
}
TARGETS = {
    "gpt2": ["c_attn", "mlp.c_proj"],
    "mistral": ["layers.1.mlp.up_proj", "v_proj"],
    "mixtral": ["q_proj", "w1", "w2", "w3", "gate"],
    "qwen2_moe": ["shared_expert.down_proj", "experts.gate_up_proj"],
    "qwen3_moe": ["gate_proj", "up_proj", "down_proj"],
    "olmoe": ["experts.down_proj"],
    "granitemoe": ["o_proj", "experts", "router"],
}


def close(found, expected, what=""):
    found = found.numpy() if isinstance(found, sw.Tensor) else found
    assert np.shape(found) == np.shape(expected), what
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-5 * max(np.abs(expected).max(), 0.1), err_msg=what)


def same_gradients(model, holder):
    expected = dict(holder.named_parameters())
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            close(parameter.grad, expected[name].numpy(), name)
        else:
            assert parameter.grad is None, name


class Checks:
    def __init__(self, folder, layout):
        self.folder, self.layout, self.expected = folder, layout, dict(np.load(folder / "expected.npz"))
        self.mesh = MESHES[layout] and sw.init_mesh(**MESHES[layout])
        self.ids = self.expected["plain.input_ids"]

    def open(self, name="model"):
        return models.from_pretrained(self.folder / name, mesh=self.mesh)

    def training(self):
        model = self.open()
        for name in ("plain", "padded", "packed"):
            keys = {key: f"{name}.{key}" for key in ("attention_mask", "position_ids", "labels")}
            batch = {key: self.expected[stored] for key, stored in keys.items() if stored in self.expected}
            output, real = model(self.ids, **batch), batch.get("attention_mask", np.ones_like(self.ids)) != 0
            close(output.loss, self.expected[f"{name}.loss"], name)
            close(output.logits.numpy()[real], self.expected[f"{name}.logits"][real], name)
            output.loss.backward()
        same_gradients(model, models.from_pretrained(self.folder / "gradients"))

    def greedy(self):
        model, prompts, expected = self.open(), self.ids[:3, :7], self.expected
        found = model.generate(prompts, max_new_tokens=9, eos_token_id=None)
        np.testing.assert_array_equal(found, expected["greedy"])
        mask, ends = expected["prompt_mask"], expected["ends"]
        found = model.generate(prompts, attention_mask=mask, max_new_tokens=9, eos_token_id=ends)
        np.testing.assert_array_equal(found, expected["ended"])

    def other_files(self):
        close(self.open("fused")(self.ids).logits, self.expected["plain.logits"])
        model = self.open("bfloat16")
        assert {parameter.dtype.name for parameter in model.parameters()} == {"bfloat16"}
        close(model(self.ids).logits, self.expected["bfloat16"])

    def their_adapter(self):
        model = models.load_lora(self.open(), self.folder / "adapter")
        output = model(self.ids, labels=self.expected["plain.labels"])
        close(output.logits, self.expected["adapter"])
        output.loss.backward()
        plain = models.from_pretrained(self.folder / "model")
        same_gradients(model, models.load_lora(plain, self.folder / "adapter_gradients"))
        models.save_lora(model, self.saved("their_adapter"))
        self.record(model, "their_adapter")

    def saving(self):
        model = models.add_lora(self.open(), 2, targets=TARGETS.get(self.folder.name))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.assign(0.2 * sw.randn(parameter.shape))
        models.save_lora(model, self.saved("adapter"))
        adapted = self.record(model, "adapter")
        assert np.abs(adapted - self.expected["plain.logits"]).max() > 0.01
        models.merge_lora(model).save_pretrained(self.saved("merged"), max_shard_bytes=50_000)
        close(self.record(model, "merged"), adapted)
        new = models.from_config(tiny_config(self.folder.name, initializer_range=0.2), mesh=self.mesh).eval()
        new.save_pretrained(self.saved("new"))
        self.record(new, "new")

    def saved(self, name):
        return self.folder / "saved" / f"{name}-{self.layout}-{sw.get_world_size()}"

    def record(self, model, name):
        logits = model(self.ids).logits.numpy()
        if sw.get_rank() == 0:
            np.save(self.saved(name) / "our_logits.npy", logits)
        return logits


def failure_of(check):
    try:
        check()
    except (AssertionError, ValueError, TypeError):  # which all ranks raise alike
        return traceback.format_exc()
    return None


if __name__ == "__main__":
    failures = {}
    for plan in sys.argv[2:]:
        layout, _, names = plan.partition(":")
        for family in FAMILIES:
            checks = Checks(Path(sys.argv[1]) / family, layout)
            failures |= {f"{family} {layout} {name}": failure_of(getattr(checks, name)) for name in names.split(",")}
    if sw.get_rank() == 0:
        print(json.dumps(failures))
