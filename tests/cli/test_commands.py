import io
import os
import shlex
import shutil
import socket
import subprocess
import sys

import pytest
from chat.templates import THINKING
from pipeline.rigging import rig_race

import leadout as api
from leadout.cli import piped as piping
from leadout.pipeline.bench import MIXTURE, PLAIN

COMMANDS = ("generate", "learn", "bench", "capture")


@pytest.fixture(scope="module")
def bundle(tiny_model, prompt_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages")
    api.capture(
        api.Model(tiny_model),
        api.read_prompts(prompt_file),
        folder / "capture",
        sampling=api.Sampling(max_tokens=24),
    )
    api.assemble(folder / "capture", folder / "shards")
    api.train(folder / "shards", folder / "bundle", minutes=0.02)
    return folder / "bundle"


def test_generate_gives_the_same_lines_with_every_drafter(leadout, tiny_model, prompt_file, bundle):
    command = ["generate", tiny_model, "--prompts", prompt_file, "--limit", 4, "--max-tokens", 30, "--json"]
    command += ["--temperature", 0.8, "--seed", 1, "--logit-bias", "9=2", "--system", "Be brief."]
    runs = [
        leadout(*command, "--drafter", drafter, "--batch", batch).json()
        for drafter, batch in [("none", 1), ("history", 3), (bundle, 2)]
    ]
    assert [line["rounds"] for line in runs[0]] == [len(line["token_ids"]) - 1 for line in runs[0]]
    for line in (line for run in runs for line in run):
        del line["rounds"], line["decode_seconds"]
    assert runs[0] == runs[1] == runs[2]
    assert [(line["id"], line["origin"]) for line in runs[0]] == [
        (str(row), f"prompts.csv line {row + 2}") for row in range(4)
    ]
    assert {"text", "prompt_token_ids", "token_ids", "logprobs", "finish_reason"} < runs[0][0].keys()


def test_generate_prints_the_text(leadout, tiny_model):
    command = ["generate", tiny_model, "The rider", "--raw", "--max-tokens", 12]
    assert leadout(*command).out == leadout(*command, "--json").json()[0]["text"] + "\n"


def test_the_stages_run_one_by_one(leadout, tiny_model, prompt_file, bundle, tmp_path):
    capture, shards, warm = tmp_path / "capture", tmp_path / "shards", tmp_path / "warm"
    other_replies = "--max-tokens", 16, "--raw"  # Only new phrases that recur make a history grow.
    (captured,) = leadout(
        "capture", tiny_model, prompt_file, "--out", capture, *other_replies, "--json"
    ).json()
    (assembled,) = leadout("assemble", capture, "--out", shards, "--json").json()
    assert captured["sequences"] == assembled["train"] + assembled["dev"] + assembled["too_short"] == 30
    assert not leadout("train", shards, "--out", warm, "--from", bundle, "--minutes", 0.01).failed
    assert (warm / "dspark.json").read_text() == (bundle / "dspark.json").read_text()
    assert (warm / "history.safetensors").stat().st_size > (bundle / "history.safetensors").stat().st_size
    assert not leadout("train", shards, "--out", tmp_path / "again", "--from", warm, "--minutes", 0.01).failed
    assert (tmp_path / "again/history.safetensors").read_bytes() == (
        warm / "history.safetensors"
    ).read_bytes()


def test_bench_splits_a_bundle_and_checks_its_output(leadout, tiny_model, prompt_file, bundle):
    command = ["bench", tiny_model, prompt_file, "--drafter", bundle, "--limit", 5, "--max-tokens", 16]
    (result,) = leadout(*command, "--temperature", 0.8, "--json").json()
    rows = [(standing["name"], standing["identical"]) for standing in result["standings"]]
    assert rows == [("plain", 5), ("history", 5), ("trained", 5), ("history + trained", 5)]
    assert {result["fastest"], *result["margins"]} == dict(rows).keys()
    assert all(margin["value"] >= 1 for margin in result["margins"].values())
    assert leadout(*command, "--no-split", "--batch", 2).out.count("5/5") == 2


def test_a_drafter_serves_another_quantization_of_its_model(leadout, tiny_model, tiny_gguf, bundle):
    assert not leadout(
        "generate", tiny_gguf(tiny_model, "q8_0"), "Hello", "--drafter", bundle, "--max-tokens", 8
    ).failed


def test_bad_input_gets_one_message_and_destroys_nothing(
    leadout, tiny_model, tiny_folder, tiny_gguf, prompt_file, bundle, tmp_path
):
    truncated = tiny_gguf(tiny_model)
    truncated.write_bytes(truncated.read_bytes()[:-5000])
    taken, fresh, tampered = tmp_path / "taken", tmp_path / "fresh", tmp_path / "tampered"
    taken.mkdir()
    (taken / "mine.txt").write_text("mine")
    shutil.copytree(bundle, tampered)
    (tampered / "dspark.json").write_text("{}")
    files = {
        "empty.txt": "\n",
        "broken.jsonl": '{"prompt": "a"}\n{"prompt',
        "long.txt": "\n".join(["a", "xq " * 300, "zv " * 300, "b"]),
        "few.txt": "a\nb\na\nb",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    cases = [
        (["generate", truncated, "Hi"], "truncated"),
        (["generate", tmp_path / "absent.gguf", "Hi"], "no file or folder"),
        (["generate", tiny_folder("gemma"), "Hi", "--backend", "native"], "gemma"),
        (["generate", tiny_folder("gemma"), "Hi", "--weights", "q8_0"], "f16 or f32"),
        (["generate", tiny_gguf(tiny_model), "Hi", "--backend", "transformers"], "not a GGUF file"),
        (["generate", tiny_model, "Hi", "--backend", "llama.cpp"], "takes a GGUF file"),
        (["generate", tiny_model], "either a PROMPT or --prompts"),
        (["generate", tiny_model, "Hi", "--weights", "q3"], "weights must be"),
        (["generate", tiny_model, "Hi", "--threads", 0], "threads must be"),
        (["generate", tiny_model, "Hi", "--batch", 0], "batch must be"),
        (["generate", tiny_model, "Hi", "--logit-bias", "high"], "ID=BIAS"),
        (["generate", tiny_model, "Hi", "--drafter", tampered], "dspark.json"),
        (["generate", tiny_model, "Hi", "--limit", 1], "need --prompts"),
        (["generate", tiny_model, "Hi", "--drafter", truncated], "it is a file"),
        (["generate", tiny_model, "Hi", "--drafter", taken], "manifest"),
        (["generate", tiny_folder(num_hidden_layers=2), "Hi", "--drafter", bundle], "layers"),
        (["bench", tiny_model, prompt_file, "--llama-server", sys.executable], "GGUF file"),
        (
            ["bench", tiny_gguf(tiny_model), prompt_file, "--llama-server", tmp_path / "absent"],
            "cannot start",
        ),
        (["learn", tiny_model, tmp_path / "empty.txt", "--out", fresh], "no prompts"),
        (["learn", tiny_model, tmp_path / "broken.jsonl", "--out", fresh], "line 2"),
        (["learn", tiny_model, tmp_path / "long.txt", "--out", fresh], "line 2 has"),
        (["learn", tiny_model, tmp_path / "few.txt", "--out", fresh], "there are 2"),
        (["learn", tiny_model, prompt_file, "--out", fresh, "--minutes", 0], "minutes must be"),
        (["learn", tiny_model, prompt_file, "--out", fresh, "--max-tokens", 2], "at least 3"),
        (["train", bundle.parent / "shards", "--out", prompt_file / "new"], "Not a directory"),
        (["learn", tiny_model, prompt_file, "--out", taken], "already exists"),
        (["capture", tiny_model, prompt_file, "--out", taken], "already exists"),
        (["capture", tiny_model, prompt_file, "--out", fresh, "--tap", 4], "layers are 0 to 3"),
        (["assemble", taken, "--out", fresh], "cannot assemble"),
        (["assemble", bundle, "--out", fresh], "is not a capture"),
        (["train", taken, "--out", fresh], "cannot use the shards"),
        (["inspect", truncated], "leadout gguf inspect"),
        (["bundle", "keygen", "--out", taken / ".."], "takes a name"),
    ]
    for arguments, cause in cases:
        result = leadout(*arguments)
        assert result.failed and result.message.startswith("error: ") and "\n" not in result.message, (
            arguments
        )
        assert cause in result.message
        assert not result.out
    assert not fresh.exists()
    assert [path.read_text() for path in taken.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("drafter", "cause"),
    [
        ("histroy", "takes none, history"),
        ("run/drafter", "no such folder"),
        ("tcp://127.0.0.1", "tcp://HOST:PORT"),
        ("tcp://127.0.0.1:1?bundle=run/drafter", "no such folder"),
    ],
)
def test_a_mistyped_drafter_is_refused_before_the_model_is_opened(leadout, prompt_file, drafter, cause):
    absent = prompt_file.with_name("absent.gguf")
    for command in (
        ["generate", absent, "Hi"],
        ["bench", absent, prompt_file],
        ["serve", absent],
        ["eval", "gsm8k-fixture", "--model", absent],
    ):
        assert cause in leadout(*command, "--drafter", drafter).message


@pytest.mark.parametrize(
    ("command", "options", "cause"),
    [
        *((command, ["--chat-template", "absent"], "the chat template") for command in COMMANDS),
        *((command, ["--reasoning-effort", "some"], "reasoning effort") for command in COMMANDS),
        *((command, ["--chat-template-kwargs", "[]"], "JSON object") for command in COMMANDS),
        *((command, ["--field", "absent"], "no column") for command in COMMANDS),
        *((command, ["--minutes", 0], "minutes must") for command in ("learn", "capture")),
        *((command, ["--batch", 0], "batch must") for command in ("generate", "bench")),
        *((command, ["--max-tokens", 1], "at least") for command in ("learn", "bench")),
        *((command, ["--batch", 999], "batch must") for command in ("generate", "bench")),
        ("capture", ["--tap", -1], "--tap"),
        ("learn", ["absent.csv"], "Cannot read"),
        ("generate", ["--schema", "{"], "--schema takes"),
        ("generate", ["--schema", '{"type": "strng"}'], "cannot be enforced"),
        ("generate", ["--schema", '{"not": {"type": "null"}}'], "cannot be enforced"),
        ("generate", ["--schema", '{"type": "object"}'], "no file or folder"),
        *((command, ["--raw", "--system", "Hi"], "no --system") for command in COMMANDS),
        ("learn", ["--limit", 3], "there are 3"),
        ("bench", ["--llama-server", "absent"], "cannot start"),
        ("bench", ["--llama-server", sys.executable, "--llama-args", "-t '2"], "closing quotation"),
        ("capture", ["--replay", "--ray", "local"], "one machine"),
    ],
)
def test_options_are_checked_before_the_model_is_opened(
    leadout, prompt_file, tmp_path, command, options, cause
):
    out = ["--out", tmp_path / "out"] * (command in ("learn", "capture"))
    source = ["--prompts"] * (command == "generate") + [prompt_file]
    assert cause in leadout(command, tmp_path / "absent.gguf", *source, *options, *out).message


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("generate absent.gguf Hi --chat-template taken/chat.jinja", "not valid Jinja"),
        ("chat absent.gguf --chat-template taken/chat.jinja", "not valid Jinja"),
        ("capture absent.gguf gsm8k-fixture --out taken --resume", "taken already"),
        ("assemble taken --top20 taken --model absent.gguf --out taken", "taken already"),
        ("train taken --model absent.gguf --out new --from none", "the bundle none"),
        ("eval gsm8k-fixture --model absent.gguf --limit 0", "limit must"),
        ("eval gsm8k-fixture --model absent.gguf --batch 0", "concurrency must"),
        ("eval gsm8k-fixture --model absent.gguf --out taken", "taken already"),
        ("worker absent.gguf --drafter none", "the bundle none"),
        ("worker absent.gguf --drafter taken --slots 0", "slots must"),
        ("worker absent.gguf --drafter taken --trust none.pub", "none.pub"),
        ("worker absent.gguf --drafter taken --cert none.pem", "mutual TLS needs"),
    ],
)
def test_paths_and_limits_are_checked_before_the_model_is_opened(leadout, tmp_path, monkeypatch, line, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/chat.jinja").write_text("{% if")
    assert cause in leadout(*line.split()).message


def test_a_workers_port_is_checked_before_the_model_is_opened(leadout, bundle):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = leadout("worker", "./absent.gguf", "--drafter", bundle, "--port", taken.getsockname()[1])
    assert "cannot listen" in result.message


@pytest.mark.parametrize(
    ("arguments", "piped", "meant"),
    [
        (["-"], "Say hi\n", "Say hi"),
        ([], "Say hi\r\n", "Say hi"),
        (["Sum up"], "The race\n", "Sum up\n\nThe race"),
        (["Sum up", "-"], "The race", "Sum up\n\nThe race"),
        (["Sum up"], "", "Sum up"),
        (["Sum up"], None, "Sum up"),
    ],
)
def test_generate_reads_a_pipe_but_not_one_that_stays_empty(
    leadout, tiny_model, monkeypatch, arguments, piped, meant
):
    def prompt(*arguments):
        return leadout("generate", tiny_model, *arguments, "--max-tokens", 1, "--json").json()[0][
            "prompt_token_ids"
        ]

    expected, (reading, writing) = prompt(meant), os.pipe()
    monkeypatch.setattr(piping, "_PIPE_SECONDS", 0.01)
    with os.fdopen(reading) as stdin, os.fdopen(writing, "w", newline="") as producer:
        if piped is not None:
            producer.write(piped)
            producer.close()
        monkeypatch.setattr(sys, "stdin", stdin)
        assert prompt(*arguments) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_generate_waits_for_a_slow_command_but_not_for_ever_in_a_script(leadout, tiny_model, monkeypatch):
    command = "generate", tiny_model, "--max-tokens", 1, "--json"
    [expected] = leadout(*command, "Sum up\n\nThe race").json()
    monkeypatch.setattr(piping, "_PIPE_SECONDS", 0.01)
    monkeypatch.setattr(piping, "_SHARED_PIPE_SECONDS", 0.01)
    slow = ["sh", "-c", "sleep 0.5; echo The race"]
    with subprocess.Popen(slow, stdout=subprocess.PIPE, text=True) as producer:
        monkeypatch.setattr(sys, "stdin", producer.stdout)
        assert leadout(*command, "Sum up").json()[0]["prompt_token_ids"] == expected["prompt_token_ids"]
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as idle,
        subprocess.Popen(["cat"], stdin=idle.stdout) as script,
    ):
        monkeypatch.setattr(sys, "stdin", idle.stdout)
        monkeypatch.setattr(os, "getppid", lambda: script.pid)
        try:
            assert "</dev/null" in leadout(*command, "Sum up").message
        finally:
            idle.stdin.close()


def test_generate_shows_reasoning_apart_and_then_follows_the_schema(leadout, tiny_model, tmp_path):
    (tmp_path / "thinks.jinja").write_text(THINKING)
    (tmp_path / "schema.json").write_text('{"enum": ["yes"]}')
    command = ["generate", tiny_model, "Hi", "--chat-template", tmp_path / "thinks.jinja"]
    command += ["--thinking-budget", 6, "--schema", tmp_path / "schema.json"]
    shown, [row] = leadout(*command), leadout(*command, "--json").json()
    assert shown.out == row["text"] + "\n" and row["text"].strip() == '"yes"'
    assert row["reasoning"] and "[reasoning]" in shown.message
    assert not leadout(*command, "--reasoning-effort", "none", "--json").json()[0]["reasoning"]


def test_generate_names_what_it_skips_in_several_files(leadout, tiny_model, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 1, "text": "a"}\n{"id": 2, "te\n{"id": 3, "text": "b"}')
    (tmp_path / "b.csv").write_text("id,text\n4," + "xq " * 300 + "\n5,c")
    files = ["--prompts", tmp_path / "a.jsonl", "--prompts", tmp_path / "b.csv"]
    result = leadout("generate", tiny_model, *files, "--max-tokens", 1, "--json")
    assert [row["id"] for row in result.json()] == [1, 3, "5"]
    assert "warning: skipped 1 of 3 rows read from a.jsonl:\n  a.jsonl line 2" in result.message
    assert "warning: skipped 1 of 4 prompts:\n  b.csv line 2 has" in result.message


def test_generate_warns_of_a_file_given_as_the_prompt(leadout, tiny_model, prompt_file):
    assert "use --prompts" in leadout("generate", tiny_model, prompt_file, "--max-tokens", 1).message


def test_help_loads_no_numerics_and_decoding_no_torch(tiny_model, bundle):
    script = f"""
import sys, leadout.cli
assert not {{"numpy", "pydantic"}} & set(sys.modules)
list(leadout.generate(leadout.Model({str(tiny_model)!r}), ["Hi"], drafter={str(bundle)!r}))
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_reply_that_the_locale_cannot_spell_is_escaped(leadout, tiny_model, monkeypatch):
    written = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written, encoding="ascii"))
    assert not leadout("generate", tiny_model, "Hi", "--temperature", 5, "--seed", 0).failed
    assert rb"\ufffd" in written.getvalue()


def test_learn_stops_when_asked_and_resumes_in_the_working_directory(
    leadout, tiny_model, prompt_file, tmp_path, monkeypatch
):
    command = ["learn", tiny_model, prompt_file, "--out", ".", "--minutes", 0.02, "--max-tokens", 16]
    command += ["--weights", "f32", "--reasoning-effort", "low", "--show-reply"]
    with subprocess.Popen(
        [sys.executable, "-m", "leadout", *map(str, command)], cwd=tmp_path, stderr=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stderr if line.startswith("capture"))
        process.terminate()
        assert process.stderr.read().endswith("The same command resumes from here.\n")
    assert process.returncode == 130
    monkeypatch.chdir(tmp_path)
    rig_race(monkeypatch, MIXTURE)
    summary, _, usage = leadout(*command).out.partition("Use it: leadout")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["drafter", "drafter.gguf", "report.html"]
    assert "\nPlain [" in summary and "\nDrafted [" in summary
    verb, model, *options = shlex.split(usage)
    assert (verb, options[:2]) == ("serve", ["--drafter", str(tmp_path / "drafter")])
    assert options[2:] == ["--weights", "f32", "--reasoning-effort", "low"]
    assert not leadout("generate", model, "Hi", *options, "--max-tokens", 4).failed
    assert "did you mean drafter?" in leadout("generate", tiny_model, "Hi", "--drafter", ".").message


def test_learn_recommends_plain_decoding_when_that_was_fastest(
    leadout, tiny_model, prompt_file, tmp_path, monkeypatch
):
    rig_race(monkeypatch, PLAIN)
    options = "--minutes", 0.005, "--max-tokens", 8, "--limit", 8
    out = leadout("learn", tiny_model, prompt_file, "--out", tmp_path, *options).out
    assert "Use it" not in out and "drafter.gguf" not in out and "Who leads" not in out
    assert shlex.split(out.partition("Decode plainly: ")[2])[-2:] == ["--drafter", "none"]


def test_train_does_not_resume_over_other_weights(leadout, tiny_model, tiny_folder, bundle, tmp_path):
    def interrupt(progress):
        if progress.stage == "train":
            raise KeyboardInterrupt

    shards, out = bundle.parent / "shards", tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        api.train(shards, out, minutes=1, threads=1, on_progress=interrupt)
    command = ["train", shards, "--out", out, "--minutes", 0.001, "--threads", 1]
    assert "a run with model weights" in leadout(*command, "--model", tiny_folder(seed=1)).message
    assert "a run with seed 0, not 1" in leadout(*command, "--seed", 1).message
    resumed = leadout(*command, "--model", shutil.copytree(tiny_model, tmp_path / "moved"))
    assert not resumed.failed and "resume" in resumed.message
