"""ONNX Runtime's per-node memory statistics, and its "limit,file" budget setting."""

import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import mmh3

from shardplan.formats.files import read_text, reading
from shardplan.formats.quantities import MAX_BYTES
from shardplan.model.errors import InputError

_SIZES = ["input_sizes", "initializers_sizes", "total_dynamic_sizes", "total_temp_allocations"]
_COLUMNS = ["name", *_SIZES]


def row_name(name: str | None, op_type: str, tensors: Sequence[str]) -> str:
    """The key of a node's row. `tensors` are its input names, then its output names."""
    digest = 0
    for tensor in tensors:
        digest = mmh3.hash128(tensor, digest % 2**32, x64arch=False, signed=False)
    return f"{name or op_type}_{digest % 2**64}"


def read_stats(path: Path) -> dict[str, int]:
    """Each row's charge, which is the sum of its four columns, by row name."""
    with reading(path):
        lines = read_text(path).splitlines()
        start = next((i for i, line in enumerate(lines) if "input_sizes" in line.lower()), -1)
        header = lines[start] if start >= 0 else ",".join(_COLUMNS)
        separator = max(",;\t|", key=header.count)
        columns = [cell.strip(' #"').lower() for cell in _cells(header, separator)]
        if not set(columns) >= set(_COLUMNS):
            columns = _COLUMNS
        charges = {}
        for number, line in enumerate(lines[start + 1 :], start=start + 2):
            cells = _cells(line, separator)
            if cells and not cells[0].startswith("#") and line != header:
                # Names are written unquoted, so one may hold the separator itself.
                first = columns.index("name")
                name = slice(first, first + 1 + max(0, len(cells) - len(columns)))
                cells[name] = [separator.join(cells[name])]
                row = {c: cell.strip(' "') for c, cell in zip(columns, cells, strict=False)}
                charges[row.get("name", "")] = _charge(row, number)
        if not charges:
            raise InputError("the statistics file has no rows")
    return charges


def parse_budget(setting: str, model: Path) -> tuple[int | None, Path | None]:
    """Reads `session.resource_cuda_partitioning_settings`: a limit in KiB, and a file."""
    match = re.fullmatch(r"\s*(\d{0,12})\s*,\s*([^,]*?)\s*", setting)
    if not match or re.fullmatch(r"\d+\s*([kmgt]i?b)?", match[2], re.IGNORECASE):
        raise InputError(
            f"expected a size such as 45MB, or ONNX Runtime's 'limit,file' with a whole limit in "
            f"KiB, not {setting!r}"
        )
    limit = int(match[1]) * 1024 if match[1] else None
    if not match[2]:
        return limit, None
    beside_model = model.parent / match[2]  # Where ONNX Runtime looks.
    return limit, beside_model if beside_model.exists() else Path(match[2])


def _cells(line: str, separator: str) -> list[str]:
    """Without the empty ones at the end."""
    try:
        return next(csv.reader([line.lstrip(" ").rstrip(separator + " ")], delimiter=separator), [])
    except csv.Error as error:
        raise InputError(f"not a table: {error}") from error


def _charge(row: Mapping[str, str], line: int) -> int:
    if not row.keys() >= set(_COLUMNS) or not re.search(r"_\d+$", row["name"]):
        raise InputError(f"line {line}: expected a name that ends in its hash, and four sizes")
    for size in (row[column] for column in _SIZES):
        if not re.fullmatch(r"\s*\d{1,16}(\.0{1,2})?\s*", size) or float(size) > MAX_BYTES:
            raise InputError(f"line {line}: {size!r} is not a plain whole number of bytes")
    return sum(int(float(row[column])) for column in _SIZES)
