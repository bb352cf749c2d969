"""Optimizers, learning-rate schedules, loss scaling and gradient clipping."""

from shardwise.optim._clipping import clip_grad_norm_
from shardwise.optim._dgc import DGCMomentum
from shardwise.optim._muon import Muon
from shardwise.optim._optimizers import SGD, Adagrad, Adam, Adamax, AdamW
from shardwise.optim._scaler import GradScaler
from shardwise.optim._schedules import CosineSchedule, WarmupSchedule

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "CosineSchedule",
    "DGCMomentum",
    "GradScaler",
    "Muon",
    "WarmupSchedule",
    "clip_grad_norm_",
]
