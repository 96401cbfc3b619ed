"""Text on the disk: reads that unpack and are limited in size, and writes that are atomic."""

import bz2
import contextlib
import gzip
import io
import lzma
import os
import shutil
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

FilePath = str | os.PathLike[str]

MAX_FILE_BYTES = 2**29
_PIECE = 2**18
# Unpacked text beyond this size is measured before any more of it is kept.
_KEPT_UNMEASURED = 2**25
# For each suffix, the first bytes of such a file, and its module.
_COMPRESSIONS: dict[str, tuple[bytes, Any]] = {
    ".gz": (b"\x1f\x8b", gzip),
    ".xz": (b"\xfd7zXZ\0", lzma),
    ".bz2": (b"BZh", bz2),
}


def file_name(path: FilePath) -> str:
    """A path as it stands in a message of one line."""
    name = os.fspath(path)
    return name if name.isprintable() else repr(name)


def format_suffix(path: FilePath) -> str:
    """The suffix in lower case, after that of a compression is taken off."""
    name = Path(os.fspath(path).lower())
    return Path(name.stem).suffix if name.suffix in _COMPRESSIONS else name.suffix


def is_special(path: FilePath) -> bool:
    """Whether this is a pipe or a device, which must be written to and not replaced."""
    return os.path.exists(path) and not os.path.isfile(path)


def read_text(path: FilePath) -> str:
    """The text of a file, which is unpacked if its first bytes show it to be compressed."""
    too_large = f"{file_name(path)}: larger than {MAX_FILE_BYTES >> 20} MiB"
    if os.stat(path).st_size > MAX_FILE_BYTES:
        raise ValueError(too_large)
    with open(path, "rb") as file:
        data = b"".join(_pieces(file, too_large))
    for suffix, (magic, module) in _COMPRESSIONS.items():
        if data.startswith(magic):
            try:
                data = _unpack(data, module, f"{too_large} when unpacked")
            except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
                raise ValueError(f"{file_name(path)}: a damaged {suffix} file: {error}") from None
            break
    return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", errors="replace").read()


def _pieces(file: Any, too_large: str) -> Iterator[bytes]:
    """The bytes of a stream, which has no size to check beforehand."""
    size = 0
    while piece := file.read(_PIECE):
        if (size := size + len(piece)) > MAX_FILE_BYTES:
            raise ValueError(too_large)
        yield piece


def _unpack(data: bytes, module: Any, too_large: str) -> bytes:
    with module.open(io.BytesIO(data)) as file:
        kept, size = [], 0
        for piece in _pieces(file, too_large):
            if (size := size + len(piece)) <= _KEPT_UNMEASURED:
                kept.append(piece)
    return b"".join(kept) if size <= _KEPT_UNMEASURED else module.decompress(data)


def write_atomically(files: Mapping[FilePath, Iterable[str]]) -> None:
    """Write all of each file's text, or leave what was there as it was.

    A file is compressed if its suffix says so.
    """
    drafts: dict[FilePath, Path] = {}
    path = ""
    try:
        for path, pieces in files.items():
            if is_special(path):
                whole = io.BytesIO()
                _write(whole, path, pieces)
                Path(path).write_bytes(whole.getvalue())
                continue
            drafts[path] = Path(path).resolve().with_name(f".{uuid.uuid4().hex}.tmp")
            with open(drafts[path], "xb") as file:
                with contextlib.suppress(FileNotFoundError):
                    shutil.copymode(path, drafts[path])
                _write(file, path, pieces)
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            draft.replace(Path(path).resolve())
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()


def _write(file: Any, path: FilePath, pieces: Iterable[str]) -> None:
    _, module = _COMPRESSIONS.get(Path(path).suffix.lower(), (None, None))
    if module is gzip:
        # Without the name of the draft, which `gunzip -N` would restore.
        stream = gzip.GzipFile("", "wb", fileobj=file, mtime=0)
    else:
        stream = module.open(file, "wb") if module else contextlib.nullcontext(file)
    with stream as packed:
        packed.writelines(piece.encode() for piece in pieces)
