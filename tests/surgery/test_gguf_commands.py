import hashlib
import json
import struct

import pytest
from surgery.handmade import Kind, made, model_keys, model_tensors, string, strings, write_gguf
from typer.testing import CliRunner

from leadout.cli.gguf import app

UP = "blk.0.ffn_up.weight"


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status
    return result.stdout


def run_json(*arguments):
    return json.loads(run(*arguments, "--json"), parse_constant=pytest.fail)


def test_inspect_lists_typed_metadata_and_selected_tensors(host):
    found = run_json("inspect", host, "--category", "ffn", "--layers", "0", "--pattern", "*up*", "--hashes")
    (tensor,) = found["tensors"]
    data = model_tensors()[UP].data
    assert (tensor["name"], tensor["type"], tensor["shape"]) == (UP, "Q8_0", [256, 2])
    assert host.read_bytes()[tensor["offset"] :][: tensor["size"]] == data
    assert tensor["sha256"] == hashlib.sha256(data).hexdigest()
    assert found["metadata"]["odd.small"] == {"type": "INT8", "value": -3}
    assert found["metadata"]["tokenizer.ggml.tokens"] == {"type": "STRING[3]", "value": ["a", "b", "c"]}


def test_diff_names_each_kind_of_difference(tmp_path):
    same, letters = made("F32", 4), "abcdefghij"
    ours = dict.fromkeys(["same", "only_in_a", "shape", "type", "data"], same)
    theirs = {
        "data": made("F32", 4, seed=1),
        "type": made("I32", 4),
        "shape": made("F32", 2, 2),
        "only_in_b": same,
        "same": same,
    }
    changes = {"odd.small": struct.pack("<Ih", Kind.INT16, -3), "long": strings(*letters[:-1], "z")}
    a = write_gguf(tmp_path / "a.gguf", model_keys() | {"long": strings(*letters)}, ours)
    b = write_gguf(tmp_path / "b.gguf", model_keys() | changes, theirs)
    found = run_json("diff", a, b)
    assert [t["name"] for t in found["tensors"]] == [t["change"] for t in found["tensors"]]
    assert (len(found["tensors"]), found["equal_tensors"], found["identical"]) == (5, 1, False)
    assert [change["key"] for change in found["metadata"]] == list(changes)
    assert "odd.small: INT8 -3 -> INT16 -3" in run("diff", a, b, "--exit-code", status=3)
    assert "identical" in run("diff", a, a, "--exit-code")


def test_extract_and_assemble_report_each_tensors_source(tmp_path, host, out):
    manifest = run_json("extract", host, "--out", tmp_path / "organs", "--category", "organs")
    assert manifest == json.loads((tmp_path / "organs/manifest.json").read_text())
    report = run("assemble", host, tmp_path / "organs", "--out", out)
    assert "token_embd.weight: no organ" in report
    assert "4 tensors from organs and 6 from the source" in report
    again = run_json("assemble", host, tmp_path / "organs", "--out", tmp_path / "again.gguf")
    assert again["from_organs"][UP] == str(tmp_path / "organs/organs/blk_0_ffn_up_weight.bin")


def test_graft_says_which_types_and_keys_change(tmp_path, host, out):
    donor = write_gguf(tmp_path / "donor.gguf", model_keys(2, 1), model_tensors(2, 1, "Q4_0"))
    report = run("graft", host, donor, "--layers", "1-2", "--add", "--dry-run")
    assert "Q8_0 -> Q4_0" in report
    assert "2 tensors keep the donor's type" in report
    assert "set llama.block_count: UINT32 2 -> UINT32 3" in report
    assert run_json("graft", host, donor, "--add", "--out", out)["files"] == [str(out)]


def test_inspect_tells_of_each_graft(tmp_path, out):
    keys = model_keys() | {"leadout.grafts": strings('{"format": "leadout.graft.v2"}', "[")}
    host = write_gguf(tmp_path / "host.gguf", keys, model_tensors())
    run("graft", host, write_gguf(tmp_path / "donor.gguf", model_keys(), model_tensors()), "--out", out)
    assert run("inspect", out).splitlines()[1:4] == [
        "graft 1: a record in an unknown format",
        "graft 2: a record in an unknown format",
        "graft 3: 4 tensors replaced and 0 added, from donor.gguf into host.gguf",
    ]


def test_text_from_a_file_cannot_drive_the_terminal(tmp_path, host):
    noise = "\x1b]0;title\x07\x9b2J\r\u202e"
    keys = {noise: strings(noise), "general.architecture": string(noise)}
    noisy = write_gguf(tmp_path / "noisy.gguf", keys, model_tensors())
    for report in (run("inspect", noisy), run("diff", host, noisy), run("inspect", noisy, "--json")):
        assert "title" in report
        assert report.replace("\n", "").isprintable()
