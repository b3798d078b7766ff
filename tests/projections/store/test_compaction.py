from itertools import accumulate, pairwise

import pyarrow as pa
import pytest

from stepseal.projections.store import compaction, segments
from stepseal.projections.store.segments import Segment
from tests.sites import step


def laid_out(sizes):
    return [Segment("a.parquet", start, end) for start, end in pairwise(accumulate(sizes, initial=0))]


def compact(found):
    """Returns how many rows were written again."""
    rewritten = 0
    while window := compaction.choose(found):
        at = found.index(window[0])
        found[at : at + len(window)] = [Segment("a.parquet", window[0].start, window[-1].end)]
        rewritten += found[at].rows
    return rewritten


def test_small_segments_stranded_between_large_ones_do_not_make_new_steps_rewrite_a_large_one():
    found, rewritten = laid_out([10, 3_000_000] * 40), 0
    for _ in range(100):
        found.append(Segment("a.parquet", found[-1].end, found[-1].end + 1))
        rewritten += compact(found)
    assert rewritten < 1000
    assert len(found) < 100


def test_small_segments_behind_a_large_one_become_one():
    found = laid_out([3_000_000, 5, 900, 20, 3_000_000, 5, 900])
    compact(found)
    assert [each.rows for each in found] == [3_000_000, 925, 3_000_000, 5, 900]


@pytest.mark.parametrize("in_order", [True, False])
def test_a_merge_in_pieces_keeps_every_row_even_of_a_file_that_is_out_of_order(embedded, monkeypatch, in_order):
    monkeypatch.setattr(segments, "_MERGE_ROWS", 4)
    for _ in range(2):
        embedded.log_steps(step(f"s{number % 7}") for number in range(20))
        snapshot = embedded._service.view().snapshot_of("s0")
    folder, inputs = snapshot.folder, list(snapshot.manifest.segments)
    rows = pa.concat_tables(table for each in inputs for table in segments.groups(folder, each))
    if not in_order:
        last = pa.concat_tables(segments.groups(folder, inputs[-1]))
        disordered = last.take([1, 2, 3, 0, *range(4, len(last))])
        inputs[-1] = segments.write(folder, inputs[-1].start, inputs[-1].end, [disordered])

    merged = pa.concat_tables(segments.groups(folder, segments.merge(folder, inputs)))
    assert (merged if in_order else merged.sort_by(segments.SORT_KEYS)) == rows.sort_by(segments.SORT_KEYS)
