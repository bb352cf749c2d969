"""Walking values nested in lists, tuples and dicts, as JAX does with pytrees. Anything else is a leaf."""

from collections.abc import Callable, Iterator
from typing import Any


def leaves(tree: Any) -> Iterator[Any]:
    """Depth first, in order."""
    if isinstance(tree, list | tuple | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(item)
    else:
        yield tree


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same containers, named tuples included, with `function(leaf)` for each leaf."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))([map_leaves(function, item) for item in tree])
    return function(tree)
