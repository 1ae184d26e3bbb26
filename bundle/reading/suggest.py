"""The names that someone who got one wrong may have meant."""

import difflib
from bisect import bisect_left
from collections.abc import Mapping, Sequence

# Comparing is slow, so in a long list only the names that sort nearby are compared.
_NEIGHBOURS = 1000


def near_matches(wanted: str, names: Sequence[str], by_variable: Mapping[str, str]) -> list[str]:
    """Up to three of the sorted `names`: by variable name, by containing it, or by spelling."""
    wanted = wanted.removesuffix(":0")
    if wanted and wanted in by_variable:
        return [by_variable[wanted]]
    containing = sorted((name for name in names if wanted in name), key=len)[:3]
    at = bisect_left(names, wanted)
    nearby = names[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS]
    return containing or difflib.get_close_matches(wanted, nearby)
