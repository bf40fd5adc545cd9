import os

import numpy as np
import pytest

from flawline_kernels import cache
from flawline_kernels.cache import CacheEntry


@pytest.fixture(autouse=True)
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("FLAWLINE_CACHE", str(tmp_path / "cache"))


def test_key_covers_array_contents_and_shapes():
    keys = [np.zeros(2000)], [np.eye(1, 2000, 1000)[0]], [np.zeros((2, 1000))], [b"ab", b"c"], [b"a", b"bc"]
    assert len({CacheEntry("test", key).path for key in keys}) == len(keys)
    assert CacheEntry("test", [np.zeros(2000)]).path == CacheEntry("test", keys[0]).path


def test_key_changes_when_a_nested_module_is_edited(tmp_path, monkeypatch):
    module_path = tmp_path / "sample_package" / "nested" / "module.py"
    module_path.parent.mkdir(parents=True)
    module_path.touch(), (module_path.parents[1] / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    original_path = CacheEntry("test", [], ["sample_package"]).path
    os.utime(module_path, (0, 0))
    cache._hash_package_files.cache_clear()
    assert CacheEntry("test", [], ["sample_package"]).path != original_path


@pytest.mark.parametrize("byte_count", [0, 4, 10])
def test_truncated_entry_is_a_miss(byte_count):
    entry = CacheEntry("test", [])
    entry.write_bytes(b"compiled kernel")
    assert entry.read_bytes() == b"compiled kernel"
    entry.path.write_bytes(entry.path.read_bytes()[:byte_count])
    assert entry.read_bytes() is None


def test_directory_is_built_once_and_not_kept_after_a_failure():
    entry = CacheEntry("test", [])
    with pytest.raises(ZeroDivisionError):
        entry.get_or_build_directory(lambda directory: 1 / 0)
    assert list(entry.path.parent.iterdir()) == []
    assert (entry.get_or_build_directory(lambda directory: (directory / "file").touch()) / "file").exists()
    assert (entry.get_or_build_directory(lambda directory: pytest.fail("built twice")) / "file").exists()


def test_least_recently_used_entry_is_deleted():
    entries = [CacheEntry("test", [index], max_entries=2) for index in range(3)]
    for index, entry in enumerate(entries[:2]):
        entry.write_bytes(b"content")
        os.utime(entry.path, (index, index))
    entries[0].read_bytes()
    entries[2].write_bytes(b"content")
    assert [entry.path.exists() for entry in entries] == [True, False, True]


def test_unwritable_cache_falls_back_to_a_temporary_directory(tmp_path):
    (tmp_path / "cache").touch()
    entry = CacheEntry("test", [])
    entry.write_bytes(b"content")
    assert entry.read_bytes() == b"content" and tmp_path not in entry.path.parents
