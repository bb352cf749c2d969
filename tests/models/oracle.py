"""All that transformers and PEFT do for these tests, in two runs, since importing them is slow.

python -m models.oracle make FOLDER    tiny random models and adapters, each with what it computes
python -m models.oracle open FOLDER    the logits of every model and adapter that Shardwise has saved
"""

import copy
import json
import sys
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from support.tiny_configs import FAMILIES, tiny_config
from transformers import AutoConfig, AutoModelForCausalLM

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
ADAPTERS = {
    "llama": {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"k_proj": 2}},
    "mistral": {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1], "lora_dropout": 0.1},
    "qwen2": {"target_modules": r".*\.[kv]_proj", "alpha_pattern": {r"layers\.0\.self_attn\.v_proj": 1}},
    "qwen3": {"target_modules": ["q_proj", "o_proj"]},
    "gpt2": {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True},
    "mixtral": {"target_modules": ["v_proj", "w1", "w2", "w3"]},
    "qwen2_moe": {"target_modules": ["shared_expert_gate"], "target_parameters": EXPERTS[:1]},
    "qwen3_moe": {"target_modules": "all-linear"},
    "olmoe": {"target_modules": ["k_proj"], "target_parameters": EXPERTS[1:]},
    "granitemoe": {"target_modules": ["q_proj"], "target_parameters": [*EXPERTS, "router.weight"]},
    "deepseek_v3": {"target_modules": ["q_a_proj", "kv_b_proj", "o_proj"], "target_parameters": EXPERTS},
}


def batches():
    """Four rows, which leave the last of three ranks none."""
    ids = np.random.default_rng(0).integers(3, 97, (4, 14))
    ids[0, 5] = 3  # one family's padding token
    columns = np.arange(14)
    mask = np.stack([columns >= 0, columns >= 4, columns < 9, columns >= 1]).astype(np.int64)
    lengths = [[14], [6, 8], [1, 10, 3], [13, 1]]
    positions = np.stack([np.concatenate([np.arange(length) for length in row]) for row in lengths])
    return {
        "plain": {"input_ids": ids, "labels": np.where(ids % 5 == 0, -100, ids)},
        "padded": {"input_ids": ids, "attention_mask": mask, "labels": np.where(mask & np.roll(mask, 1, 1), ids, -100)},
        "packed": {"input_ids": ids, "position_ids": positions, "labels": np.where(positions == 0, -100, ids)},
    }


def run(model, batch):
    return model(**{name: torch.from_numpy(array) for name, array in batch.items()}, use_cache=False)


def logits_of(model):
    with torch.no_grad():
        return run(model, batches()["plain"]).logits.numpy()


def randomize(tensors):
    generator = torch.Generator().manual_seed(0)
    for name, tensor in sorted(tensors):
        is_norm_weight = tensor.ndim == 1 and name.endswith(".weight")
        tensor.data.normal_(1.0 if is_norm_weight else 0.0, 0.2, generator=generator)


def save_gradients(model, folder):
    """In the place of the weights, so that they get the same names and shapes."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.grad
    model.save_pretrained(folder)


def make(family, folder):
    config = AutoConfig.for_model(**tiny_config(family))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
    randomize(model.state_dict().items())
    model.save_pretrained(folder / "model")
    model.save_pretrained(folder / "fused", save_original_format=False, max_shard_size="40KB")
    rounded = copy.deepcopy(model).bfloat16()
    rounded.save_pretrained(folder / "bfloat16")
    expected = {"bfloat16": logits_of(opened(folder / "bfloat16"))}

    adapted = peft.get_peft_model(
        copy.deepcopy(model), peft.LoraConfig(task_type="CAUSAL_LM", r=3, lora_alpha=5, **ADAPTERS[family])
    ).eval()
    randomize((name, tensor) for name, tensor in adapted.named_parameters() if tensor.requires_grad)
    adapted.save_pretrained(folder / "adapter")
    expected["adapter"] = logits_of(adapted)
    run(adapted, batches()["plain"]).loss.backward()
    save_gradients(adapted, folder / "adapter_gradients")

    prompts, mask = batches()["plain"]["input_ids"][:3, :7], (np.arange(7) >= np.array([[0], [4], [1]])).astype(int)
    arguments = {"input_ids": torch.from_numpy(prompts), "max_new_tokens": 9, "do_sample": False}
    expected["greedy"] = model.generate(**arguments, attention_mask=torch.ones(3, 7), eos_token_id=None).numpy()
    arguments["attention_mask"] = torch.from_numpy(mask)
    ends = model.generate(**arguments, eos_token_id=None).numpy()[[0, 1], [9, 12]].tolist()
    expected |= {"prompt_mask": mask, "ends": ends, "ended": model.generate(**arguments, eos_token_id=ends).numpy()}

    for name, batch in batches().items():
        output = run(model, batch)
        output.loss.backward()
        expected |= {f"{name}.logits": output.logits.detach().numpy(), f"{name}.loss": output.loss.item()}
        expected |= {f"{name}.{argument}": array for argument, array in batch.items()}
    save_gradients(model, folder / "gradients")
    np.savez(folder / "expected.npz", **expected)


def opened(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), (folder, report)
    return model


def open_saved(folder):
    if (folder / "adapter_config.json").exists():
        base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
        return peft.PeftModel.from_pretrained(opened(base), folder)
    return opened(folder)


if __name__ == "__main__":
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    command, root = sys.argv[1], Path(sys.argv[2])
    if command == "make":
        for family in FAMILIES:
            make(family, root / family)
    else:
        for saved in root.glob("*/saved/*"):
            np.save(saved / "their_logits.npy", logits_of(open_saved(saved)))
