"""Optimizers and gradient clipping."""

from shardwise.optim._clipping import clip_grad_norm_
from shardwise.optim._optimizers import SGD, AdamW

__all__ = ["SGD", "AdamW", "clip_grad_norm_"]
