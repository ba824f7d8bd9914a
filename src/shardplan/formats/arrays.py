"""Named arrays in .npz files."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardplan.formats.files import StrPath, reading, staged
from shardplan.formats.free_memory import require_memory
from shardplan.model.errors import InputError

Arrays = Mapping[str, NDArray[Any]]


def read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    with reading(path), path.open("rb") as file:
        try:
            unpacked = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            require_memory(unpacked, "give smaller arrays")
            return dict(np.lib.npyio.NpzFile(file))
        except InputError:
            raise
        except (zipfile.BadZipFile, ValueError, MemoryError) as error:
            raise InputError(f"not an .npz file of plain arrays: {error}") from error


def given_arrays(given: Arrays | StrPath | None) -> Arrays | None:
    """Arrays by name, read from an .npz file if that is what was given."""
    return given if given is None or isinstance(given, Mapping) else read_arrays(Path(given))


def write_arrays(path: Path, arrays: Arrays) -> None:
    """Writes an .npz file, whole or not at all."""
    # np.savez takes names as keywords, which fails for an array named "file".
    with (
        staged(path.absolute().parent) as scratch,
        zipfile.ZipFile(scratch / path.name, "w") as npz,
    ):
        for name, array in arrays.items():
            with npz.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _plain(array))


def _plain(output: Any) -> NDArray[Any]:
    """An array that loads without pickle. What is no tensor and no stack of them becomes JSON."""
    if isinstance(output, np.ndarray):
        return output.astype(str) if output.dtype.hasobject else output
    shapes = {getattr(item, "shape", None) for item in output} if isinstance(output, list) else ()
    if len(shapes) == 1 and None not in shapes:
        return _plain(np.stack(output))
    return np.array(json.dumps(output, default=np.ndarray.tolist))
