"""How long a first training step takes in a new process, with an empty kernel cache and then with a warm one."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import workloads
from programs import PROGRAMS, Shape
from tables import Table, dtype_name, figure


def report(names: Sequence[str], shape: Shape) -> bool:
    """Prints the table, and returns whether every program ran."""
    caption = "Seconds for the first forward and backward call in a new process, and for `import softfuse` before it."
    table = Table(shape, caption, ["program", "import", "empty cache", "warm cache", "files built when warm"])
    succeeded = True
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            cache = Path(folder)
            try:
                _, cold = _in_new_process(name, shape, cache)
                before = _files(cache)
                importing, warm = _in_new_process(name, shape, cache)
            except subprocess.CalledProcessError as error:
                cause = error.stderr.strip().rpartition("\n")[2] or f"exit status {error.returncode}"
                table.row([name, f"failed {table.note(cause[:200])}"])
                succeeded = False
            else:
                table.row([name, *map(figure, (importing, cold, warm)), str(len(_files(cache) - before))])
    table.close()
    return succeeded


def _files(cache: Path) -> set[tuple[Path, int]]:
    return {(path, path.stat().st_mtime_ns) for path in cache.rglob("*") if path.suffix in (".so", ".py", ".cubin")}


def _in_new_process(name: str, shape: Shape, cache: Path) -> list[float]:
    caches = {"SOFTFUSE_CACHE_DIR": str(cache / "softfuse"), "TRITON_CACHE_DIR": str(cache / "triton")}
    command = [sys.executable, __file__, name, json.dumps({**vars(shape), "dtype": dtype_name(shape)})]
    result = subprocess.run(command, env={**os.environ, **caches}, capture_output=True, text=True, check=True)
    return json.loads(result.stdout.splitlines()[-1])


def _time_here(name: str, shape: Shape) -> tuple[float, float]:
    args = workloads.inputs(name, shape)
    start = time.perf_counter()
    import softfuse

    imported = time.perf_counter()
    workloads.train(softfuse.fuse(PROGRAMS[name].fn), args)()
    if shape.device == "cuda":
        torch.cuda.synchronize()
    return imported - start, time.perf_counter() - imported


if __name__ == "__main__":
    fields = json.loads(sys.argv[2])
    print(json.dumps(_time_here(sys.argv[1], Shape(**{**fields, "dtype": getattr(torch, fields["dtype"])}))))
