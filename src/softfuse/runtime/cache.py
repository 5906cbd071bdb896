"""The disk cache of kernels. It is disposable: whatever is missing or damaged is built again."""

from __future__ import annotations

import atexit
import functools
import hashlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import filelock
import platformdirs


def directory() -> Path:
    return _usable(Path(os.environ.get("SOFTFUSE_CACHE_DIR") or platformdirs.user_cache_dir("softfuse")).absolute())


@functools.cache
def _usable(wanted: Path) -> Path:
    try:
        wanted.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=wanted).close()
        return wanted
    except OSError as error:
        message = f"softfuse cannot write to {wanted} ({error.strerror}), so kernels are rebuilt in every process."
        warnings.warn(f"{message} Set SOFTFUSE_CACHE_DIR to a folder that it can write to.", stacklevel=2)
        temporary = tempfile.mkdtemp(prefix="softfuse-")
        atexit.register(shutil.rmtree, temporary, ignore_errors=True)
        return Path(temporary)


def digest(*parts: str | bytes) -> str:
    return hashlib.sha256(b"\0".join(p.encode() if isinstance(p, str) else p for p in parts)).hexdigest()[:32]


def entry(key: str, suffix: str, build: Callable[[Path], object]) -> Path:
    """The cached file for this key. `build` writes it to the path that it is given."""
    folder = directory()
    path, checksum = folder / f"{key}{suffix}", folder / f"{key}{suffix}.sum"
    if not _is_whole(path, checksum):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with filelock.FileLock(folder / f"{key}.lock"), tempfile.TemporaryDirectory(dir=folder) as work:
            if not _is_whole(path, checksum):  # another process may have built it meanwhile
                draft = Path(work) / path.name
                build(draft)
                checksum.write_text(digest(draft.read_bytes()))
                draft.replace(path)
    return path


def _is_whole(path: Path, checksum: Path) -> bool:
    """Loading a truncated library would crash the process, so the contents are checked first."""
    try:
        return checksum.read_bytes() == digest(path.read_bytes()).encode()
    except OSError:
        return False
