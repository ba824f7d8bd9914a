"""The files that rccl-tests writes with -x: one record for each timing, as CSV or JSON."""

import csv
import json
import re
from collections.abc import Iterator
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveInt

from shardplan.formats.nccl_rows import Row, Run, Timing, collective_named
from shardplan.formats.quantities import Bytes
from shardplan.formats.schema import validate
from shardplan.model.errors import InputError, located

_MAX_LINE = 10_000
_JSON_KEY = re.compile(r'"inplace"\s*:', re.IGNORECASE)
_JSON_OBJECT = re.compile(r"\{[^{}]*\}")
_CSV_HEADING = re.compile(r'\binplace"? *([,;\t|])', re.IGNORECASE)

_Records = Iterator[tuple[str, dict[str, Any]]]


class _Record(BaseModel):
    """Its `ranks` are MPI's processes. A build without MPI gives `gpus` instead."""

    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)

    name: str = Field(validation_alias=AliasChoices("name", "collective"))
    nodes: PositiveInt = 1
    ranks: PositiveInt = 1
    gpus: PositiveInt = Field(validation_alias=AliasChoices("gpus", "gpusperrank"))
    size: Bytes
    inplace: bool
    time: NonNegativeFloat
    algbw: NonNegativeFloat
    busbw: NonNegativeFloat
    wrong: str = Field(pattern=r"(?i)^(\d+|n/a)$")


def has_records(text: str) -> bool:
    """Returns whether the text is such a file, and not the table that the tests print."""
    return bool(_JSON_KEY.search(text) or _CSV_HEADING.search(text))


def read_records(text: str) -> list[Run]:
    """Returns a run for each collective and set of ranks, without a last record that was cut."""
    runs: dict[tuple[str, int, int], Run] = {}
    for place, fields in _from_json(text) if _JSON_KEY.search(text) else _from_csv(text):
        with located(place):
            record = validate(_Record, {_key(key): value for key, value in fields.items()})
            collective = collective_named(record.name)
        num_ranks = record.ranks * record.gpus
        # rccl-tests may count all of a job's processes as one node, so 1 does not tell.
        num_hosts = None if record.nodes == 1 and record.ranks > 1 else record.nodes
        key = collective, num_ranks, record.nodes
        run = runs.setdefault(key, Run(collective, num_ranks, num_hosts))
        is_wrong = record.wrong.isdigit() and int(record.wrong) > 0
        timing = Timing(record.time, record.algbw, record.busbw, is_wrong, record.inplace)
        if not (run.rows and record.inplace and _awaits_in_place(run.rows[-1], record.size)):
            run.rows.append(Row(place, record.size))
        run.rows[-1].timings.append(timing)
    return list(runs.values())


def _awaits_in_place(row: Row, size: int) -> bool:
    return row.size == size and not row.timings[-1].in_place


def _key(heading: str) -> str:
    return heading.strip().lower().removeprefix("#")


def _from_json(text: str) -> _Records:
    """The objects are flat, and stand either in a list or one on each line."""
    for number, found in enumerate(_JSON_OBJECT.finditer(text), start=1):
        try:
            yield f"record {number}", json.loads(found[0])
        except json.JSONDecodeError as error:
            raise InputError(f"record {number}: not valid JSON: {error.msg}") from error


def _from_csv(text: str) -> _Records:
    header: list[str] = []
    separator = ","
    lines = text.rstrip().splitlines()
    for number, line in enumerate(lines, start=1):
        if heading := _CSV_HEADING.search(line):
            separator = heading[1]
            header = [_key(cell) for cell in _cells(line, separator)]
            continue
        cells = _cells(line, separator)
        if not header or len(cells) < 2:  # A title, or an empty row.
            continue
        if "ranks" in header and "nodes" not in header and len(cells) == len(header) + 1:
            header.insert(header.index("ranks"), "nodes")  # rccl-tests writes it with no heading.
        if len(cells) == len(header):
            yield f"line {number}", dict(zip(header, cells, strict=True))
        elif number < len(lines) or len(cells) > len(header):
            raise InputError(f"line {number}: expected {len(header)} cells, not {len(cells)}")


def _cells(line: str, separator: str) -> list[str]:
    """A line's cells, without the empty ones that a spreadsheet pads it with."""
    (cells,) = csv.reader([line[:_MAX_LINE]], delimiter=separator, skipinitialspace=True)
    while cells and not cells[-1].strip():
        cells.pop()
    return [cell.strip() for cell in cells]
