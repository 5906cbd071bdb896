"""The user's source, with some lines marked."""

from __future__ import annotations

import ast
import functools
import linecache
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from softfuse.frontend.labels import Frame
from softfuse.observe.pages import Source

# Of a long function, only this many lines are shown on each side of a marked one.
_CONTEXT = 3


def marked_source(frames: Iterable[Frame], mark: str) -> list[Source]:
    functions: dict[tuple[str, range], list[Frame]] = defaultdict(list)
    for frame in frames:
        functions[frame.file, _function_around(frame)].append(frame)
    return [_excerpt(file, span, own, mark) for (file, span), own in functions.items()]


@functools.lru_cache(maxsize=16)
def _functions(text: str) -> list[range]:
    try:
        nodes = ast.walk(ast.parse(text))
    except (SyntaxError, ValueError):
        return []
    return [range(x.lineno, (x.end_lineno or 0) + 1) for x in nodes if isinstance(x, ast.FunctionDef | ast.Lambda)]


def _function_around(frame: Frame) -> range:
    spans = (span for span in _functions("".join(linecache.getlines(frame.file))) if frame.line in span)
    return min(spans, key=len, default=range(frame.line, frame.line + 1))


def _excerpt(file: str, span: range, frames: list[Frame], mark: str) -> Source:
    marked = {frame.line: frame.code or "(the source is not available)" for frame in frames}
    numbers = [n for n in span if n == span.start or any(abs(n - line) <= _CONTEXT for line in marked)]
    texts = [linecache.getline(file, n).rstrip() or marked.get(n, "") for n in numbers]
    lines = zip(numbers, textwrap.dedent("\n".join(texts)).split("\n"), strict=True)
    title = f"{Path(file).name}, {frames[0].function.removeprefix('torch_dynamo_resume_in_')}"
    return Source(title, [(n, text, mark if n in marked else " ") for n, text in lines])
