"""Python values as the files that cross the wire."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeAlias

from retinue.client.errors import RetinueError
from retinue.v1.common_pb2 import File

FileSource: TypeAlias = File | str | os.PathLike[str] | tuple[str, bytes]
"""A `File`, the path of a local file, or a name with its bytes."""

_MAX_BYTES = 32 << 20


def to_files(sources: Iterable[FileSource]) -> list[File]:
    # Each of these is one file, and a loop over it would give letters or halves.
    if isinstance(sources, str | bytes | os.PathLike | File | Mapping) or _is_pair(sources):
        raise TypeError("`files` must be a list, even of one file")
    return [to_file(source) for source in sources]


def to_file(source: FileSource) -> File:
    match source:
        case File() if source.id and source.data:
            # A download has both, and a request may have only one.
            return File(name=source.name, data=source.data)
        case File():
            return source
        case str() | os.PathLike():
            return _read(Path(source))
        case (name, data) if _is_pair(source):
            return File(name=name, data=bytes(data))
    raise TypeError(f"a file must be a path, a `File` or a pair of a name and bytes, not this {type(source).__name__}")


def _is_pair(value: object) -> bool:
    match value:
        case (str(), bytes() | bytearray() | memoryview()):
            return True
    return False


def _read(path: Path) -> File:
    with path.open("rb") as opened:
        data = opened.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise RetinueError("REQUEST_TOO_LARGE", f"a file may have {_MAX_BYTES >> 20} MiB, and {path.name} has more")
    # A name on disk need not be UTF-8.
    return File(name=path.name.encode(errors="replace").decode(), data=data)
