"""Drawing text from a language model."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from shardwise._functions.placing import tensor
from shardwise.core.autograd.grad_mode import no_grad
from shardwise.core.tensor._tensor import Tensor


def generate(
    model: Callable[[Tensor], Tensor],
    prompt: Sequence[int],
    count: int,
    *,
    context: int,
    temperature: float = 1.0,
    seed: int = 0,
    device: str | None = None,
) -> list[int]:
    """The `count` tokens that follow `prompt`, drawn one at a time. Every rank calls it, and gets the same tokens.

    Args:
        model: Maps token ids [1, length] to logits [1, length, vocabulary]. It runs once a token, without gradients.
        prompt: At least one token.
        count: How many tokens to draw.
        context: The model sees at most this many of the latest tokens.
        temperature: Divides the logits, so that below 1 likely tokens get likelier. At 0 the likeliest is taken.
        seed: For the draws, which leave `default_generator` as it is.
        device: Where the model takes its ids.
    """
    if len(prompt) < 1 or context < 1 or not 0 <= temperature < math.inf:
        raise ValueError(
            f"generate: the prompt needs a token, context must be positive, and temperature 0 or more; "
            f"got {len(prompt)} token(s), {context!r} and {temperature!r}"
        )
    tokens, rng = [int(token) for token in prompt], np.random.default_rng(seed)
    with no_grad():
        for _ in range(count):
            logits = model(tensor([tokens[-context:]], device=device))[0, -1].numpy()
            # With Gumbel noise, the largest is a draw from softmax(logits / temperature).
            tokens.append(int(np.argmax(logits + temperature * rng.gumbel(size=len(logits)))))
    return tokens[len(prompt) :]
