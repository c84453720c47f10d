"""A model that is named from Ollama's store answers as its Modelfile says."""

import io
import json
import sys

import pytest
from chat.templates import THINKING
from server.processes import serving
from weights.ollama_store import LIBRARY, Store

import leadout as api
from leadout.decoding.engine import Engine
from leadout.prompts import Conversation, Message, SamplingOptions

PARAMETERS = {"temperature": 0.3, "num_predict": 5, "stop": ["END"], "num_ctx": 4096, "mirostat": 0}
EXAMPLES = [{"role": "user", "content": "Ahoy"}, {"role": "assistant", "content": "Arr"}]


@pytest.fixture
def create(tmp_path, monkeypatch, tiny_model, tiny_gguf):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    store = Store(tmp_path / "store")

    def create(metadata=None, config=None, **layers):
        texts = {kind: one if isinstance(one, str) else json.dumps(one) for kind, one in layers.items()}
        weights = tiny_gguf(tiny_model, metadata=metadata or {}).read_bytes()
        manifest = store.manifest(model=weights, **{kind: text.encode() for kind, text in texts.items()})
        settings = {"config": store.blob(json.dumps(config or {}).encode())}
        store.write(f"{LIBRARY}/mine/latest", json.dumps(json.loads(manifest) | settings))
        return "mine"

    return create


class Submitted(BaseException):
    pass


@pytest.mark.parametrize("command", ["chat", "generate", "bench", "capture", "learn"])
def test_every_command_takes_the_same_defaults(leadout, create, prompt_file, tmp_path, monkeypatch, command):
    name = create(system="Be a pirate.", messages=EXAMPLES, params=PARAMETERS)
    tokenizer = api.Model(name, threads=1).checkpoint.tokenizer

    def submit(engine, request, *_, **__):
        text = b"".join(map(tokenizer.token_bytes, request.prompt_token_ids)).decode(errors="replace")
        if "Who leads" in text:
            raise Submitted(text, request.sampling)
        return warm_up(engine, request, *_, **__)

    def first_request(folder, *options):
        source = {"chat": [], "generate": ["--prompts", prompt_file]}.get(command, [prompt_file])
        out = ["--out", tmp_path / folder] * (command in ("capture", "learn"))
        monkeypatch.setattr(sys, "stdin", io.StringIO("Who leads?\n"))
        with pytest.raises(Submitted) as caught:
            leadout(command, name, *source, *out, "--threads", 1, *options)
        return caught.value.args

    warm_up = Engine.submit
    monkeypatch.setattr(Engine, "submit", submit)
    text, sampling = first_request("plain")
    assert text.index("Be a pirate.") < text.index("Ahoy") < text.index("Arr") < text.index("Who leads")
    assert (sampling.temperature, sampling.top_k, sampling.max_tokens) == (0.3, 40, 5)
    assert sampling.stop == ("END",)
    text, sampling = first_request("told", "--system", "Be brief.", "--temperature", 0, "--top-k", 0)
    assert "pirate" not in text and text.index("Be brief.") < text.index("Ahoy")
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0, 0, 0.9)


def test_the_server_takes_them_and_answers_to_ollamas_name(create):
    name = create(system="Be a pirate.", params={"temperature": 0, "num_predict": 5})
    ask, pirate = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Be a pirate."}
    with serving(name, "--name", "") as server:
        client = server.ollama_client()
        assert [model.model for model in client.list().models] == ["mine:latest"]
        silent, told = client.chat(name, [ask]), client.chat(name, [pirate, ask])
    assert silent.message == told.message and silent.prompt_eval_count == told.prompt_eval_count
    assert silent.eval_count == 5


def test_raw_text_gets_no_system_prompt_and_no_stop_cuts_off_reasoning(create):
    chat = api.Model(create(system="Be a pirate.", params={"stop": ["<think>", "</call>", "\n"]})).chat
    assert chat.encode(Conversation((Message("user", "Hi"),), raw=True)) == chat.tokenizer.encode("Hi")
    assert "<think>" in chat.default_sampling(SamplingOptions()).stop
    chat.install_template(THINKING)
    assert chat.default_sampling(SamplingOptions()).stop == ("\n",)


@pytest.mark.parametrize(
    ("parts", "refused"),
    [
        ({"template": "[INST] {{ .Prompt }} [/INST]"}, True),
        ({"template": "{{ .Prompt }}", "config": {"renderer": "tiny"}}, True),
        ({"template": "{{ .Prompt }}"}, False),
    ],
)
def test_a_chat_model_with_only_a_go_template_is_not_run_as_a_base_model(
    leadout, create, tmp_path, parts, refused
):
    command = "generate", create({"tokenizer.chat_template": None}, **parts), "Hi", "--max-tokens", 1
    result = leadout(*command)
    assert result.failed == ("--chat-template" in result.message) == refused
    (template := tmp_path / "chat.jinja").write_text(THINKING)
    assert not leadout(*command, "--raw").failed and not leadout(*command, "--chat-template", template).failed


@pytest.mark.parametrize(("params", "cause"), [("{", "params: Invalid JSON"), ({"top_p": 7}, "top_p")])
def test_bad_parameters_are_named(leadout, create, params, cause):
    result = leadout("generate", create(params=params), "Hi")
    assert result.failed and cause in result.message
