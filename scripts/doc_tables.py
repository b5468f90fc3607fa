"""Write measured rows into a table of the manual."""

import re
from pathlib import Path

DOCS_DIRECTORY = Path(__file__).resolve().parent.parent / "docs"


def format_row(cells: list[str] | tuple[str, ...]) -> str:
    """Return a row of a Markdown table."""
    return f"| {' | '.join(cells)} |"


def replace_rows(page_name: str, header: str, rows: list[str]) -> None:
    """Replace the rows under `header` that have the first cell of `rows[0]`, or else append `rows`.

    A row with an empty first cell belongs to the one above it.
    """
    path = DOCS_DIRECTORY / page_name
    before, _, after = path.read_text("utf-8").partition(f"{header}\n")
    table, rest = re.fullmatch(r"((?:\|.*\n)*)((?s:.*))", after).groups()
    groups = {group.split("|")[1]: group for group in re.split(r"(?m)^(?=\| [^ |])", table)[1:]}
    groups[rows[0].split("|")[1]] = "".join(f"{row}\n" for row in rows)
    path.write_text(f"{before}{header}\n{''.join(groups.values())}{rest}", "utf-8")
