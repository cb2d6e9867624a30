"""Keeps names as text in a terminal or a log."""


def printable(value: object) -> str:
    """`value` as one line, with control and direction characters written as escapes."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
