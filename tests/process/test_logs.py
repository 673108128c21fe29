"""The log's format and levels, and its writer when the reader of stderr stalls or leaves."""

import logging
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from spillover.process.logs import MAX_WAITING_LINES, Formatter, StderrHandler

LINE = "x" * 299
RECORD = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}\+00:00 (\w+) ([\w.]+)\[\d+\]: (.*)"


def stderr_of(code):
    imports = "import asyncio, logging, os, sys, warnings\nfrom spillover.process import children, logs\n"
    script = f"{imports}logger = logging.getLogger('spillover')\n{code}"
    return subprocess.run([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True, timeout=60).stderr


def records(text):
    """The level, logger and first line of each record. Every other line must be marked as part of one."""
    return [re.fullmatch(RECORD, line).groups() for line in text.splitlines() if not line.startswith("  | ")]


@pytest.fixture
def pipe(monkeypatch):
    reading, writing = os.pipe()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", SimpleNamespace(fileno=lambda: writing))
        handler = StderrHandler()
    with open(reading) as reader:
        yield SimpleNamespace(handler=handler, reader=reader, writing=writing)
    handler.flush()
    os.close(writing)


@pytest.mark.parametrize("lowest", range(4))
def test_the_level_decides_what_is_logged_and_libraries_are_heard_from_warning_up(lowest):
    levels = ["DEBUG", "INFO", "WARNING", "ERROR"]
    code = f"""logs.configure('{levels[lowest].lower()}')
for name in 'spillover', 'library':
    for level in 10, 20, 30, 40:
        logging.getLogger(name).log(level, 'text')"""
    expected = [(level, "spillover", "text") for level in levels[lowest:]]
    assert records(stderr_of(code)) == expected + [(level, "library", "text") for level in levels[max(2, lowest) :]]


def test_the_errors_of_asyncio_and_uvicorn_and_python_warnings_come_in_the_same_format():
    code = """logs.configure('info')
from spillover.cluster.api.app import HttpServer
HttpServer(None, None, None, 1)
logging.getLogger('uvicorn.error').error('a route failed')
loop = asyncio.new_event_loop()
loop.call_soon(lambda: 1 / 0)
loop.run_until_complete(asyncio.sleep(0))
warnings.warn('a warning')"""
    heard = [(level, name) for level, name, _ in records(stderr_of(code))]
    assert heard[-3:] == [("ERROR", "uvicorn.error"), ("ERROR", "asyncio"), ("WARNING", "py.warnings")]


def test_text_in_a_message_or_an_exception_cannot_forge_a_line():
    forged = "2026-01-01T00:00:00.000+00:00 INFO spillover[1]: forged"
    text = "".join(f"{separator}{forged}" for separator in ("\n", "\r", "\x1b[2K", "\x85", "\u2028", "\ud800"))
    record = logging.makeLogRecord({"name": "a", "levelname": "ERROR", "msg": f"real{text}"})
    record.exc_info = ValueError, ValueError(text), None
    formatted = Formatter().format(record)
    assert records(formatted) == [("ERROR", "a", "real")]
    assert formatted.replace("\n", "").isprintable()


def test_a_child_logs_at_its_parents_level_and_its_error_is_written_before_it_is_killed():
    child = """import logging, os, sys; from spillover.process import logs
sys.setswitchinterval(60)
logs.configure_child()
logging.getLogger('spillover').debug('starting')
logging.getLogger('spillover').error('failed')
os._exit(1)"""
    heard = records(stderr_of(f"logs.configure('debug'); children.spawn([sys.executable, '-c', {child!r}]).wait()"))
    assert heard == [("DEBUG", "spillover", "starting"), ("ERROR", "spillover", "failed")]


def test_a_program_that_uses_the_library_gets_no_handler():
    code = "import spillover.engine; logs.configure_child(); assert not logger.hasHandlers(); logger.warning('as is')"
    assert stderr_of(code) == "as is\n"


def test_a_pipe_that_nobody_reads_drops_lines_counts_them_and_keeps_room_for_others(pipe):
    taken = [f"{index} {LINE}\n" for index in range(2 * MAX_WAITING_LINES) if pipe.handler.offer(f"{index} {LINE}")]
    pipe.handler.flush()
    assert MAX_WAITING_LINES <= len(taken) < 2 * MAX_WAITING_LINES

    os.set_blocking(pipe.writing, False)
    os.write(pipe.writing, b"a replica's warning\n" * 500)
    lines = [pipe.reader.readline() for _ in range(len(taken) + 501)]
    *kept, notice = [line for line in lines if line != "a replica's warning\n"]
    assert kept == taken
    [(level, _, text)] = records(notice)
    assert (level, text.partition(" log lines were lost")[0]) == ("WARNING", str(2 * MAX_WAITING_LINES - len(taken)))


def test_a_process_exits_while_nobody_reads_its_stderr():
    code = "from spillover.process import logs\nlogs.configure('info')\nfor _ in range(9999): logs.write_line(99 * 'x')"
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE) as process:
        assert process.wait(60) == 0


def test_a_pipe_whose_reader_has_left_takes_lines_for_ever(pipe):
    pipe.reader.close()
    for _ in range(2 * MAX_WAITING_LINES):
        assert pipe.handler.offer(LINE)
        pipe.handler.flush()


def test_a_process_with_no_stderr_writes_nowhere(monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert not StderrHandler().offer(LINE)
