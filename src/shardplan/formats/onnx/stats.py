"""ONNX Runtime's per-node memory statistics, and its "limit,file" budget setting."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

import mmh3

from shardplan.formats.files import read_text, reading
from shardplan.formats.quantities import MAX_BYTES
from shardplan.model.errors import InputError

_NUM_SIZES = 4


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
        header = next((i for i, line in enumerate(lines) if "input_sizes" in line.lower()), -1)
        sample = lines[header] if header >= 0 else ","
        separator = max(",;\t|", key=sample.count)
        charges = {}
        for number, line in enumerate(lines[header + 1 :], start=header + 2):
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            while cells and not cells[-1].strip():
                cells.pop()
            if cells and not cells[0].startswith("#") and line != sample:
                # Names are written unquoted, so one may hold the separator itself.
                name = separator.join(cells[:-_NUM_SIZES]).strip()
                charges[name] = _charge(name, cells[-_NUM_SIZES:], number)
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


def _charge(name: str, sizes: list[str], line: int) -> int:
    if not re.search(r"_\d+$", name):
        raise InputError(f"line {line}: expected a name that ends in its hash, then four sizes")
    for size in sizes:
        if not re.fullmatch(r"\s*\d{1,16}(\.0{1,2})?\s*", size) or float(size) > MAX_BYTES:
            raise InputError(f"line {line}: {size!r} is not a plain whole number of bytes")
    return sum(int(float(size)) for size in sizes)
