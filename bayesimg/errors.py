"""The exceptions and warnings that users see."""


class InputError(ValueError):
    """Input that cannot be used. The message says what was expected and what was found."""


class ShardWritten(Exception):  # noqa: N818
    """A shard has stored its results, at the path that this holds, which ends its run."""


class AnalysisWarning(UserWarning):
    """A warning about a workflow's input or result. `strict=True` makes it an `InputError`."""
