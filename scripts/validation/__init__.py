"""The rows of `scripts/validate`. A function NAME_rows yields those of the command NAME."""
