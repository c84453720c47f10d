import json

import pytest
from weights.ollama_store import LIBRARY, Store

from leadout.errors import ModelError
from leadout.weights import hub
from leadout.weights.checkpoint import open_checkpoint
from leadout.weights.hub import find_model


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "models"))
    monkeypatch.setattr(hub, "_on_hub", lambda name, _: (name, "from the hub"))
    return Store(tmp_path / "models")


@pytest.mark.parametrize(
    ("place", "name", "recorded"),
    [
        (f"{LIBRARY}/tiny/latest", "tiny", "tiny:latest"),
        (f"{LIBRARY}/tiny3.2/1b-q4_K_M", "Tiny3.2:1B-Q4_k_m", "tiny3.2:1b-q4_K_M"),
        (f"{LIBRARY}/tiny/1b", "registry.ollama.ai/library/tiny:1b", "tiny:1b"),
        ("manifests/registry.ollama.ai/ann/tiny/1b", "ann/tiny:1b", "ann/tiny:1b"),
        ("manifests/hf.co/ann/Tiny-GGUF/Q8_0", "hf.co/ann/tiny-gguf:q8_0", "hf.co/ann/Tiny-GGUF:Q8_0"),
        ("manifests-v2/ollama.com/library/tiny/1b", "ollama://tiny:1b", "tiny:1b"),
    ],
)
def test_a_stored_model_is_found_by_its_name_and_by_the_recorded_one(store, place, name, recorded):
    store.add(f"{LIBRARY}/other/latest", model=b"other")
    store.add(place, projector=b"projector", model=b"weights", license=b"terms")
    source, path = find_model(name)
    assert (source, path.read_bytes()) == (f"ollama://{recorded}", b"weights")
    assert find_model(source) == (source, path)


def test_a_hub_id_is_never_taken_for_its_namesake(store):
    store.add("manifests/registry.ollama.ai/ann/tiny/latest", model=b"weights")
    assert find_model("ann/tiny") == ("ann/tiny", "from the hub")
    assert find_model("ann/tiny:latest")[0] == "ollama://ann/tiny:latest"


def test_of_several_manifests_the_one_for_llama_cpp_is_read(store):
    store.add(f"{LIBRARY}/tiny/latest", model=b"older")
    choices = [{"digest": f"sha256:{'0' * 64}", "format": "safetensors", "runner": "mlx"}] + [
        {**store.blob(store.manifest(model=runner.encode()).encode()), "format": "gguf", "runner": runner}
        for runner in ("ggml", "llamacpp")
    ]
    store.write("manifests-v2/ollama.com/library/tiny/latest", json.dumps({"manifests": choices}))
    assert find_model("tiny")[1].read_bytes() == b"llamacpp"


def test_a_blob_opens_as_the_file_that_it_is(store, tiny_model, tiny_gguf):
    file = tiny_gguf(tiny_model)
    store.add(f"{LIBRARY}/tiny/1b", model=file.read_bytes())
    checkpoint = open_checkpoint("tiny:1b")
    assert open_checkpoint(checkpoint.source).identity == checkpoint.identity
    assert checkpoint.identity.weights_sha256 == open_checkpoint(file).identity.weights_sha256


def test_what_cannot_be_run_as_ollama_runs_it_is_refused(store):
    store.add(f"{LIBRARY}/tuned/1b", model=b"weights", adapter=b"adapter")
    store.add(f"{LIBRARY}/huge/cloud")
    store.add(f"{LIBRARY}/pruned/1b", model=b"pruned")
    find_model("pruned:1b")[1].unlink()
    store.write(f"{LIBRARY}/cut/1b", '{"layers": [')
    store.write(f"{LIBRARY}/odd/1b", json.dumps({"layers": [{"digest": "../manifests"}]}))
    for name, message in {
        "tuned:1b": "adds an adapter",
        "huge:cloud": "not keep huge:cloud as one GGUF",
        "pruned:1b": "run `ollama pull pruned:1b`",
        "cut:1b": "cut/1b: Invalid JSON",
        "odd:1b": "digest: String should match",
        "tuned:7b": "Ollama has cut:1b, huge:cloud, odd:1b, pruned:1b, tuned:1b$",
        "ollama://tuned": "Ollama has cut:1b",
    }.items():
        with pytest.raises(ModelError, match=message):
            find_model(name)
