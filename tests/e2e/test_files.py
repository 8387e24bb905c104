"""The atomic write and the lock that every command shares."""

import contextlib

import pytest

from castguard.base.files import atomic_write, try_lock


@pytest.mark.parametrize("durable", [False, True])
def test_the_old_content_stays_until_the_write_is_over(tmp_path, durable):
    (path := tmp_path / "file").write_text("old")
    with atomic_write(path, durable=durable) as draft:
        draft.write_text("new")
        assert path.read_text() == "old"
    assert path.read_text() == "new" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("make", ["touch", "mkdir"])
def test_an_interrupted_write_leaves_nothing(tmp_path, make):
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "result") as draft:
        getattr(draft, make)()
        raise KeyboardInterrupt
    assert not any(tmp_path.iterdir())


def test_a_lock_has_one_holder_at_a_time(tmp_path):
    with contextlib.ExitStack() as first, contextlib.ExitStack() as second:
        assert try_lock(tmp_path / "lock", first) and not try_lock(tmp_path / "lock", second)
        first.close()
        assert try_lock(tmp_path / "lock", second)
