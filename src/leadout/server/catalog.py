"""The served model's names, and how each API describes it."""

import asyncio
import hashlib
import re
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

from leadout.model import Model
from leadout.server.errors import ApiError, JsonObject
from leadout.server.settings import Serving
from leadout.server.weights import WeightsVersions
from leadout.weights.checkpoint import Checkpoint
from leadout.weights.folder import safetensors_extents, weight_files
from leadout.weights.gguf_header import gguf_extents
from leadout.weights.gguf_model import read_gguf_tables
from leadout.weights.ollama import SCHEME
from leadout.weights.stored import Extent

_OLLAMA_TAG = ":latest"


def short_name(source: str) -> str:
    """A path would tell every client of this machine's folders."""
    path = Path(source)
    if not path.is_absolute():
        return source.removeprefix(SCHEME)
    if cached := re.search(r"/models--([^/]+?)--([^/]+)/snapshots/[^/]+$", source):
        return "/".join(cached.groups())
    name = path.resolve().name if path.name == ".." else path.name
    return re.sub(r"(?i)(?<=.)(-\d{5}-of-\d{5})?\.gguf$", "", name)


class Catalog:
    def __init__(self, model: Model, serving: Serving, versions: WeightsVersions) -> None:
        self._model, self._versions, self._context = model, versions, serving.context
        self._source = model.checkpoint.source
        self.name = serving.name or short_name(self._source)
        self._aliases = {self.name, self._source, Path(self._source).name, short_name(self._source)}
        self._created = datetime.now(UTC).replace(microsecond=0)
        extents = _extents(model.checkpoint)
        self._bytes = sum(extent.size for extent in extents)
        self._details = _ollama_details(model, extents)

    def require(self, name: str | None) -> None:
        """Any relative path to the model will do, since `serve` may have been given one."""
        if name and self._aliases.isdisjoint(
            (name, name + _OLLAMA_TAG, name.removesuffix(_OLLAMA_TAG), str(Path(name).absolute()))
        ):
            raise ApiError(404, "model_not_found", f"this server has only the model {self.name}", "model")

    async def card(self, *, hashed: bool = False) -> JsonObject:
        """For OpenAI's and Anthropic's clients. The first that is `hashed` waits to read every weight."""
        meta = {"weights": self._model.weights, "backend": self._model.backend}
        if hashed:
            weights = await self._versions.settled()
            meta["weights_sha256"] = await asyncio.to_thread(weights.weights_sha256)
        return {
            **{"id": self.name, "object": "model", "created": int(self._created.timestamp())},
            **{"owned_by": "leadout", "max_model_len": self._context, "meta": meta},
            **{"type": "model", "display_name": self.name, "created_at": self._created.isoformat()},
            **{"lifecycle": "active", "max_input_tokens": self._context},
        }

    def ollama_entry(self) -> JsonObject:
        """The digest only tells models apart: one of the weights would take minutes."""
        name = self.name if ":" in self.name else self.name + _OLLAMA_TAG
        identity = f"{name} {self._bytes} {self._versions.current.version}"
        return {
            "name": name,
            "model": name,
            "modified_at": self._created.isoformat(),
            "size": self._bytes,
            "digest": hashlib.sha256(identity.encode()).hexdigest(),
            "details": self._details,
        }

    def ollama_description(self) -> JsonObject:
        shape, chat = self._model.checkpoint.architecture, self._model.chat
        supports = {
            "completion": True,
            "tools": chat.takes_tools,
            "thinking": chat.summary()["reasoning"],
            "insert": chat.tokenizer.infill_tokens,
        }
        sizes = {
            "context_length": self._context,
            "block_count": shape.layers,
            "embedding_length": shape.hidden,
        }
        return {
            "modified_at": self._created.isoformat(),
            "template": chat.tokenizer.chat_template.source,
            "details": self._details,
            "model_info": {
                "general.architecture": shape.family,
                "general.basename": self.name,
                **{f"{shape.family}.{name}": size for name, size in sizes.items()},
            },
            "capabilities": [name for name, supported in supports.items() if supported],
        }


def _extents(checkpoint: Checkpoint) -> list[Extent]:
    if checkpoint.gguf_path:
        return [extent for table in read_gguf_tables(checkpoint.path) for extent in gguf_extents(table)]
    return [extent for path in weight_files(checkpoint.path) for extent in safetensors_extents(path)]


def _ollama_details(model: Model, extents: list[Extent]) -> JsonObject:
    """The quantization is the type that most weights have."""
    values: Counter[str] = Counter()
    for extent in extents:
        values[extent.type_name] += extent.size // extent.block_bytes * extent.block_values
    count, family = values.total(), model.checkpoint.architecture.family
    return {
        "parent_model": "",
        "format": "gguf" if model.checkpoint.gguf_path else "safetensors",
        "family": family,
        "families": [family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": model.weights.name
        if model.weights
        else max(values, key=values.__getitem__, default=""),
    }
