import pytest

from leadout.errors import PromptError
from leadout.prompts import Prompt
from leadout.prompts.messages import MAX_PROMPT_CHARACTERS


def test_origin_does_not_tell_prompts_apart():
    assert len({Prompt.of("a", "line 1"), Prompt.of("a", "line 2"), Prompt.of("b", "line 1")}) == 2


def test_the_first_system_message_stays():
    prompt = Prompt.of("Hello", "line 3").with_system("Be brief.").with_system("Be long.")
    assert prompt.origin == "line 3"
    assert prompt.as_dicts() == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hello"},
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [(" \n", "is empty"), ("caf\udce9", "surrogate U.DCE9"), ("a" * (MAX_PROMPT_CHARACTERS + 1), "longer")],
    ids=["blank", "surrogate", "long"],
)
def test_unusable_text_is_refused(text, cause):
    with pytest.raises(PromptError, match=f"the prompt .*{cause}"):
        Prompt.of(text)
