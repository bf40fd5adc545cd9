from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from flawline.inference.slot_pool import SlotPool

TIMEOUT_SECONDS = 20


@pytest.fixture
def exhausted_pool():
    pool = SlotPool(2)
    assert [pool.acquire_slot(), pool.acquire_slot()] == [0, 1]
    return pool


@pytest.fixture
def executor():
    with ThreadPoolExecutor(1) as executor:
        yield executor


def assert_blocked(future):
    assert not wait([future], timeout=0.05).done


def test_acquire_blocks_until_a_slot_is_released(exhausted_pool, executor):
    future = executor.submit(exhausted_pool.acquire_slot)
    assert_blocked(future)
    exhausted_pool.release_slot(1)
    assert future.result(TIMEOUT_SECONDS) == 1


def test_close_makes_blocked_and_later_acquires_return_none(exhausted_pool, executor):
    future = executor.submit(exhausted_pool.acquire_slot)
    assert_blocked(future)
    exhausted_pool.close()
    assert future.result(TIMEOUT_SECONDS) is None
    exhausted_pool.release_slot(0)
    assert exhausted_pool.acquire_slot() is None


def test_wait_until_idle_blocks_until_all_slots_are_released(exhausted_pool, executor):
    future = executor.submit(exhausted_pool.wait_until_idle)
    for slot in (0, 1):
        assert_blocked(future)
        exhausted_pool.release_slot(slot)
    future.result(TIMEOUT_SECONDS)
