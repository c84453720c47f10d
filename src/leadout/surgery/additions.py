"""The metadata that added tensors need. Without it a file loads and then aborts, so doubt is refused."""

from collections.abc import Collection, Iterable

from gguf import Keys

from leadout.errors import ModelError
from leadout.surgery.files import GgufModel
from leadout.surgery.selection import layer_of
from leadout.surgery.tensors import some


def keys_to_take(
    host: GgufModel, donor: GgufModel, added: Collection[str], asked: Collection[str]
) -> set[str]:
    """The keys that take the donor's values: those `asked` for, and those that the tensors `added` need."""
    counts = {key for key in donor.metadata if key.startswith(_counts(donor))}
    if not added and counts.isdisjoint(asked):
        return set(asked)
    if host.architecture != donor.architecture:
        raise ModelError("tensors and layers can be added only between models of one architecture")
    if stray := [name for name in added if _predicts(name) and layer_of(name) not in _declared(donor)]:
        raise ModelError(f"{donor.path} has {some(stray)}, which its nextn_predict_layers does not cover")
    longer_lists = _per_layer_keys(host, donor)
    unsettled = (_layers(donor.tensors) - _layers(host.tensors)) | _prediction_layers(donor)
    if unsettled.isdisjoint(_layers(added)) and counts.isdisjoint(asked):
        return set(asked)
    _require_whole_layers(host, donor, added, unsettled)
    return {*asked, *counts, *longer_lists}


def _counts(model: GgufModel) -> tuple[str, str]:
    return f"{model.architecture}.block_count", f"{model.architecture}.nextn"


def _require_whole_layers(host: GgufModel, donor: GgufModel, added: Collection[str], new: set[int]) -> None:
    result = {*host.tensors, *added}
    if missing := [name for name in donor.tensors if layer_of(name) in new and name not in result]:
        raise ModelError(f"layers are added whole and together, but the selection leaves out {some(missing)}")
    layers, blocks = _layers(result), _count(donor, Keys.LLM.BLOCK_COUNT)
    if layers != set(range(blocks)):
        raise ModelError(
            f"the result would have {len(layers)} layers numbered up to {max(layers, default=0)}, "
            f"but the block_count of {donor.path} is {blocks}"
        )
    predicting = _prediction_layers(host)
    if any(map(_predicts, donor.tensors)):
        # A conversion that dropped the layers may have kept their count, which then covers ordinary ones.
        predicting &= _prediction_layers(donor) | _layers(filter(_predicts, host.tensors))
    ordinary = _layers(host.tensors) - predicting
    if _declared(host) and not _declared(donor):
        predicting |= set(_declared(host))
    if clashes := (ordinary & _prediction_layers(donor)) | (predicting - _prediction_layers(donor)):
        raise ModelError(
            f"layer {min(clashes)} is a multi-token-prediction layer in only one of {host.path} "
            f"and {donor.path}"
        )


def _per_layer_keys(host: GgufModel, donor: GgufModel) -> list[str]:
    """Lists with an item per layer, which grow with the layers. Any other difference in size is refused."""
    blocks, keys = _count(donor, Keys.LLM.BLOCK_COUNT), []
    shared = min(max(_layers(host.tensors), default=0) + 1, blocks)
    for key, theirs in donor.metadata.items():
        ours = host.metadata.get(key, theirs)
        if ours == theirs or not _sizes_layers(key, theirs, donor.architecture):
            continue
        listed = isinstance(ours, list) or isinstance(theirs, list)
        complete = not isinstance(theirs, list) or len(theirs) == blocks
        if not (listed and complete and _leading(ours, shared) == _leading(theirs, shared)):
            raise ModelError(
                f"tensors of {donor.path} cannot be added to {host.path}: "
                f"{key!r:.80} is {theirs!r:.60} in the donor and {ours!r:.60} in the host"
            )
        keys.append(key)
    return keys


def _sizes_layers(key: str, value: object, architecture: str) -> bool:
    own = key.removeprefix(f"{architecture}.")
    free = ("block_count", "nextn", "context_length", "rope.scaling.")
    return own != key and isinstance(value, int | list) and not own.startswith(free)


def _leading(value: object, layers: int) -> list[object]:
    return value[:layers] if isinstance(value, list) else [value] * layers


def _prediction_layers(model: GgufModel) -> set[int]:
    """The layers present that the metadata or their own tensors mark as multi-token prediction."""
    declared = _declared(model)
    by_count = {layer for layer in _layers(model.tensors) if layer in declared}
    return by_count | _layers(filter(_predicts, model.tensors))


def _declared(model: GgufModel) -> range:
    """block_count includes the prediction layers, which come last."""
    blocks = _count(model, Keys.LLM.BLOCK_COUNT)
    return range(blocks - _count(model, Keys.LLM.NEXTN_PREDICT_LAYERS), blocks)


def _predicts(name: str) -> bool:
    return layer_of(name) is not None and ".nextn." in name


def _layers(names: Iterable[str]) -> set[int]:
    return {layer for layer in map(layer_of, names) if layer is not None}


def _count(model: GgufModel, template: str) -> int:
    key = template.format(arch=model.architecture)
    if not isinstance(count := model.metadata.get(key, 0), int) or not 0 <= count < 1 << 16:
        raise ModelError(f"{model.path}: {key!r:.80} is {count!r:.40}, which is not a number of layers")
    return count
