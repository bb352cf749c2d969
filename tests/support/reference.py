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


def moe(x, parameters, top_k, activation=gelu_tanh, capacity_factor=None, mask=None, noise=1, draws=None):
    """Every expert on every token, masked afterwards. Returns (y, balance loss, served per expert, dropped, z-loss).

    `noise` multiplies the logits, and `draws` are those of random routing.
    """
    tokens = x.reshape(-1, x.shape[-1])
    real = np.ones(len(tokens), bool) if mask is None else mask.ravel()
    logits = tokens @ parameters["gate.weight"]
    p = softmax(logits * noise)
    count, choices = p.shape[1], np.argsort(-p.real, axis=1, kind="stable")[:, :top_k]
    chosen = np.zeros(p.shape)
    np.put_along_axis(chosen, choices, real[:, None], axis=1)
    weights = p / (np.take_along_axis(p, choices, 1).sum(1, keepdims=True) if top_k > 1 else 1)
    served = chosen.copy()
    if capacity_factor is not None:
        served *= chosen.cumsum(0) <= math.ceil(capacity_factor * top_k * real.sum() / count)
    for token, draw in enumerate(() if draws is None else draws):
        served[token, choices[token, 1]] *= 2 * weights[token, choices[token, 1]].real >= draw

    def affine(rows, name):
        return rows @ parameters[f"experts.{name}_weight"] + parameters[f"experts.{name}_bias"][:, None]

    hidden = affine(tokens, "up")
    gate = affine(tokens, "gate") if "experts.gate_weight" in parameters else None
    results = affine(activation(hidden) if gate is None else hidden * gate / (1 + np.exp(-gate)), "down")
    y = np.einsum("te,etw->tw", weights * served, results).reshape(x.shape)
    balance = count * (chosen.sum(0) / chosen.sum() * p[real].mean(0)).sum()
    return y, balance, served.sum(0), (chosen - served).sum(), (np.log(np.exp(logits[real]).sum(1)) ** 2).mean()


def complex_step_gradients(function, arrays):
    """Flat gradients of an analytic scalar function of named arrays, exact to rounding since nothing is subtracted."""

    def slope(name, index):
        nudged = arrays[name].astype(complex)
        nudged[index] += 1e-30j
        return float(function(arrays | {name: nudged}).imag / 1e-30)

    return {name: [slope(name, index) for index in np.ndindex(array.shape)] for name, array in arrays.items()}
