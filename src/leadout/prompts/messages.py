"""A prompt is the conversation that the model is to answer."""

import re
from dataclasses import dataclass, field

from leadout.errors import PromptError

MAX_PROMPT_CHARACTERS = 2_000_000

# JSON escapes and command-line arguments can both carry these, and no tokenizer takes them.
_SURROGATE = re.compile(r"[\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: str


@dataclass(frozen=True, slots=True)
class Prompt:
    """Prompts are equal when their messages are. `origin` names the prompt in error messages."""

    messages: tuple[Message, ...]
    origin: str = field(default="the prompt", compare=False)
    reply: str = field(default="", compare=False)
    """The assistant's answer, where a log holds one. Only replay reads it."""

    def __post_init__(self) -> None:
        if not any(message.content.strip() for message in self.messages):
            raise PromptError(f"{self.origin} is empty.")
        if sum(len(message.content) for message in self.messages) > MAX_PROMPT_CHARACTERS:
            raise PromptError(f"{self.origin} is longer than {MAX_PROMPT_CHARACTERS:,} characters.")
        for message in self.messages:
            if surrogate := _SURROGATE.search(message.content):
                raise PromptError(
                    f"{self.origin} is not valid Unicode: its {message.role} message holds "
                    f"the lone surrogate U+{ord(surrogate[0]):X}."
                )

    @classmethod
    def of(cls, text: str, origin: str = "the prompt") -> "Prompt":
        """A prompt of one user message."""
        return cls((Message("user", text),), origin)

    def with_system(self, text: str | None) -> "Prompt":
        """Put a system message first, unless there is one already or `text` is None."""
        if text is None or any(message.role == "system" for message in self.messages):
            return self
        return Prompt((Message("system", text), *self.messages), self.origin, self.reply)

    def as_dicts(self) -> list[dict[str, str]]:
        """The messages as chat templates take them."""
        return [{"role": message.role, "content": message.content} for message in self.messages]
