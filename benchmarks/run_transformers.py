"""The side of transformers and PEFT in the pretrained workloads: one process on all cores.

python benchmarks/run_transformers.py lora|generate DTYPE EXPERTS
"""

import math

import measure
import peft
import torch
import transformers
from measure import Figures


def load(dtype: str, experts: str) -> transformers.PreTrainedModel:
    options = {"dtype": getattr(torch, dtype), "experts_implementation": experts}
    return transformers.AutoModelForCausalLM.from_pretrained(measure.MODEL, **options)


def lora(dtype: str, experts: str) -> Figures:
    adapters = peft.LoraConfig(r=measure.LORA_RANK, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    model = peft.get_peft_model(load(dtype, experts), adapters).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5, fused=True)

    def step() -> None:
        ids = torch.randint(measure.MODEL_VOCABULARY, measure.LORA_BATCH)
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return measure.per_token(step, math.prod(measure.LORA_BATCH)) | {"peak_mib": measure.peak_mib()}


def generate(dtype: str, experts: str) -> Figures:
    model, count = load(dtype, experts), measure.NEW_TOKENS
    prompt = torch.randint(measure.MODEL_VOCABULARY, (1, measure.PROMPT_TOKENS))
    options = {"attention_mask": torch.ones_like(prompt), "min_new_tokens": count, "max_new_tokens": count}
    figures = measure.per_token(lambda: model.generate(prompt, do_sample=False, **options), count)
    return figures | {"peak_mib": measure.peak_mib()}


if __name__ == "__main__":
    torch.manual_seed(0)
    measure.emit(measure.chosen(lora, generate)())
