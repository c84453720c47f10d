"""Writing results so that a failure destroys nothing: write beside, then rename."""

import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from leadout.errors import OutputError


def require_vacant(path: Path) -> None:
    """Refuse a path that holds anything, or that could not be written. An empty folder counts as vacant."""
    with writing(path):
        if path.is_symlink() or (path.exists() and not (path.is_dir() and not any(path.iterdir()))):
            raise _taken(path)
        nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
        tempfile.TemporaryFile(dir=nearest).close()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failure of the operating system, such as a full disk, as one to write `path`."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror or error}") from error


def replace_file(path: Path, content: bytes) -> None:
    """Give `path` this content, readable by the owner alone, or leave it as it was."""
    with writing(path):
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            Path(draft).replace(path)
        finally:
            Path(draft).unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a private folder to fill, whose content becomes `path`'s only if the block ends without error."""
    require_vacant(path)
    with writing(path):
        # An empty folder may be a mounted volume or a shell's working directory, so it is never replaced.
        in_place = path.exists()
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=path if in_place else path.parent, prefix=f".{path.name}."))
        try:
            yield draft
            if in_place:
                _move_up(draft, path)
            else:
                draft.rename(path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def remove_drafts(path: Path) -> None:
    """Remove what a killed process left beside `path`. The caller must be its only writer."""
    with writing(path):
        for draft in path.parent.glob(f".{glob.escape(path.name)}.{'[a-z0-9_]' * 8}"):
            if draft.is_dir():
                shutil.rmtree(draft)
            else:
                draft.unlink()


def _move_up(draft: Path, path: Path) -> None:
    if any(entry.name != draft.name for entry in path.iterdir()):
        raise _taken(path)
    with suppress(PermissionError):  # The folder may be another user's.
        path.chmod(0o700)
    for entry in list(draft.iterdir()):
        entry.rename(path / entry.name)


def _taken(path: Path) -> OutputError:
    return OutputError(f"{path} already exists; choose another output or remove it")
