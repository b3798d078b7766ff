"""Numbers as spreadsheets spell them."""

import re

from stepseal.core.text import normalized

MARKS = (".", ",")
_MAX_CHARS = 40
# By decimal mark. A leading zero or plus sign marks a code, such as a postcode or a phone number.
_NUMBERS = {
    mark: re.compile(rf"-?(0|[1-9]\d*|[1-9]\d{{0,2}}([{group} ']\d{{3}})+)(\{mark}\d+)?([eE][-+]\d\d?)?", re.ASCII)
    for mark, group in zip(MARKS, reversed(MARKS), strict=True)
}
_NEGATIVE = re.compile(r"\((.+)\)|(.+)-")  # As accountants write it.


def read_number(text: str, mark: str) -> int | float | None:
    """What the text means if `mark` is the decimal mark, or None if it is then no number."""
    if len(text) > _MAX_CHARS:
        return None
    text = normalized(text, "NFKC").replace("−", "-").strip()
    if negative := _NEGATIVE.fullmatch(text):
        text = f"-{negative[1] or negative[2]}"
    if not _NUMBERS[mark].fullmatch(text):
        return None
    plain = re.sub(rf"[^-+eE\d{mark}]", "", text).replace(",", ".")
    return int(plain) if plain.lstrip("-").isdigit() else float(plain)
