"""Sizes, layouts, machines and caches that are far from the usual."""

import errno
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from oracle import assert_agrees, leaves, qkv, step
from programs import causal, plain
from torch.testing import assert_close

import softfuse
from softfuse.frontend import lower
from softfuse.runtime import cache, cpu, toolchain

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's processes and permissions")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    path = tmp_path / """a "cache" of one's $own"""
    monkeypatch.setenv("SOFTFUSE_CACHE_DIR", str(path))
    return path


def assert_runs(strict=True):
    args = qkv(2, 70, 8)
    assert_close(softfuse.fuse(plain, strict=strict)(*args), plain(*args))


def test_offsets_past_2_to_the_31():
    try:  # the pages between are never touched
        storage = torch.empty(2**31 + 2**27, dtype=torch.bfloat16)
    except RuntimeError:
        pytest.skip("needs 4 GiB of addresses")
    q, k, v = qkv(2, 66, 8, dtype=torch.bfloat16)
    far = (
        storage.as_strided(q.shape, (2**31 + 8, 8, 1)).copy_(q),
        storage.as_strided(k.shape, (8, 2**25, 1), 1000).copy_(k),
    )
    fused = softfuse.fuse(causal, strict=True)
    assert_close(
        step(fused, [x.requires_grad_() for x in (*far, v)]), step(fused, leaves((q, k, v.detach()))), atol=0, rtol=0
    )


@pytest.mark.parametrize("size", [1, 5, 257, 1024])
def test_head_sizes(size):
    assert_agrees(causal, qkv(1, 2, 70, size))


def test_overlapping_and_misaligned_views():
    def function(signal):
        windows = signal[1:].unfold(0, 9, 2)
        return windows, windows, windows

    fused, signal = softfuse.fuse(causal, strict=True), torch.randn(200)
    assert_agrees(lambda x: causal(*function(x)), [signal], lambda x: fused(*function(x)))


@pytest.mark.gpu
def test_a_side_stream_on_the_last_device():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        assert_agrees(causal, qkv(2, 2, 300, 64), device=device)


def test_threads_share_a_function_and_an_empty_cache(folder):
    fused, batches = softfuse.fuse(causal, strict=True), [leaves(qkv(2, 70, 8)) for _ in range(24)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(lambda args: step(fused, args), batches)), [step(causal, args) for args in batches])


def in_a_child():
    torch.set_num_threads(1)  # which PyTorch's own ops need after a fork
    assert_runs()


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.thorough)])
def test_child_processes(method):
    softfuse.fuse(plain)(*qkv(4, 300, 8))
    child = multiprocessing.get_context(method).Process(target=in_a_child)
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.thorough
def test_a_process_that_is_killed_while_compiling(folder, tmp_path):
    started, slow = tmp_path / "started", tmp_path / "slow"
    slow.write_text(f'#!/bin/sh\n[ -e "{started}" ] && exec g++ "$@"\ntouch "{started}"\nsleep 5\n')
    slow.chmod(0o700)
    script = "import torch, softfuse; x = torch.ones(2, 70, 8);"
    script += "softfuse.fuse(lambda x: (x @ x.mT).softmax(-1) @ x, strict=True)(x)"
    command, env = [sys.executable, "-c", script], os.environ | {"CXX": f"{slow} -Og"}
    with subprocess.Popen(command, env=env) as victim:
        while not started.exists() and victim.poll() is None:
            time.sleep(0.05)
        victim.send_signal(signal.SIGKILL)
    subprocess.run(command, env=env, check=True, timeout=120)
    cache.remove(cache.entries())
    assert not list(folder.iterdir())


@pytest.mark.parametrize(("script", "cause"), [("sleep 60", "did not finish"), ("echo error: no; exit 1", "error: no")])
def test_a_compiler_that_hangs_or_fails_gives_one_warning(script, cause, folder, tmp_path, monkeypatch):
    (compiler := tmp_path / "c++").write_text(f"#!/bin/sh\n{script}\n")
    compiler.chmod(0o700)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setattr(toolchain, "_PATIENCE", 0.3)
    with pytest.warns(softfuse.FallbackWarning, match=cause) as caught:
        assert_agrees(causal, qkv(2, 70, 8), softfuse.fuse(causal))
    assert sum(x.category is softfuse.FallbackWarning for x in caught) == 1


def test_a_full_disk(folder, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_text", full)
    with pytest.warns(softfuse.FallbackWarning, match="No space left"):
        assert_runs(strict=False)


def test_a_folder_that_others_can_write_to_is_not_trusted(folder):
    folder.mkdir()
    folder.chmod(0o777)
    assert_runs()
    (own,) = folder.iterdir()
    assert own.stat().st_mode & 0o777 == 0o700 and list(own.glob("*.so"))


def test_machines_with_other_instructions_have_other_entries(folder, monkeypatch):
    assert_runs()
    torch.compiler.reset()
    monkeypatch.setattr(toolchain, "instruction_flags", lambda: ("-DLANES=4",))
    assert_runs()
    assert len(list(folder.glob("*.so"))) == 2


def test_the_cache_is_bounded(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BYTES", 3500)
    keys = [cache.digest(str(n)) for n in range(5)]
    for key in (*keys[:3], keys[0], *keys[3:]):
        cache.entry(key, ".py", lambda draft: draft.write_text("#" * 1000))
        time.sleep(0.02)
    assert {path.stem for path in folder.glob("*.py")} == {keys[0], *keys[3:]}
    shutil.rmtree(folder)
    assert_runs()


def test_the_cache_is_listed_after_the_first_build_and_then_by_the_bytes_built(folder, monkeypatch):
    listed_after, entries = [], cache.entries
    monkeypatch.setattr(cache, "_MOST_BYTES", 256 * 4000)
    monkeypatch.setattr(cache, "entries", lambda: listed_after.append(len(entries())) or entries())
    for n in range(10):
        cache.entry(cache.digest(str(n)), ".py", lambda draft: draft.write_text("#" * 1000))
    assert listed_after == [1, 5, 9]
    worker = os.getpid() + 1
    monkeypatch.setattr(os, "getpid", lambda: worker)
    cache._count(cache.directory(), 1)
    assert listed_after == [1, 5, 9, 10], "a forked worker lists it after its own first build"


def test_scratch_that_cannot_be_allocated_raises(monkeypatch):
    monkeypatch.setattr(cpu, "_scratch", cpu._Scratch())
    monkeypatch.setattr(cpu, "_CACHE_LINE", 2**60)
    with pytest.raises(RuntimeError, match="allocate memory"):
        assert_runs()


def test_a_region_past_the_limit_falls_back(monkeypatch):
    def function(q, k, v):
        s = q @ k.mT
        for _ in range(30):
            s = s.tanh()
        return s.softmax(-1) @ v

    monkeypatch.setattr(lower, "MOST_OPS", 20)
    with pytest.warns(softfuse.FallbackWarning, match="limit of 20 ops"):
        assert_agrees(function, qkv(2, 70, 8), softfuse.fuse(function))


def test_a_file_that_vanishes_while_the_cache_is_listed(tmp_path, monkeypatch):
    monkeypatch.setenv("SOFTFUSE_CACHE_DIR", str(tmp_path))
    (tmp_path / f"{cache.digest('gone')}.lock").symlink_to(tmp_path / "nothing")  # listed, but without a status
    kept = cache.entry(cache.digest("kept"), ".py", lambda draft: draft.write_text("pass"))
    (entry,) = cache.entries()
    assert kept in entry.files
