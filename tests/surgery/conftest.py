import pytest
from surgery.handmade import model_keys, model_tensors, write_gguf


@pytest.fixture
def host(tmp_path):
    return write_gguf(tmp_path / "host.gguf", model_keys(), model_tensors())


@pytest.fixture
def out(tmp_path):
    """A place for a result, alone in its folder so that leftovers show."""
    (tmp_path / "results").mkdir()
    return tmp_path / "results" / "out.gguf"
