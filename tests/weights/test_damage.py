import shutil

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file
from safetensors.torch import save_file as save_torch

from leadout.errors import ModelError
from leadout.model import Model
from leadout.weights.buffers import SCALE_OFFSETS, DType, WeightBuffer
from leadout.weights.checkpoint import open_checkpoint
from leadout.weights.damage import check_file
from leadout.weights.folder import safetensors_extents
from leadout.weights.gguf_header import gguf_extents, read_gguf_table
from leadout.weights.stored import Extent

ZEROS, NOT_FINITE = "are all zeros", "not finite"


@pytest.fixture
def copy_of(tiny_folder, tiny_gguf, tmp_path):
    """Gives the model, its file of weights and that file's tensors."""

    def copy(kind):
        if kind.startswith("gguf"):
            path = tiny_gguf(tiny_folder(), kind.removeprefix("gguf "))
            return path, path, gguf_extents(read_gguf_table(path))
        path = shutil.copytree(tiny_folder(kind), tmp_path / "model") / "model.safetensors"
        return path.parent, path, sorted(safetensors_extents(path), key=lambda extent: extent.start)

    return copy


def overwrite(path, start, content):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(content)


def check_tensors(tensors, folder):
    save_torch(tensors, path := folder / "some.safetensors")
    check_file(path, safetensors_extents(path), None)


@pytest.mark.parametrize("damage", [ZEROS, NOT_FINITE])
@pytest.mark.parametrize(
    ("kind", "backend"),
    [("llama", "native"), ("gguf f32", "native"), ("gpt2", "transformers"), ("gguf f32", "llama.cpp")],
)
def test_every_backend_refuses_at_load(copy_of, kind, backend, damage):
    if backend == "llama.cpp":
        pytest.importorskip("llama_cpp")
    model, path, extents = copy_of(kind)
    half = path.stat().st_size // 2
    if damage == ZEROS:
        overwrite(path, half, bytes(path.stat().st_size - half))
    else:
        overwrite(path, extents[len(extents) // 2].stop - 4, np.float32("nan").tobytes())
    with pytest.raises(ModelError, match=f"{path.name} is damaged: .*{damage}"):
        Model(model, threads=1, backend=backend)


def test_damaged_weights_replace_no_others(copy_of, tiny_model):
    folder, path, extents = copy_of("llama")
    overwrite(path, extents[-1].stop - 5000, bytes(5000))
    with pytest.raises(ModelError, match=ZEROS):
        Model(tiny_model, threads=1).with_weights(open_checkpoint(folder))


def test_a_later_part_is_checked_too(tiny_model, tiny_gguf):
    first = tiny_gguf(tiny_model, tensors_per_part=16)
    second = first.with_name("tiny-00002-of-00003.gguf")
    overwrite(second, second.stat().st_size - 9000, bytes(9000))
    with pytest.raises(ModelError, match=f"{second.name} is damaged"):
        open_checkpoint(first).check_weights()


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gguf q8_0", "gguf f16"])
def test_a_tail_of_zeros_is_refused_whatever_its_length(copy_of, kind):
    model, path, extents = copy_of(kind)
    checkpoint, original, end = open_checkpoint(model), path.read_bytes(), extents[-1].stop
    checkpoint.check_weights()
    # Gemma's norms may all be zeros, and only norms follow its last matrix.
    least = 2000 if kind == "gemma2" else 32
    on_edges = st.sampled_from([end - extent.start for extent in extents if end - extent.start >= least])

    @given(st.integers(least, 256 + least) | st.integers(20_000, end - extents[0].start) | on_edges)
    def blank(length):
        path.write_bytes(original[: end - length].ljust(len(original), b"\0"))
        with pytest.raises(ModelError, match=ZEROS):
            checkpoint.check_weights()

    blank()


@pytest.mark.parametrize("kind", ["llama", "gguf f16"])
def test_a_hole_that_a_parallel_download_left_is_refused(copy_of, kind):
    model, path, extents = copy_of(kind)
    overwrite(path, extents[0].start + 1000 + 64, bytes(1 << 14))
    with pytest.raises(ModelError, match=f"16,38. bytes from {extents[0].name} on"):
        open_checkpoint(model).check_weights()


@pytest.mark.parametrize(
    ("family", "zeroed", "where"),
    [
        ("qwen2", ".bias", np.s_[:]),
        ("gemma2", "norm.weight", np.s_[:]),
        ("llama", ("embed_tokens.weight", "lm_head.weight"), np.s_[250:]),
        ("llama", ("o_proj.weight", "down_proj.weight"), np.s_[:]),
        ("llama", ".weight", np.s_[..., 40:]),
        ("llama", "proj.weight", np.s_[-8:]),
    ],
    ids=["biases", "norms", "unused tokens", "layers switched off", "padded width", "padded rows"],
)
def test_the_zeros_of_sound_models_pass(copy_of, family, zeroed, where):
    folder, path, _ = copy_of(family)
    tensors = load_file(path)
    chosen = {name: values for name, values in tensors.items() if name.endswith(zeroed)}
    assert chosen
    for values in chosen.values():
        values[where] = 0
    save_file(tensors, path)
    open_checkpoint(folder).check_weights()
    for name, values in list(chosen.items())[:8]:  # Any may be the last of its shard.
        check_tensors({name: torch.from_numpy(values)}, folder)


def test_masks_bounds_and_packed_bits_pass(tmp_path):
    padded = torch.nn.functional.pad(torch.randn(900, 200), (0, 56, 0, 100))
    for tensors in (
        {"attn.bias": torch.ones(1, 1, 256, 256).triu()},
        {"g_idx": torch.zeros(64, 64, dtype=torch.int32), "empty": torch.zeros(0, 4)},
        {"input_max": torch.tensor(torch.inf)},
        {"weight": torch.full((64, 1), torch.nan, dtype=torch.bfloat16), "weight.absmax": torch.ones(2)},
        {"a.weight": padded, "b.weight": padded.clone()},
    ):
        check_tensors(tensors, tmp_path)


@pytest.mark.parametrize(
    "dtype",
    [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e5m2, torch.float8_e4m3fn],
    ids=str,
)
def test_only_values_that_are_not_finite_are_refused(tmp_path, dtype):
    values = torch.ones(600, 1000, dtype=torch.float64)
    values[0, :2] = torch.tensor([torch.finfo(dtype).min, torch.finfo(dtype).max], dtype=torch.float64)
    check_tensors({"weight": values.to(dtype)}, tmp_path)
    for bad in [np.nan, -np.nan] + ([] if dtype is torch.float8_e4m3fn else [np.inf, -np.inf]):
        values[-1, -1] = bad
        with pytest.raises(ModelError, match=NOT_FINITE):
            check_tensors({"weight": values.to(dtype)}, tmp_path)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", [*SCALE_OFFSETS, "IQ1_M", "NVFP4"])
def test_a_block_is_refused_just_if_it_decodes_to_nan(tmp_path, name):
    """NVFP4 has no bits that do."""
    kind = gguf.GGMLQuantizationType[name]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    path, extent = tmp_path / "blocks", Extent("weight", name, 0, size, size, size, values)
    refused = []
    single = np.ones((size // 2, size // 2), np.float16)
    np.fill_diagonal(single, np.nan)
    blocks = np.vstack(
        [single, np.random.default_rng(0).integers(256, size=(200, size), dtype="u1").view("f2")]
    )
    for block in blocks:
        path.write_bytes(block.tobytes())
        try:
            check_file(path, [extent], None)
            refused.append(False)
        except ModelError:
            refused.append(True)
    assert refused == (~np.isfinite(gguf.dequantize(blocks.view(np.uint8), kind))).any(1).tolist()
    assert any(refused) == (name != "NVFP4")


def test_a_conversion_makes_no_infinity():
    with pytest.raises(ModelError, match="weight holds a value that is too large for f16"):
        WeightBuffer.from_array("weight", np.full((2, 32), 1e5, np.float32)).converted(DType.F16)
