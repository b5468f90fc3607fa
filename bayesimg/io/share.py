"""Locate the data files that are installed with the package."""

from pathlib import Path


def get_share_directory() -> Path:
    """Return `share`, which is inside the package in a wheel and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "share" if (package / "share").is_dir() else package.parent / "share"
