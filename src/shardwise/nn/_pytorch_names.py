"""What to write in place of the PyTorch names that modules and `nn` lack."""

from typing import NoReturn, TypeVar

Class = TypeVar("Class", bound=type)

_HOOKS = "forward_hook", "forward_pre_hook", "backward_hook", "full_backward_hook", "full_backward_pre_hook"

OF_MODULES = {
    "cuda": 'use to("cuda")',
    "cpu": 'use to("cpu")',
    "half": 'use to("float16")',
    "bfloat16": 'use to("bfloat16")',
    "float": 'use to("float32")',
    "double": 'use to("float64")',
    "type": "use to(dtype)",
    "to_empty": "use to(device): parameters take no memory until they are read",
    "get_parameter": "use state_dict()[name]",
    "get_buffer": "use dict(module.named_buffers())[name]",
    "set_submodule": "use setattr(module.get_submodule(parent), name, child)",
    "in_features": "a Linear has it as weight.shape[0]",
    "out_features": "a Linear has it as weight.shape[1]",
    "num_embeddings": "an Embedding has it as weight.shape[0]",
    "embedding_dim": "an Embedding has it as weight.shape[1]",
    "normalized_shape": "a norm has it as weight.shape",
    "no_sync": "call backward() again: only the optimizer's step reduces gradients",
    "_parameters": "use named_parameters()",
    "_buffers": "use named_buffers()",
    "_modules": "use named_children()",
    **dict.fromkeys(["add_module", "register_module", "register_parameter"], "use setattr(module, name, value)"),
    **{f"register_{hook}": "wrap the module in another, and for gradients use sw.grad" for hook in _HOOKS},
}

OF_NN = {
    "Buffer": "use Module.register_buffer",
    "init": "use parameter.assign(values), as with sw.randn(parameter.shape) * 0.02",
    "utils": "clip_grad_norm_ is in optim",
    "Flatten": "use x.reshape(len(x), -1)",
    "Softmax": "use functional.softmax",
    "LogSoftmax": "use functional.log_softmax",
    "CrossEntropyLoss": "use functional.cross_entropy",
    "MSELoss": "use functional.mse_loss",
    "BCEWithLogitsLoss": "use functional.binary_cross_entropy_with_logits",
    "MultiheadAttention": "use GroupedQueryAttention, or Linear layers around functional.scaled_dot_product_attention",
    **dict.fromkeys(["ParameterList", "ParameterDict"], "make each Parameter an attribute of a Module"),
    **dict.fromkeys(["DataParallel", "parallel"], "use sw.shard_layer, and place the batch as Shard(0)"),
}


def with_hints(module: Class) -> Class:
    """Give the class of modules an error for each of `OF_MODULES`. A `__getattr__` would slow all other attributes."""
    for name in OF_MODULES:
        setattr(module, name, _Lacking(name))
    return module


class _Lacking:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, module: object, kind: type) -> NoReturn:
        raise AttributeError(f"{kind.__name__} has no {self._name}; {OF_MODULES[self._name]}")
