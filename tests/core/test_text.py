import sys
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepseal.core.text import normalized


@pytest.mark.parametrize("form", ["NFC", "NFKC"])
@given(st.lists(st.text(max_size=25)).map(" ".join))
def test_ordinary_text_is_normalized_as_unicode_says(form, text):
    assert normalized(text, form) == unicodedata.normalize(form, text)


def test_no_mark_is_sorted_past_thirty_others():
    """That bound is what makes the time linear."""
    decomposed = ((chr(code), unicodedata.normalize("NFKD", chr(code))) for code in range(sys.maxunicode + 1))
    marks = [char for char, parts in decomposed if unicodedata.combining(parts[0])]
    assert len(marks) > 900
    for mark in marks:
        assert normalized(f"a{mark * 60}\u0334", "NFKD").endswith("\u0334"), ascii(mark)
