"""A family of models, as data: how to read its config, and what its tensors are called."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardwise.models._config import Config, Settings


@dataclass(frozen=True, kw_only=True)
class Family:
    """What the one decoder needs in order to open and save the models of one `model_type`.

    Attributes:
        model_type: As in config.json.
        architecture: The class that transformers opens such a model with.
        configure: Reads a config.json, and raises ValueError for a value that is not implemented.
        defaults: The values of the keys that a config.json may leave out.
        names: From the decoder's names to those in the files, for all that differ. A key is the start of a name within
            the model or within a layer, and the longest that fits counts. Tensors that get the same name are joined
            along their outputs, in the order of this table. A name with `{expert}` is one tensor for each expert.
        fused_names: What replaces entries of `names` in transformers' memory, and so in PEFT's files.
        prefix: What comes before every name but the head's.
        transposed: Whether the files hold the layers' matrices as [out, in].
        ignored: Regular expressions for the ends of names that files may have, and that are not used.
    """

    model_type: str
    architecture: str
    configure: Callable[[Settings], Config]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    names: Mapping[str, str] = field(default_factory=dict)
    fused_names: Mapping[str, str] = field(default_factory=dict)
    prefix: str = "model."
    transposed: bool = True
    ignored: tuple[str, ...] = (r"rotary_emb\.inv_freq",)
