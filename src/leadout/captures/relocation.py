"""Finding recorded paths on this machine, without leaving the folders that the user named."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath

from leadout.errors import CaptureError


@dataclass(frozen=True)
class Relocation:
    path_map: Mapping[PurePath, Path]
    root: Path | None = None
    """A frozen copy. If given, everything that assembly reads must lie in it."""

    def mapped(self, recorded: str | Path) -> Path:
        """The longest matching prefix decides."""
        path = Path(recorded)
        for old in (path, *path.parents):
            if old in self.path_map:
                return self.path_map[old] / path.relative_to(old)
        return path

    def named(self, path: Path) -> Path:
        """A path that the user gave. It is mapped only if it cannot be used as it stands."""
        if self.root is None:
            return path if path.exists() else self.mapped(path)
        inside = Path(os.path.realpath(path)).is_relative_to(self.root.resolve())
        return _confined(path if inside and path.exists() else self.mapped(path), [self.root])

    def recorded(self, path: str, tree: Path) -> Path:
        """A path found in a file of `tree`."""
        roots = [self.root] if self.root else [tree, *self.path_map.values()]
        mapped = self.mapped(path)
        return _confined(tree / mapped if mapped == Path(path) else mapped, roots)


def _confined(path: Path, roots: list[Path]) -> Path:
    try:
        real = path.resolve()
    except (RuntimeError, ValueError) as error:
        raise CaptureError(f"cannot follow the path {str(path)!r}: {error}") from error
    if not any(real.is_relative_to(root.resolve()) for root in roots):
        raise CaptureError(f"{path} leads outside {roots[0]}; if it has moved, give --path-map OLD=NEW")
    return real
