"""Files that other converters write, or llama.cpp's for a near relative, run as the usual file does."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
from backends.families import folder_of, with_mtp_head
from backends.passes import random_tokens, read

from leadout import Model
from leadout.backends import choice
from leadout.weights.checkpoint import open_checkpoint
from leadout.weights.gguf_dialect import restated
from leadout.weights.gguf_header import TableEntry, read_gguf_table
from leadout.weights.gguf_tokenizer import read_gguf_tokenizer
from leadout.weights.mtp import MtpWeights

PRE = "tokenizer.ggml.pre"
NOT_TEXT = {"v.patch_embd.weight": np.ones((2, 3, 4, 4), "f2"), "mm.norm.weight": np.full(8, np.inf, "f4")}
# By architecture, how Ollama's file differs: its keys, where None is absent, and its tensors' names.
QWEN = {"attention.head_count_kv": [0, 0, 0, 2], "nextn_predict_layers": None, "block_count": 4}
QWEN_NAMES = {
    r"ssm_dt\.bias": "ssm_dt",
    r"blk\.4\.nextn\.eh_proj": "mtp.fc",
    r"blk\.4\.nextn\.enorm": "mtp.pre_fc_norm_embedding",
    r"blk\.4\.nextn\.hnorm": "mtp.pre_fc_norm_hidden",
    r"blk\.4\.nextn\.shared_head_norm": "mtp.norm",
    r"blk\.4\.": "mtp.layers.0.",
}
UNSTATED = "attention.layer_norm_rms_epsilon", "rope.freq_base", "rope.freq_base_swa"
OLLAMA = {
    "gemma3": (dict.fromkeys([*UNSTATED, "rope.scaling.type", "rope.scaling.factor"]), {}),
    "gemma4": ({}, {r"ffn_down_exps\.scale": "ffn_gate_inp.per_expert_scale"}),
    "mistral3": (
        dict.fromkeys(["rope.scaling.yarn_log_multiplier", "attention.temperature_scale"])
        | {"rope.scaling.mscale_all_dim": 1.0, "rope.scaling_beta": 0.3, PRE: "default"},
        {},
    ),
    "gptoss": (
        {"rope.scaling.type": None, "expert_feed_forward_length": None, PRE: "default"},
        {"attn_output": "attn_out", r"attn_sinks\.weight": "attn_sinks", "post_attention_norm": "ffn_norm"},
    ),
    "qwen35": (QWEN, QWEN_NAMES),
    "qwen35moe": (QWEN | {"feed_forward_length": 0}, QWEN_NAMES),
    "lfm2": ({"feed_forward_length": 4000, PRE: "default"}, {"token_embd_norm": "output_norm"}),
}


@pytest.fixture(scope="module")
def usual(llama_cpp, tiny_folder, tmp_path_factory):
    """What llama.cpp's converter writes."""
    root = tmp_path_factory.mktemp("usual")
    ropes = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    folders = {
        "gemma3": tiny_folder("gemma3_text", rope_parameters=ropes, layer_types=None, num_hidden_layers=34),
        "gemma4": folder_of(tiny_folder, "gemma4-experts"),
        "mistral3": folder_of(tiny_folder, "ministral3"),
        "gptoss": folder_of(tiny_folder, "gpt-oss"),
        "qwen35": with_mtp_head(folder_of(tiny_folder, "qwen3.5"), root / "dense"),
        "qwen35moe": with_mtp_head(tiny_folder("qwen3_5_moe_text"), root / "experts"),
        "lfm2": folder_of(tiny_folder, "lfm2"),
        "granite": folder_of(tiny_folder, "granite"),
    }
    files = {name: root / f"{name}.gguf" for name in folders}
    pairs = [path for name in folders for path in (folders[name], files[name])]
    subprocess.run(
        [sys.executable, Path(__file__).with_name("convert_tiny.py"), llama_cpp, *pairs], check=True
    )
    return files


def rewrite(source, target, architecture, keys, tensors):
    own = read_gguf_table(source).metadata
    prefix = f"{own.pop('general.architecture')}."
    writer = gguf.GGUFWriter(target, architecture)
    for key, value in ({key.removeprefix(prefix): value for key, value in own.items()} | keys).items():
        if value not in (None, []):
            name = key if key.startswith(("general.", "tokenizer.")) else f"{architecture}.{key}"
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return target


def tensors_of(path, names):
    tensors = {}
    for tensor in gguf.GGUFReader(path).tensors:
        name = tensor.name
        for old, new in names.items():
            name = re.sub(old, new, name)
        if part := re.fullmatch(r"(mtp.*)ffn_(\w+)_exps.weight", name):
            tensors |= {
                f"{part[1]}mlp.experts.{n}.{part[2]}_proj.weight": e for n, e in enumerate(tensor.data)
            }
        else:
            tensors[name] = tensor.data - 1 if re.match("mtp.*norm", name) else tensor.data
    return tensors


def logits(path):
    return read(Model(path, threads=1, backend="native").target, random_tokens(50))[0]


@pytest.mark.parametrize("architecture", OLLAMA)
def test_a_file_in_ollamas_dialect_gives_the_same_bits(usual, tmp_path, monkeypatch, architecture):
    (keys, names), source = OLLAMA[architecture], usual[architecture]
    tensors = tensors_of(source, names) | ({} if architecture in ("gptoss", "lfm2") else NOT_TEXT)
    path = rewrite(source, tmp_path / "blob", architecture, keys, tensors)
    assert np.array_equal(logits(path), logits(source))
    monkeypatch.setattr(choice, "_uses_a_gpu", lambda _: True)
    own, other = open_checkpoint(path), open_checkpoint(source)
    assert [choice.choose_backend(one, None) for one in (own, other)] == ["native", "llama.cpp"]
    assert own.fit == other.fit
    if architecture.startswith("qwen"):
        head, expected = MtpWeights.read(own), MtpWeights.read(other)
        pairs = [(head.hidden_norm, expected.hidden_norm), (head.embedding_norm, expected.embedding_norm)]
        for name in (name for name in expected.tensors if "pre_fc_norm" not in name):
            pairs.append((head.tensors[name].to_float32(), expected.tensors[name].to_float32()))
        for found, wanted in pairs:
            np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_granite_4_may_count_its_key_heads_by_layer(usual, tmp_path):
    keys = {"attention.head_count_kv": [2] * 4, "rope.scaling.finetuned": True, "expert_count": 0}
    keys |= {"expert_shared_feed_forward_length": 128, "ssm.conv_kernel": 4, "ssm.time_step_rank": 8}
    path = rewrite(usual["granite"], tmp_path / "4.gguf", "granite", keys, tensors_of(usual["granite"], {}))
    assert np.array_equal(logits(path), logits(usual["granite"]))


def test_the_smallest_gemma_3_keeps_its_bases_and_loses_its_cap(tiny_model, tiny_gguf):
    keys = {"block_count": 26, "final_logit_softcapping": 30.0, "attention.layer_norm_rms_epsilon": 1e-6}
    keys |= {"rope.global.freq_base": 5e5, "rope.local.freq_base": 2e4}
    stated = {"general.architecture": "gemma3"} | {f"gemma3.{key}": value for key, value in keys.items()}
    metadata = restated(replace(read_gguf_table(tiny_gguf(tiny_model)), metadata=stated)).metadata
    assert (metadata["gemma3.rope.freq_base"], metadata["gemma3.rope.freq_base_swa"]) == (5e5, 2e4)
    assert metadata.keys().isdisjoint(["gemma3.final_logit_softcapping", "gemma3.rope.scaling.factor"])


@pytest.mark.parametrize("architecture", ["gemma3", "gemma4"])
def test_gemmas_vocabulary_splits_alike_in_ollamas_dialect(llama_cpp, architecture):
    table = read_gguf_table(llama_cpp / "models/ggml-vocab-gemma-4.gguf")
    tokens, types = (table.metadata[f"tokenizer.ggml.{name}"] for name in ("tokens", "token_type"))
    keys = {"model": "llama", "add_bos_token": True, "scores": list(map(float, range(len(tokens))))}
    text = "Whoever takes the wind in front saves the sprinter's strength."
    expected = read_gguf_tokenizer(table.path, table.metadata)[0].encode(text)
    if architecture == "gemma3":
        keys["tokens"] = [*tokens[:105], "<start_of_turn>", *tokens[106:], "<image_soft_token>"]
        keys["token_type"] = [*types[:105], gguf.TokenType.NORMAL, *types[106:], gguf.TokenType.CONTROL]
        keys["scores"] = [-float(n) for n in range(len(tokens) + 1)]
        text, expected = f"{text}<start_of_turn>", [*expected, 105]
    metadata = {key: value for key, value in table.metadata.items() if key.startswith("tokenizer.")}
    metadata |= {"general.architecture": architecture} | {f"tokenizer.ggml.{k}": v for k, v in keys.items()}
    del metadata["tokenizer.ggml.add_space_prefix"]
    embedding = TableEntry("token_embd.weight", 0, (64, len(tokens)), 0)
    metadata = restated(replace(table, metadata=metadata, entries=[embedding])).metadata
    tokenizer, vocab = read_gguf_tokenizer(table.path, metadata)
    assert (tokenizer.encode(text), vocab) == (expected, len(tokens))
