import hashlib
import json
import struct

import gguf
import pytest
from surgery.handmade import (
    Kind,
    made,
    model_keys,
    model_tensors,
    read_keys,
    read_tensors,
    string,
    u32,
    u32s,
    write_gguf,
    write_split,
)

from leadout.errors import ModelError, OptionError
from leadout.surgery import Selection, graft, inspect

UP, HEADS = "blk.1.ffn_up.weight", "llama.attention.head_count"
BLOCKS, PREDICTING = "llama.block_count", "llama.nextn_predict_layers"
DONATED = model_tensors(kind="Q4_0", seed=1)
WITH_PREDICTION = model_tensors(2, 1, seed=1)
LAST_LAYER = {name: tensor for name, tensor in WITH_PREDICTION.items() if name.startswith("blk.2.")}


@pytest.fixture
def donor(tmp_path):
    return write_gguf(tmp_path / "donor.gguf", model_keys() | {"general.name": string("Giver")}, DONATED)


@pytest.fixture
def predictor(tmp_path):
    return write_gguf(tmp_path / "predictor.gguf", model_keys(2, 1), WITH_PREDICTION)


def keys_without_record(path):
    return {key: value for key, value in read_keys(path).items() if key != "leadout.grafts"}


def test_feed_forward_tensors_come_with_their_types_by_default(host, donor, out):
    result = graft(host, donor, out)
    taken = {name: tensor for name, tensor in DONATED.items() if "ffn_up" in name or "ffn_down" in name}
    assert read_tensors(out) == model_tensors() | taken
    assert [(t.host_type, t.type) for t in result.tensors if t.name == UP] == [("Q8_0", "Q4_0")]


@pytest.mark.parametrize("alignment", [8, 32, 256])
def test_the_rest_stays_byte_identical_and_data_follows_the_table(tmp_path, donor, out, alignment):
    tensors = model_tensors()
    host = write_gguf(
        tmp_path / "h.gguf", model_keys(), tensors, alignment=alignment, order=list(tensors)[::-1]
    )
    graft(host, donor, out, Selection(layers="1", patterns=("*_up.*",)))
    keys = read_keys(host) | {"leadout.grafts": read_keys(out)["leadout.grafts"]}
    wanted = write_gguf(tmp_path / "wanted.gguf", keys, tensors | {UP: DONATED[UP]}, alignment=alignment)
    assert out.read_bytes() == wanted.read_bytes()


def test_each_graft_is_recorded_without_folders(tmp_path, host, donor, predictor, out):
    graft(host, donor, tmp_path / "first.gguf", Selection(patterns=(UP,)))
    graft(tmp_path / "first.gguf", predictor, out, add=True)
    first, second = map(json.loads, inspect(out).grafts)
    assert first == {
        "format": "leadout.graft.v1",
        "host": "host.gguf",
        "donor": "donor.gguf",
        "donor_name": "Giver",
        "replaced": {UP: hashlib.sha256(DONATED[UP].data).hexdigest()},
        "added": {},
        "keys": [],
    }
    assert (list(second["added"]), second["keys"]) == (list(LAST_LAYER), [BLOCKS, PREDICTING])


def test_a_dry_run_reports_the_same_and_writes_nothing(host, predictor, out):
    planned = graft(host, predictor, out, add=True, dry_run=True)
    assert not list(out.parent.iterdir())
    assert vars(planned) == vars(graft(host, predictor, out, add=True)) | {"files": []}
    with pytest.raises(OptionError, match="--out"):
        graft(host, predictor, None)


def test_another_shape_is_refused(tmp_path, host, out):
    donor = write_gguf(tmp_path / "donor.gguf", model_keys(), DONATED | {UP: made("Q8_0", 512, 1)})
    with pytest.raises(ModelError, match=rf"{UP} does not fit: its shape is \[512, 1\]"):
        graft(host, donor, out)


def test_a_larger_model_is_refused_for_its_shapes_and_not_its_extra_layers(tmp_path, host, out):
    tensors = model_tensors(3) | {"blk.0.ffn_up.weight": made("Q8_0", 256, 4)}
    with pytest.raises(ModelError, match="does not fit"):
        graft(host, write_gguf(tmp_path / "larger.gguf", model_keys(3), tensors), out)


def test_weights_never_meet_anothers_scale(tmp_path, host, out):
    scaled = write_gguf(tmp_path / "s.gguf", model_keys(), DONATED | {"blk.1.ffn_up.scale": made("F32", 1)})
    for receiver, giver in ((host, scaled), (scaled, host)):
        with pytest.raises(ModelError, match="belong together"):
            graft(receiver, giver, out, Selection(patterns=(UP,)))


def test_what_stays_the_hosts_is_reported(tmp_path, out):
    bias = {"blk.0.ffn_up.bias": made("F32", 2)}
    host = write_gguf(tmp_path / "h.gguf", model_keys() | {HEADS: u32(4)}, model_tensors() | bias)
    result = graft(host, write_gguf(tmp_path / "d.gguf", model_keys() | {HEADS: u32(2)}, DONATED), out)
    assert result.not_in_donor == list(bias)
    assert [(kept.key, kept.a.value, kept.b.value) for kept in result.differing_settings] == [(HEADS, 4, 2)]


@pytest.mark.parametrize(
    "keys",
    [model_keys(), model_keys(2, 1), model_keys(3), model_keys() | {PREDICTING: u32(1)}],
    ids=["no counts", "both counts", "only block_count", "only nextn"],
)
def test_prediction_layers_arrive_with_their_counts(tmp_path, predictor, out, keys):
    graft(write_gguf(tmp_path / "tuned.gguf", keys, model_tensors()), predictor, out, add=True)
    assert read_tensors(out) == model_tensors() | LAST_LAYER
    assert keys_without_record(out) == model_keys(2, 1)


def test_a_donor_may_hold_the_prediction_layers_alone(tmp_path, host, out):
    graft(host, write_gguf(tmp_path / "d.gguf", model_keys(2, 1), LAST_LAYER), out, add=True)
    assert keys_without_record(out) == model_keys(2, 1)


@pytest.mark.parametrize(
    ("ours", "theirs"), [(u32s(4, 2), u32s(4, 2, 8)), (u32(4), u32s(4, 4, 8)), (u32s(4, 4), u32(4))]
)
def test_per_layer_lists_grow_with_the_layers(tmp_path, out, ours, theirs):
    host = write_gguf(tmp_path / "h.gguf", model_keys() | {HEADS: ours}, model_tensors())
    donor = write_gguf(tmp_path / "d.gguf", model_keys(2, 1) | {HEADS: theirs}, WITH_PREDICTION)
    graft(host, donor, out, add=True)
    assert read_keys(out)[HEADS] == theirs


def test_adding_an_output_matrix_changes_no_key(tmp_path, host, out):
    head = {"output.weight": made("F16", 32, 3)}
    donor = write_gguf(tmp_path / "d.gguf", model_keys(2, 1), WITH_PREDICTION | head)
    graft(host, donor, out, Selection(patterns=("output.weight",)), add=True)
    assert read_tensors(out) == model_tensors() | head
    assert keys_without_record(out) == model_keys()


@pytest.mark.parametrize(
    ("keys", "tensors", "options", "message"),
    [
        (model_keys(2, 1), WITH_PREDICTION, {"add": False}, "pass --add"),
        (model_keys(2, 1), WITH_PREDICTION, {"selection": Selection(patterns=("*.nextn.*",))}, "added whole"),
        (model_keys(2, 2), model_tensors(2, 2), {"selection": Selection(layers="3")}, "added whole"),
        (model_keys(3), WITH_PREDICTION, {}, "nextn_predict_layers does not cover"),
        (
            model_keys(2, 1),
            WITH_PREDICTION,
            {"selection": Selection(layers="0"), "keys": [BLOCKS]},
            "added whole",
        ),
        (model_keys(5), model_tensors(3), {}, "block_count of .* is 5"),
        (model_keys(1, 1), model_tensors(1, 1), {}, "layer 1 is a multi-token-prediction layer in only one"),
        (model_keys(2, 1) | {HEADS: u32s(4, 2, 2)}, WITH_PREDICTION, {}, "head_count"),
        (model_keys(2, 1) | {"llama.embedding_length": u32(64)}, WITH_PREDICTION, {}, "embedding_length"),
        (model_keys(2, 1, "qwen2"), WITH_PREDICTION, {"allow_unrelated": True}, "one architecture"),
        (model_keys(), DONATED, {}, "nothing to add"),
        (model_keys(2, 1), WITH_PREDICTION, {"keys": ["general.alignment"]}, "cannot be copied"),
        (model_keys(2, 1), WITH_PREDICTION, {"keys": ["absent"]}, "has no key"),
    ],
)
def test_tensors_and_counts_are_written_together_or_not_at_all(
    tmp_path, out, keys, tensors, options, message
):
    host = write_gguf(tmp_path / "h.gguf", model_keys() | {HEADS: u32(4)}, model_tensors())
    with pytest.raises((ModelError, OptionError), match=message):
        graft(host, write_gguf(tmp_path / "d.gguf", keys, tensors), out, **{"add": True} | options)
    assert not list(out.parent.iterdir())


def test_an_ordinary_layer_cannot_fill_the_place_of_a_prediction_layer(tmp_path, out):
    host = write_gguf(tmp_path / "h.gguf", model_keys(2, 1), model_tensors())
    with pytest.raises(ModelError, match="layer 2 is a multi-token-prediction layer"):
        graft(host, write_gguf(tmp_path / "d.gguf", model_keys(3), model_tensors(3)), out, add=True)


def test_a_named_key_is_copied_with_its_type(tmp_path, host, out):
    extra = {"llama.extra": struct.pack("<Ih", Kind.INT16, -7)}
    graft(host, write_gguf(tmp_path / "d.gguf", model_keys() | extra, DONATED), out, keys=list(extra))
    assert keys_without_record(out) == model_keys() | extra


def test_split_hosts_and_donors_work_and_keep_their_count(tmp_path, out):
    host = write_split(tmp_path, "host", model_keys(), model_tensors())
    donor = write_split(tmp_path, "donor", model_keys(2, 1), WITH_PREDICTION)
    files = graft(host[0], donor[0], out, Selection(layers="0,2"), add=True).files
    first_layer = {name: tensor for name, tensor in WITH_PREDICTION.items() if name.startswith("blk.0.")}
    assert read_tensors(*files) == model_tensors() | first_layer | LAST_LAYER
    assert {read_keys(file)["split.tensors.count"] for file in files} == {struct.pack("<Ii", Kind.INT32, 15)}
    assert gguf.GGUFReader(files[0]).fields[BLOCKS].contents() == 3
