"""Prompts that hold nothing of the user's, so that a drafter may learn all of their replies.

Of real traffic it may learn only what recurs. Where little does, it would know no more than history.
"""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from leadout.captures.listing import served_texts
from leadout.decoding.requests import Sampling
from leadout.drafters.recurrence import recurring_share
from leadout.errors import PromptError
from leadout.model import Model
from leadout.pipeline.requests import PromptRequest, as_request
from leadout.prompts import Prompt, Thinking
from leadout.prompts.messages import THINKING_SWITCHES

MAX_TOKENS = 256
PROMPT_TOKENS = 128
"""With its template, for estimates."""
_TEMPERATURE = 0.6
"""A small model that is greedy soon repeats itself, which teaches nothing."""
JUDGED_TOKENS = 20_000
_VARIED_BELOW = 0.15
"""The share of so many tokens that recur: with SmolLM2-360M, 0.09 on Spec-Bench and 0.2 on GSM8K."""
_FEWEST_WORDS, _MOST_WORDS = 200, 4000

_TASKS = (
    "What is the link between {0} and {1}?",
    "Explain {0} to a beginner, with an example.",
    "Compare {0} with {1}. Which matters more, and why?",
    "Give me five tips on {0}.",
    "How do I choose the right {0} for my {1}?",
    "What are the arguments for and against {0}?",
    "Describe step by step how to deal with a {0}.",
    "Why does a {0} affect a {1}?",
    "I am worried about my {0}. What should I do?",
    "Write a short story about {name}, a {0} and a {1}.",
    "Write an email to {name} about the {0}.",
    "Write a blog post about {name} and its {0}.",
    "Write a news report on a {0} in {name}.",
    "Pretend that you are {name}, and tell me about your {0}.",
    "Write an encyclopedia entry on {name}.",
    "Who or what is {name}?",
    "When did {name} first become known, and for what?",
    "Where does the {0} come from?",
    "Sum up the history of {name} in one paragraph.",
    "Write a review of a film about {0} and {1}.",
    "Write a Python function that finds the {0} of each {1}, and explain it.",
    "Write a program that keeps a list of {0}s in a database.",
    "{name} has {small} {0}s and buys {large} more at ${small} each. How much is that, and how many in all?",
    "A {0} grows by {small}% a year from {large}. What is it after three years? Show your working.",
)


def is_varied(capture: Path) -> bool:
    """Whether so little of the captured traffic recurs that more of it would teach a network little."""
    by_prompt, tokens = {}, 0
    for text, reply_start in served_texts(capture):
        if tokens >= JUDGED_TOKENS:
            break
        if (prompt := text[:reply_start].tobytes()) not in by_prompt:
            by_prompt[prompt], tokens = (text, reply_start), tokens + len(text) - reply_start
    return recurring_share(by_prompt.values()) < _VARIED_BELOW


def synthetic_requests(model: Model, count: int, traffic: Thinking) -> Iterator[PromptRequest]:
    """They think as the `traffic` does. None if the vocabulary has too few English words."""
    if model.chat.adds_own_text:
        return
    # Other variables of a template may be private.
    switches = {
        name: on for name in THINKING_SWITCHES if isinstance(on := traffic.template_kwargs.get(name), bool)
    }
    thinking = replace(traffic, template_kwargs=switches)
    tokenizer, dice = model.checkpoint.tokenizer, random.Random(0)
    nouns, names = _topics([tokenizer.token_bytes(token) for token in range(model.target.vocab)])
    for number in range(count if min(len(nouns), len(names)) >= _FEWEST_WORDS else 0):
        numbers = {"small": dice.randint(2, 20), "large": dice.randint(21, 500)}
        text = _TASKS[number % len(_TASKS)].format(*dice.sample(nouns, 2), name=dice.choice(names), **numbers)
        sampling = Sampling(max_tokens=MAX_TOKENS, temperature=_TEMPERATURE, seed=number)
        prompt = replace(Prompt.of(text, f"synthetic prompt {number + 1}"), thinking=thinking)
        try:
            yield as_request(model, prompt, sampling)
        except PromptError:  # Such as from a template that only raw prompts get round.
            return


def _topics(vocabulary: Sequence[bytes]) -> tuple[list[str], list[str]]:
    """Nouns, known by their plurals, and names, known by their capitals. Low ids are the common ones."""
    words = [token[1:].decode() for token in vocabulary if re.fullmatch(rb" [A-Za-z][a-z]{3,}", token)]
    known, stems = set(words), {word[:end] for word in words for end in range(4, len(word))}
    nouns = [word for word in words if word.islower() and f"{word}s" in known]
    names = [word for word in words if word.lower() not in known and word not in stems and len(word) > 5]
    return nouns[:_MOST_WORDS], names[:_MOST_WORDS]
