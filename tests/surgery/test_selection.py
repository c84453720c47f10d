import pytest
from surgery.handmade import model_tensors

from leadout.errors import OptionError
from leadout.surgery import Selection
from leadout.surgery.selection import category_of

NAMES = list(model_tensors(12))


@pytest.mark.parametrize(
    ("category", "names"),
    [
        ("skeleton", "blk.0.attn_q.weight blk.0.attn_output.weight blk.1.attn_qkv.bias"),
        ("organs", "blk.0.ffn_up.weight blk.0.ffn_gate_inp.weight blk.0.ffn_down_exps.weight"),
        ("embed", "token_embd.weight output.weight"),
        (
            "norm",
            "output_norm.weight blk.0.attn_q_norm.weight blk.0.ffn_norm.weight blk.2.nextn.enorm.weight",
        ),
        ("adapters", "blk.0.attn_q.weight.lora_a blk.0.ffn_norm.weight.lora_b"),
        ("unknown", "rope_freqs.weight blk.0.ssm_a blk.0.time_mix_output.weight blk.0.abnormal.weight"),
    ],
)
def test_categories_go_by_whole_words(category, names):
    assert {category_of(name) for name in names.split()} == {category}


def test_criteria_of_one_kind_add_up_and_kinds_narrow_each_other():
    selection = Selection(("attention", "ffn"), "1, 10-11", ("*_q.*", "*_up.weight"))
    expected = [f"blk.{layer}.{name}.weight" for layer in (1, 10, 11) for name in ("attn_q", "ffn_up")]
    assert selection.choose(NAMES, "it") == expected


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        (Selection(categories=("liver",)), "not a category"),
        (Selection(categories=("norm", "adapters")), "matches the category adapters$"),
        (Selection(patterns=("*.ffn_up.*", "ffn_down")), "matches the pattern 'ffn_down'$"),
        (Selection(categories=("embed", "norm"), layers="0"), "category embed together with"),
        (Selection(layers="12"), "matches the layers 12"),
        (Selection(layers="8-12"), "past the last of it, which is 11"),
        *((Selection(layers=text), "not numbers or ranges") for text in ("", "3-1", "-1", "1,,2", "one")),
    ],
)
def test_a_slip_in_a_selection_is_refused(selection, message):
    with pytest.raises(OptionError, match=message):
        selection.choose(NAMES, "it")
