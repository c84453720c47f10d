"""Fixtures for every test. Their models last for the session, so copy one before changing it."""

import os
from pathlib import Path

import pytest
from hypothesis import settings
from tiny_models import write_tiny_folder, write_tiny_gguf

from leadout.weights.hub import hub_folder

settings.register_profile("leadout", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("leadout")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """`tiny_folder(family="llama", seed=0, **config_overrides)` gives a small random model's folder."""
    built = {}

    def build(family="llama", **overrides):
        key = repr((family, sorted(overrides.items())))
        if key not in built:
            built[key] = write_tiny_folder(tmp_path_factory.mktemp(family), family, **overrides)
        return built[key]

    return build


@pytest.fixture(scope="session")
def tiny_model(tiny_folder):
    return tiny_folder()


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory):
    """`tiny_gguf(folder, dtype="f32")` converts a tiny folder into a new file. See `write_tiny_gguf`."""

    def convert(folder, dtype="f32", **changes):
        return write_tiny_gguf(folder, tmp_path_factory.mktemp("gguf") / "tiny.gguf", dtype, **changes)

    return convert


@pytest.fixture(scope="session")
def smollm2():
    """The folder of a real model. Mark its users `real_model`."""
    return hub_folder("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def llama_cpp():
    """llama.cpp's source tree."""
    if not (folder := os.environ.get("LEADOUT_LLAMA_CPP")):
        pytest.skip("set LEADOUT_LLAMA_CPP to the folder that holds llama.cpp's convert_hf_to_gguf.py")
    for source in (Path(folder), Path(folder) / "src"):
        if (source / "convert_hf_to_gguf.py").is_file():
            return source
    pytest.fail(f"LEADOUT_LLAMA_CPP is {folder}, which holds no convert_hf_to_gguf.py")
