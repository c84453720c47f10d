"""Schemas, tools and reasoning, turned into a constraint and a parser for one tokenizer."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

from llguidance import LLTokenizer

from leadout.constraints.derivation import reasoning_format, tool_format
from leadout.constraints.formats import NAME_PATTERN, ReasoningFormat, ReplySyntax, ToolFormat
from leadout.constraints.grammar import Grammar, grammar_tokenizer, tokens_of
from leadout.constraints.lark import ReplyGrammar
from leadout.constraints.parser import ReplyParser
from leadout.constraints.schemas import enforceable
from leadout.constraints.thinking import SENTENCE_END, ThinkingBudget, Unconstrained
from leadout.constraints.trial import require_compilable
from leadout.decoding.requests import Constraint
from leadout.errors import OptionError
from leadout.prompts import Conversation, JsonFormat, NamedTool, Tool, ToolChoice
from leadout.weights.chat_template import Json
from leadout.weights.tokenizer import Tokenizer

_NO_PARAMETERS = {"additionalProperties": False}
_GRAMMARS_KEPT = 16


@dataclass(frozen=True)
class ReplyRules:
    constraint: Constraint | None = None
    """The parser relies on the reply having followed it."""
    syntax: ReplySyntax = field(default_factory=ReplySyntax)

    def parser(self) -> ReplyParser:
        """A new one for each reply."""
        return ReplyParser(self.syntax)


class Constraints:
    """What cannot be enforced raises OptionError. Any thread may call these methods."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._template = tokenizer, tokenizer.chat_template
        # An agent sends the same tools with every turn, and a log has them in every row.
        self._grammar = lru_cache(_GRAMMARS_KEPT)(self._compile)

    @cached_property
    def reasoning_format(self) -> ReasoningFormat | None:
        return reasoning_format(self._template, self._spellings(self._tokenizer.control_tokens.ids).values())

    @cached_property
    def tool_format(self) -> ToolFormat | None:
        ends = self._spellings(self._tokenizer.end_tokens).values()
        return tool_format(self._template, self.reasoning_format, ends)

    def json_schema(self, schema: Json, *, tenant: str = "") -> Constraint:
        """The JSON starts at the first token."""
        asked = Conversation((), format=JsonFormat(schema))
        return self._constraint(asked, ReplySyntax(json_text=True), tenant, may_think=False)

    def tools(
        self,
        tools: Sequence[Json],
        choice: ToolChoice = "auto",
        parallel: bool = True,
        *,
        strict: bool = True,
        tenant: str = "",
    ) -> ReplyRules:
        """`tools` are function tools in the shape of OpenAI's chat API. A named tool is called once.

        Unless `strict`, keywords that cannot be enforced are left to the model.
        """
        offered = tuple(_read_tool(tool, strict) for tool in tools)
        asked = Conversation((), tools=offered, tool_choice=choice, parallel_tool_calls=parallel)
        return self.rules(asked, None, tenant=tenant)

    def rules(
        self, asked: Conversation, prompt: str | None, *, budget: int | None = None, tenant: str = ""
    ) -> ReplyRules:
        """For a conversation's reply. Without the `prompt` that a template wrote, it has no reasoning."""
        tools = _callable_tools(asked.tools, asked.tool_choice)
        if tools and not self.tool_format:
            raise OptionError(
                "this model cannot call tools: its chat template shows no known way to write a call"
            )
        reasoning, ending = None if prompt is None else self.reasoning_format, (prompt or "").rstrip()
        syntax = ReplySyntax(
            reasoning=reasoning,
            starts_thinking=bool(reasoning and ending.endswith(reasoning.opening)),
            calls=self.tool_format if tools else None,
            tools=tools,
            json_text=asked.format is not None,
        )
        constraint: Constraint | None = None
        if tools or asked.format:
            # In a reply of several parts, the closing is also what every prompt ends with.
            has_thought = bool(reasoning and not reasoning.framing and ending.endswith(reasoning.closing))
            constraint = self._constraint(asked, syntax, tenant, may_think=not has_thought)
        elif reasoning and (self._reasoning_markers or budget is not None):
            constraint = Unconstrained(self._reasoning_markers, self._tokenizer.vocab)
        if not constraint:
            return ReplyRules(None, syntax)
        syntax = replace(syntax, hidden=tuple(self._spellings(constraint.markers).values()))
        if reasoning and budget is not None:
            end, closing = (
                tuple(tokens_of(self._tokenizer, text)) for text in (SENTENCE_END, reasoning.closing)
            )
            constraint = ThinkingBudget(constraint, syntax, budget, end, closing, self._tokenizer.token_bytes)
        return ReplyRules(constraint, syntax)

    def _constraint(
        self, asked: Conversation, syntax: ReplySyntax, tenant: str, *, may_think: bool
    ) -> Grammar:
        grammar, answers, strictness = ReplyGrammar(syntax), [], []
        optional = not syntax.calls or asked.tool_choice == "auto"
        if syntax.calls:
            strictness.append(any(tool.strict for tool in asked.tools))
            several = asked.parallel_tool_calls and not isinstance(asked.tool_choice, NamedTool)
            after_text = optional and not asked.format
            answers += grammar.calls(
                syntax.calls, after_text=after_text, parallel=several, strict=strictness[0]
            )
        if asked.format and optional:  # A forced call leaves no text for the format to govern.
            strictness.append(asked.format.strict)
            answers.append(grammar.json(enforceable(asked.format.schema), strict=asked.format.strict))
        return self._grammar(grammar.text(answers, may_think=may_think), tenant, all(strictness))

    def _compile(self, lark: str, tenant: str, strict: bool) -> Grammar:
        """Kept by tenant, or a quick answer would tell one tenant of another's tools."""
        require_compilable(lark)
        return Grammar(lark, self._grammar_tokenizer, self._markers, strict=strict)

    @cached_property
    def _grammar_tokenizer(self) -> LLTokenizer:
        return grammar_tokenizer(self._tokenizer, self._markers)

    @cached_property
    def _reasoning_markers(self) -> frozenset[int]:
        form = self.reasoning_format
        return self._special_tokens_in([form.opening, form.closing, *form.framing] if form else [])

    @cached_property
    def _markers(self) -> frozenset[int]:
        form = self.tool_format
        return self._reasoning_markers | self._special_tokens_in(form.texts() if form else [])

    def _special_tokens_in(self, texts: Iterable[str]) -> frozenset[int]:
        text, specials = "\0".join(texts), self._tokenizer.special_tokens - self._tokenizer.end_tokens
        return frozenset(token for token, spelling in self._spellings(specials).items() if spelling in text)

    def _spellings(self, tokens: Iterable[int]) -> dict[int, str]:
        spelled = {token: self._tokenizer.token_bytes(token).decode(errors="replace") for token in tokens}
        return {token: spelling for token, spelling in spelled.items() if spelling.strip()}


def _read_tool(tool: Json, strict: bool) -> Tool:
    function = tool.get("function")
    if tool.get("type") != "function" or not isinstance(function, Mapping):
        raise OptionError("only function tools are supported")
    return Tool(function.get("name", ""), None, function.get("parameters"), strict)


def _callable_tools(tools: Sequence[Tool], choice: ToolChoice) -> dict[str, Json]:
    """The schema of the arguments, by name, of each tool that the choice leaves."""
    schemas: dict[str, Json] = {}
    for tool in tools:
        name, parameters = tool.name, tool.parameters or _NO_PARAMETERS
        if not isinstance(name, str) or not re.fullmatch(NAME_PATTERN, name):
            raise OptionError(f"a tool's name must match {NAME_PATTERN}, not {name!r:.130}")
        if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
            raise OptionError(f"the parameters of the tool {name} must be the schema of an object")
        if name in schemas:
            raise OptionError(f"two tools are named {name}")
        schemas[name] = enforceable({**parameters, "type": "object"})
    if isinstance(choice, NamedTool):
        if choice.name not in schemas:
            raise OptionError(f"the tool choice names {choice.name!r:.130}, which is not among the tools")
        return {choice.name: schemas[choice.name]}
    if choice not in ("auto", "required", "none"):
        raise OptionError(f"the tool choice must be auto, required, none or a tool, not {choice!r:.80}")
    if choice == "required" and not schemas:
        raise OptionError("a tool call is required, but there are no tools")
    return {} if choice == "none" else schemas
