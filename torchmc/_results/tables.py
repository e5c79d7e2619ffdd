"""Tables and lines of users' text, for a terminal or a notebook."""

import html
from collections.abc import Iterable

from torchmc._core.wording import printable

# A line of text, or a table's cells by row. A table has its heads in its first row and column.
Block = str | list[list[str]]


def as_text(blocks: Iterable[Block]) -> str:
    """A blank line comes before each table but one that stands first."""
    lines: list[str] = []
    for block in blocks:
        if isinstance(block, str):
            lines.append(printable(block))
            continue
        cells = [[printable(cell) for cell in row] for row in block]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        sides = [str.ljust if words else str.rjust for words in word_columns(cells)]
        lines += [""] if lines else []
        for row in cells:
            parts = zip(sides, row, widths, strict=True)
            lines.append("  ".join(side(cell, width) for side, cell, width in parts).rstrip())
    return "\n".join(lines)


def word_columns(cells: list[list[str]]) -> list[bool]:
    """Which columns are set to the left: the first, and those that begin with no number."""
    columns = list(zip(*cells, strict=True))[1:]
    return [
        True,
        *(all(not c or (c[0].isalpha() and len(c) > 3) for c in col[1:]) for col in columns),
    ]


def as_html(blocks: Iterable[Block]) -> str:
    def tagged(tag: str, text: str) -> str:
        return f"<{tag}>{html.escape(printable(text))}</{tag}>"

    def table(head: list[str], *body: list[str]) -> str:
        header = "".join(tagged("th", cell) for cell in head)
        rows = "".join(
            f"<tr>{tagged('th', label)}{''.join(tagged('td', cell) for cell in rest)}</tr>"
            for label, *rest in body
        )
        return f"<table><thead><tr>{header}</tr></thead><tbody>{rows}</tbody></table>"

    parts = (tagged("p", block) if isinstance(block, str) else table(*block) for block in blocks)
    # The two classes stop Jupyter from typesetting a name that contains dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
