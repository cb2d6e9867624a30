"""The log and the connection log, each in a process of its own as in a daemon."""

import json
import os
import subprocess
import sys
import threading

import pytest

from rigs.commands import eventually
from tensorway.core.errors import InputError
from tensorway.telemetry import connection_log
from tensorway.telemetry.connection_log import add_sink, record_failure
from tensorway.telemetry.logs import set_up_logging

PRELUDE = """
import logging
from tensorway.telemetry.connection_log import record_failure
from tensorway.telemetry.logs import set_up_logging
set_up_logging("serve")
log = logging.getLogger("tensorway.test")
"""
FAIL = """
print(record_failure("a/cuda:0", "b:7", ConnectionRefusedError("refused"),
                     retry_count=2, retry_limit=2, rank=1, size=4))
"""
RECORD = {
    "local": "a/cuda:0",
    "remote": "b:7",
    "error": "refused",
    "retry_count": 2,
    "retry_limit": 2,
    "will_retry": False,
    "rank": 1,
    "size": 4,
}
SENTENCE = "a/cuda:0 could not connect to b:7: refused (rank 1 of 4, attempt 3 of 3, gave up)\n"
NAME = "a\n\x1b[2J\u202e é"


def run(program, **environment):
    command = [sys.executable, "-c", PRELUDE + program]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=True
    )


def test_a_record_is_one_line_whatever_its_names_hold():
    program = f"log.debug('no'); log.info('set %s', {NAME!r}, extra={{'transfer': 7, 'a': 'b c'}})"
    _, line = run(program).stderr.split(" ", 1)
    assert line == 'info    [serve] set a\\n\\x1b[2J\\u202e é transfer=7 a="b c"\n'


def test_a_traceback_cannot_pass_for_a_record():
    program = f"try: raise ValueError({NAME!r})\nexcept ValueError: log.exception('failed')"
    first, *rest = run(program).stderr.splitlines()
    assert first.endswith("failed")
    assert "Traceback" in rest[0]
    assert all(line.startswith("    ") and line.isprintable() for line in rest)


def test_json_carries_the_fields_and_the_level_can_be_chosen():
    program = f"log.debug('moved', extra={{'transfer': 7, 'set': {NAME!r}}})"
    entry = json.loads(run(program, TENSORWAY_LOG_JSON="1", TENSORWAY_LOG_LEVEL="DEBUG").stderr)
    expected = {"level": "debug", "process": "serve", "transfer": 7, "set": NAME}
    assert expected.items() <= entry.items()


@pytest.mark.parametrize("variable", ["TENSORWAY_LOG_LEVEL", "TENSORWAY_LOG_JSON"])
def test_a_misspelt_switch_is_named(variable, monkeypatch):
    monkeypatch.setenv(variable, "loud")
    with pytest.raises(InputError, match=f"{variable} is 'loud'"):
        set_up_logging("serve")


def test_a_failure_reaches_the_log_a_file_and_the_users_sink_before_exit(tmp_path):
    (tmp_path / "mine.py").write_text("def sink(record): print('mine', record.remote)")
    done = run(
        FAIL,
        TENSORWAY_LOG_JSON="1",
        TENSORWAY_CONNECTION_LOG_FILE=str(tmp_path / "log.jsonl"),
        TENSORWAY_CONNECTION_LOG_SINK="mine:sink",
        PYTHONPATH=str(tmp_path),
    )
    assert RECORD.items() <= json.loads(done.stderr).items()
    assert RECORD.items() <= json.loads((tmp_path / "log.jsonl").read_text()).items()
    assert "mine b:7" in done.stdout


def test_turned_off_it_logs_nothing_but_the_error_still_has_the_record():
    done = run(FAIL, TENSORWAY_CONNECTION_LOG="0")
    assert (done.stdout, done.stderr) == (SENTENCE, "")


def test_sinks_that_cannot_work_are_reported_and_harm_nothing(tmp_path):
    done = run(
        FAIL,
        TENSORWAY_CONNECTION_LOG_FILE=str(tmp_path / "missing" / "log.jsonl"),
        TENSORWAY_CONNECTION_LOG_SINK="no_such_module:sink",
    )
    assert done.stdout == SENTENCE
    assert done.stderr.count("a sink of the connection log failed") == 2


def test_a_stuck_sink_holds_up_no_caller_and_no_other_sink(monkeypatch, caplog):
    monkeypatch.setattr(connection_log, "MAX_QUEUED_RECORDS", 3)
    release, slow, quick = threading.Event(), [], []
    removals = [
        add_sink(lambda record: (slow.append(record.retry_count), release.wait(60))),
        add_sink(quick.append),
    ]
    try:
        for number in range(10):
            record = record_failure("a", "b", TimeoutError(), retry_count=number, will_retry=True)
            eventually(lambda record=record: slow and record in quick)
        assert not connection_log.flush(0.05)
    finally:
        release.set()
        assert connection_log.flush(20)
        for remove in removals:
            remove()
    assert str(record) == "a could not connect to b: TimeoutError (attempt 10, will retry)"
    assert slow == [0, 1, 2, 3]
    assert "missed 6 records" in caplog.text
