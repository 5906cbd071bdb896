"""The command line."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from softfuse.observe.doctor import cache_summary, examine
from softfuse.observe.pages import amount
from softfuse.runtime import cache


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m softfuse")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="show the compiler, instructions, GPU and versions, and run a self-test")
    action = commands.add_parser("cache", help="show the size of the kernel cache, or clear it")
    action.add_argument("action", nargs="?", choices=["size", "clear"], default="size")
    options = parser.parse_args(argv)
    if options.command == "doctor":
        return _doctor()
    if options.action == "clear":
        entries = cache.entries()
        cache.remove(entries)
        print(f"Removed {len(entries)} kernels, {amount(sum(x.bytes for x in entries))}.")
    print(cache_summary())
    return 0


def _doctor() -> int:
    is_well = True
    for symptom in examine():
        print(f"{'ok' if symptom.is_well else 'FAIL':6}{symptom.topic:17}{symptom.finding}", flush=True)
        is_well &= symptom.is_well
    return int(not is_well)


if __name__ == "__main__":
    sys.exit(main())
