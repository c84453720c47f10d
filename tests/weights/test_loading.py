"""Whole files of the less usual types, and models that are too large."""

import json
import re
import shutil
import subprocess
import sys
from hashlib import sha256

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from leadout import Model
from leadout.backends import choice
from leadout.decoding.protocols import ROOT, Segment
from leadout.errors import ModelError, NotNativeError
from leadout.weights import damage
from leadout.weights.buffers import DType
from leadout.weights.checkpoint import open_checkpoint, open_native_checkpoint
from leadout.weights.gguf_header import gguf_extents, native_tensors, read_gguf_table
from leadout.weights.stored import StoredTensor


@pytest.fixture(scope="module")
def wide_folder(tiny_folder):
    return tiny_folder(hidden_size=256, intermediate_size=256, head_dim=64, num_hidden_layers=1)


def logits(source, **options):
    target = Model(source, threads=2, backend="native", **options).target
    return target.forward([Segment(target.open(), [5, 80, 41], range(ROOT, 2), 3)], ()).logits


def decoded(path):
    return {one.name: gguf.dequantize(one.data, one.tensor_type) for one in gguf.GGUFReader(path).tensors}


def spoil(path, name, content):
    [extent] = [extent for extent in gguf_extents(read_gguf_table(path)) if extent.name == name]
    with path.open("r+b") as file:
        file.seek(extent.stop - extent.block_bytes)
        file.write(content)


@pytest.mark.parametrize(("kind", "note"), [("mxfp4", "kernels"), ("tq1_0", "TQ1_0 widened to Q8_0")])
def test_a_file_runs_as_its_values_do_and_keeps_its_digest(wide_folder, tiny_gguf, kind, note):
    path = tiny_gguf(wide_folder, kind)
    model = Model(path, threads=1, backend="native")
    assert model.backend_summary.endswith(note)
    assert model.checkpoint.identity.weights_sha256 == sha256(sha256(path.read_bytes()).digest()).hexdigest()
    expected = logits(tiny_gguf(wide_folder, tensors=decoded(path)))
    assert np.linalg.norm(logits(path) - expected) < 0.04 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("kind", "content"), [("mxfp4", b"\xff"), ("tq2_0", b"\xff" * 66)], ids=["own", "widened"]
)
def test_a_scale_that_is_not_finite_is_refused(wide_folder, tiny_gguf, kind, content):
    spoil(path := tiny_gguf(wide_folder, kind), "blk.0.ffn_up.weight", content)
    with pytest.raises(ModelError, match=r"is damaged: .*not finite"):
        logits(path)


def test_a_type_that_nothing_decodes_is_left_to_llama_cpp(tiny_model, tiny_gguf):
    path = tiny_gguf(tiny_model)
    entry = b"output_norm.weight" + (1).to_bytes(4, "little") + (64).to_bytes(8, "little")
    path.write_bytes(path.read_bytes().replace(entry + b"\0", entry + bytes([gguf.GGMLQuantizationType.I32])))
    with pytest.raises(NotNativeError, match="is I32, which the gguf package cannot decode"):
        open_native_checkpoint(path)


def test_the_damage_check_skips_just_the_tensors_that_are_wholly_sound(tiny_model, tiny_gguf, monkeypatch):
    path, scanned = tiny_gguf(tiny_model), set()
    monkeypatch.setattr(damage, "_is_finite", lambda _, extent: not scanned.add(extent.name))
    halved, torn, *others = (one for one in native_tensors(read_gguf_table(path)) if len(one.shape) == 2)
    pieces = [halved.part("", 0, 8), halved.part("", 8, halved.shape[0] - 8), torn.part("", 0, 8)]
    open_checkpoint(path).check_weights(pieces + others)
    assert {name for name in scanned if "norm" not in name} == {torn.label}


def test_a_model_that_cannot_fit_is_refused_unread(tiny_model, monkeypatch):
    tensors = open_checkpoint(tiny_model).tensors
    assert tensors.loaded_bytes() == pytest.approx(Model(tiny_model, threads=1).target.weight_bytes, rel=0.02)
    monkeypatch.setattr(choice, "obtainable_memory", lambda: tensors.loaded_bytes(DType.Q8_0))
    Model(tiny_model, threads=1, weights="q8_0")
    monkeypatch.delattr(StoredTensor, "_read_bytes")
    with pytest.raises(ModelError, match=r"GB of memory .* with --weights q8_0"):
        Model(tiny_model, threads=1, backend="native")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
@pytest.mark.parametrize("kind", ["gguf", "folder"])
def test_a_model_beyond_the_address_space_is_refused_by_size(tiny_folder, tiny_gguf, tmp_path, kind):
    """Its MLP has grown to 6 GB of holes, which `ulimit -v` leaves no room even to map."""
    folder, width = tiny_folder(num_hidden_layers=1, intermediate_size=192), 1 << 23
    if kind == "gguf":
        source = file = tmp_path / "huge.gguf"
        small = gguf.GGUFReader(tiny_gguf(folder, metadata={"llama.feed_forward_length": width}))
        writer = gguf.GGUFWriter(file, "llama")
        for field in list(small.fields.values())[4:]:
            writer.add_key_value(field.name, field.contents(), *field.types)
        for tensor in small.tensors:
            shape = [width if size == 192 else size for size in tensor.data.shape]
            writer.add_tensor_info(tensor.name, shape, np.dtype("f4"), 4 * int(np.prod(shape)))
        writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_ti_data_to_file()
        writer.close()
        end = 13 * 64 * width
    else:
        source = shutil.copytree(folder, tmp_path / "huge")
        config = json.loads((source / "config.json").read_text()) | {"intermediate_size": width}
        (source / "config.json").write_text(json.dumps(config))
        header, end = {}, 0
        for name, values in load_file(file := source / "model.safetensors").items():
            shape = [width if size == 192 else size for size in values.shape]
            header[name] = {
                "dtype": "F32",
                "shape": shape,
                "data_offsets": [end, end + 4 * int(np.prod(shape))],
            }
            end = header[name]["data_offsets"][1]
        text = json.dumps(header).encode()
        file.write_bytes(len(text).to_bytes(8, "little") + text)
    with file.open("r+b") as stream:
        stream.truncate(file.stat().st_size + end)
    command = [sys.executable, "-m", "leadout", "generate", source, "Hi", "--threads=1", "--backend=native"]
    limited = ["bash", "-c", 'ulimit -v 3000000 && OPENBLAS_NUM_THREADS=1 exec "$@"', "bash", *command]
    message = subprocess.run(limited, capture_output=True, text=True).stderr
    what = r"memory for its weights, and [12]\.\d\d GB can be had" if kind == "gguf" else "address space"
    assert re.search(f"needs 6.44 GB of {what}", message)


@pytest.mark.parametrize(
    ("kind", "room", "installed", "expected"),
    [
        ("mxfp4", 10**9, True, "native"),
        ("mxfp4", 10**4, True, "llama.cpp"),
        ("tq1_0", 10**9, True, "llama.cpp"),
        ("tq1_0", 10**9, False, "native"),
    ],
)
def test_llama_cpp_keeps_the_files_that_it_runs_better(
    wide_folder, tiny_gguf, monkeypatch, kind, room, installed, expected
):
    monkeypatch.setattr(choice, "obtainable_memory", lambda: room)
    monkeypatch.setattr(choice, "find_spec", lambda _: installed)
    monkeypatch.setattr(choice, "_uses_a_gpu", lambda _: False)
    assert choice.choose_backend(open_checkpoint(tiny_gguf(wide_folder, kind)), None) == expected


def test_strings_of_any_length_are_read_across_the_parsers_windows(tiny_model, tiny_gguf):
    strings = ["é" * length for length in (*range(300), 0, 20_000, 4092, 1)]
    assert read_gguf_table(tiny_gguf(tiny_model, metadata={"words": strings})).metadata["words"] == strings
