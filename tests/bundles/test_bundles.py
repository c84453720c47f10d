import json
import os
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leadout.bundles import folder, read_bundle, write_bundle
from leadout.bundles.manifest import parse_manifest
from leadout.errors import BundleError, OutputError
from leadout.weights.identity import Fit, TargetIdentity

FIT = Fit(family="llama", layers=4, hidden=40, vocab=100, tokenizer_sha256="a" * 64)
TARGET = TargetIdentity(source="tiny/model", weights_sha256="b" * 64, fit=FIT)
FILES = {"config.json": b"{}", "parts/counts.bin": b"\x00\x01", "empty": b""}
ARTIFACT = {"path": "a", "hash": "0" * 64}
MINIMAL = {
    "format": "leadout.bundle.v1",
    "bundleId": "b",
    "version": "1",
    "target": TARGET.model_dump(),
    "artifacts": [ARTIFACT],
}


@pytest.fixture
def path(tmp_path):
    write_bundle(tmp_path / "bundle", FILES, TARGET, {"note": "é"})
    return tmp_path / "bundle"


def parse(**changes):
    return parse_manifest(json.dumps(MINIMAL | changes).encode())


def test_a_bundle_comes_back_as_written_and_is_private(path):
    bundle = read_bundle(path)
    assert (bundle.path, bundle.files, bundle.target) == (path, FILES, TARGET)
    assert bundle.manifest.metadata == {"note": "é"}
    for entry in (path, *path.rglob("*")):
        assert entry.stat().st_mode & 0o077 == 0, entry


def test_a_misfit_names_every_difference(path):
    bundle = read_bundle(path)
    bundle.require_fit(FIT)
    with pytest.raises(BundleError, match="tiny/model, with layers 4, not 5; vocab 100, not 7"):
        bundle.require_fit(FIT.model_copy(update={"layers": 5, "vocab": 7}))


def link_in_place(entry):
    moved = entry.rename(entry.parents[1] / "moved")
    entry.symlink_to(moved)


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda path: (path / "config.json").write_bytes(b"[]"), "config.json has changed"),
        (lambda path: (path / "parts/counts.bin").unlink(), "parts/counts.bin is missing"),
        (lambda path: (path / "parts/.extra").touch(), "parts/.extra is not listed"),
        (lambda path: link_in_place(path / "config.json"), "config.json is a link"),
        (lambda path: link_in_place(path / "parts"), "parts is a link"),
        (lambda path: link_in_place(path / "manifest.json"), "manifest.json is a link"),
        (lambda path: os.mkfifo(path / "pipe"), "pipe is a link or a special file"),
        (lambda path: (path / "manifest.json").unlink(), "no manifest.json"),
        (lambda path: (path / "manifest.json").write_text("{"), "not valid JSON"),
        (lambda path: (path / "manifest.json").write_text("[" * 100_000), "not valid JSON"),
        (lambda path: (path / "manifest.json").write_text('{"a": 1, "a": 2}'), "'a' is repeated"),
        (lambda path: os.truncate(path / "manifest.json", 2**21), "limit of 1 MiB"),
        (lambda path: os.truncate(path / "empty", 2**35), "limit of 16 GiB"),
        (lambda path: path.rename(path.with_name("elsewhere")), "no such folder"),
    ],
)
def test_damage_is_refused_with_its_cause(path, harm, cause):
    harm(path)
    with pytest.raises(BundleError, match=f"bundle {path}: .*{cause}"):
        read_bundle(path)


def test_a_detached_signature_may_lie_beside_the_files(path):
    (path / "model.sig").write_bytes(b"signature")
    assert read_bundle(path).files == FILES


@pytest.mark.parametrize("name", ["../a", "/a", "a/../b", "a\\b", "a//b", "", ".", "a\n", "Manifest.json"])
def test_paths_stay_inside(tmp_path, name):
    with pytest.raises(BundleError, match=r"plain path|reserved"):
        parse(artifacts=[ARTIFACT | {"path": name}])
    with pytest.raises(BundleError, match=r"plain path|reserved"):
        write_bundle(tmp_path / "bundle", {name: b""}, TARGET)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format": "leadout.bundle.v2"}, "its format is 'leadout.bundle.v2'"),
        ({"artifacts": [ARTIFACT, ARTIFACT | {"path": "A"}]}, "listed twice"),
        ({"artifacts": [ARTIFACT | {"hashAlgorithm": "md5"}]}, "hashAlgorithm"),
        ({"metadata": {"steps": 3}}, "metadata.steps"),
        ({"target": None}, "target"),
    ],
)
def test_the_manifest_has_a_schema(changes, cause):
    with pytest.raises(BundleError, match=cause):
        parse(**changes)


def test_signing_fields_and_unknown_ones_are_kept():
    fields = {"signerId": "me", "signature": "AA==", "sequence": 3, "expiresAt": "2030-01-01T00:00:00Z"}
    manifest = parse(**fields, later=[1])
    assert (manifest.signer_id, manifest.sequence) == ("me", 3)
    assert json.loads(manifest.encode()).items() >= (fields | {"later": [1]}).items()


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["path", "fit"]), inner),
    max_leaves=4,
)


@given(key=st.sampled_from(list(MINIMAL)), value=JSON, where=st.integers(0, 400), junk=st.binary(max_size=3))
def test_garbage_raises_only_bundle_errors(key, value, where, junk):
    content = json.dumps(MINIMAL | {key: value}).encode()
    for garbage in (content, content[:where] + junk + content[where + 1 :]):
        with suppress(BundleError):
            parse_manifest(garbage)


def test_a_failed_write_destroys_nothing_and_leaves_nothing(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    with pytest.raises(OutputError, match="already exists"):
        write_bundle(path, {"other": b""}, TARGET)
    assert read_bundle(path).files == FILES
    monkeypatch.setattr(folder.os, "fsync", full)
    with pytest.raises(OutputError, match="No space left"):
        write_bundle(path.with_name("second"), FILES, TARGET)
    assert list(path.parent.iterdir()) == [path]
