"""The errors that shardplan raises on purpose."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

# C0, C1, the marks that reverse text, and halves of characters, which cannot be encoded.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class ShardplanError(Exception):
    """A failure whose message is written for the user. The command line exits with status 1."""

    def __str__(self) -> str:
        return "\n".join(map(printable, super().__str__().split("\n")))


class InputError(ShardplanError, ValueError):
    """A file or argument cannot be used. The command line exits with status 2."""


def printable(text: str) -> str:
    """Returns the text with its control characters escaped, so that no terminal obeys them."""
    return _CONTROL.sub(lambda control: repr(control[0])[1:-1], text)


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
    spellings = {other.casefold(): other for other in names}
    if nearest := get_close_matches(name.casefold(), spellings, n=1):
        return f"unknown {what} {name!r}; did you mean {spellings[nearest[0]]!r}?"
    return f"unknown {what} {name!r}; expected one of: {some_of(names, 12)}"


def spelled_as(name: str, known: Collection[str]) -> str:
    """Returns the one known name that differs from `name` at most in letter case, or `name`."""
    matches = [other for other in known if other.casefold() == name.casefold()]
    return matches[0] if len(matches) == 1 else name


def some_of(names: Iterable[object], limit: int = 3) -> str:
    """Lists the first few names and counts the rest."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return (printable(", ".join(texts[:limit])) or "(none)") + rest


def check_known(what: str, names: Iterable[object], known: Collection[str]) -> None:
    """Raises `InputError`, with the nearest known name, for the first name that is not known."""
    for name in names:
        if name not in known:
            raise InputError(unknown_name(what, str(name), known))
