import os
import stat

import pytest

from compiler_opt.base import files


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_stays_and_its_target_is_replaced(tmp_path, exists):
    (link := tmp_path / "link").symlink_to("target")
    if exists:
        (tmp_path / "target").write_text("an older and longer text")
    files.write_atomically(str(link), b"new")
    assert (link.is_symlink(), (tmp_path / "target").read_text()) == (True, "new")


@pytest.mark.parametrize("name", ["pipe", "link"])
def test_a_pipe_stays_and_its_reader_gets_the_bytes(tmp_path, name):
    os.mkfifo(pipe := tmp_path / "pipe")
    (tmp_path / "link").symlink_to("pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        files.write_atomically(str(tmp_path / name), b"new")
        assert reader.read() == b"new"
    assert stat.S_ISFIFO(pipe.lstat().st_mode)


def test_a_log_that_is_named_by_its_descriptor_is_added_to(tmp_path):
    (path := tmp_path / "log").write_text("old ")
    with path.open("a") as log:
        (tmp_path / "stdout").symlink_to(f"/dev/fd/{log.fileno()}")
        files.write_atomically(str(tmp_path / "stdout"), b"new")
    assert path.read_text() == "old new"
