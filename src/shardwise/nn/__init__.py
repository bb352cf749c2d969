"""Modules and layers."""

from shardwise.core.parameter import Parameter
from shardwise.nn import functional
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
from shardwise.nn._module import Module, ModuleList, Sequential
from shardwise.nn._moe import MoE, MoEStats

__all__ = [
    "GELU",
    "Dropout",
    "Embedding",
    "Identity",
    "LayerNorm",
    "Linear",
    "MoE",
    "MoEStats",
    "Module",
    "ModuleList",
    "Parameter",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Tanh",
    "functional",
]
