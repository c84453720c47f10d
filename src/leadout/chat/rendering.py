"""From a conversation to the engine's request."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from llguidance import LLTokenizer

from leadout.chat.modelfile import OLLAMA_SAMPLING, modelfile_sampling, with_modelfile
from leadout.chat.replies import ReplyReader
from leadout.chat.template import FittedTemplate
from leadout.constraints import ReplyRules
from leadout.constraints.grammar import Grammar
from leadout.constraints.schemas import enforceable, json_rule
from leadout.constraints.trial import require_compilable
from leadout.decoding.engine import check_request
from leadout.decoding.protocols import Target
from leadout.decoding.requests import Completion, Request, Sampling
from leadout.errors import OptionError, PromptError
from leadout.prompts import Conversation, JsonFormat, Message, Prompt, SamplingOptions, Thinking
from leadout.prompts.messages import THINKING_SWITCHES
from leadout.weights.checkpoint import Checkpoint
from leadout.weights.generation import GenerationDefaults, read_generation_defaults
from leadout.weights.ollama import read_modelfile
from leadout.weights.tokenizer import Tokenizer

_SAMPLED_CHARACTERS_PER_TOKEN = 12
_TOKENS_ADDED_BY_A_CUT = 64
"""More than cutting a text in two can add to its first part."""


class ContextFullError(PromptError):
    def __init__(self, context: int, cause: str) -> None:
        super().__init__(f"this model's maximum context length is {context} tokens, but {cause}")


@dataclass(frozen=True)
class Rendered:
    """A request for the engine, and the way to read its replies."""

    request: Request
    rules: ReplyRules
    tokenizer: Tokenizer

    def reader(self) -> ReplyReader:
        """A new one for each reply."""
        return ReplyReader(self.rules, self.tokenizer)

    def message(self, completion: Completion) -> Message:
        reader = self.reader()
        reader.read(completion.text, completion)
        return reader.message()


class Chat:
    """Any thread may render."""

    def __init__(self, checkpoint: Checkpoint, target: Target) -> None:
        self.tokenizer, self._checkpoint, self._target = checkpoint.tokenizer, checkpoint, target
        self._latest: FittedTemplate | None = None
        self._modelfile = read_modelfile(checkpoint.source)
        self.adds_own_text = bool(self._modelfile and (self._modelfile.system or self._modelfile.messages))
        """Whether every prompt may get text of the user's, from a Modelfile or an installed template."""

    @property
    def template_sha256(self) -> str:
        return self.tokenizer.chat_template.sha256

    @property
    def takes_tools(self) -> bool:
        return self._fitted.constraints.tool_format is not None

    @property
    def is_base_model(self) -> bool:
        """It has no chat format, here or in Ollama, so a single prompt is text to continue."""
        return not (self.tokenizer.has_chat_template or (self._modelfile and self._modelfile.formats_chats))

    def summary(self) -> dict[str, Any]:
        """What the chat template supports."""
        return self._fitted.summary()

    def default_sampling(self, overrides: SamplingOptions) -> Sampling:
        """What the model's files ask for, or else plain sampling to the end of the context."""
        plain = Sampling(temperature=1.0, max_tokens=self._target.context)
        return replace(plain, **self._own_sampling | overrides.given())

    def job_sampling(self, overrides: SamplingOptions) -> Sampling:
        """Short and greedy, except that a model from Ollama's store is sampled as it is there."""
        own, usual = self._own_sampling if self._modelfile else {}, Sampling()
        most = min(own.get("max_tokens", usual.max_tokens), usual.max_tokens)
        return replace(replace(Sampling(**own), max_tokens=most), **overrides.given())

    @cached_property
    def _own_sampling(self) -> dict[str, Any]:
        own = self._generation.model_dump(exclude={"suppress_tokens"}, exclude_none=True)
        if not self._modelfile:
            return own
        return OLLAMA_SAMPLING | own | modelfile_sampling(self._modelfile, self._fitted.constraints)

    def install_template(self, source: str) -> None:
        """Nearly any text is valid Jinja, so the wrong file would otherwise become every prompt."""
        if re.match(r'\s*{\s*"\w+"\s*:', source):
            raise OptionError(
                "the chat template is a JSON file; give the Jinja text of its chat_template field"
            )
        question, template = "Who leads the race?", self.tokenizer.chat_template.replaced(source)
        with suppress(PromptError):  # It may insist on other messages.
            if question not in template.render([{"role": "user", "content": question}]):
                raise OptionError("the chat template leaves the user's message out of the prompt")
        self.tokenizer.replace_chat_template(source)
        self.adds_own_text = True
        vars(self).pop("_own_sampling", None)

    def requests(self, prompts: Iterable[Prompt], sampling: Sampling, *, raw: bool = False) -> list[Request]:
        """What a prompt says of sampling goes before `sampling`."""
        requests = []
        for prompt in prompts:
            as_text = raw or (len(prompt.messages) == 1 and self.is_base_model)
            try:
                request = self.render(replace(prompt, raw=True) if as_text else prompt, sampling).request
            except (PromptError, OptionError) as error:
                raise PromptError(f"{prompt.origin}: {error}") from error
            requests.append(replace(request, name=prompt.origin))
            check_request(requests[-1], self._target)
        return requests

    def render(
        self, conversation: Conversation, sampling: Sampling, *, context: int | None = None, tenant: str = ""
    ) -> Rendered:
        """`sampling` holds where the conversation is silent. A prompt far past `context` is refused early."""
        tokens, ending = self._encode(conversation, context)
        budget = _budget(conversation.thinking)
        rules = self._fitted.constraints.rules(conversation, ending, budget=budget, tenant=tenant)
        request = Request(
            tuple(tokens), self._sampling(conversation, sampling, rules), constraint=rules.constraint
        )
        return Rendered(request, rules, self.tokenizer)

    def encode(self, conversation: Conversation) -> list[int]:
        """The prompt's tokens alone, however many they are."""
        return self._encode(conversation, None)[0]

    def _encode(self, conversation: Conversation, context: int | None) -> tuple[list[int], str | None]:
        """The tokens, and how the text ends if it opens a turn in which the model may think."""
        messages, earlier = conversation.messages, list(conversation.token_ids or ())
        if conversation.token_ids is not None and not messages:
            return earlier, None
        if conversation.raw:
            return self._joined(earlier, self._encode_raw(conversation, context)), None
        if not (self.tokenizer.has_chat_template or self.is_base_model):
            raise PromptError(
                "this model's chat template is in Ollama's own language, which Leadout cannot run; "
                "give a Jinja one with --chat-template FILE, or name the model's GGUF file on the hub"
            )
        if self._modelfile:
            conversation = with_modelfile(conversation, self._modelfile)
        continues = conversation.continue_final_message and messages and messages[-1].role == "assistant"
        pieces = self._continuing(conversation) if continues else self._fitted.render(conversation)
        self._check_beginning(pieces, context)
        return self._joined(earlier, self.tokenizer.encode_pieces(pieces)), None if continues else pieces[-1]

    def _joined(self, earlier: list[int], tokens: list[int]) -> list[int]:
        """A text starts only once."""
        start = self.tokenizer.start_tokens
        return earlier + (tokens[len(start) :] if earlier and tokens[: len(start)] == start else tokens)

    def _encode_raw(self, conversation: Conversation, context: int | None) -> list[int]:
        if len(conversation.messages) != 1:
            raise PromptError("raw text cannot have several messages or a system prompt")
        text, suffix = conversation.messages[0].content, conversation.suffix
        self._check_beginning([text, suffix], context)
        return self.tokenizer.encode_infill(text, suffix) if suffix else self.tokenizer.encode(text)

    def _continuing(self, conversation: Conversation) -> list[str]:
        """The prompt, with the answer that its last message has begun. It is too late to think."""
        *earlier, begun = conversation.messages
        if begun.tool_calls or conversation.format or conversation.tool_choice not in ("auto", "none"):
            raise PromptError("an assistant's last message cannot be continued with calls or a format")
        thinking = Thinking(effort="none").over(conversation.thinking)
        *pieces, ending = self._fitted.render(
            replace(conversation, messages=tuple(earlier), thinking=thinking)
        )
        tags = self._fitted.constraints.reasoning_format
        if tags and (tags.framing or ending.rstrip().endswith(tags.opening)):
            raise PromptError("this model always thinks first, so it cannot continue an answer")
        first, *rest = self.tokenizer.control_tokens.as_text(begun.content, reply=False)
        return [*pieces, ending + first, *rest]

    def _sampling(self, conversation: Conversation, sampling: Sampling, rules: ReplyRules) -> Sampling:
        if given := conversation.sampling.given():
            sampling = replace(sampling, **given)
        banned = [
            token for token in self._generation.suppress_tokens or () if 0 <= token < self._target.vocab
        ]
        if sampling.ignore_end_tokens and rules.constraint and not conversation.needs_grammar:
            # The engine lets no constraint outlive an end token, so none is drawn.
            sampling, banned = (
                replace(sampling, ignore_end_tokens=False),
                [*banned, *self.tokenizer.end_tokens],
            )
        if not banned:
            return sampling
        return replace(sampling, logit_bias={**sampling.logit_bias, **dict.fromkeys(banned, -math.inf)})

    def _check_beginning(self, pieces: Sequence[str], context: int | None) -> None:
        """Tokenizing megabytes takes a core for seconds, and their beginning is enough to refuse them."""
        if context is None:
            return
        room = _SAMPLED_CHARACTERS_PER_TOKEN * context
        for index, piece in enumerate(pieces):
            if len(piece) > room:
                beginning = self.tokenizer.encode_pieces([*pieces[:index], piece[:room]])
                if len(beginning) > context + _TOKENS_ADDED_BY_A_CUT:
                    raise ContextFullError(context, "the prompt alone has more")
                return
            room -= len(piece)

    @property
    def _fitted(self) -> FittedTemplate:
        """A tokenizer's template can be replaced at any time."""
        if not self._latest or self._latest.template is not self.tokenizer.chat_template:
            self._latest = FittedTemplate(self.tokenizer)
        return self._latest

    @cached_property
    def _generation(self) -> GenerationDefaults:
        return read_generation_defaults(self._checkpoint)


def require_enforceable(wanted: JsonFormat) -> None:
    """Needs no model: the schema is compiled for a vocabulary of single bytes."""
    lark = f"start: {json_rule(enforceable(wanted.schema), strict=wanted.strict)}"
    require_compilable(lark)
    Grammar(lark, LLTokenizer("byte"), frozenset(), strict=wanted.strict)


def _budget(thinking: Thinking) -> int | None:
    """An effort of none also holds for a model whose template cannot turn thinking off."""
    if thinking.effort == "none" and not any(map(thinking.template_kwargs.get, THINKING_SWITCHES)):
        return 0
    return None if thinking.budget == -1 else thinking.budget
