"""The disk cache of kernels. It is disposable: whatever is missing or damaged is built again."""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import os
import re
import shutil
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import filelock
import platformdirs

_OWN_FILE = re.compile(r"([0-9a-f]{32})\.(lock|cpp|draft\.\w+|(so|py|race)(\.sum)?)")
_MOST_BYTES = 2**29
_LONGEST_WAIT = 300  # seconds
_bytes_until_trim: dict[tuple[int, Path], int] = {}  # since listing a full cache takes as long as building a kernel


def directory() -> Path:
    return _usable(Path(os.environ.get("SOFTFUSE_CACHE_DIR") or platformdirs.user_cache_dir("softfuse")).absolute())


@functools.cache
def _usable(wanted: Path) -> Path:
    """The cache holds code that is loaded, so in a folder that others may write to, it takes one of its own."""
    try:
        wanted.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(wanted.stat()):
            wanted = wanted / f"softfuse-{os.getuid()}"
            wanted.mkdir(mode=0o700, exist_ok=True)
            if not _is_private(wanted.lstat()):
                raise PermissionError(0, "others can write to it too")
        tempfile.TemporaryFile(dir=wanted).close()
        return wanted
    except OSError as error:
        message = f"softfuse cannot write to {wanted} ({error.strerror}), so kernels are rebuilt in every process."
        warnings.warn(f"{message} Set SOFTFUSE_CACHE_DIR to a folder that it can write to.", stacklevel=2)
        temporary, owner = tempfile.mkdtemp(prefix="softfuse-"), os.getpid()
        atexit.register(lambda: shutil.rmtree(temporary, ignore_errors=True) if os.getpid() == owner else None)
        return Path(temporary)


def _is_private(folder: os.stat_result) -> bool:
    return os.name != "posix" or (folder.st_uid == os.getuid() and not folder.st_mode & 0o022)


def digest(*parts: str | bytes) -> str:
    return hashlib.sha256(b"\0".join(p.encode() if isinstance(p, str) else p for p in parts)).hexdigest()[:32]


def entry(key: str, suffix: str, build: Callable[[Path], object]) -> Path:
    """The cached file for this key. `build` writes it to the path that it is given."""
    folder = directory()
    path, checksum = folder / f"{key}{suffix}", folder / f"{key}{suffix}.sum"
    if _is_whole(path, checksum):
        with contextlib.suppress(OSError):
            checksum.touch()  # which marks it as used
        return path
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / f"{key}.lock", timeout=_LONGEST_WAIT)
    with lock, tempfile.TemporaryDirectory(prefix=f"{key}.draft.", dir=folder) as work:
        if _is_whole(path, checksum):  # another process built it meanwhile
            return path
        draft = Path(work) / path.name
        build(draft)
        checksum.write_text(digest(content := draft.read_bytes()))
        draft.replace(path)
    _count(folder, len(content))
    return path


def _count(folder: Path, built_bytes: int) -> None:
    """A process trims after its first build, so that many short ones cannot overfill the cache."""
    key = (os.getpid(), folder)  # a forked worker counts anew
    _bytes_until_trim[key] = _bytes_until_trim.get(key, 0) - built_bytes
    if _bytes_until_trim[key] <= 0:
        _bytes_until_trim[key] = _MOST_BYTES // 256
        _trim()


def _trim() -> None:
    """Removes the least recently used entries while there are too many bytes, but never the newest."""
    old = entries()
    excess = sum(x.bytes for x in old) - _MOST_BYTES
    for unwanted in old[:-1]:
        if excess > 0:
            remove([unwanted])
            excess -= unwanted.bytes


class Entry(NamedTuple):
    used: float
    bytes: int
    files: list[Path]


def entries() -> list[Entry]:
    """From the least recently used. The folder may be any that the user names, so only our own files count."""
    found: dict[str, list[tuple[Path, os.stat_result]]] = defaultdict(list)
    for path in directory().glob("*"):
        if match := _OWN_FILE.fullmatch(path.name):
            with contextlib.suppress(OSError):
                status = path.stat()  # first, since another process may have removed the file
                found[match[1]].append((path, status))
    return sorted(
        Entry(max(x.st_mtime for _, x in files), sum(x.st_size for _, x in files), [path for path, _ in files])
        for files in found.values()
    )


def remove(unwanted: Iterable[Entry]) -> None:
    for path in (path for old in unwanted for path in old.files):
        # A folder is the draft of a process that was killed.
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)


def _is_whole(path: Path, checksum: Path) -> bool:
    """Loading a truncated library would crash the process, so the contents are checked first."""
    try:
        return checksum.read_bytes() == digest(path.read_bytes()).encode()
    except OSError:
        return False
