"""GGUF and organ files packed by hand, so that they can be odd or wrong, and read by the gguf package."""

import math
import random
import struct
from typing import NamedTuple

import gguf

Type, Kind = gguf.GGMLQuantizationType, gguf.GGUFValueType


class Made(NamedTuple):
    type: Type
    shape: tuple
    data: bytes


def made(kind, *shape, seed=0):
    values, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    return Made(Type[kind], shape, random.Random(seed).randbytes(math.prod(shape) // values * size))


def text(value):
    return struct.pack("<Q", len(value.encode())) + value.encode()


def string(value):
    return struct.pack("<I", Kind.STRING) + text(value)


def u32(value):
    return struct.pack("<II", Kind.UINT32, value)


def u32s(*values):
    return struct.pack(f"<IIQ{len(values)}I", Kind.ARRAY, Kind.UINT32, len(values), *values)


def strings(*values):
    return struct.pack("<IIQ", Kind.ARRAY, Kind.STRING, len(values)) + b"".join(map(text, values))


def model_keys(layers=2, predicting=0, architecture="llama"):
    keys = {
        "general.architecture": string(architecture),
        f"{architecture}.block_count": u32(layers + predicting),
        f"{architecture}.embedding_length": u32(32),
        "tokenizer.ggml.tokens": strings("a", "b", "c"),
        # A rewrite through Python's values would change each of these.
        "odd.small": struct.pack("<Ib", Kind.INT8, -3),
        "odd.nan": struct.pack("<II", Kind.FLOAT32, 0x7FC00123),
        "odd.empty": struct.pack("<IIQ", Kind.ARRAY, Kind.INT16, 0),
        "odd.bytes": struct.pack("<IQ2s", Kind.STRING, 2, b"\xff\xfe"),
    }
    return keys | ({f"{architecture}.nextn_predict_layers": u32(predicting)} if predicting else {})


def model_tensors(layers=2, predicting=0, kind="Q8_0", seed=0):
    forms = {"token_embd.weight": (kind, 32, 3), "output_norm.weight": ("F32", 32)}
    for layer in range(layers + predicting):
        forms[f"blk.{layer}.attn_q.weight"] = (kind, 32, 1)
        forms[f"blk.{layer}.ffn_norm.weight"] = ("F32", 32)
        forms[f"blk.{layer}.ffn_up.weight"] = (kind, 256, 2)
        forms[f"blk.{layer}.ffn_down_exps.weight"] = ("F16", 3, 5, 2)
        if layer >= layers:
            forms[f"blk.{layer}.nextn.eh_proj.weight"] = (kind, 64, 1)
    return {name: made(*form, seed=f"{seed} {name}") for name, form in forms.items()}


def form(tensor):
    return struct.pack(f"<I{len(tensor.shape)}QI", len(tensor.shape), *tensor.shape, tensor.type)


def write_gguf(path, keys, tensors, *, alignment=32, order=None, padding=b"\0", offsets=None):
    """`order` is that of the data, and `offsets` overrides what the table says."""
    keys = keys | ({"general.alignment": u32(alignment)} if alignment != 32 else {})
    data, places = b"", {}
    for name in order or tensors:
        places[name] = len(data)
        data += tensors[name].data + padding * (-len(tensors[name].data) % alignment)
    places |= offsets or {}
    header = struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(keys))
    header += b"".join(text(key) + value for key, value in keys.items())
    header += b"".join(text(name) + form(t) + struct.pack("<Q", places[name]) for name, t in tensors.items())
    path.write_bytes(header + padding * (-len(header) % alignment) + data)
    return path


def write_split(folder, stem, keys, tensors):
    """Three parts, the first with metadata alone."""
    names = list(tensors)
    return [
        write_gguf(
            folder / f"{stem}-{number + 1:05}-of-00003.gguf",
            (keys if number == 0 else {})
            | {
                "split.no": struct.pack("<IH", Kind.UINT16, number),
                "split.count": struct.pack("<IH", Kind.UINT16, 3),
                "split.tensors.count": struct.pack("<Ii", Kind.INT32, len(tensors)),
            },
            {name: tensors[name] for name in share},
        )
        for number, share in enumerate([[], names[:4], names[4:]])
    ]


def write_organ(folder, name, tensor, file=None):
    path = folder / (file or f"organs/{name.replace('.', '_')}.bin")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(struct.pack("<I", len(name.encode())) + name.encode() + form(tensor) + tensor.data)
    return path


def read_tensors(*paths):
    return {
        tensor.name: Made(tensor.tensor_type, tuple(tensor.shape.tolist()), tensor.data.tobytes())
        for path in paths
        for tensor in gguf.GGUFReader(path).tensors
    }


def read_keys(path):
    return {
        key: b"".join(part.tobytes() for part in field.parts[2:])
        for key, field in gguf.GGUFReader(path).fields.items()
        if not key.startswith("GGUF.")
    }
