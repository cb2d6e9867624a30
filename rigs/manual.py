"""The manual's pages, and the code in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    return [code for language, code in found if language in languages]


def block(page, language, words):
    """Returns the only block of code that has these words."""
    (code,) = [code for code in blocks(page, language) if words in code]
    return code
