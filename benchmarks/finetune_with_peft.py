"""Check a finished run of `shardwise finetune` against transformers and PEFT, in one process.

    make finetune && python benchmarks/finetune_with_peft.py build/pirate

It prints the answer of our adapter under PEFT. Then PEFT trains a fresh adapter on the same rows, at the same learning
rates, and the two held-out losses are shown side by side. The adapters start from different random values.
"""

import argparse
import json
from datetime import date
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from shardwise import models
from shardwise._finetune.batches import Batches, Rows, fit, hold_out, pack
from shardwise._finetune.examples import read_examples

QUESTION = [{"role": "user", "content": "Why is the sea salty?"}]


def data_of(record: dict[str, Any], vocabulary: int) -> tuple[Batches, Rows]:
    """The run's batches and held-out rows. Its command must have given these flags."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--data", type=Path, nargs="+", required=True)
    parser.add_argument("--max-length", type=int, required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--validation", type=float, required=True)
    parser.add_argument("--seed", type=int, default=0)
    flags, _ = parser.parse_known_args(record["command"])
    tokenizer = models.load_tokenizer(record["model"], today=date.fromisoformat(record["date"]))
    examples, _ = fit(read_examples(flags.data, tokenizer, vocabulary), flags.max_length)
    parts = hold_out(examples, flags.validation, flags.seed)
    training, validation = (pack(part, flags.max_length, flags.seed) for part in parts)
    return Batches(training, flags.batch_size, flags.seed), validation


def loss_on(model: torch.nn.Module, rows: Rows) -> torch.Tensor:
    ids, labels, positions = (torch.from_numpy(array).long() for array in (rows.ids, rows.labels, rows.positions))
    return model(ids, labels=labels, position_ids=positions, use_cache=False).loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="the run's --output")
    folder = parser.parse_args().folder
    record = json.loads((folder / "finetune.json").read_text())
    base = transformers.AutoModelForCausalLM.from_pretrained(record["model"], dtype=torch.float32)

    tuned, tokenizer = peft.PeftModel.from_pretrained(base, folder), transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    answer = tuned.generate(**prompt, max_new_tokens=100, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    print(tokenizer.decode(answer, skip_special_tokens=True), flush=True)

    torch.manual_seed(0)
    own = tuned.peft_config["default"]
    config = peft.LoraConfig(r=own.r, lora_alpha=own.lora_alpha, target_modules=own.target_modules)
    model = peft.get_peft_model(tuned.unload(), config).eval()  # no dropout, as in the command
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], weight_decay=0)
    batches, validation = data_of(record, base.config.vocab_size)
    for line in map(json.loads, (folder / "log.jsonl").read_text().splitlines()):
        if "val_loss" in line:
            with torch.no_grad():
                theirs = loss_on(model, validation).item()
            print(f"step {line['step']}: held-out loss {line['val_loss']:.4f}, and with PEFT {theirs:.4f}", flush=True)
        else:
            loss_on(model, batches.of_step(line["step"])).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.param_groups[0]["lr"] = line["lr"]
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    main()
