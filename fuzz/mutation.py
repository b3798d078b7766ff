"""Changing bytes nearly always breaks JSON, and the code behind the JSON parser is then never reached."""

import json
import random
import re

_BEFORE_VALUE = re.compile(r'": ?')
_VALUES = [
    "null",
    "true",
    "-1",
    "0.5",
    "1e999",
    "9" * 30,
    '""',
    '"x"',
    '"\\ud800"',
    "[]",
    "{}",
    "[null]",
    "[[]]",
    "[{}]",
]
_decode = json.JSONDecoder().raw_decode


def swap_value(data, seed):
    """Puts an odd value, or another of the input's own, in place of one. None if there is none to replace."""
    choose, text = random.Random(seed).choice, data.decode("latin-1")
    starts = [found.end() for found in _BEFORE_VALUE.finditer(text)]
    try:
        (start, end), other = ((at, _decode(text, at)[1]) for at in (choose(starts), choose(starts)))
    except (IndexError, ValueError, RecursionError):
        return None
    return (text[:start] + choose([choose(_VALUES), text[slice(*other)]]) + text[end:]).encode("latin-1")
