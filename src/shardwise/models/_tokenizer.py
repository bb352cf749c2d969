"""A pretrained model's tokenizer, with its special tokens and chat templates."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shardwise.models._hub import CONFIG, StrPath, fetch, read_json

if TYPE_CHECKING:  # the libraries are optional
    from tokenizers import Encoding

    from shardwise.models._chat import ChatTemplate, Messages, Span

Labelled = tuple[NDArray[np.int32], NDArray[np.int32]]
IGNORED = -100

_SPECIAL_TOKENS = [f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_TOKEN_OPTIONS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def load_tokenizer(source: StrPath, *, revision: str | None = None, today: date | None = None) -> Tokenizer:
    """The tokenizer of a model, from its tokenizer.json. It needs the `models` extra.

    Args:
        source: A hub id or a folder, as for `fetch`. No weights are downloaded.
        revision: A branch, tag or commit on the hub.
        today: The date for a chat template that prints one, as Granite's does. Fix it for runs that can be repeated.
    """
    return Tokenizer(fetch(source, revision=revision, weights=False), today or date.today())


class Tokenizer:
    """Turns text and chats into token ids, and back. `load_tokenizer` makes one.

    The `label_` methods give training examples as pairs of ids and labels, in which a label is the id itself where
    the loss is to count, and -100 elsewhere.

    Attributes:
        eos_token_id: The token that ends a text, or None if the files name none.
        has_chat_template: Whether the methods for chats can be used.
    """

    def __init__(self, folder: Path, today: date) -> None:
        try:
            import tokenizers

            from shardwise.models._chat import ChatTemplate
        except ImportError as error:
            raise ImportError(f"a tokenizer needs {error.name}: pip install 'shardwise[models]'") from None
        if not (file := folder / "tokenizer.json").is_file():
            raise ValueError(
                f"{str(folder)!r} has no tokenizer.json; copy the model's there, or write one with transformers' "
                "AutoTokenizer and its save_pretrained"
            )
        try:
            self._codec = tokenizers.Tokenizer.from_file(str(file))
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"{str(file)!r} is damaged, or needs a later `tokenizers`: {error}") from None
        self._codec.no_truncation()  # a file may ask for either, and text would then be lost in silence
        self._codec.no_padding()
        settings = _read(folder / "special_tokens_map.json") | _read(folder / "tokenizer_config.json")
        for _, token in sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
            if self._codec.token_to_id(token["content"]) is None:
                self._codec.add_tokens([tokenizers.AddedToken(**{k: token[k] for k in _TOKEN_OPTIONS if k in token})])

        named = {name: settings[name] for name in _SPECIAL_TOKENS if settings.get(name)}
        self._special = {name: token if isinstance(token, str) else token["content"] for name, token in named.items()}
        if "eos_token" in self._special:
            self.eos_token_id: int | None = self._codec.token_to_id(self._special["eos_token"])
        else:  # as with GPT-2, whose tokens are defaults in transformers' code
            ids = _read(folder / CONFIG).get("eos_token_id")
            self.eos_token_id = next(iter(ids), None) if isinstance(ids, list) else ids
        sources = _template_sources(folder, settings)
        self._templates = {name: ChatTemplate(source, self._special, today) for name, source in sources.items()}
        self.has_chat_template = "default" in sources

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`, by default with whatever the model expects around it, such as a first token."""
        return self._encoding(text, add_special_tokens).ids

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """The text of `ids`."""
        return self._codec.decode([int(token) for token in ids], skip_special_tokens)

    def decode_stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text of `ids` in pieces, as they arrive, without special tokens. A piece never ends within a character.

        `after` are the ids of the text that these continue, which decides whether they begin with a space.
        """
        seen = [*after[-8:]]
        shown = len(self.decode(seen, skip_special_tokens=True))
        for token in ids:
            seen.append(token)
            # The first bytes of a character decode as U+FFFD, until the others follow.
            text = self.decode(seen, skip_special_tokens=True).rstrip("\ufffd")
            if len(text) > shown:
                yield text[shown:]
                shown = len(text)

    def render_chat(self, messages: Messages, add_generation_prompt: bool = False, **variables: Any) -> str:
        """The text of a chat, as transformers' `apply_chat_template` gives it.

        Args:
            messages: Dicts with a "role" and a "content".
            add_generation_prompt: Whether to end with the opening of the assistant's next turn.
            variables: For the template, such as `tools`.
        """
        return self._template(variables).render(messages, add_generation_prompt, variables).text

    def encode_chat(self, messages: Messages, add_generation_prompt: bool = False, **variables: Any) -> list[int]:
        """The ids of `render_chat`'s text, which has its special tokens from the template alone."""
        return self.encode(self.render_chat(messages, add_generation_prompt, **variables), add_special_tokens=False)

    def end_of_turn_id(self) -> int | None:
        """The special token with which the chat template closes an answer. In a base model it is often not the eos."""
        chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        special = {number for number, token in self._codec.get_added_tokens_decoder().items() if token.special}
        closing = [int(label) for _, labels in self.label_chat(chat) for label in labels if label in special]
        return closing[-1] if closing else None

    def label_text(self, text: str, prompt: str = "") -> Labelled:
        """`prompt` and `text` with nothing between them, and then the eos. The loss counts on all but the prompt."""
        encoding = self._encoding(prompt + text, add_special_tokens=True)
        ids, labels = _labelled(encoding, [(len(prompt), len(prompt + text))])
        if self.eos_token_id is None:
            return ids, labels
        end, eos = len(ids) - (encoding.ids[-1:] == [self.eos_token_id]), np.int32(self.eos_token_id)
        return np.append(ids[:end], eos), np.append(labels[:end], eos)

    def label_chat(self, messages: Messages, prompt: Messages = (), **variables: Any) -> list[Labelled]:
        """A chat, with the loss on the assistant's turns and the tokens that close them, but not on any in `prompt`.

        The list has one example, unless the template rewrites turns that others follow. Each such turn is then an
        example of its own.
        """
        found = self._template(variables).transcripts([*prompt, *messages], len(prompt), variables)
        return [_labelled(self._encoding(text, add_special_tokens=False), answers) for text, answers in found]

    def _encoding(self, text: str, add_special_tokens: bool) -> Encoding:
        text.encode()  # half a surrogate pair raises here, with a better message than the library's
        encoding = self._codec.encode(text, add_special_tokens=add_special_tokens)
        bos = self._special.get("bos_token")
        if add_special_tokens and encoding.tokens[:2] == [bos, bos]:  # the text had its own
            return self._codec.encode(text, add_special_tokens=False)
        return encoding

    def _template(self, variables: dict[str, Any]) -> ChatTemplate:
        name = "tool_use" if variables.get("tools") and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise ValueError("the model has no chat template; use plain text, or the model's instruct version")
        return self._templates[name]


def _labelled(encoding: Encoding, spans: Iterable[Span]) -> Labelled:
    """A token counts if any of its characters does."""
    ids = np.array(encoding.ids, np.int32)
    starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
    counts = np.zeros(len(ids), bool)
    for start, end in spans:
        counts |= (ends > start) & (starts < end)
    return ids, np.where(counts, ids, np.int32(IGNORED))


def _template_sources(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").is_file():
        files["default"] = default
    if files:
        return {name: path.read_text("utf-8-sig") for name, path in files.items()}
    given = settings.get("chat_template") or []
    return {"default": given} if isinstance(given, str) else {entry["name"]: entry["template"] for entry in given}


def _read(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
