"""Chat templates: the Jinja programs, shipped with a model, that turn a list of messages into its text."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

Messages = Sequence[Mapping[str, Any]]
Span = tuple[int, int]

# Unicode sets these two aside for a program's own use. They stand where a `generation` block opens and closes.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"


class Transcript(NamedTuple):
    text: str
    answers: list[Span]  # the characters that the assistant writes


class ChatTemplate:
    """A template in the environment that transformers gives it. It runs in a sandbox, since it is a stranger's code."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], today: date) -> None:
        self._source, self._today = source, today
        self._defaults = {"tools": None, "documents": None, **special_tokens}

    @cached_property
    def _template(self) -> Template:
        """Compiled on first use, so that a broken template does not keep the model from plain text."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _raise_exception, "strftime_now": self._today.strftime}
        try:
            return environment.from_string(self._source)
        except TemplateError as error:
            raise ValueError(f"the chat template is not valid Jinja: {error}") from None

    def render(self, messages: Messages, add_generation_prompt: bool, variables: Mapping[str, Any]) -> Transcript:
        """The text, with the answers that the template itself marks. Most mark none."""
        given = {**self._defaults, **variables, "messages": messages, "add_generation_prompt": add_generation_prompt}
        template = self._template
        try:
            marked = template.render(given)
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"the chat template refuses these messages: {error}") from None
        text, *blocks = marked.split(_OPEN)
        answers = []
        for block in blocks:
            answer, _, rest = block.partition(_CLOSE)
            answers.append((len(text), len(text) + len(answer)))
            text += answer + rest
        return Transcript(text, answers)

    def transcripts(self, messages: Messages, first: int, variables: Mapping[str, Any]) -> list[Transcript]:
        """Texts that between them have each of the assistant's turns, from message `first` on, as an answer once.

        There is one, unless the template rewrites a turn when others follow it, as Qwen3's drops the reasoning.
        Such a turn gets a text of its own, so that it is learned in the form in which it must be generated.
        """
        whole = self.render(messages, False, variables)
        if whole.answers:
            start = len(self.render(messages[:first], False, variables).text) if first else 0
            return [Transcript(whole.text, [span for span in whole.answers if span[1] > start])]
        found: list[Transcript] = []
        # A chat that opens with the assistant has no prompt for that turn, which so is only context.
        for turn in reversed(range(max(first, 1), len(messages))):
            if messages[turn]["role"] == "assistant":
                text = self.render(messages[: turn + 1], False, variables).text
                if not found or not found[-1].text.startswith(text):
                    found.append(Transcript(text, []))
                found[-1].answers.append((self._start_of_answer(messages[:turn], text, variables), len(text)))
        return found[::-1]

    def _start_of_answer(self, earlier: Messages, text: str, variables: Mapping[str, Any]) -> int:
        prompt = self.render(earlier, True, variables).text
        if text.startswith(prompt):
            return len(prompt)
        # The prompt may end in something that a recorded turn lacks, such as an opening <think>.
        history = _shared_length(prompt, self.render(earlier, False, variables).text)
        if (start := _shared_length(prompt, text)) < history:
            raise ValueError(
                f"the chat template changes the text of the first {len(earlier)} message(s) once an answer follows, "
                "so the answer cannot be told from them; if there is a system message, move it into the user's"
            )
        return start


class _GenerationTag(Extension):
    """`{% generation %}...{% endgeneration %}`, around what the assistant writes."""

    tags = {"generation"}  # noqa: RUF012  (Jinja's interface)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_mark"), [], [], body, lineno=line)

    def _mark(self, caller: Callable[[], str]) -> str:
        return f"{_OPEN}{caller()}{_CLOSE}"


def _shared_length(a: str, b: str) -> int:
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts the keys and escapes HTML, which no model has been trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
