"""The writer that every command shares. tests/files/test_atomic.py stops real runs."""

import errno
import os
import stat
from pathlib import Path

import pytest

from spinkernels import atomic
from tests.files.commands import snapshot

CONFIG = b'{"model_type": "llama"}'


def write_file(folder):
    with atomic.new_file(folder / "model.bin", force=True) as file:
        file.write(b"new")


def write_files(folder):
    atomic.new_files(folder, {"model.bin": b"new", "config.json": CONFIG})


def write_folder(folder):
    with atomic.new_folder(folder, force=True) as new:
        (new / "model.bin").write_bytes(b"new")
        (new / "config.json").write_bytes(CONFIG)


every_writer = pytest.mark.parametrize("write", [write_file, write_files, write_folder])


@pytest.fixture
def old(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir(0o750)
    (folder / "model.bin").write_bytes(b"old")
    (folder / "config.json").write_bytes(CONFIG)
    return folder


@every_writer
def test_data_is_on_the_disk_before_it_has_its_name(old, write, monkeypatch):
    visible_at_sync = {}

    def note(descriptor):
        visible_at_sync[os.fstat(descriptor).st_ino] = (old / "model.bin").read_bytes()

    monkeypatch.setattr(os, "fsync", note)
    write(old)
    assert visible_at_sync[(old / "model.bin").stat().st_ino] == b"old"
    assert snapshot(old.parent) == {
        old: False,
        old / "model.bin": b"new",
        old / "config.json": CONFIG,
    }
    assert stat.S_IMODE(old.stat().st_mode) == 0o750


@every_writer
def test_a_full_disk_loses_nothing(old, write, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = snapshot(old.parent)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space left"):
        write(old)
    assert snapshot(old.parent) == before


def test_an_interrupt_between_the_renames_puts_the_old_folder_back(old, monkeypatch):
    def interrupt(self, target):
        raise KeyboardInterrupt

    before = snapshot(old.parent)
    monkeypatch.setattr(Path, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_folder(old)
    assert snapshot(old.parent) == before
