import errno
from contextlib import closing

import pytest

from tracegym import InputError
from tracegym.core.system.log import Log


def test_a_log_gives_back_the_last_value_of_each_key_and_keeps_no_key(tmp_path):
    with closing(Log(path := tmp_path / "log.jsonl")) as log:
        log.put(1, "a private prompt", 7)
        log.put([2], "a private prompt", 7)
    with closing(Log(path)) as log:
        assert (log.get("a private prompt", 7), log.get("a private prompt")) == ([2], None)
    assert "private" not in path.read_text()


def test_an_empty_log_removes_the_folders_that_it_made_and_no_other(tmp_path):
    Log(tmp_path / "out/progress/log.jsonl").close()
    assert list(tmp_path.iterdir()) == []


def test_one_run_holds_a_log_at_a_time_where_the_file_system_has_locks(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    with closing(Log(path := tmp_path / "log.jsonl")), pytest.raises(InputError, match="already writing"):
        Log(path)
    monkeypatch.setattr("fcntl.flock", no_locks)
    with closing(Log(path)) as log:
        log.put(1, "step")
    assert path.stat().st_size
