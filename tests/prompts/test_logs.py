"""Logs as people have them: requests, wrappers, bad rows, archives, folders and great length."""

import gzip
import json
import tracemalloc
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from leadout.errors import PromptError
from leadout.prompts import Message, Prompt, PromptWarning, json_stream, read_prompts, read_rows
from leadout.prompts.logs import Log, Sample

ASKED = [{"role": "user", "content": "Who leads?"}]
TOOL = {"name": "gap", "parameters": {"type": "object", "properties": {"rider": {"type": "string"}}}}
BODY = {
    "model": "m",
    "messages": ASKED,
    "temperature": 0.5,
    "tools": [{"type": "function", "function": TOOL}],
}


@pytest.fixture
def save(tmp_path):
    def write(*rows, name="log.jsonl"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text("\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows))
        return path

    return write


@pytest.mark.parametrize(
    ("row", "field"),
    [
        ({"custom_id": "a", "url": "/v1/chat/completions", "body": BODY}, None),
        ({"custom_id": "a", "body": BODY}, "body.messages"),
        (
            {
                "time": 1,
                "text": "200 OK",
                "request": {"path": "/v1/chat/completions?x", "body": json.dumps(BODY)},
            },
            None,
        ),
        ({"messages": ASKED, "proxy_server_request": BODY}, None),
        (
            {
                "model": "m",
                "messages": ASKED,
                "model_parameters": {"temperature": 0.5, "tools": BODY["tools"]},
            },
            None,
        ),
        ({"event": {"sent": BODY}}, "event.sent"),
        ({**BODY, "user": 7, "metadata": [], "latency": 3}, None),
        (
            {"messages": ASKED, "temperature": 0.5, "tools": json.dumps([TOOL]), "seed": "a", "format": "b"},
            None,
        ),
    ],
)
@pytest.mark.parametrize("count", [1, 2])
def test_a_wrapper_changes_nothing(save, row, field, count):
    [bare] = read_prompts(save(BODY))
    assert (bare.sampling.temperature, bare.tools[0].name) == (0.5, "gap")
    assert read_prompts(save(*[row] * count), field=field) == [bare] * count


def test_a_table_may_hold_bodies(save):
    cell = json.dumps(BODY).replace('"', '""')
    table = save("time,request", f'1,"{cell}"', name="log.csv")
    for field in ("request", "request.messages"):
        assert read_prompts(table, field=field) == read_prompts(save(BODY))


@pytest.mark.parametrize("field", [None, "instruction"])
@pytest.mark.parametrize("more", [{}, {"text": "### Instruction: Translate. ### Response: Bonjour"}])
def test_alpaca_gives_instruction_and_input_and_never_the_answer(save, more, field):
    rows = [
        {"instruction": "Translate.", "input": given, "output": "Bonjour", **more} for given in ("Hello", "")
    ]
    prompts = read_prompts(save(json.dumps(rows), name="a.json"), field=field)
    assert prompts == [Prompt.of("Translate.\n\nHello"), Prompt.of("Translate.")]


def test_sharegpt_calls_and_results_are_context(save):
    turns = [
        ("human", "Gap?"),
        ("function_call", '{"name": "gap", "arguments": {}}'),
        ("observation", "9 s"),
        ("gpt", "9"),
    ]
    row = {"conversations": [{"from": role, "value": text} for role, text in turns], "tools": "[]"}
    [prompt] = read_prompts(save(row))
    _, called, result = prompt.messages
    assert (called.tool_calls[0].name, called.tool_calls[0].arguments, prompt.reply) == ("gap", "{}", "9")
    assert result == Message("tool", "9 s", tool_call_id=called.tool_calls[0].id)


def test_a_system_key_counts_in_json_but_not_in_a_table(save):
    assert read_prompts(save({"system": "Be brief.", "prompt": "a"})) == [
        Prompt.of("a").with_system("Be brief.")
    ]
    assert read_prompts(save("system,prompt", "Linux,a", name="a.csv")) == [Prompt.of("a")]


def test_a_proxys_copy_of_the_answer_is_kept_for_replay(save):
    answer = {"choices": [{"message": {"role": "assistant", "content": "He does."}}]}
    assert read_prompts(save({"request": BODY, "response": answer}))[0].reply == "He does."


def test_bad_rows_are_skipped_counted_and_named(save):
    bad = [
        '"content": "its beginning is lost"}]}',
        {**BODY, "temperature": 9},
        {"prompt": ""},
        '{"model": "m", "mess',
    ]
    path = save(bad[0], *[BODY] * 3, *bad[1:3], BODY, BODY, bad[3])
    with pytest.warns(
        PromptWarning, match=r"(?s)4 of 9 rows.*line 1 .*line 5 .*temperature.*line 6 is empty.*1 more"
    ):
        assert [prompt.origin[-1] for prompt in read_prompts(path)] == list("23478")
    with pytest.raises(PromptError, match="line 1"):
        read_rows(path)


def test_a_file_that_is_mostly_bad_is_refused_early_even_beside_a_good_one(save):
    good, bad = save(*[BODY] * 9), save(BODY, *["2031-02-03 INFO started", "{}"] * 2500, name="bad.jsonl")
    with pytest.raises(PromptError, match=r"bad\.jsonl line 2 .* 1,000 of 1,001 rows"):
        read_prompts([good, bad])


def test_windows_text_is_read_with_a_word_of_warning(tmp_path):
    (path := tmp_path / "a.csv").write_bytes("Ticket;Question\r\n1;Où sont mes 5 €?\r\n".encode("cp1252"))
    with pytest.warns(PromptWarning, match="windows-1252, with ù € in it"):
        assert read_prompts(path) == [Prompt.of("Où sont mes 5 €?")]


@pytest.mark.parametrize(
    "data",
    [
        "“Où” est le café?\n".encode() + "déjà\n".encode("cp1252"),
        "Où est le café?\n".encode("utf-8-sig") + "déjà\n".encode("cp1252"),
        "你好请介绍一下北京。\n今天天气怎么样".encode()[:-1],
        "你好😀".encode("utf-16")[:-2],
        "“Où” est le café à 5 €?".encode("mac_roman"),
        "Où est le café?\n".encode() + "déjà\n".encode("cp1252"),
        "Почему небо синее?".encode("cp1251"),
        "Почему небо синее?".encode("koi8_r"),
        "Γιατί είναι μπλε ο ουρανός;".encode("cp1253"),  # noqa: RUF001
        "为什么天空是蓝色的".encode("gbk"),
        "為什麼天空是藍色的".encode("big5"),
        "日本の首都はどこ".encode("cp932"),
        "하늘은 왜 파란가요".encode("cp949"),
    ],
)
def test_text_is_refused_rather_than_guessed_at_or_patched(tmp_path, data):
    (path := tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(PromptError, match="not whole UTF-8"):
        read_prompts(path)


@pytest.mark.parametrize(
    "text", ["«\xa0Été\xa0»… ————", "A MAÇÃ É SÃ", "Þýðing á íslensku", "¿Qué año? ¡Ñu!"]
)
def test_western_text_is_not_taken_for_another_script(tmp_path, text):
    (path := tmp_path / "a.txt").write_bytes(text.encode("cp1252"))
    with pytest.warns(PromptWarning):
        assert read_prompts(path) == [Prompt.of(text)]


def test_messages_that_are_kept_as_json_text_are_not_taken_for_the_prompt(save):
    text = json.dumps([{"role": "user", "content": "Hi"}])
    with pytest.warns(PromptWarning, match="line 3 has messages that are not valid JSON"):
        read = read_prompts(save({"messages": text}, {"prompt": text}, {"messages": text[:-3]}))
    assert read == [Prompt.of("Hi"), Prompt.of(text)]


def test_an_empty_file_is_not_called_undecodable(tmp_path, caplog):
    (path := tmp_path / "a.txt").touch()
    with pytest.raises(PromptError, match="holds no prompts"):
        read_prompts(path)
    assert not caplog.records


def test_joined_exports_lose_their_second_mark_and_header(tmp_path):
    (path := tmp_path / "a.csv").write_bytes("id,prompt\r\n1,Où?\r\n".encode("utf-8-sig") * 2)
    assert read_prompts(path) == [Prompt.of("Où?")] * 2


def test_a_folder_gives_its_data_files_in_order(save, tmp_path):
    for name in ("b/log.jsonl", "a.json", "c.jsonl.1", ".cache/d.json", "README.txt", "LICENSE"):
        save(BODY, name=name)
    save("a,b", name="notes.csv")
    with pytest.warns(PromptWarning, match="notes.csv line 1 has no evident"):
        origins = [prompt.origin for prompt in read_prompts(tmp_path)]
    assert origins == ["a.json line 1", "b/log.jsonl line 1", "c.jsonl.1 line 1"]


def test_parquet_gives_what_json_gives(save, tmp_path):
    other = {"type": "function", "function": {"name": "pace", "parameters": {"type": "object", "title": "a"}}}
    rows = [BODY, {**BODY, "tools": [other], "temperature": None}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "log.parquet")
    assert read_prompts(tmp_path / "log.parquet") == read_prompts(save(*rows))


def test_a_bomb_is_refused_before_a_row_is_read(tmp_path):
    (path := tmp_path / "bomb.jsonl.gz").write_bytes(gzip.compress(b'"a"\n' * 2**20) * 2000)
    with pytest.raises(PromptError, match="250 times its size"):
        read_prompts(path, limit=1)


def test_an_endless_value_is_refused(save, monkeypatch):
    monkeypatch.setattr(json_stream, "MAX_VALUE_CHARACTERS", 1000)
    with pytest.raises(PromptError, match="line 3 begins a value of more than 1,000"):
        read_prompts(save('"a"', '"b"', '"' + "c" * 10**6))


@pytest.mark.parametrize("as_list", [False, True])
def test_a_long_log_is_sampled_evenly_in_little_memory(save, as_list):
    rows = [{"prompt": f"{number} {'x' * 1000}"} for number in range(5000)]
    log, samples = (
        Log([save(json.dumps(rows)) if as_list else save(*rows)]),
        [Sample(100, 10**9) for _ in "ab"],
    )
    log.offer_to(samples[0])
    tracemalloc.start()
    log.offer_to(samples[1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    numbers = [int(prompt.messages[0].content.split()[0]) for prompt in samples[0].prompts]
    assert samples[0].prompts == samples[1].prompts and (len(numbers), samples[0].offered) == (100, 5000)
    assert numbers == sorted(numbers) and 35 < sum(number < 2500 for number in numbers) < 65
    assert peak < 1_000_000


def test_a_sample_keeps_within_its_size():
    sample = Sample(1000, 50_000)
    sample.offer(replace(Prompt.of("x" * 998), origin=str(number)) for number in range(500))
    assert len(sample.prompts) == 50 and sample.is_partial
