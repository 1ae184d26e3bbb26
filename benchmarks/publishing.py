"""Puts results into the page on performance."""

from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"


def publish(blocks):
    """Replace the text between `<!-- name -->` and `<!-- /name -->`, for each name."""
    page = DOCS / "performance.md"
    text = page.read_text()
    for name, block in blocks.items():
        start, end = f"<!-- {name} -->\n", f"<!-- /{name} -->"
        text = text[: text.index(start) + len(start)] + block + text[text.index(end) :]
    page.write_text(text)
