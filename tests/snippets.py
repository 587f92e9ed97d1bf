"""The blocks of code in the README and the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).absolute().parent.parent
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


def blocks(page, language):
    text = (ROOT / page).read_text()
    return re.findall(f"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def sides_of(diff):
    """Returns the text before and after the change."""
    return [
        "".join(line[1:] or "\n" for line in diff.splitlines(True) if not line.startswith(other))
        for other in "+-"
    ]
