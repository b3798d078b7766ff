import pytest

from stepseal.core.errors import InvalidInput
from stepseal.producers.importers.rows import read_rows

ROWS = [
    {"tier": "gold", "floor": 1234.5, "zip": "01234", "open": True, "stock": 3},
    {"tier": "new", "floor": 390.0, "zip": "99999", "open": False, "stock": None},
]


@pytest.fixture
def rows(tmp_path):
    def rows(text, **options):
        (tmp_path / "table").write_text(text, "utf-8")
        return read_rows(tmp_path / "table", **options)

    return rows


@pytest.mark.parametrize(
    "text",
    [
        "tier,floor,zip,open,stock\ngold,1234.5,01234,true,3\nnew,390,99999,false,\n",
        '\ufeffFloors\n\ntier,floor,zip,open,stock\r\n gold ,"1,234.5",01234,TRUE,3\r\nnew,390,99999,FALSE,n/a',
        "tier;floor;zip;open;stock\ngold;1.234,5;01234;true;3\n;;;;\nnew;390;99999;false\n",
        "tier;floor;zip;open;stock\ngold;1\u00a0234,5;01234;true;3\nnew;390;99999;false;\n",
        '"tier","floor","zip","open","stock"\n"gold","$1,234.50","01234","true","3"\n"new","$390","99999","false",""',
        "tier,floor,zip,open,stock\ngold,1.2345E+03,01234,true,３\nnew,3.9E+02,99999,false,-\n",
        '{"rows": [{"tier": "gold", "floor": 1234.5, "zip": "01234", "open": true, "stock": 3},\n'
        '{"tier": "new", "floor": 390.0, "zip": "99999", "open": false, "stock": null}]}',
    ],
)
def test_a_table_has_the_same_typed_rows_however_it_was_saved(rows, text):
    assert repr(rows(text)) == repr(ROWS)


def test_a_number_that_reads_both_ways_needs_the_decimal_mark(rows):
    text = "tier;floor\ngold;1,250\n"
    with pytest.raises(InvalidInput, match=":2: 1,250 in column 'floor'"):
        rows(text)
    assert [rows(text, decimal=mark)[0]["floor"] for mark in ",."] == [1.25, 1250]


def test_another_column_settles_the_decimal_mark(rows):
    assert rows("floor;stock\n2,5;1.200\n") == rows('floor,stock\n2.5,"1,200"\n') == [{"floor": 2.5, "stock": 1200}]
    assert rows("tier,rate\ngold,1.125\n")[0]["rate"] == 1.125


def test_negatives_are_read_as_accountants_write_them_and_codes_stay_text(rows):
    read = rows("sum,flat,hex\n(2.75),12,1E5\n3-,14A,2E3\n−1,15,3E1\n")
    assert [list(row.values()) for row in read] == [[-2.75, "12", "1E5"], [-3, "14A", "2E3"], [-1, "15", "3E1"]]


@pytest.mark.parametrize(
    "dates", ["02/03/2026 14/03/2026", "3/2/2026 3/14/2026", "02.03.2026 14.03.2026", "2026/03/02 2026/03/14"]
)
def test_a_column_of_dates_becomes_iso(rows, dates):
    assert rows("\n".join(["day", *dates.split()])) == [{"day": "2026-03-02"}, {"day": "2026-03-14"}]


def test_a_table_of_one_column_or_with_an_unnamed_index_keeps_its_header(rows):
    assert rows("tier\ngold\nnew\n") == [{"tier": "gold"}, {"tier": "new"}]
    assert rows(",tier\n0,gold\n") == [{"column_1": 0, "tier": "gold"}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tier,floor\ngold,12,5\nnew,3,5\n", ":2: 3 cells under 2 columns"),
        ("tier,tier\na,b\n", "two columns named 'tier'"),
        ("tier,zip,floor\ngold,1,5\nTotal,,5\n", ":3: this looks like a row of totals"),
        ("tier,floor\n,(EUR)\ngold,5\n", ":2: this looks like a row of units"),
        ("tier,floor\ngold,1.5\nnew,about 3\n", ":3: 'about 3' in column 'floor' is not a number"),
        ("tier,floor\ngold,1\nnew,#DIV/0!\n", ":3: '#DIV/0!' in column 'floor' is not a number"),
        ("tier,day\ngold,01/02/2026\n", ":2: 01/02/2026 in column 'day' could be day first"),
        ("tier,floor\n", "the table has no rows"),
        ('{"a": 1}\n[2]\n', ":2: a row must be a JSON object"),
    ],
)
def test_a_faulty_table_is_refused_with_its_line(rows, text, message):
    with pytest.raises(InvalidInput, match=message):
        rows(text)


@pytest.mark.parametrize("dates", ["3/2/26 3/14/26", "2-Mar-26 14-Mar-26", "2026-03-02 3/14/2026"])
def test_short_years_and_mixed_spellings_become_iso(rows, dates):
    assert rows("\n".join(["day", *dates.split()])) == [{"day": "2026-03-02"}, {"day": "2026-03-14"}]


def test_a_row_of_bare_unit_signs_is_refused(rows):
    with pytest.raises(InvalidInput, match=":2: this looks like a row of units"):
        rows("product,limit,rate\n,$,%\npersonal,25000,4\n")


@pytest.mark.parametrize("name", ["Start Date", "created_at", "valid_from"])
def test_serial_numbers_under_a_dates_name_are_refused_and_amounts_are_not(rows, name):
    with pytest.raises(InvalidInput, match=r":2: 46095 in column .* serial date"):
        rows(f"id,{name}\na,46095\n")
    assert rows("income_from,year_to_date\n46095,46095\n") == [{"income_from": 46095, "year_to_date": 46095}]
