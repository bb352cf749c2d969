"""Modules and layers."""

from typing import TYPE_CHECKING

from shardwise.core.tensor.parameter import Parameter
from shardwise.nn import functional
from shardwise.nn._cache import KVCache
from shardwise.nn._containers import ModuleDict, ModuleList, Sequential
from shardwise.nn._layers import (
    GELU,
    Dropout,
    Embedding,
    Identity,
    LayerNorm,
    Linear,
    ReLU,
    RMSNorm,
    Sigmoid,
    SiLU,
    Tanh,
)
from shardwise.nn._module import Module
from shardwise.nn._moe import MoE, MoEStats
from shardwise.nn._pytorch_names import OF_NN as _OF_NN
from shardwise.nn._rotary import RotaryEmbedding
from shardwise.nn._transformer import GatedMLP, GroupedQueryAttention

__all__ = [
    "GELU",
    "Dropout",
    "Embedding",
    "GatedMLP",
    "GroupedQueryAttention",
    "Identity",
    "KVCache",
    "LayerNorm",
    "Linear",
    "MoE",
    "MoEStats",
    "Module",
    "ModuleDict",
    "ModuleList",
    "Parameter",
    "RMSNorm",
    "ReLU",
    "RotaryEmbedding",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Tanh",
    "functional",
]

if not TYPE_CHECKING:  # or a type checker would accept every name

    def __getattr__(name: str) -> object:
        remedy = f"; {_OF_NN[name]}" if name in _OF_NN else ""
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{remedy}")
