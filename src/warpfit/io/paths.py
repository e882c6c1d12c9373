"""What a file's name says, opening it as text, and errors that name it."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import IO, Any

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_DAMAGED = (ValueError, EOFError, OverflowError, zlib.error, lzma.LZMAError)


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file: the arguments of `wf.read`."""

    key: str | None = None
    modes: Any = None
    value: str | None = None
    sep: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        if self.sep in ("tab", "\\t"):
            object.__setattr__(self, "sep", "\t")
        if not (self.sep is None or (isinstance(self.sep, str) and len(self.sep) == 1)):
            raise ValueError(f"sep must be one character, not {self.sep!r}")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {self.decimal!r}")
        try:
            "".encode(self.encoding)
        except LookupError:
            raise ValueError(
                f"encoding must be like utf-8, utf-16 or cp1252, not {self.encoding!r}"
            ) from None

    def refuse_key(self) -> None:
        if self.key is not None:
            raise ValueError("it holds one unnamed array, so leave out the key")


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _OPENERS


def uncompressed(path: Path) -> Path:
    return path.with_suffix("") if is_compressed(path) else path


def extension_of(path: Path) -> str:
    return uncompressed(path).suffix.lower()


def open_file(path: Path, mode: str = "rb", **options: str) -> IO[Any]:
    return _OPENERS.get(path.suffix.lower(), open)(path, mode, **options)


@contextmanager
def open_text(path: Path, encoding: str, errors: str = "strict") -> Iterator[IO[str]]:
    """The file past any byte-order mark, with universal newlines."""
    try:
        with open_file(path, "rt", encoding=encoding, errors=errors) as text:
            if "\0" in (start := text.read(4)):
                raise UnicodeError
            text.seek(0)
            text.read(start.startswith("\ufeff"))
            yield text
    except UnicodeError:
        raise ValueError(
            f"it is not {encoding.upper()} text. Save it as UTF-8, or name its own with --encoding "
            "or encoding=, such as cp1252, or utf-16 for 'Unicode text'"
        ) from None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Errors within the block name the file."""
    try:
        if not path.is_dir():
            with path.open("rb") as file:
                start = file.read(2)
            if not start:
                raise ValueError("it is empty")
            if start == b"\x1f\x8b" and path.suffix.lower() != ".gz":
                raise ValueError("it is gzipped, so its name must end in .gz")
        yield
    except (*_DAMAGED, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # else a decompressor has raised it
            raise
        raise ValueError(f"cannot read {path}: {error}") from None
    except MemoryError as error:
        raise MemoryError(f"cannot read {path}: {str(error) or 'the memory is full'}") from None


@contextmanager
def parsing_as(kind: str) -> Iterator[None]:
    """Around another library's reader, which may raise anything on a damaged file."""
    try:
        yield
    except (MemoryError, ImportError):
        raise
    except Exception as error:
        raise ValueError(f"it is damaged, or is not {kind} ({error})") from None


def import_optional(module: str, extra: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            f"{purpose} needs {module}. Install warpfit with its extra [{extra}], or pip install "
            f"{module}",
            name=module,
        ) from None
