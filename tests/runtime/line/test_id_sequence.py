from hypothesis import given, settings
from hypothesis import strategies as st

from flawline.line.core.id_sequence import MAX_ID_GAP, IdSequence


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    first_id=st.integers(0, 1),
    last_id=st.sampled_from([255, 9999, 65535, 2**32 - 1]),
    ids_before_wrap=st.integers(0, 200),
    steps=st.lists(st.integers(1, 100), max_size=12),
)
def test_received_and_skipped_ids_cover_the_sequence(first_id, last_id, ids_before_wrap, steps):
    cycle, start_id = range(first_id, last_id + 1), last_id - ids_before_wrap
    expected_ids = [cycle[(start_id - first_id + offset) % len(cycle)] for offset in range(sum(steps) + 1)]
    sequence, actual_ids = IdSequence(first_id, last_id), []
    for step in [1, *steps]:
        part_id = expected_ids[len(actual_ids) + step - 1]
        actual_ids += [*sequence.advance_to_id(part_id), part_id]
    assert actual_ids == expected_ids


def test_jump_above_max_id_gap_is_out_of_sequence():
    sequence = IdSequence(0, None)
    sequence.advance_to_id(1)
    assert sequence.advance_to_id(MAX_ID_GAP + 3) is None
    assert len(sequence.advance_to_id(MAX_ID_GAP + 2)) == MAX_ID_GAP
