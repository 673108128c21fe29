import os
import sys
from types import SimpleNamespace

import pytest

from spillover.cluster.telemetry.stderr import MAX_WAITING_LINES, Stderr

LINE = "x" * 299


@pytest.fixture
def pipe(monkeypatch):
    reading, writing = os.pipe()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", SimpleNamespace(fileno=lambda: writing))
        stderr = Stderr()
    with open(reading) as reader:
        yield SimpleNamespace(stderr=stderr, reader=reader, writing=writing)
    stderr.flush()
    os.close(writing)


def test_a_pipe_that_nobody_reads_drops_lines_and_keeps_room_for_others(pipe):
    taken = [f"{index} {LINE}\n" for index in range(2 * MAX_WAITING_LINES) if pipe.stderr.write(f"{index} {LINE}")]
    pipe.stderr.flush()
    assert MAX_WAITING_LINES <= len(taken) < 2 * MAX_WAITING_LINES

    os.set_blocking(pipe.writing, False)
    os.write(pipe.writing, b"a replica's warning\n" * 500)
    lines = [pipe.reader.readline() for _ in range(len(taken) + 500)]
    assert [line for line in lines if line != "a replica's warning\n"] == taken


def test_a_pipe_whose_reader_has_left_takes_lines_for_ever(pipe):
    pipe.reader.close()
    for _ in range(2 * MAX_WAITING_LINES):
        assert pipe.stderr.write(LINE)
        pipe.stderr.flush()


def test_a_process_with_no_stderr_writes_nowhere(monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert not Stderr().write(LINE)
