"""From a path to its records: folders, archives, encodings and the format that an extension gives."""

import gzip
import io
import json
import logging
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, TextIO

from leadout.errors import PromptError, first_line
from leadout.prompts.json_stream import json_records
from leadout.prompts.records import Record, prompt_columns, prompt_from
from leadout.prompts.skipping import warn
from leadout.prompts.tables import SEPARATORS, prompt_records, table_records

MAX_FILE_BYTES = 256 * 2**20
"""Of a table or plain text, which is decoded whole."""
MAX_UNPACKED_BYTES = 64 * 2**30
MAX_EXPANSION = 250
"""Logs shrink 5 to 100 times, and a run of one byte 1,000 times."""
MAX_ROW_GROUP_BYTES = 2**30
MAX_PROMPTS = 1_000_000

_FREE_EXPANSION_BYTES = 16 * 2**20
_PARQUET_BATCH = 64
_UNMARKED_ENCODINGS = ["utf-8", "windows-1252"]
_NOT_WESTERN = re.compile(r"[À-ÿ]{4}|(?:([^\0-\xa0])(?!\1)){5}|Ã[¡-º]|â€")
"""What other scripts, and UTF-8 with a stray byte, look like as Windows-1252, which takes most bytes."""
_MAX_HEADER_CHARACTERS = 2**16
_Format = Literal["json", "table", "text", "parquet"]
_FORMATS: dict[str, _Format] = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".log": "json",
    ".csv": "table",
    ".tsv": "table",
    ".parquet": "parquet",
    ".txt": "text",
    "": "text",
}
_ROTATION = re.compile(r"(?<=[a-z])[.-][0-9][0-9-]*$")
_JSON_OPENING = re.compile(r'\s*(\[\s*)*\{\s*"[^"\n]*"\s*:|\s*\[\s*"[^"\n]*"\s*,')


def read_rows(path: str | os.PathLike[str], *, field: str | None = None) -> list[dict[str, Any]]:
    """The rows of a JSON Lines, JSON, CSV, TSV or Parquet file, with all their columns.

    Each must hold a prompt. None is skipped, since a score on other rows would be another score.
    """
    file, rows = PromptFile(Path(path)), list[dict[str, Any]]()
    if file.format not in ("json", "table", "parquet"):
        raise PromptError(
            f"{path} is not a kind of file with columns. Save it as .jsonl, .json, .csv or .tsv."
        )
    for origin, record in file.records(field, whole=True):
        if isinstance(record, PromptError):
            raise record
        if not isinstance(record, dict):
            raise PromptError(f"{origin} is not an object, so it has no columns.")
        prompt_from(record, field, origin)  # Checked here, where an error can name the line.
        if len(rows) == MAX_PROMPTS:
            raise PromptError(f"{file.name} holds more than {MAX_PROMPTS:,} rows. Use a part of it.")
        rows.append(record)
    if not rows:
        raise PromptError(f"{file.name} holds no rows.")
    return rows


def files_at(path: Path) -> "list[PromptFile]":
    """A folder's files, at any depth, in the order of their names. Text counts only if there is no other."""
    if not path.is_dir():
        return [PromptFile(path)]
    names = sorted(inner.relative_to(path) for inner in path.rglob("*") if inner.is_file())
    shown = [name for name in names if not any(part.startswith(".") for part in name.parts)]
    files = [PromptFile(path / name, str(name)) for name in shown if name.suffix]
    found = [file for file in files if file.format not in (None, "text")]
    if not (found := found or [file for file in files if file.format]):
        raise PromptError(f"The folder {path} holds no .jsonl, .json, .csv, .tsv, .parquet or .txt file.")
    return found


class PromptFile:
    def __init__(self, path: Path, name: str | None = None) -> None:
        self.path, self.name = path, name or path.name
        self.fraction = 0.0
        """How much of it has been read."""
        self._packed = path.suffix.lower() == ".gz"
        plain = Path(path.name.lower().removesuffix(".gz"))
        self.format = _FORMATS.get(Path(_ROTATION.sub("", plain.name)).suffix)

    def require_readable(self) -> None:
        with self._reading():
            self.path.stat()
        if self.format is None or (self.format == "parquet" and self._packed):
            raise PromptError(
                f"{self.path} is not a kind of file that Leadout reads prompts from. "
                "Save them as .jsonl, .json, .csv, .tsv or .txt, with or without .gz, or as .parquet."
            )

    def records(self, field: str | None, *, whole: bool = False) -> Iterator[Record]:
        """Unless `whole`, they may lack what does not bear on the prompt."""
        self.require_readable()
        with self._reading(), ExitStack() as stack:
            file = stack.enter_context(self.path.open("rb"))
            if self.format == "parquet":
                yield from self._parquet_records(file, whole)
                return
            data = self._unpacked(file) if self._packed else file
            if self.format == "json":
                size = os.fstat(file.fileno()).st_size
                for record in json_records(stack.enter_context(self._json_text(data)), self.name, field):
                    self.fraction = file.tell() / size if size else 0.0
                    yield record
                return
            text = self._text(data.read(MAX_FILE_BYTES + 1))  # Bounded by reading, as a pipe has no size.
        reader = _lines if self.format == "text" else table_records if whole else prompt_records
        lines = text.count("\n") + 1
        for number, record in enumerate(reader(text, self.name, field)):
            self.fraction = number / lines
            yield record

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise PromptError(f"{self.name} is not a whole gzip file: {error}.") from None
        except UnicodeError:
            raise PromptError(f"{self.name} is not whole UTF-16 text. Save it as UTF-8.") from None
        except OSError as error:
            raise PromptError(f"Cannot read the prompt file {self.path}: {error.strerror}.") from None

    def _unpacked(self, file: io.BufferedReader) -> gzip.GzipFile:
        """Unpacking is far quicker than parsing, so a first pass refuses a bomb before any row is read."""
        data, size = gzip.GzipFile(fileobj=file), 0
        while block := data.read(2**20):
            size += len(block)
            self._require_unpacks_to(size, max(_FREE_EXPANSION_BYTES, MAX_EXPANSION * file.tell()))
        data.seek(0)
        return data

    def _require_unpacks_to(self, size: int, most: int = MAX_UNPACKED_BYTES) -> None:
        if size > MAX_UNPACKED_BYTES:
            raise PromptError(f"{self.name} unpacks to more than {MAX_UNPACKED_BYTES // 2**30} GiB.")
        if size > most:
            raise PromptError(
                f"{self.name} unpacks to more than {MAX_EXPANSION} times its size. Unpack it yourself."
            )

    def _json_text(self, data: io.BufferedReader | gzip.GzipFile) -> TextIO:
        """A byte that is not UTF-8 spoils only its own row."""
        if (opening := data.peek(8)[:8]).removeprefix(b"\xef\xbb\xbf").startswith(b"```"):
            return io.StringIO(self._text(data.read(MAX_FILE_BYTES + 1)))
        return io.TextIOWrapper(data, json.detect_encoding(opening), errors="surrogateescape")

    def _text(self, data: bytes) -> str:
        if len(data) > MAX_FILE_BYTES:
            raise PromptError(
                f"{self.name} is larger than {MAX_FILE_BYTES // 2**20} MiB. Use a part of it, or JSON Lines."
            )
        return _without_fence(decode_text(data, self.name))

    def _parquet_records(self, file: io.BufferedReader, whole: bool) -> Iterator[Record]:
        arrow, number, size = import_module("pyarrow"), 0, 0
        try:
            table = import_module("pyarrow.parquet").ParquetFile(file)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            if any(group.total_byte_size > MAX_ROW_GROUP_BYTES for group in groups):
                raise PromptError(f"{self.name} has a row group above {MAX_ROW_GROUP_BYTES // 2**20} MiB.")
            for batch in table.iter_batches(_PARQUET_BATCH, use_threads=False):
                size += batch.nbytes
                self._require_unpacks_to(size)
                for row in batch.to_pylist():
                    number += 1
                    self.fraction = number / table.metadata.num_rows
                    yield Record(f"{self.name} row {number}", row if whole else _without_nulls(row))
        except (arrow.ArrowException, OSError, ValueError) as error:
            raise PromptError(f"{self.name} cannot be read as Parquet: {first_line(error)}") from None


def decode_text(data: bytes, name: str) -> str:
    """By its byte order mark, or else as UTF-8, or else as Excel on Windows saves it."""
    from bs4.dammit import UnicodeDammit

    logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # It speaks of replacing even in empty text.
    decoded = UnicodeDammit(data, user_encodings=_UNMARKED_ENCODINGS)
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    # Where those fail, the library guesses another encoding or replaces bytes, and either changes the text.
    meant = [marked] if (marked := decoded.detector.sniffed_encoding) else _UNMARKED_ENCODINGS
    misread = encoding not in meant or (not encoding.startswith("utf") and _NOT_WESTERN.search(text))
    if text and (decoded.contains_replacement_characters or misread):
        raise PromptError(
            f"{name} is not whole UTF-8, UTF-16 or Windows-1252 text: "
            "it is cut short, mixes encodings or has another. Save it as UTF-8."
        )
    if "\0" in text:
        raise PromptError(f"{name} holds NUL bytes, as binary files do. Save it as UTF-8.")
    if not encoding.startswith("utf"):
        letters = " ".join(sorted(letter for letter in set(text) if not letter.isascii())[-20:])
        warn(f"{name} was read as {encoding}, with {letters} in it. If those are wrong, save it as UTF-8.")
    # Joining files that each begin with a byte order mark leaves marks at the start of lines.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")


def _without_nulls(value: object) -> object:
    """Parquet gives each object the keys of all the others, which would end up in tools' schemas."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value


def _without_fence(text: str) -> str:
    """Drop the Markdown fence around a file pasted from a chat, keeping its line numbers."""
    fenced = re.fullmatch(r"```\w*(\n.*\n)```\s*", text, re.DOTALL)
    return fenced[1] if fenced else text


def _lines(text: str, name: str, field: str | None) -> Iterator[Record]:
    header = text[:_MAX_HEADER_CHARACTERS].lstrip("\n").partition("\n")[0]
    if "\t" in header and prompt_columns(header.split("\t"), field):  # Excel saves such tables as .txt.
        yield from prompt_records(text, name, field)
        return
    if field is not None:
        raise PromptError(f"{name} is read as plain text, which has no columns for --field to choose from.")
    if _JSON_OPENING.match(text):
        raise PromptError(f"{name} begins like JSON, not plain text. Give it the extension .jsonl or .json.")
    first = True
    for number, match in enumerate(re.finditer(r".*\n?", text), 1):
        if line := match[0].strip():
            if first and _is_header(line):
                raise PromptError(
                    f"{name} line {number} looks like the header of a table. "
                    "Remove it, or give the file the extension .csv or .tsv."
                )
            first = False
            yield Record(f"{name} line {number}", line)


def _is_header(line: str) -> bool:
    # Cells keep their spaces, so that a sentence such as "Compare audio, text, video" is no header.
    cells = [cell.strip('"') for cell in re.split(f"[{SEPARATORS}]", line)]
    return any(cell == cell.strip() for cell in prompt_columns(cells, None))
