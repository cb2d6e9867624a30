"""Makes a user's text safe to show in a terminal or a log."""


def printable(value: object) -> str:
    """Returns `value` as one line, with control and text-direction characters escaped."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
