"""A model's chat template, rendered in a sandbox with the names that transformers provides."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from typing import NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from leadout.errors import PromptError


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: Mapping[str, str]
    """Variables such as `bos_token`."""

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        """The conversation, up to where the assistant's reply begins."""
        if not messages:
            raise PromptError("a chat needs at least one message")
        try:
            return self._compiled.render(
                self.special_tokens,
                messages=[dict(message) for message in messages],
                add_generation_prompt=True,
                tools=None,
                documents=None,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise PromptError(f"the model's chat template failed on these messages: {error}") from error

    @cached_property
    def _compiled(self) -> Template:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        # Jinja's own filter sorts keys and escapes HTML, which no model was trained on.
        sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        functions = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        return sandbox.from_string(self.source, functions)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for trainers. Here it only passes its body through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)
