"""Reads a Hugging Face folder: `config.json` and safetensors weights, whole or sharded."""

import json
import math
import re
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import tokenizers
from pydantic import BeforeValidator, Field
from safetensors import SafetensorError, safe_open

from leadout.errors import ModelError, NotNativeError
from leadout.weights.architecture import Architecture
from leadout.weights.arrangement import MTP, arrange, renamed
from leadout.weights.buffers import DType
from leadout.weights.chat_template import ChatTemplate
from leadout.weights.config import ModelConfig
from leadout.weights.settings import Settings
from leadout.weights.stored import Extent, RawTensor, StoredTensor, Tensor
from leadout.weights.tokenizer import Tokenizer

_Token = Annotated[
    str | None, BeforeValidator(lambda token: token.get("content") if isinstance(token, dict) else token)
]


class _SpecialTokens(Settings):
    bos_token: _Token = None
    eos_token: _Token = None
    unk_token: _Token = None
    pad_token: _Token = None

    def named(self) -> dict[str, str]:
        return {name: token for name in _SpecialTokens.model_fields if (token := getattr(self, name))}


class _AddedToken(Settings):
    content: str
    special: bool = False
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class _NamedTemplate(Settings):
    name: str
    template: str


class _TokenizerConfig(_SpecialTokens):
    add_bos_token: bool | None = None
    added_tokens_decoder: dict[int, _AddedToken] = Field(default_factory=dict)
    chat_template: str | list[_NamedTemplate] | None = None


class _GenerationConfig(Settings):
    eos_token_id: int | list[int] | None = None


def read_folder_tokenizer(folder: Path, vocab: int, declared_ends: int | list[int] | None) -> Tokenizer:
    config = _TokenizerConfig.from_file_if_any(folder / "tokenizer_config.json")
    generation = _GenerationConfig.from_file_if_any(folder / "generation_config.json")
    special = _SpecialTokens.from_file_if_any(folder / "special_tokens_map.json").named() | config.named()
    backend = _read_backend(folder / "tokenizer.json", config)

    def id_of(name: str) -> list[int]:
        return _listed(backend.token_to_id(special[name]) if name in special else None)

    if config.add_bos_token is None:
        sample = backend.encode("a")
        start_tokens = sample.ids[: [*sample.special_tokens_mask, 0].index(0)]
    else:
        start_tokens = id_of("bos_token") if config.add_bos_token else []
    template = _template_source("default", folder / "chat_template.jinja", config)
    tool_template = _template_source("tool_use", folder / "additional_chat_templates/tool_use.jinja", config)
    return Tokenizer(
        backend,
        vocab=vocab,
        start_tokens=start_tokens,
        end_tokens=_listed(declared_ends) + _listed(generation.eos_token_id) + id_of("eos_token"),
        chat_template=ChatTemplate(template, special, tool_template),
    )


def _read_backend(path: Path, config: _TokenizerConfig) -> tokenizers.Tokenizer:
    if not path.is_file():
        raise ModelError(
            f"{path.parent} has no tokenizer.json; saving its tokenizer with transformers adds one"
        )
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # Bad merges make the library panic, which is no Exception.
        raise ModelError(f"{path} is damaged: {error}") from error
    backend.no_truncation()
    backend.no_padding()
    known = backend.get_added_tokens_decoder()
    backend.add_tokens(
        [
            tokenizers.AddedToken(**token.model_dump())
            for token_id, token in sorted(config.added_tokens_decoder.items())
            if token_id not in known
        ]
    )
    return backend


def _template_source(name: str, path: Path, config: _TokenizerConfig) -> str:
    if path.exists():
        try:
            return path.read_text(encoding="utf-8")
        except UnicodeDecodeError as error:
            raise ModelError(f"{path} is not UTF-8 text") from error
    if isinstance(config.chat_template, list):
        return {entry.name: entry.template for entry in config.chat_template}.get(name, "")
    return (config.chat_template or "") if name == "default" else ""


def _listed(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []


_LENGTH_BYTES = 8
_WHOLE_MODEL = re.compile(r"(model\.)?")
_TEXT_MODEL = re.compile(r"(model\.)?(language_model\.(model\.)?|(?=lm_head\.|mtp\.))")


class _ShardIndex(Settings):
    weight_map: dict[str, str]


def read_folder(folder: Path) -> tuple[Architecture, Tokenizer, dict[str, Tensor]]:
    if not (folder / "config.json").is_file():
        raise ModelError(f"{folder} has no config.json; name a model's folder, or a GGUF file itself")
    config = ModelConfig.from_file(folder / "config.json")
    architecture, family = config.architecture(), config.family
    only = _TEXT_MODEL if config.multimodal else _WHOLE_MODEL
    listed = [tensor for path in weight_files(folder) for tensor in list_tensors(path, prefix=only)]
    with family.leaving_variants():
        stored = renamed(folder, listed, family.names)
        _check_promises(folder, config, architecture, stored)
        if config.tied and _head_repeats_embeddings(stored):
            del stored["lm_head.weight"]
        tensors = arrange(folder, architecture, stored, norm_offset=family.norm_offset)
    return architecture, read_folder_tokenizer(folder, config.vocab_size, config.eos_token_id), tensors


def weight_files(folder: Path) -> list[Path]:
    """The files that the weights should be in, whether or not they exist."""
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.exists() or not index.exists():
        return [whole]
    names = sorted(set(_ShardIndex.from_file(index).weight_map.values()))
    for name in names:
        if Path(name).name != name:
            raise ModelError(f"{index} names {name!r}, which is outside its folder")
    return [folder / name for name in names]


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    """Each tensor's entry, and where the data starts."""
    if not path.is_file():
        raise ModelError(f"{path} is missing; weights must be safetensors, as pickled ones are never read")
    # The library validates the file, but gives neither offsets nor BF16 values without torch.
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
            start = file.tell()
    except SafetensorError as error:
        raise ModelError(f"{path} is truncated or damaged: {error}") from error
    except MemoryError as error:  # The library maps the whole file.
        raise ModelError(
            f"{path} needs {path.stat().st_size / 1e9:.2f} GB of address space; raise `ulimit -v`"
        ) from error
    header.pop("__metadata__", None)
    return header, start


def safetensors_extents(path: Path) -> list[Extent]:
    header, start = _read_header(path)
    extents = []
    for name, entry in header.items():
        (first, last), shape = entry["data_offsets"], entry["shape"] or [1]
        # bitsandbytes may store its packed bits under the name of a float type.
        kind = "U8" if f"{name}.absmax" in header else entry["dtype"]
        if item := (last - first) // max(1, math.prod(shape)):
            extents.append(Extent(name, kind, start + first, last - first, item * shape[-1], item))
    return extents


def list_tensors(
    path: Path, only_shape: tuple[int, ...] | None = None, prefix: re.Pattern[str] = _WHOLE_MODEL
) -> list[StoredTensor]:
    """Those whose names start with `prefix`, without it."""
    header, start = _read_header(path)
    tensors = []
    for name, entry in header.items():
        if not (found := prefix.match(name)) or name.endswith("rotary_emb.inv_freq"):
            continue
        if only_shape and tuple(entry["shape"]) != only_shape:
            continue
        label, offset = name[found.end() :], start + entry["data_offsets"][0]
        kind, shape = entry["dtype"], tuple(entry["shape"])
        if kind in ("F32", "F16", "BF16"):
            tensors.append(StoredTensor(label, path, offset, DType[kind], shape))
        elif kind == "U8" and name.endswith(("_proj_blocks", "_proj_scales")):
            tensors.append(RawTensor(label, path, offset, DType.MXFP4, shape))
        else:
            raise NotNativeError(f"{path}: {name} is {kind}; only F32, F16 and BF16 are supported")
    return tensors


def _check_promises(
    folder: Path, config: ModelConfig, model: Architecture, tensors: dict[str, StoredTensor]
) -> None:
    """Tensors that only some models have must be there just if the configuration calls for them."""
    needed, optional = model.tensor_shapes()
    biases = tuple(f"self_attn.{part}_proj.bias" for part in config.biased_projections)
    promised = [] if config.tied else ["lm_head.weight"]
    promised += [name for name in needed | optional if name.endswith(biases)]
    for name in tensors:
        # transformers leaves such a bias out.
        if (
            name.endswith(".bias")
            and name not in needed
            and name not in promised
            and not name.startswith(MTP)
        ):
            raise NotNativeError(f"{folder} holds {name}, which its config.json does not call for")
    for name in promised:
        if name not in tensors:
            raise ModelError(f"{folder} lacks the tensor {name}")


def _head_repeats_embeddings(tensors: dict[str, StoredTensor]) -> bool:
    """Some tied models store a copy; some fine-tunes claim a tie that they have broken."""
    head, table = tensors.get("lm_head.weight"), tensors.get("embed_tokens.weight")
    if head is None or table is None or (head.dtype, head.shape) != (table.dtype, table.shape):
        return False
    return all(map(np.array_equal, head.chunks(), table.chunks()))
