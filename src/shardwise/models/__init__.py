"""Pretrained language models in transformers' format, on any mesh, and LoRA adapters in PEFT's."""

from shardwise.models._config import Config, LatentConfig, MoEConfig, RopeConfig, Settings
from shardwise.models._description import families, read_config
from shardwise.models._family import Family
from shardwise.models._hub import fetch
from shardwise.models._loading import from_config, from_pretrained
from shardwise.models._lora import add_lora, merge_lora
from shardwise.models._model import CausalLM, Output
from shardwise.models._peft import load_lora, save_lora
from shardwise.models._tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "CausalLM",
    "Config",
    "Family",
    "LatentConfig",
    "MoEConfig",
    "Output",
    "RopeConfig",
    "Settings",
    "Tokenizer",
    "add_lora",
    "families",
    "fetch",
    "from_config",
    "from_pretrained",
    "load_lora",
    "load_tokenizer",
    "merge_lora",
    "read_config",
    "save_lora",
]
