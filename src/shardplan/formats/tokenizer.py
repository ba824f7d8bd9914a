"""Text to token ids and back, with a Hugging Face `tokenizer.json`."""

from pathlib import Path
from typing import Any

from shardplan.formats.files import read_text, reading
from shardplan.model.errors import InputError

_UNFINISHED = "\ufffd"
"""What stands for a character whose other bytes are in the next token."""


def read_tokenizer(path: Path) -> Any:
    """The tokenizer, with `encode` and `decode`, in a file, or in a folder's `tokenizer.json`."""
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise InputError("text needs a tokenizer: pip install 'shardplan[text]'") from None
    file = path / "tokenizer.json" if path.is_dir() else path
    with reading(file):
        content = read_text(file)
        try:
            tokenizer: Any = Tokenizer.from_str(content)
            # From version 1 of the library on, only a compiled tokenizer encodes.
            return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # The library raises no narrower class.
            raise InputError(f"not a tokenizer.json: {error}") from error


class TextStream:
    """Turns ids into text as they come. Without a tokenizer, the text lists the ids."""

    def __init__(self, tokenizer: Any) -> None:
        self.text = ""
        self._tokenizer = tokenizer
        self._ids: list[int] = []
        self._shown = 0

    def add(self, token: int) -> str:
        """The text that this token completes."""
        self._ids.append(token)
        ids = self._ids
        self.text = self._tokenizer.decode(ids) if self._tokenizer else ",".join(map(str, ids))
        return "" if self.text.endswith(_UNFINISHED) else self.rest()

    def rest(self) -> str:
        """The text that was not yet handed out."""
        piece = self.text[self._shown :]
        self._shown = len(self.text)
        return piece
