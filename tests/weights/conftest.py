import json
import shutil

import pytest


@pytest.fixture
def edited(tiny_model, tmp_path):
    """A copy of the tiny model, in which `edited(config={...})` updates keys of config.json, and so on."""
    folder = shutil.copytree(tiny_model, tmp_path / "model")

    def edit(**files):
        for stem, changes in files.items():
            path = folder / f"{stem}.json"
            path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
        return folder

    return edit


@pytest.fixture(scope="session")
def awkward_texts():
    return [
        "",
        " ",
        "  two leading, three trailing   ",
        "tabs\tand\r\nline ends\n\n\n  indented",
        "It's 1234567.89, they'VE said; we'll pay   12 or ½",
        "naïve café, cafe\u0301, Straße, 東京, привет, नमस्ते",
        "🚴‍♀️ 🦙 \ufffd \u00a0\u00ad \u200b",
        "<|im_start|>user\n hi <|im_end|><|im_end",
        "def f(x):\n    return x**2  # a/b\n",
    ]
