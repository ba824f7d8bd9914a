"""The check on this machine's memory, before arrays are read or made."""

import psutil

from shardplan.model.errors import InputError
from shardplan.model.units import format_bytes


def require_memory(size: int, advice: str) -> None:
    """Refuses what would take more memory than this machine has free."""
    if size > (available := psutil.virtual_memory().available):
        raise InputError(
            f"this takes about {format_bytes(size)} of memory, and "
            f"{format_bytes(available)} is free; {advice}"
        )
