import enum
import json
import sys
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field, ValidationError

from stepseal import InvalidInput
from stepseal.producers.recorder.results import Annotation, declared_type, decode_exception, encode_exception


class Pet(BaseModel, strict=True):
    born_on: date = Field(alias="bornOn")


class Cat(Pet):
    lives: int = 9


class Dog(Pet):
    pass


@dataclass
class Scan:
    image: bytes
    took: timedelta


class Point(NamedTuple):
    x: int
    y: int


class Risk(enum.Enum):
    LOW = 1


class Refused(Exception):
    def __init__(self, code, *, retry):
        super().__init__(f"refused with {code}")
        self.code, self.retry = code, retry


def through_json(value, annotation=Any):
    def function():
        pass

    function.__annotations__["return"] = annotation
    declared = Annotation(lambda: declared_type(function, "return"))
    return declared.decode(*json.loads(json.dumps(declared.encode(value))))


DAY = date(2026, 1, 2)


@pytest.mark.parametrize(
    ("value", "annotation"),
    [
        (Pet(bornOn=DAY), Pet),
        (Cat(bornOn=DAY, lives=3), Pet),
        (Dog(bornOn=DAY), Cat | Dog | None),
        ([Cat(bornOn=DAY)], list[Cat]),
        ({1: Risk.LOW}, dict[int, Risk]),
        (Scan(b"\xff\x00", timedelta(seconds=1.5)), Scan),
        (Point(1, 2), Point),
        (Risk.LOW, "Risk"),
        (None, Pet | None),
        ("5", int),
        ({"caf\udce9": ["caf\udce9.txt"]}, Any),
        ([{"at": datetime(2026, 1, 2, tzinfo=UTC), "sum": Decimal("1.10")}], list[dict[str, Any]]),
    ],
)
def test_a_result_comes_back_as_it_was(value, annotation):
    assert repr(through_json(value, annotation)) == repr(value)


SCALARS = st.none() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary() | st.dates() | st.uuids()


@given(
    st.recursive(
        SCALARS | st.frozensets(st.integers() | st.dates()),
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.integers(), inner),
        max_leaves=10,
    )
)
def test_standard_types_need_no_annotation(value):
    assert through_json(value) == value


def test_an_own_class_without_an_annotation_is_an_error_and_not_a_dict():
    with pytest.raises(InvalidInput, match="annotate"):
        through_json(Pet(bornOn=DAY))


def test_a_subclass_of_a_standard_type_comes_back_as_its_annotated_type():
    assert through_json(Counter("aab"), dict[str, int]) == {"a": 2, "b": 1}
    with pytest.raises(InvalidInput, match="annotate"):
        through_json({"pet": Pet(bornOn=DAY)}, dict[str, Any])


def raised_again(error):
    return decode_exception(json.loads(json.dumps(encode_exception(error))))


@pytest.mark.parametrize(
    "error",
    [
        KeyError("k"),
        FileNotFoundError(2, "No such file", "a.txt"),
        Refused(7, retry=True),
        TimeoutError(),
        json.JSONDecodeError("bad", "{", 1),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
    ],
)
def test_an_exception_keeps_its_class_message_and_attributes(error):
    again = raised_again(error)
    assert (type(again), str(again), again.args, vars(again)) == (type(error), str(error), error.args, vars(error))


def test_an_exception_that_cannot_be_built_is_caught_as_its_base():
    with pytest.raises(ValidationError) as caught:
        Pet()
    again = raised_again(caught.value)
    assert isinstance(again, ValueError) and str(again) == str(caught.value)


@pytest.mark.parametrize("name", ["this:Zen", "builtins:SystemExit", "builtins:print"])
def test_a_record_imports_nothing_and_names_only_exceptions(name):
    record = encode_exception(LookupError("gone"))
    record["classes"].insert(0, name)
    again = decode_exception(record)
    assert isinstance(again, LookupError) and str(again) == "gone"
    assert "this" not in sys.modules


def test_an_exception_group_keeps_its_members():
    group = ExceptionGroup("tasks", [KeyError("k"), ExceptionGroup("inner", [Refused(7, retry=True)])])
    assert repr(raised_again(group)) == repr(group)
