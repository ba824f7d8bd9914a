"""The other files that an input refers to, such as a model's external data."""

import glob
import mmap
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardplan.formats.files import is_onnx, read_json, reading
from shardplan.model.errors import InputError

_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])")
"""How protobuf writes the key "location" of a tensor's external data, and its value's length."""
_SUFFIXES = (".json", ".safetensors", ".toml")
_LARGEST_JSON = 2**24
"""Bytes. A larger problem lists all that it has, and is too slow to read for each resumed batch."""


def files_behind(input: Path | Mapping[str, Any]) -> list[Path]:
    """Those that exist, for an input file or for the content of one. They are in a fixed order."""
    if isinstance(input, Mapping):
        paths = list(_named_in(input, Path()))
    elif is_onnx(input):
        paths = [input.parent / name for name in _external_data(input)]
    else:
        paths = []
        if input.stat().st_size <= _LARGEST_JSON:
            with suppress(InputError), reading(input):  # The run will report a bad input.
                paths = list(_named_in(read_json(input), input.parent))
    return [path for path in dict.fromkeys(paths) if path.is_file()]


def _external_data(model: Path) -> list[str]:
    """Searches the bytes, since parsing would load the weights that the file holds itself."""
    if not model.stat().st_size:
        return []
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        spans = [(match.end(), _varint(match[1])) for match in _LOCATION.finditer(content)]
        names = {content[start : start + length] for start, length in spans}
    return sorted(name.decode(errors="replace") for name in names if b"\0" not in name)


def _varint(encoded: bytes) -> int:
    return sum((byte & 0x7F) << (7 * place) for place, byte in enumerate(encoded))


def _named_in(document: Any, folder: Path) -> Iterator[Path]:
    """The files that the top-level values of a problem name, such as `arrays` and `cluster`."""
    for value in document.values() if isinstance(document, Mapping) else ():
        if isinstance(value, str) and "\0" not in value:
            for name in sorted(glob.glob(value, root_dir=folder)) or [value]:  # noqa: PTH207
                if name.lower().endswith(_SUFFIXES):
                    yield folder / name
