import os
import struct
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from surgery.handmade import (
    Kind,
    Made,
    Type,
    made,
    model_keys,
    model_tensors,
    text,
    u32,
    write_gguf,
    write_split,
)

from leadout.errors import LeadoutError, ModelError
from leadout.surgery import diff, graft, inspect
from leadout.surgery.reports import describe
from leadout.weights import gguf_header


def start(tensors, keys):
    return struct.pack("<4sIQQ", b"GGUF", 3, tensors, keys)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"GGML" + bytes(64), "not a GGUF file"),
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "version 1"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "little-endian"),
        (start(2**60, 0), "at most"),
        (start(2**20, 0), "at most 131072"),
        (start(0, 1) + struct.pack("<Q", 2**62), "ends inside its header"),
        (start(0, 1) + text("k") + struct.pack("<II", 99, 0), "value of type 99"),
        (start(0, 1) + text("k") + struct.pack("<IIQ", Kind.ARRAY, Kind.UINT8, 2**40), "at most"),
        (start(0, 2) + 2 * (text("k") + u32(1)), "holds 'k' twice"),
        (start(0, 1) + text("general.alignment") + u32(0), "alignment"),
        (start(1, 0) + text("t") + struct.pack("<I", 2**31), "dimensions"),
    ],
)
def test_absurd_headers_are_refused(tmp_path, content, message):
    (tmp_path / "bad.gguf").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        inspect(tmp_path / "bad.gguf")


def test_the_limit_on_items_covers_all_lists_together(tmp_path, monkeypatch):
    monkeypatch.setattr(gguf_header, "MAX_ITEMS", 100)
    sixty = struct.pack("<IIQ", Kind.ARRAY, Kind.UINT8, 60) + bytes(60)
    inspect(write_gguf(tmp_path / "one.gguf", {"a": sixty}, {}))
    with pytest.raises(ModelError, match="at most 100"):
        inspect(write_gguf(tmp_path / "two.gguf", {"a": sixty, "b": sixty}, {}))


@pytest.mark.parametrize(
    ("tensors", "offsets", "message"),
    [
        ({"a": made("F32", 16), "b": made("F32", 8)}, {"b": 32}, "b overlaps"),
        ({"a": made("F32", 8)}, {"a": 2**63}, "ends before a"),
        ({"a": Made(Type.F32, (2**40, 2**40), b"")}, {}, "ends before a"),
        ({"a": made("F32", 1)}, {"a": 4}, "not aligned"),
        ({"a": Made(Type.Q8_0, (16, 2), bytes(34))}, {}, "not whole blocks"),
        ({"a": Made(999, (1,), bytes(4))}, {}, "type 999"),
        ({"a\x1b[2J": made("F32", 1)}, {}, r"'a\\x1b\[2J' is not"),
        ({"a" * 201: made("F32", 1)}, {}, "1 to 200 bytes"),
    ],
)
def test_impossible_tensors_are_refused(tmp_path, tensors, offsets, message):
    with pytest.raises(ModelError, match=message):
        inspect(write_gguf(tmp_path / "bad.gguf", {}, tensors, offsets=offsets))


def test_a_repeated_tensor_is_refused(host):
    host.write_bytes(host.read_bytes().replace(b"blk.1.attn_q", b"blk.0.attn_q"))
    with pytest.raises(ModelError, match="twice"):
        inspect(host)


def test_what_is_no_file_is_refused_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in (("pipe", "not a plain file"), (".", "not a plain file"), ("none", "cannot read")):
        with pytest.raises(ModelError, match=message):
            inspect(tmp_path / name)


def test_a_file_cut_anywhere_is_refused(host):
    last = inspect(host).tensors[-1]
    original = host.read_bytes()

    @given(st.integers(4, last.offset + last.size - 1))
    def cut(size):
        host.write_bytes(original[:size])
        with pytest.raises(ModelError, match="truncated"):
            inspect(host)

    cut()


def test_a_garbled_header_is_handled_or_refused(tmp_path, host):
    donor = write_gguf(tmp_path / "donor.gguf", model_keys(2, 1), model_tensors(2, 1))
    original, header_size = donor.read_bytes(), inspect(donor).tensors[0].offset

    @settings(max_examples=200)
    @given(st.integers(0, header_size - 1), st.integers(0, 255))
    def garble(place, byte):
        donor.write_bytes(original[:place] + bytes([byte]) + original[place + 1 :])
        with suppress(LeadoutError):
            describe(inspect(donor))
            describe(diff(host, donor))
            describe(graft(host, donor, None, add=True, dry_run=True))

    garble()


def test_any_part_names_a_split_model(tmp_path, host):
    for part in write_split(tmp_path, "split", model_keys(), model_tensors()):
        assert diff(host, part).identical


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda parts: parts[2].unlink() or parts[0], "cannot read .*00003-of-00003"),
        (lambda parts: parts[0].rename(parts[0].with_name("renamed.gguf")), "one of 3 parts"),
        (lambda parts: parts[2].write_bytes(parts[1].read_bytes()) and parts[0], "is not part 3 of 3"),
    ],
)
def test_an_incomplete_split_model_is_refused(tmp_path, spoil, message):
    with pytest.raises(ModelError, match=message):
        inspect(spoil(write_split(tmp_path, "split", model_keys(), model_tensors())))


def test_a_part_of_another_split_is_refused(tmp_path):
    parts = write_split(tmp_path, "split", model_keys(), model_tensors())
    write_split(tmp_path, "deeper", model_keys(3), model_tensors(3))[2].replace(parts[2])
    with pytest.raises(ModelError, match="declares 10 tensors, and its parts hold 14"):
        inspect(parts[0])
