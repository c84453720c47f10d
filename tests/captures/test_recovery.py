import errno
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from captures.synthetic_traffic import assert_holds, by_name, capture, open_writer, traffic, wait_for_the_disk

from leadout.captures import assemble, recover, summarise
from leadout.errors import CaptureError, OutputError

KILLS = 50


def test_kills_lose_no_flushed_sequence_and_admit_no_torn_one(tmp_path):
    command = [sys.executable, "-m", "captures.killed_writers", tmp_path, str(KILLS)]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, check=True)
    salvaged = torn = 0
    for number in range(KILLS):
        root, flushed = tmp_path / f"capture-{number}", (tmp_path / f"flushed-{number}").read_text().split()
        sealed, recovered = summarise(root).sequences, recover(root)
        stored = by_name(assemble(root, tmp_path / f"shards-{number}"))
        assert set(flushed) <= stored.keys()
        assert len(stored) == recovered.kept
        assert not recovered.lost.keys() & stored.keys()
        for name, sequence in stored.items():
            assert_holds(sequence, traffic(name, int(name), generated=70))
        salvaged, torn = salvaged + recovered.kept - sealed, torn + len(recovered.lost)
    assert salvaged and torn


def test_recovery_sorts_the_unsealed(tmp_path):
    with open_writer(tmp_path / "live") as writer:
        for seed, name in enumerate(["whole", "torn", "unlisted"]):
            traffic(name, seed).play(writer)
        traffic("running", generated=100).rows(writer)
        wait_for_the_disk(writer)
        with pytest.raises(OutputError, match="another capture is writing"):
            recover(tmp_path / "live")
        root = shutil.copytree(tmp_path / "live", tmp_path / "crashed")
    os.truncate(root / "unsealed/finished/torn/taps.bin", 100)
    os.truncate(journal := root / "unsealed/RECEIPTS.jsonl", journal.stat().st_size - 9)
    assert recover(root).lost == {
        "running": "it was still running",
        "torn": "taps.bin has 100 bytes, not 1360",
        "unlisted": "no receipt lists it",
    }
    assert by_name(assemble(root, tmp_path / "shards")).keys() == {"whole"}


def test_a_summary_shows_rows_that_were_cut_off(tmp_path):
    root = capture(tmp_path / "capture", [traffic("a"), traffic("b", 1)])
    os.truncate(root / "part-000000/a/taps.bin", 100)
    summary = summarise(root)
    assert (summary.sequences, summary.errors) == (1, {"a": "taps.bin has 100 bytes, not 1360"})


def test_recovery_sets_damage_aside_and_keeps_the_rest(tmp_path):
    root = capture(tmp_path / "capture", [traffic(name, seed) for seed, name in enumerate("abc")])
    capture(root, [traffic("d", 4)], resume=True)
    (root / "part-000000/a/taps.bin").write_bytes(random.Random(0).randbytes(1360))
    shutil.rmtree(root / "part-000000/b")
    (root / "part-000001/FLUSH.json").write_text(json.dumps({"nonce": "other"}))
    assert "nonce" in summarise(root).errors["part-000001"]
    recovered = recover(root)
    assert (recovered.kept, list(recovered.lost)) == (1, ["a", "b", "part-000001"])
    assert "taps.bin has changed" in recovered.lost["a"]
    assert {path.name for path in root.glob("rejected/*/*")} == {"a", "part-000001"}
    assert recover(root).lost == {}
    capture(root, [traffic("a")], resume=True)
    assert by_name(assemble(root, tmp_path / "shards")).keys() == {"a", "c"}


def test_recovery_sets_aside_a_bad_sector_but_not_a_lack_of_permission(tmp_path, monkeypatch):
    def read_rows(path, *layout):
        if path.parent.name == "a":
            raise OSError(code, os.strerror(code))
        return fromfile(path, *layout)

    root = capture(tmp_path / "capture", [traffic("a"), traffic("b", 1)])
    fromfile, code = np.fromfile, errno.EACCES
    monkeypatch.setattr(np, "fromfile", read_rows)
    with pytest.raises(CaptureError, match="Permission denied"):
        recover(root)
    code = errno.EIO
    assert recover(root).lost == {"a": "the disk cannot read it"}
    assert by_name(assemble(root, tmp_path / "shards")).keys() == {"b"}
