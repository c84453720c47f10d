"""Sorting tensors by their names, and choosing among them."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum
from fnmatch import fnmatchcase

from leadout.errors import OptionError


class Category(StrEnum):
    """The values name the folders of an organ directory."""

    ATTENTION = "skeleton"
    FEED_FORWARD = "organs"
    EMBEDDING = "embed"
    NORM = "norm"
    ADAPTER = "adapters"
    UNKNOWN = "unknown"


_SPELLINGS = {category.value: category for category in Category} | {
    "attention": Category.ATTENTION,
    "ffn": Category.FEED_FORWARD,
}
# In order of precedence: attn_q_norm is a norm, and attn_output is no embedding.
_WORDS = {
    Category.ADAPTER: {"lora"},
    Category.NORM: {"norm", "enorm", "hnorm", "ln", "ln1", "ln2"},
    Category.ATTENTION: {"attn"},
    Category.FEED_FORWARD: {"ffn"},
    Category.EMBEDDING: {"embd"},
}


def category_of(name: str) -> Category:
    words = set(re.split("[._]", name))
    for category, marks in _WORDS.items():
        if words & marks:
            return category
    return Category.EMBEDDING if name.startswith("output.") else Category.UNKNOWN


def layer_of(name: str) -> int | None:
    return int(match[1]) if (match := re.match(r"blk\.([0-9]+)\.", name)) else None


@dataclass(frozen=True)
class Selection:
    """A tensor is selected if it meets one criterion of each kind that is given."""

    categories: Sequence[str] = ()
    layers: str | None = None
    """Numbers and inclusive ranges, such as `0-3,8`."""
    patterns: Sequence[str] = ()
    """Shell patterns for whole names, such as `*.ffn_up.*`."""

    def __bool__(self) -> bool:
        return bool(self.categories or self.patterns) or self.layers is not None

    def choose(self, names: Collection[str], origin: str) -> list[str]:
        """A criterion that selects nothing is taken for a slip, and refused."""
        chosen = self.among(names)
        criteria = [criterion for kind in self._criteria() for criterion in kind.items()]
        for tensors, company in ((names, ""), (chosen, " together with the rest of the selection")):
            for label, holds in criteria:
                if not any(map(holds, tensors)):
                    raise OptionError(f"no tensor of {origin} matches {label}{company}")
        last = max((layer_of(name) or 0 for name in names), default=0)
        if any(layers[-1] > last for layers in self._layer_ranges().values()):
            raise OptionError(f"the layers {self.layers} go past the last of {origin}, which is {last}")
        return chosen

    def among(self, names: Collection[str]) -> list[str]:
        kinds = [kind.values() for kind in self._criteria() if kind]
        return [name for name in names if all(any(holds(name) for holds in kind) for kind in kinds)]

    def _criteria(self) -> list[dict[str, Callable[[str], bool]]]:
        return [
            {f"the category {spelling}": _in_category(spelling) for spelling in self.categories},
            {f"the layers {text}": _in_layers(layers) for text, layers in self._layer_ranges().items()},
            {f"the pattern {pattern!r}": _named_like(pattern) for pattern in self.patterns},
        ]

    def _layer_ranges(self) -> dict[str, range]:
        ranges = {}
        for text in () if self.layers is None else map(str.strip, self.layers.split(",")):
            match = re.fullmatch("([0-9]{1,9})(?:-([0-9]{1,9}))?", text)
            if not match or not (layers := range(int(match[1]), int(match[2] or match[1]) + 1)):
                raise OptionError(f"the layers {self.layers!r} are not numbers or ranges, such as 0-3,8")
            ranges[text] = layers
        return ranges


def _in_category(spelling: str) -> Callable[[str], bool]:
    if spelling not in _SPELLINGS:
        raise OptionError(f"{spelling!r} is not a category; choose from {', '.join(_SPELLINGS)}")
    return lambda name: category_of(name) == _SPELLINGS[spelling]


def _in_layers(layers: range) -> Callable[[str], bool]:
    return lambda name: (layer := layer_of(name)) is not None and layer in layers


def _named_like(pattern: str) -> Callable[[str], bool]:
    return lambda name: fnmatchcase(name, pattern)


EVERYTHING = Selection()
