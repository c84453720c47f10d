"""The GGUF file and Modelfile of a model that Ollama has stored. Nothing is copied, and it need not run."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field, Json

from leadout.errors import ModelError
from leadout.weights.settings import Settings

SCHEME = "ollama://"
_OWN_HOSTS = ("ollama.com", "registry.ollama.ai")
_LAYOUTS = ("manifests-v2", "manifests")
"""Both hold HOST/NAMESPACE/MODEL/TAG. Where both have a name, the first is the newer."""
_LAYER = "application/vnd.ollama.image."
_MAX_TEXT_BYTES = 1 << 22
_NO_TEMPLATE = re.compile(r"\s*(\{\{-?\s*\.Prompt\s*-?\}\}\s*)?")


class _Blob(Settings):
    digest: str = Field(pattern="^sha256:[0-9a-f]{64}$")
    media_type: str = Field("", alias="mediaType")
    format: str = ""
    runner: str = ""


class _Manifest(Settings):
    config: _Blob | None = None
    layers: list[_Blob] | None = None
    manifests: list[_Blob] | None = None
    """In place of layers: a manifest for each of the programs that Ollama runs models with."""


class _Config(Settings):
    renderer: str = ""
    """A chat format that is built into Ollama, in place of a template."""


class _Example(Settings):
    role: str
    content: str = ""


class Modelfile(Settings):
    name: str
    system: str = ""
    messages: Json[tuple[_Example, ...]] = ()
    parameters: Json[dict[str, Any]] = Field({}, alias="params")
    formats_chats: bool
    """Whether Ollama puts anything around a prompt. Its Go templates cannot be run here."""


@dataclass(frozen=True)
class StoredModel:
    name: str
    """As `ollama list` shows it."""
    store: Path
    manifest: Path

    def gguf(self) -> Path:
        layers: dict[str, list[_Blob]] = {}
        for layer in self._chosen().layers or ():
            layers.setdefault(layer.media_type.removeprefix(_LAYER), []).append(layer)
        if len(layers.get("model", ())) != 1:
            raise ModelError(
                f"Ollama does not keep {self.name} as one GGUF file; name the model on the hub instead"
            )
        if "adapter" in layers:
            raise ModelError(
                f"Ollama adds an adapter to {self.name}, and Leadout applies none: merge it first"
            )
        return self._path_of(layers["model"][0])

    def modelfile(self) -> Modelfile:
        manifest = self._chosen()
        texts = {
            kind: _small(self._path_of(layer)).read_bytes().decode(errors="replace")
            for layer in manifest.layers or ()
            if (kind := layer.media_type.removeprefix(_LAYER)) in ("system", "messages", "params", "template")
        }
        config = _Config.from_file(_small(self._path_of(manifest.config))) if manifest.config else _Config()
        formats_chats = bool(config.renderer) or not _NO_TEMPLATE.fullmatch(texts.get("template", ""))
        values = {**texts, "name": self.name, "formats_chats": formats_chats}
        return Modelfile.from_values(self.manifest, values)

    def _chosen(self) -> _Manifest:
        manifest = _Manifest.from_file(_small(self.manifest))
        choices = [one for one in manifest.manifests or () if one.format == "gguf"]
        # Only those for this machine are pulled. Files for Ollama's own runner differ from llama.cpp's.
        for choice in sorted(choices, key=lambda one: one.runner != "llamacpp"):
            if self._blob(choice).is_file():
                return _Manifest.from_file(_small(self._blob(choice)))
        return manifest

    def _blob(self, blob: _Blob) -> Path:
        return self.store / "blobs" / blob.digest.replace(":", "-")

    def _path_of(self, blob: _Blob) -> Path:
        if not (path := self._blob(blob)).is_file():
            raise ModelError(f"Ollama's {self.name} lacks {path}; run `ollama pull {self.name}`")
        return path


def find_stored(name: str) -> StoredModel | None:
    """Ollama ignores letter case, and takes a missing tag for `latest`."""
    path, _, tag = name.lower().removeprefix(SCHEME).partition(":")
    return _stored_models().get(_short_name(path.split("/"), tag or "latest"))


def read_modelfile(source: str) -> Modelfile | None:
    """Of a checkpoint's `source`, if that is in Ollama's store."""
    if not (source.startswith(SCHEME) and (stored := find_stored(source))):
        return None
    try:
        return stored.modelfile()
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or source}: {error.strerror}") from error


def describe_store() -> str:
    """For a message about a name that was not found. Empty where there is no sign of Ollama."""
    if names := sorted(model.name for model in _stored_models().values()):
        return f"Ollama has {', '.join(names[:20])}{' and more' * (len(names) > 20)}"
    for store in _stores():
        try:
            os.scandir(store).close()
        except PermissionError:
            return f"this account may not read Ollama's models in {store}"
        except OSError:
            continue
    return ""


def _stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(chosen).absolute()]
    # The second is that of the service that Ollama installs on Linux.
    return [Path(home, ".ollama/models") for home in (os.environ.get("HOME"), "/usr/share/ollama") if home]


def _stored_models() -> dict[str, StoredModel]:
    models: dict[str, StoredModel] = {}
    for store in _stores():
        for layout in filter(os.path.isdir, map(store.joinpath, _LAYOUTS)):
            for manifest in sorted(layout.glob("*/*/*/[!.]*")):
                name = _short_name(list(manifest.parts[-4:-1]), manifest.name)
                models.setdefault(name.lower(), StoredModel(name, store, manifest))
    return models


def _short_name(parts: list[str], tag: str) -> str:
    if len(parts) == 3 and parts[0] in _OWN_HOSTS:
        parts = parts[1:]
    if len(parts) == 2 and parts[0] == "library":
        parts = parts[1:]
    return f"{'/'.join(parts)}:{tag}"


def _small(path: Path) -> Path:
    if path.stat().st_size > _MAX_TEXT_BYTES:
        raise ModelError(f"{path} is too large to be one of Ollama's manifests or a part of a Modelfile")
    return path
