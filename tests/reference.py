"""Plain NumPy versions of the neural-network ops."""

import math

import numpy as np


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def gelu(x):
    return x * 0.5 * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2))


def gelu_tanh(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def moe(x, parameters, top_k, activation=gelu_tanh):
    """Every expert on every token, masked afterwards. Returns (y, balance loss, tokens per expert)."""
    tokens = x.reshape(-1, x.shape[-1])
    p = softmax(tokens @ parameters["gate.weight"])
    count = p.shape[1]
    chosen = np.zeros(p.shape)
    np.put_along_axis(chosen, np.argsort(-p.real, axis=1, kind="stable")[:, :top_k], 1, axis=1)
    weights = p * chosen / ((p * chosen).sum(1, keepdims=True) if top_k > 1 else 1)
    hidden = activation(tokens @ parameters["experts.up_weight"] + parameters["experts.up_bias"][:, None])
    results = hidden @ parameters["experts.down_weight"] + parameters["experts.down_bias"][:, None]
    balance = count * (chosen.sum(0) / chosen.sum() * p.mean(0)).sum()
    return np.einsum("te,etw->tw", weights, results).reshape(x.shape), balance, chosen.sum(0)


def complex_step_gradient(function, array):
    """The gradient of an analytic scalar function, exact to rounding since nothing is subtracted."""
    gradient = np.zeros(array.shape)
    for index in np.ndindex(array.shape):
        nudged = array.astype(complex)
        nudged[index] += 1e-30j
        gradient[index] = function(nudged).imag / 1e-30
    return gradient
