"""The errors that shardplan raises on purpose."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class ShardplanError(Exception):
    """A failure whose message is written for the user. The command line exits with status 1."""


class InputError(ShardplanError, ValueError):
    """A file or argument cannot be used. The command line exits with status 2."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Adds the place to the message of an `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error


def unknown_name(what: str, name: str, known: Iterable[str]) -> str:
    """Words a message for a name that is not among `known`, suggesting the nearest one."""
    names = list(known)
    if nearest := get_close_matches(name.lower(), names, n=1):
        return f"unknown {what} {name!r}; did you mean {nearest[0]!r}?"
    return f"unknown {what} {name!r}; expected one of: {some_of(names, 12)}"


def some_of(names: Iterable[object], limit: int = 3) -> str:
    """Lists the first few names and counts the rest."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return (", ".join(texts[:limit]) or "(none)") + rest


def check_known(what: str, names: Iterable[object], known: Collection[str]) -> None:
    """Raises `InputError`, with the nearest known name, for the first name that is not known."""
    for name in names:
        if name not in known:
            raise InputError(unknown_name(what, str(name), known))
