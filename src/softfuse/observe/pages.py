"""Reports as plain text and as HTML. Every string in a block is text, and is escaped here."""

from __future__ import annotations

import html
import os
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple


class Code(NamedTuple):
    lines: Sequence[str]


class Source(NamedTuple):
    """Each line has its number, its text, and a mark: `FUSED`, `UNFUSED` or a space."""

    title: str
    lines: Sequence[tuple[int, str, str]]


class Table(NamedTuple):
    head: Sequence[str]
    rows: Sequence[Sequence[str]]


class Tiles(NamedTuple):
    """One of the signs of `TILE_NAMES` for each tile."""

    caption: str
    rows: Sequence[str]
    remark: str = ""


class Section(NamedTuple):
    """A page shows a `folded` one closed. Text leaves out one that is `only_on_page`."""

    title: str
    blocks: Sequence[Any]
    folded: bool = False
    only_on_page: bool = False


FUSED, UNFUSED = "|", "!"
TILE_NAMES = {"#": "full", "+": "masked", ".": "skipped"}
_MARK_NAMES = {FUSED: "fused", UNFUSED: "unfused", " ": "plain"}


class Report:
    """Prints as text in a terminal, and shows as HTML in a notebook. The wording is for people, and may change."""

    def blocks(self) -> Sequence[Any]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return as_text(self.blocks())

    def _repr_html_(self) -> str:
        style = resources.files(__package__).joinpath("page.css").read_text()
        return f'<style>{style}</style><div class="softfuse">{"".join(map(_html, self.blocks()))}</div>'

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one HTML file that needs no other."""
        head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        head += '<meta name="color-scheme" content="light dark"><title>softfuse</title>'
        page = f'<!doctype html><html lang="en"><head>{head}</head><body>{self._repr_html_()}</body></html>\n'
        Path(path).write_text(page, encoding="utf-8")


def amount(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.4g} {unit}"


def _printable(text: str) -> str:
    """Control characters could steer a terminal."""
    return "".join(c if c.isprintable() else "?" for c in text.expandtabs(4))


def as_text(blocks: Iterable[Any]) -> str:
    return "\n\n".join(filter(None, ("\n".join(map(_printable, _lines(block))) for block in blocks)))


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (textwrap.indent(line, "  ") for line in lines)


def _lines(block: Any) -> Iterator[str]:
    match block:
        case Code(lines):
            yield from lines
        case Source(title, lines):
            yield title
            yield from (f"{number:5} {mark} {text}".rstrip() for number, text, mark in lines)
        case Table(head, rows):
            widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
            for row in (head, ["-" * width for width in widths], *rows):
                yield "  ".join(map(str.ljust, row, widths)).rstrip()
        case Tiles(caption, rows, remark):
            yield f"{caption} ({', '.join(f'{sign} {name}' for sign, name in TILE_NAMES.items())}{remark}):"
            yield from _indented(rows)
        case Section(title, blocks, _, only_on_page):
            if not only_on_page:
                yield f"{title}:"
                yield from _indented(line for inner in blocks for line in _lines(inner))
        case _:
            yield block


def _escaped(text: str) -> str:
    return html.escape(_printable(text))


def _html(block: Any) -> str:
    match block:
        case Code(lines):
            return "<pre>" + "\n".join(map(_escaped, lines)) + "</pre>"
        case Source(title, lines):
            marked = (
                f'<span class="{_MARK_NAMES[mark]}"><i>{n}</i>{_escaped(text)}\n</span>' for n, text, mark in lines
            )
            return f'<p class="file">{_escaped(title)}</p><pre class="source">{"".join(marked)}</pre>'
        case Table(head, rows):
            body = "".join(f"<tr>{''.join(f'<td>{_escaped(cell)}</td>' for cell in row)}</tr>" for row in rows)
            return f"<table><tr>{''.join(f'<th>{_escaped(cell)}</th>' for cell in head)}</tr>{body}</table>"
        case Tiles(caption, rows, remark):
            legend = ", ".join(f'<b class="{name}"></b> {name}' for name in TILE_NAMES.values())
            grid = "".join(
                "<div>" + "".join(f'<b class="{TILE_NAMES[x]}"></b>' for x in row) + "</div>" for row in rows
            )
            return f'<p>{_escaped(caption)} ({legend}{_escaped(remark)})</p><div class="tiles">{grid}</div>'
        case Section(title, blocks, folded, _):
            inner = "".join(map(_html, blocks))
            return f"<details{'' if folded else ' open'}><summary>{_escaped(title)}</summary>{inner}</details>"
    return f"<p>{_escaped(block)}</p>"
