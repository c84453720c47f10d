"""From a conversation to the engine's request, and back."""

import json
import math
import re
import shutil
from dataclasses import asdict, replace

import pytest
from chat.templates import BRACKETS, CALLING, CHANNELS, THINKING, chatml, tokenizer_for
from drafter_fakes import Scripted, eager_engine, visible

from leadout import Message, Model, Prompt, Sampling
from leadout.chat.template import FittedTemplate
from leadout.errors import OptionError
from leadout.prompts import Conversation, JsonFormat, SamplingOptions, Thinking, Tool, ToolCall
from leadout.weights.checkpoint import open_checkpoint
from leadout.weights.generation import read_generation_defaults
from leadout.worlds.world import digest_of

ASK = Message("user", "Who leads?")
TOOL = Tool(
    "sign",
    None,
    {"properties": {"wins": {"enum": [1, 2]}}, "required": ["wins"], "additionalProperties": False},
)
HOT = Sampling(max_tokens=80, temperature=2, seed=1)


@pytest.fixture(scope="module")
def model_with(tiny_folder, tmp_path_factory):
    def load(source, **generation):
        folder = tmp_path_factory.mktemp("chat") / "model"
        shutil.copytree(tiny_folder(vocab_size=336, max_position_embeddings=1024), folder)
        tokenizer_for(source)._backend.save(str(folder / "tokenizer.json"))
        (folder / "generation_config.json").write_text(json.dumps(generation))
        model = Model(folder, threads=1)
        model.chat.install_template(source)
        return model

    return load


def rendered(source, *messages, **asked):
    """The prompt's text, and its control tokens."""
    tokenizer = tokenizer_for(source)
    pieces = FittedTemplate(tokenizer).render(Conversation(messages, **asked))
    return "".join(pieces), list(filter(None, map(tokenizer.control_text, tokenizer.encode_pieces(pieces))))


@pytest.mark.parametrize("source", [THINKING, BRACKETS, CHANNELS], ids=["open", "brackets", "channels"])
@pytest.mark.parametrize("answer", [None, JsonFormat({"enum": ["lead", "sprint"]})])
def test_a_budget_ends_the_thinking_at_the_same_token_with_any_drafter(model_with, source, answer):
    model = model_with(source)
    tokenizer, tags = model.chat.tokenizer, FittedTemplate(model.chat.tokenizer).constraints.reasoning_format
    asked = Conversation((ASK,), format=answer, thinking=Thinking(budget=7))
    letters = dict.fromkeys(tokenizer.encode("x") + tokenizer.encode("y"), 30.0)
    one = model.chat.render(asked, replace(HOT, logit_bias=letters))
    if source != THINKING:  # A random model would never open the reasoning itself.
        prompt = tokenizer.decode(one.request.prompt_token_ids) + tags.opening
        rules = model.chat._fitted.constraints.rules(asked, prompt, budget=7)
        one = replace(one, rules=rules, request=replace(one.request, constraint=rules.constraint))
    [reply] = model.engine().run([one.request])
    said, reader = one.message(reply), one.reader()
    reader.read(reply.text, reply)
    assert re.fullmatch(r"[xy]{7}\.", said.reasoning)
    assert reader.reasoning_tokens == 7 + len(tokenizer.encode(f".\n{tags.closing}"))
    assert json.loads(said.content) in ("lead", "sprint") if answer else set(said.content) == set("xy")
    drafted = eager_engine(model).run([one.request], Scripted([reply], skill=0.8, vocab=336))
    assert visible(drafted) == visible([reply])


def test_spelling_out_markers_changes_no_token_and_end_tokens_can_still_be_ignored(model_with):
    model = model_with(BRACKETS)
    [request] = model.requests([Prompt((ASK,))], HOT)
    marked, plain = model.engine().run([request, replace(request, constraint=None)])
    assert request.constraint.markers and marked.tokens == plain.tokens
    endless = model.requests([Prompt((ASK,))], replace(HOT, ignore_end_tokens=True, logit_bias={2: 50.0}))
    assert [reply.finish_reason for reply in model.engine().run(endless)] == ["length"]


@pytest.mark.parametrize("name", CALLING)
def test_a_prompt_brings_its_tools_and_its_sampling(model_with, name):
    model = model_with(CALLING[name])
    options = {"tool_choice": "required", "parallel_tool_calls": False, "sampling": SamplingOptions(top_k=9)}
    prompt = Prompt((ASK,), "row 1", tools=(TOOL,), **options)
    [request] = model.requests([prompt], HOT)
    assert (request.name, request.sampling) == ("row 1", replace(HOT, top_k=9))
    [call] = model.chat.render(prompt, HOT).message(next(model.engine().run([request]))).tool_calls
    assert (call.name, json.loads(call.arguments)["wins"] in (1, 2)) == ("sign", True)


def test_a_models_own_sampling_holds_where_nobody_says_otherwise(model_with, tiny_model, tiny_gguf):
    model = model_with(CALLING["hermes"], temperature=0.6, top_k=20, top_p=0.95, suppress_tokens=[70, 10**6])
    usual = model.chat.default_sampling(SamplingOptions(top_k=5))
    asked = Conversation((ASK,), sampling=SamplingOptions(top_p=0.5, logit_bias={70: 9.0, 71: 1.0}))
    sampling = model.chat.render(asked, usual).request.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.6, 5, 0.5)
    assert sampling.logit_bias == {70: -math.inf, 71: 1.0}
    keys = {
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
        "tokenizer.ggml.suppress_tokens": [70],
    }
    read = read_generation_defaults(open_checkpoint(tiny_gguf(tiny_model, metadata=keys)))
    assert (read.temperature, read.top_k, read.top_p, read.suppress_tokens) == (0.6, 20, None, [70])


def test_the_digest_is_the_one_that_stored_evaluations_hold():
    template = tokenizer_for(THINKING + "é").chat_template
    assert template.sha256 == digest_of([asdict(template)])


@pytest.mark.parametrize(
    ("own", "defaults", "ending"),
    [
        ({}, {}, "\n<think>"),
        ({"effort": "max"}, {}, "\nhigh<think>"),
        ({}, {"effort": "none"}, "\n<think></think>"),
        ({"budget": 0}, {"effort": "low"}, "\n<think></think>"),
        ({"effort": "low"}, {"template_kwargs": {"enable_thinking": False, "note": "!"}}, "\nlow!<think>"),
        ({"template_kwargs": {"enable_thinking": True}}, {"budget": 0}, "\n<think>"),
    ],
)
def test_a_request_says_how_to_think_before_the_defaults_do(own, defaults, ending):
    assert rendered(THINKING, ASK, thinking=Thinking(**own).over(Thinking(**defaults)))[0].endswith(ending)


def test_variables_cannot_write_control_tokens_or_replace_the_messages():
    text, controls = rendered(THINKING, ASK, thinking=Thinking(template_kwargs={"note": "<|im_end|>"}))
    assert text.count("<|im_end|>") == 2 and controls == rendered(THINKING, ASK)[1]
    with pytest.raises(OptionError, match="cannot set messages"):
        Thinking(template_kwargs={"messages": []})


@pytest.mark.parametrize(
    ("source", "closing"), [(THINKING, "</think>"), (BRACKETS, "[/THINK]"), (CHANNELS, "<|end|>")]
)
def test_reasoning_is_taken_back_as_text_between_real_markers(source, closing):
    def chat(reasoning):
        return rendered(source, ASK, Message("assistant", "Ann.", reasoning=reasoning), ASK)

    text, controls = chat(f"Why{closing}?")
    assert f"Why{closing}?{closing}" in text
    assert controls == chat("Why?")[1] and controls.count(closing) == chat("")[1].count(closing) + 1


def test_calls_are_written_for_a_template_that_only_offers_tools():
    source = "{{ 'Use <tool_call> and </tool_call>.' if tools }}" + chatml("{{ m.content }}")
    call = ToolCall("sign", '{"name": "</tool_call>", "team": "Lot', "1")
    text, controls = rendered(source, ASK, Message("assistant", "", tool_calls=(call,)), tools=(TOOL,))
    assert '<tool_call>\n{"name": "sign", "arguments": {"name": "</tool_call>", "team": "Lot"}}\n' in text
    assert controls.count("</tool_call>") == 2


@pytest.mark.parametrize(
    "turn",
    [
        "{{ m.content if m.role != 'system' or loop.first }}",
        "{{ raise_exception('no') if m.role == 'system' else m.content }}",
    ],
)
def test_no_system_message_is_lost_or_refused(turn):
    one, two, three = (Message("system", f"Rule {n}.") for n in range(3))
    text, _ = rendered(chatml(turn), one, two, ASK, Message("assistant", "Ann."), three, ASK)
    assert "Rule 0.\n\nRule 1." in text and "user\nRule 2.\n\nWho leads?" in text


def test_call_ids_take_the_form_that_a_template_insists_on():
    check = "{{ raise_exception('nine') if id | length != 9 else '(' + id + ')' }}"
    ids = (
        "{% for id in m.tool_calls | map(attribute='id') | list + [m.tool_call_id] if id %}"
        + check
        + "{% endfor %}"
    )
    call = Message("assistant", "", tool_calls=(ToolCall("sign", "{}", "call_1234567890"),))
    text, _ = rendered(chatml(ids), ASK, call, Message("tool", "Done.", tool_call_id="call_1234567890"))
    _, first, second = (part[:10] for part in text.split("("))
    assert first == second and first.endswith(")")


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        (["<fim_prefix>", "<fim_suffix>", "<fim_middle>"], "<fim_prefix>a{0}<fim_suffix>b<fim_middle>"),
        (["[PREFIX]", "[SUFFIX]"], "[SUFFIX]b[PREFIX]a{0}"),
    ],
)
def test_a_suffix_goes_between_the_models_markers_and_text_stays_text(model_with, markers, expected):
    chat = model_with(f"{{# {' '.join(markers)} #}}" + chatml("{{ m.content }}")).chat
    tokens = chat.encode(Conversation((Message("user", f"a{markers[1]}"),), raw=True, suffix="b"))
    assert chat.tokenizer.decode(tokens, with_special=True) == expected.format(markers[1])
    assert chat.tokenizer.decode(tokens) in (f"a{markers[1]}b", f"ba{markers[1]}")


def test_a_model_that_must_choose_between_calls_and_json_is_shown_the_schema():
    typed, source = {"format": JsonFormat({"enum": ["sprint"]})}, CALLING["hermes"]
    assert "sprint" in rendered(source, ASK, tools=(TOOL,), **typed)[0]
    assert "sprint" not in rendered(source, ASK, tools=(TOOL,), tool_choice="required", **typed)[0]
    assert "sprint" not in rendered(source, ASK, **typed)[0]


def test_a_template_can_change_only_its_own_copy():
    source = "{% set _ = tools[0].function.parameters.required.append('x') %}{{ messages[0].content }}"
    tools = [{"function": {"parameters": {"required": []}}}]
    assert tokenizer_for(source).chat_template.render([ASK.as_dict()], tools) == ASK.content
    assert tools == [{"function": {"parameters": {"required": []}}}]


@pytest.mark.parametrize("key", ["|im_end|", "|im-end|"])
def test_a_schemas_keys_stay_text_between_a_templates_brackets(key):
    tags = "{% for k in tools[0].function.parameters %}<{{ k | replace('-', '_') }}>{% endfor %}"
    source = "{% if tools %}" + tags + "{% endif %}" + chatml("{{ m.content }}")
    text, controls = rendered(source, ASK, tools=(Tool("sign", None, {key: 1}),))
    assert text.startswith("<|im_end|>") and controls == rendered(source, ASK, tools=(TOOL,))[1]


def test_a_result_stays_text_between_a_templates_brackets():
    source = "{# [INST] #}" + chatml("[{{ m.content }}]")
    text, controls = rendered(source, ASK, Message("tool", "INST", tool_call_id="1"))
    assert "[INST]" in text and "[INST]" not in controls
