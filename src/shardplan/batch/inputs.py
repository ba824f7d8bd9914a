"""The files, cases and generated graphs that a suite names."""

import glob
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from shardplan.batch.references import files_behind
from shardplan.batch.runs import File, Generated, Input
from shardplan.batch.schema import GeneratorSchema, InputSchema
from shardplan.formats.files import read_json, reading
from shardplan.model.errors import InputError

_DATA = "{data}/"
_FILE_SUFFIXES = (".csv", ".gz", ".json", ".npz", ".onnx", ".safetensors", ".toml")


@dataclass(frozen=True)
class Folders:
    """Where a suite's paths start: beside the suite or, after "{data}/", in the data folder."""

    suite: Path
    data: Path | None
    _hashed: dict[Path, File] = field(default_factory=dict)

    def split(self, path: str) -> tuple[Path, str]:
        if not path.startswith(_DATA):
            return self.suite, path
        if self.data is None:
            raise InputError(f"{path!r} needs a data folder; give it with --data")
        return self.data, path.removeprefix(_DATA)

    def matches(self, pattern: str) -> dict[str, Path]:
        """The files that match, by their path from the folder."""
        folder, rest = self.split(pattern)
        # Path.glob refuses absolute patterns.
        names = glob.glob(rest, root_dir=folder, recursive=True) or [rest]  # noqa: PTH207
        found = {name: folder / name for name in sorted(names) if (folder / name).is_file()}
        if not found:
            raise InputError(f"no file matches {rest!r} in {folder}")
        return found

    def find_files(self, value: Any) -> Any:
        """An option's value, with a `File` in place of each file's name."""
        if isinstance(value, list):
            return [self.find_files(item) for item in value]
        if not isinstance(value, str) or not value.lower().endswith(_FILE_SUFFIXES):
            return value
        path = Path(*self.split(value))
        if path not in self._hashed:
            self._hashed[path] = File.at(path)
        return self._hashed[path]


def read_inputs(entry: InputSchema, folders: Folders) -> Iterator[Input]:
    """The inputs of one entry. Its label replaces the name of one file, and precedes others."""
    files = folders.matches(entry.path) if entry.path else {}
    if entry.generate:
        inputs = _generated(entry.generate)
    elif entry.cases:
        inputs = (case for name, path in files.items() for case in _cases(name, path))
    else:
        inputs = (Input(name, File.at(path)) for name, path in files.items())
    is_single = len(files) == 1 and not entry.cases
    for input in inputs:
        name = input.name
        if entry.label:
            name = entry.label if is_single else f"{entry.label}/{name}"
        yield Input(
            name, input.content, {**input.attributes, **entry.attributes}, _references(input)
        )


def _references(input: Input) -> tuple[File, ...]:
    if isinstance(input.content, Generated):
        return ()
    content = input.content.path if isinstance(input.content, File) else input.content
    return tuple(map(File.referred_to, files_behind(content)))


def _generated(spec: GeneratorSchema) -> Iterator[Input]:
    for nodes, ccr, seed in product(spec.nodes, spec.ccr, spec.seeds):
        graph = Generated(nodes, ccr, seed, spec.bandwidth)
        yield Input(f"random-n{nodes}-ccr{ccr:g}-s{seed}", graph, {"nodes": nodes, "ccr": ccr})


def _cases(name: str, path: Path) -> list[Input]:
    with reading(path):
        cases = read_json(path)
        if not (cases and isinstance(cases, list) and all(isinstance(c, Mapping) for c in cases)):
            raise InputError("`cases` needs a JSON list of objects")
    return [Input(f"{name}#{case.get('id', index)}", case) for index, case in enumerate(cases)]
