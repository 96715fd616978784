"""Faults in the user's data."""


class DataError(ValueError):
    """A fault in the input that no retry can cure. Runners carry it to the driver as it is."""


class NoRowsError(DataError):
    """The input is empty, or all its rows were skipped."""

    skipped_rows = 0


def counted(count: int, noun: str) -> str:
    """'1 null value', '9,430 null values'."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
