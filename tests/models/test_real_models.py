"""Real models from the hub on two ranks, end to end, beside transformers and PEFT. `make test-models` runs these."""

import json

import numpy as np
import pytest
from support.launching import succeeds

pytestmark = pytest.mark.models

OURS = """
import json, resource, sys
from pathlib import Path
import numpy as np
import shardwise as sw
from shardwise import models, optim

source, axis, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
mesh = sw.init_mesh(**{axis: -1})
model, tokenizer = models.from_pretrained(source, mesh=mesh), models.load_tokenizer(source)
question = [{"role": "user", "content": "What is the capital of France?"}]
prompt = np.array([tokenizer.encode_chat(question, add_generation_prompt=True)])
greedy = model.generate(prompt, max_new_tokens=10)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
with sw.no_grad():
    share = sum(weight.to_local().size * weight.dtype.itemsize for weight in model.parameters())
    logits = model(greedy).logits.numpy()

models.add_lora(model, rank=4)
optimizer, losses = optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3), []
lesson = np.array([tokenizer.encode(f"The capital of France is a small grey {word}.") for word in ("cat", "dog")])
for _ in range(4):
    (loss := model(lesson, labels=lesson).loss).backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
with sw.no_grad():
    tuned = model(lesson).logits.numpy()
    models.save_lora(model, folder / "adapter")
    models.merge_lora(model).save_pretrained(folder / "merged", max_shard_bytes=10**9)
    merged = model(lesson).logits.numpy()
if sw.get_rank() == 0:
    np.savez(folder / "ours.npz", greedy=greedy, logits=logits, lesson=lesson, tuned=tuned, merged=merged)
    answer = tokenizer.decode(greedy[0, prompt.shape[1] :])
    print(json.dumps({"peak": peak, "share": share, "losses": losses, "answer": answer, "prompt": prompt.shape[1]}))
"""
THEIRS = """
import sys
import numpy as np, peft, torch
from transformers import AutoModelForCausalLM, AutoTokenizer

folder = sys.argv[1]
ours = np.load(f"{folder}/ours.npz")
greedy, lesson = torch.from_numpy(ours["greedy"]), torch.from_numpy(ours["lesson"])
with torch.no_grad():
    model = peft.AutoPeftModelForCausalLM.from_pretrained(f"{folder}/adapter", dtype=torch.float32)
    tuned = model(lesson).logits
    with model.disable_adapter():
        logits = model(greedy).logits
    del model
    merged = AutoModelForCausalLM.from_pretrained(f"{folder}/merged", dtype=torch.float32)(lesson).logits
assert AutoTokenizer.from_pretrained(f"{folder}/merged").chat_template
np.savez(f"{folder}/theirs.npz", logits=logits, tuned=tuned, merged=merged)
"""


@pytest.mark.parametrize(
    ("source", "axis"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "tp"), ("ibm-granite/granite-3.1-1b-a400m-instruct", "dp")],
    ids=["smollm2", "granite"],
)
def test_it_answers_learns_and_saves_as_transformers_would(source, axis, tmp_path):
    report = json.loads(succeeds("-c", OURS, source, axis, tmp_path, ranks=2, timeout=3600).stdout)
    print(report)
    assert "Paris" in report["answer"] and report["losses"][-1] < report["losses"][0] - 0.5
    assert report["peak"] < 1.2 * report["share"] + 400 * 2**20
    succeeds("-c", THEIRS, tmp_path, timeout=3600, cwd=tmp_path)  # in the root, transformers would import kernels/
    with np.load(tmp_path / "ours.npz") as ours, np.load(tmp_path / "theirs.npz") as theirs:
        for name in ("logits", "tuned", "merged"):
            np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=2e-3, err_msg=name)
        start = report["prompt"]
        assert theirs["logits"][0, start - 1 : -1].argmax(-1).tolist() == ours["greedy"][0, start:].tolist()
