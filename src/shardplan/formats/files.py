"""Reading files with errors that name them, and writing files whole or not at all."""

import gzip
import hashlib
import json
import os
import tempfile
import tomllib
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shardplan.model.errors import InputError, ShardplanError

StrPath = str | os.PathLike[str]

MAX_FILE_BYTES = 2**30
"""The largest text file that is read, after unpacking."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong while a file is read into one error that names the file."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    except json.JSONDecodeError as error:
        raise InputError(f"{path}: not valid JSON: {error}") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}") from error
    except ValueError as error:
        if "integer string conversion" not in str(error):
            raise
        raise InputError(f"{path}: a number has too many digits") from error
    except RecursionError as error:
        raise InputError(f"{path}: nested too deeply") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def read_bytes(path: Path) -> bytes:
    """The file's content, unpacked if its name ends in .gz."""
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        if file.seekable():
            file.seek(MAX_FILE_BYTES)  # Measures a packed file without holding its content.
            if file.read(1):
                raise InputError(f"larger than the limit of {MAX_FILE_BYTES:,} bytes")
            file.seek(0)
        return file.read()


def read_text(path: Path) -> str:
    """A UTF-8 file's text, without a byte order mark."""
    return read_bytes(path).decode("utf-8-sig")


def read_json(path: Path) -> Any:
    """A JSON file's content. A repeated key is an error."""
    return json.loads(read_bytes(path), object_pairs_hook=_without_repeats)


@contextmanager
def content_of(input: StrPath | Mapping[str, Any]) -> Iterator[Any]:
    """A JSON file's content, with errors that name the file; or content that is given directly."""
    if isinstance(input, Mapping):
        yield dict(input)
    else:
        with reading(Path(input)):
            yield read_json(Path(input))


def read_toml(path: Path) -> dict[str, Any]:
    """A TOML file's content."""
    return tomllib.loads(read_text(path))


def is_onnx(path: Path) -> bool:
    """Every input that is not named as JSON is read as ONNX."""
    return path.suffix.lower() not in (".json", ".gz")


def sha256(path: Path) -> str:
    """The hash of a file's bytes, in hexadecimal. A folder's is that of its ONNX files."""
    if path.is_dir():
        return hashlib.sha256(
            "".join(map(sha256, sorted(path.glob("*.onnx")))).encode()
        ).hexdigest()
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def keep_inputs(output: StrPath, inputs: Iterable[object]) -> None:
    """Refuses an output that would replace an input. Inputs that are no paths are passed over."""
    paths = (Path(input) for input in inputs if isinstance(input, str | os.PathLike))
    if Path(output).resolve() in {path.resolve() for path in paths}:
        raise InputError(f"{output} is an input; choose another output")


def check_output(file: StrPath, inputs: Iterable[object]) -> None:
    """Raises `InputError` if `file` is a folder or one of the inputs."""
    keep_inputs(file, inputs)
    if Path(file).is_dir():
        raise InputError(f"{file} is a folder; name a file")


@contextmanager
def staged(folder: Path, protect: Collection[Path] = ()) -> Iterator[Path]:
    """Yields a scratch folder whose files move into `folder` once all are written.

    JSON files move last, since they describe the others. No file in `protect` is replaced.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=folder) as scratch:
            yield Path(scratch)
            files = sorted(Path(scratch).iterdir(), key=lambda file: file.suffix == ".json")
            for file in files:
                check_output(folder / file.name, protect)
                with file.open("rb") as written:
                    os.fsync(written.fileno())
            for file in files:
                file.replace(folder / file.name)
    except OSError as error:
        raise ShardplanError(f"cannot write to {folder}: {error.strerror or error}") from error


def write_text(path: Path, text: str, protect: Collection[Path] = ()) -> None:
    """Writes a file whole or not at all, and never over one in `protect`."""
    with staged(path.absolute().parent, protect) as scratch:
        (scratch / path.absolute().name).write_text(text, encoding="utf-8")


def write_json(path: Path, document: Any, protect: Collection[Path] = ()) -> None:
    """Writes a JSON file whole or not at all, and never over one in `protect`."""
    with staged(path.absolute().parent, protect) as scratch:
        dump_json(scratch / path.absolute().name, document)


def dump_json(path: Path, document: Any) -> None:
    """Writes in place, for a file in a `staged` folder."""
    path.write_text(format_json(document) + "\n", encoding="utf-8")


def format_json(document: Any, depth: int = 3, margin: str = "") -> str:
    """Indents only the outer levels, so that a node or a step takes one line."""
    items = list(document.values()) if isinstance(document, dict) else document
    is_table = isinstance(document, list) and any(isinstance(i, dict | list) for i in items[:1])
    if not depth or not document or not (isinstance(document, dict) or is_table):
        return json.dumps(document, allow_nan=False, ensure_ascii=False)
    inner = margin + "  "
    lines = [format_json(item, depth - 1, inner) for item in items]
    if isinstance(document, dict):
        keys = (json.dumps(str(key), ensure_ascii=False) for key in document)
        lines = [f"{key}: {line}" for key, line in zip(keys, lines, strict=True)]
    opening, closing = "{}" if isinstance(document, dict) else "[]"
    return f"{opening}\n{inner}" + f",\n{inner}".join(lines) + f"\n{margin}{closing}"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document = dict(pairs)
    if len(document) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise InputError(f"the key {key!r} appears twice in one object")
            seen.add(key)
    return document


def as_paths(given: StrPath | Iterable[StrPath] | None) -> list[Path]:
    """The files of an argument that takes none, one or several."""
    return [Path(given)] if isinstance(given, str | os.PathLike) else [*map(Path, given or ())]
