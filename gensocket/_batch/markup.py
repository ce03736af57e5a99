"""Pieces of HTML in which a stream's text stays text."""

import html
from collections.abc import Iterable
from typing import Any

from gensocket._base.checks import printable

_MAX_TEXT = 200
_CELL = 'style="text-align:left;white-space:pre-wrap"'


def text(value: Any, most: int = _MAX_TEXT) -> str:
    """`value` with markup escaped, and control and direction characters spelled out."""
    whole = str(value)
    return html.escape(printable(whole[:most])) + "…" * (len(whole) > most)


def heading(name: str, about: str) -> str:
    return f"<p><b><bdi>{text(name)}</bdi></b>: {text(about, 2 * _MAX_TEXT)}</p>"


def table(header: list[str], rows: Iterable[list[Any]], most: int = _MAX_TEXT) -> str:
    def line(tag: str, cells: list[Any]) -> str:
        inner = "".join(f"<{tag} {_CELL}>{text(cell, most)}</{tag}>" for cell in cells)
        return f"<tr>{inner}</tr>"

    return f"<table>{line('th', header)}{''.join(line('td', row) for row in rows)}</table>"
