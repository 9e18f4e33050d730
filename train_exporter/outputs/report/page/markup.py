"""HTML in which a string is text unless it was made here."""

from __future__ import annotations

from html import escape

from train_exporter.system.terminal import printable


class Markup(str):
    """Already safe."""


def tag(name: str, /, *children: str, **attributes: object) -> Markup:
    """`class_` is `class`, and `aria_label` is `aria-label`. An attribute of None or False is left out."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(printable(str(value)))}"'
        for key, value in attributes.items()
        if value is not None and value is not False
    )
    return Markup(f"<{name}{written}>{joined(*children)}</{name}>")


def joined(*children: str) -> Markup:
    return Markup("".join(child if isinstance(child, Markup) else escape(printable(child)) for child in children))
