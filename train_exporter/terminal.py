"""Keeps users' text from acting as terminal commands."""


def printable(text: str) -> str:
    """One line in which control and direction-changing characters show as escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
