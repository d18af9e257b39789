"""A pandas Series, or an array, in the place of a list. pandas is never imported."""

from typing import Any

from qiln.errors import RequestError


def as_list(given: Any) -> Any:
    """By position, whatever the index, and with None for a missing value. Others pass through."""
    if hasattr(given, "columns"):  # going through a DataFrame gives the names of its columns
        raise RequestError("this is a whole table; give one of its columns, as in frame['text']")
    if not hasattr(given, "tolist"):
        return given
    if not hasattr(given, "isna"):
        return given.tolist()
    pairs = zip(given.tolist(), given.isna().tolist(), strict=True)
    return [None if is_missing else value for value, is_missing in pairs]


def as_inputs(name: str, given: Any) -> Any:
    """For prompts and texts, none of which may be missing."""
    listed = as_list(given)
    for place, value in enumerate(listed) if hasattr(given, "isna") else ():
        if value is None:
            raise RequestError(f"{name}[{place}] is missing; use dropna() or fillna() first")
    return listed
