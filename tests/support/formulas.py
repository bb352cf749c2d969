"""The optimizer ops in NumPy. Each maps the op's arguments, by name, to those that it changes."""

import numpy as np


def sgd_(param, grad, learning_rate):
    return {"param": param - learning_rate * grad}


def momentum_(param, grad, velocity, learning_rate, mu, use_nesterov=False, rescale_grad=1, **regularization):
    decay = regularization["regularization_coeff"] if regularization.get("regularization_method") else 0
    g = rescale_grad * grad + decay * param
    velocity = mu * velocity + g
    return {"param": param - learning_rate * (g + mu * velocity if use_nesterov else velocity), "velocity": velocity}


def adagrad_(param, grad, moment, learning_rate, epsilon=1e-6):
    moment = moment + grad**2
    return {"param": param - learning_rate * grad / (np.sqrt(moment) + epsilon), "moment": moment}


def adam_(param, grad, learning_rate, moment1, moment2, beta1_pow, beta2_pow, moment2_max=None, **options):
    if options.get("skip_update"):
        return {}
    beta1, beta2 = options.get("beta1", 0.9), options.get("beta2", 0.999)
    new = {"moment1": beta1 * moment1 + (1 - beta1) * grad, "moment2": beta2 * moment2 + (1 - beta2) * grad**2}
    if options.get("amsgrad"):
        new["moment2_max"] = np.maximum(moment2_max, new["moment2"])
    if not options.get("use_global_beta_pow"):
        new |= {"beta1_pow": beta1_pow * beta1, "beta2_pow": beta2_pow * beta2}
    rate = learning_rate * options.get("lr_ratio", 1)
    shrunk = param * (1 - rate * options.get("coeff", 0.01) * options.get("with_decay", False))
    divisor = np.sqrt(new.get("moment2_max", new["moment2"]) / (1 - beta2_pow)) + options.get("epsilon", 1e-8)
    return new | {"param": shrunk - rate * new["moment1"] / (1 - beta1_pow) / divisor}


adamw_ = adam_


def adamax_(param, grad, learning_rate, moment, inf_norm, beta1_pow, beta1=0.9, beta2=0.999, epsilon=1e-8):
    moment, inf_norm = beta1 * moment + (1 - beta1) * grad, np.maximum(abs(grad), beta2 * inf_norm + epsilon)
    return {
        "param": param - learning_rate / (1 - beta1_pow) * moment / inf_norm,
        "moment": moment,
        "inf_norm": inf_norm,
    }


def dgc(u, v, g, m, nesterov, k):
    """Returns u, v, and the flat indices and values that leave them."""
    u = m * (u + g) if nesterov else m * u + g
    v = v + u + g if nesterov else v + u
    indices = np.sort(np.argsort(-abs(v), axis=None, kind="stable")[:k])
    values = v.flat[indices]
    u.flat[indices] = v.flat[indices] = 0
    return u, v, indices, values


def clipped(x, max_norm):
    return x * min(1, (max_norm or np.inf) / max(np.linalg.norm(x), 1e-30))
