import errno
import fcntl

import pytest

from rollmill.store.cache import RowCache
from rollmill.store.locks import is_locked, locked
from rollmill.training.weights import cached_weights


def test_a_lock_is_seen_while_it_is_held_and_no_longer(tmp_path):
    def give_up():
        raise TimeoutError

    path = tmp_path / "lock"
    assert not is_locked(path)
    with locked(path, give_up):
        assert is_locked(path)
        with pytest.raises(TimeoutError), locked(path, give_up):
            pass
        assert is_locked(path)
    assert not is_locked(path)


def test_rows_and_weights_are_stored_on_a_file_system_without_locks(tmp_path, monkeypatch, capsys):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with RowCache(tmp_path, "samples", "model", int) as namespace:
        namespace.put("a", 1)
        namespace.flush()
        namespace.put("b", 2)
    assert dict(namespace.get(["a", "b"])) == {"a": 1, "b": 2}

    folder = cached_weights(tmp_path, "key", lambda space: (space.output / "w").touch(), label="train")
    assert (folder / "w").exists()
    assert "allows no locks" in capsys.readouterr().err
