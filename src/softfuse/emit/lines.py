"""Indented source text."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from softfuse.emit.arguments import comment
from softfuse.ir.nodes import Label


class Lines:
    def __init__(self, step: str, comment_sign: str, depth: int = 0) -> None:
        self.step, self.comment_sign, self.depth = step, comment_sign, depth
        self.lines: list[str] = []
        self._cited: set[str] = set()

    def beside(self) -> Lines:
        """For the body of another function, which quotes no line again."""
        lines = Lines(self.step, self.comment_sign, depth=1)
        lines._cited = self._cited
        return lines

    def add(self, line: str) -> None:
        self.lines.append(self.step * self.depth + line)

    def cite(self, label: Label | None) -> None:
        """Quote the user's line, the first time that it comes up."""
        if label and label.code and label.place not in self._cited:
            self._cited.add(label.place)
            self.add(f"{self.comment_sign} {comment(label)}")

    @contextlib.contextmanager
    def block(self, opening: str, closing: str | None = None) -> Iterator[None]:
        self.add(opening)
        self.depth += 1
        yield
        self.depth -= 1
        if closing:
            self.add(closing)

    def __str__(self) -> str:
        return "\n".join(self.lines)
