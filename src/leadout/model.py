"""A loaded model: its tokenizer, its target, and the drafters that fit it."""

import copy
import logging
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from leadout.backends.choice import TRANSFORMERS, choose_backend, load_backend, open_for
from leadout.backends.native import NativeTarget
from leadout.bundles import Bundle, read_bundle
from leadout.bundles.manifest import Parts
from leadout.chat import Chat
from leadout.decoding.budget import CostCurve
from leadout.decoding.engine import Engine
from leadout.decoding.prefix_cache import BlockSharing
from leadout.decoding.protocols import ROOT, Drafter, Observer, Segment
from leadout.decoding.requests import Request, Sampling
from leadout.decoding.scheduler import SizedCaches, tokens_for
from leadout.drafters.backbone import NewBackbone
from leadout.drafters.dspark import DSpark
from leadout.drafters.dspark_weights import DSparkConfig, DSparkWeights
from leadout.drafters.history import HISTORY_FILE, History
from leadout.drafters.mixture import Mixture, Network
from leadout.drafters.mtp import MtpHead
from leadout.drafters.recurrent import RECURRENT_FILE, RecurrentNetwork, RecurrentWeights
from leadout.drafters.scorer import SCORER_FILE, Scorer
from leadout.errors import ModelError, OptionError
from leadout.kernels import open_backend
from leadout.kernels.machine import free_memory
from leadout.prompts import Prompt
from leadout.remote.address import Address, is_address
from leadout.remote.chains import ChainMixture
from leadout.remote.client import Client
from leadout.remote.connection import Expectation
from leadout.weights.buffers import conversion
from leadout.weights.checkpoint import Checkpoint
from leadout.weights.mtp import has_mtp_head

_log = logging.getLogger(__name__)


class DrafterParts(NamedTuple):
    """Drafters can share networks and a scorer, which never change, or a worker. A history learns."""

    new_history: Callable[[], History] = History
    network: Network | None = None
    scorer: Scorer | None = None
    remote: Client | None = None
    uses_history: bool = True
    mtp: MtpHead | None = None

    @property
    def tap_layers(self) -> tuple[int, ...]:
        """The network's, wherever it runs. Empty if there is none, or nothing is known of it yet."""
        if self.remote:
            return self.remote.shape.tap_layers if self.remote.shape else ()
        return self.network.tap_layers if self.network else ()

    def build(self, history: History) -> Mixture:
        if self.remote:
            return ChainMixture(history, self.remote)
        return Mixture(history if self.uses_history else None, self.network, self.scorer, mtp=self.mtp)


class Model:
    def __init__(
        self,
        source: str | Path,
        *,
        weights: str | None = None,
        threads: int | None = None,
        backend: str | None = None,
    ) -> None:
        """`source` is a hub id, a safetensors folder or a GGUF file.

        `weights` (q8_0, f16 or f32) converts the matrices at load; otherwise they keep their stored type.
        `backend` (native, transformers or llama.cpp) is otherwise chosen from the model and the machine.
        """
        self.weights = conversion(weights)
        self.processor = open_backend(threads)
        self.checkpoint = open_for(source, backend)
        self.backend = backend or choose_backend(self.checkpoint, self.weights)
        self.target = load_backend(self.backend, self.checkpoint, self.processor, self.weights)
        refusal = "" if backend else self.checkpoint.native_refusal or ""
        why = refusal.removeprefix(self.checkpoint.source).lstrip("/: ")
        self.backend_summary = self.target.description + (why and f" (not native: {why})")

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.checkpoint, self.target)

    @cached_property
    def _costs(self) -> CostCurve:
        return CostCurve()

    @cached_property
    def _mtp(self) -> MtpHead | None:
        """The model's own prediction head, which drafts wherever history does."""
        if not (isinstance(self.target, NativeTarget) and has_mtp_head(self.checkpoint)):
            return None
        try:
            return MtpHead(self.checkpoint, self.target, self.weights)
        except ModelError as error:
            _log.warning("drafting goes on without the model's prediction head: %s", error)
            return None

    def with_weights(self, checkpoint: Checkpoint) -> "Model":
        """Another model that shares this one's threads, so the two must not run at once."""
        present, other = self.replaceable_target(), copy.copy(self)
        other.checkpoint, other.target = checkpoint, NativeTarget(checkpoint, self.processor, self.weights)
        vars(other).pop("_mtp", None)
        if other.target.weight_bytes != present.weight_bytes:
            vars(other).pop("_costs", None)
        return other

    def take_weights(self, other: "Model") -> None:
        """Free the present ones. Drafters follow, but no engine with a prefix cache may be used again."""
        self._costs = other._costs
        self.replaceable_target().take_weights(other.replaceable_target())
        self.checkpoint = other.checkpoint

    def engine(
        self,
        *,
        batch: int = 1,
        drafting: bool = False,
        observer: Observer | None = None,
        prefix_cache_bytes: int = 0,
        kv_cache_bytes: int | None = None,
    ) -> Engine:
        """Engines share what they learn of the cost of a pass."""
        if drafting:
            self.require_drafting()
        return Engine(
            self.target,
            self.checkpoint.tokenizer,
            batch=batch,
            observer=observer,
            costs=self._costs,
            prefix_cache_bytes=prefix_cache_bytes if isinstance(self.target, BlockSharing) else 0,
            kv_positions=self.kv_positions(kv_cache_bytes),
        )

    @cached_property
    def free_memory(self) -> int:
        """In bytes, where the caches live, when it was first asked for."""
        return _free_gpu_memory() if self.backend == TRANSFORMERS and _torch_has_a_gpu() else free_memory()

    def kv_positions(self, cache_bytes: int | None = None) -> int:
        """By default, those that fit half of the free memory."""
        cache_bytes = self.free_memory // 2 if cache_bytes is None else cache_bytes
        return cache_bytes // max(1, self.target.cache_bytes_per_token)

    def kv_tokens(self, cache_bytes: int | None = None) -> int:
        """The longest prompt and reply that fit. Recurrent states make that less, and windows more."""
        sized = self.target if isinstance(self.target, SizedCaches) else None
        return tokens_for(self.kv_positions(cache_bytes), self.target.context, sized)

    def require_drafting(self) -> None:
        if reason := self.target.draft_refusal:
            raise ModelError(
                f"{self.checkpoint.source} cannot take drafts, as {reason}. "
                "It can still be captured, and run with --drafter none"
            )

    def requests(self, prompts: Iterable[Prompt], sampling: Sampling, *, raw: bool = False) -> list[Request]:
        """Encode and check them all, so that a bad prompt is refused before any work is done."""
        return self.chat.requests(prompts, sampling, raw=raw)

    @property
    def default_drafter(self) -> str:
        """Where a wider pass rounds differently, a draft could change a token, so it has to be asked for."""
        return "history" if self.target.exact else "none"

    def drafter(self, choice: str | Path | None = None) -> Drafter | None:
        """A fresh drafter: `none`, `history`, the path of a bundle, or a worker's `tcp://HOST:PORT`."""
        parts = self.drafter_parts(choice)
        return parts.build(parts.new_history()) if parts else None

    def drafter_parts(self, choice: str | Path | None) -> DrafterParts | None:
        choice = self.default_drafter if choice is None else choice
        if choice == "none":
            return None
        if is_address(choice):
            return self._remote_parts(Address.parse(str(choice)))
        if choice == "history":
            return DrafterParts(mtp=self._mtp)
        return self.parts_of(read_bundle(Path(choice)))

    def parts_of(self, bundle: Bundle, parts: Parts | None = None) -> DrafterParts:
        """By default, those that the bundle's manifest says to draft with."""
        bundle.require_fit(self.checkpoint.fit)
        parts = parts or bundle.manifest.parts
        network = None if parts == "history" else self._network_of(bundle)
        if parts == "network":
            return DrafterParts(network=network, uses_history=False)
        return DrafterParts(self._history_of(bundle), network, _scorer_of(bundle), mtp=self._mtp)

    def drafter_from(self, bundle: Bundle, parts: Parts | None = None) -> Drafter:
        chosen = self.parts_of(bundle, parts)
        return chosen.build(chosen.new_history())

    def network(self, weights: DSparkWeights, *, in_torch: bool | None = None) -> DSpark:
        """Unless `in_torch` says otherwise, it runs in torch just if transformers has the model on a GPU."""
        weights.config.require_fit(self.checkpoint.fit)
        if in_torch is None:
            in_torch = self.backend == TRANSFORMERS and _torch_has_a_gpu()
        backbone = _torch_backbone() if in_torch else None
        return DSpark(weights, self.processor, self.target.embed, backbone=backbone)

    def tap_layers(self, wanted: Iterable[int]) -> tuple[int, ...]:
        layers, depth = tuple(sorted(set(wanted))), self.checkpoint.architecture.layers
        if layers[0] < 0 or layers[-1] >= depth:
            raise OptionError(f"this model's layers are 0 to {depth - 1}, so it has no taps {layers}")
        return layers

    def require_taps(self, layers: Sequence[int]) -> None:
        """Some backends find that they have none only in a pass. No engine may be running."""
        cache = self.target.open()
        try:
            self.target.forward([Segment(cache, [0], [ROOT], 1)], layers)
        finally:
            self.target.close(cache)

    def replaceable_target(self) -> NativeTarget:
        if not isinstance(self.target, NativeTarget):
            raise ModelError(f"only the native backend can replace its weights, and this is {self.backend}")
        return self.target

    def _remote_parts(self, address: Address) -> DrafterParts:
        bundle, fit = read_bundle(address.bundle) if address.bundle else None, self.checkpoint.fit
        parts = DrafterParts()
        if bundle:
            bundle.require_fit(fit)
            bundle.manifest.require_network()
            DSparkConfig.from_files(bundle.files).require_fit(fit)
            parts = DrafterParts(self._history_of(bundle))
        expected = Expectation.of(bundle, address.digest)
        return parts._replace(remote=Client(address, expected, fit, self.target.context))

    def _network_of(self, bundle: Bundle) -> Network:
        """Training keeps a recurrent network only if it drafts better than the DSpark one."""
        if RECURRENT_FILE not in bundle.files:
            return self.network(DSparkWeights.from_files(bundle.files))
        config = DSparkConfig.from_files(bundle.files)
        config.require_fit(self.checkpoint.fit)
        weights = RecurrentWeights.from_bytes(bundle.files[RECURRENT_FILE], config)
        return RecurrentNetwork(weights, config, self.processor, self.target.embed)

    def _history_of(self, bundle: Bundle) -> Callable[[], History]:
        stored = bundle.files.get(HISTORY_FILE)
        return partial(History.from_bytes, stored, self.target.vocab) if stored else History


def _torch_has_a_gpu() -> bool:
    from leadout.backends.transformers import best_device

    return best_device().type != "cpu"


def _free_gpu_memory() -> int:
    from leadout.backends.transformers.model import free_device_memory

    return free_device_memory()


def _torch_backbone() -> NewBackbone:
    from leadout.backends.transformers import best_device, model
    from leadout.drafters.torch_backbone import TorchBackbone

    device = best_device()
    replays = model.CudaGraphs(model.record_on_cuda) if device.type == "cuda" else None
    return partial(TorchBackbone, device=device, replays=replays)


def _scorer_of(bundle: Bundle) -> Scorer | None:
    return Scorer.from_bytes(bundle.files[SCORER_FILE]) if SCORER_FILE in bundle.files else None
