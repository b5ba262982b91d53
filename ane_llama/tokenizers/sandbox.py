"""Run chat templates in a process of their own, which is stopped when one takes too much time or memory.

Jinja's sandbox keeps a template away from Python's objects, but not from looping for ever or filling the memory.
"""

import atexit
import json
import os
import re
import select
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import jinja2
import psutil
from jinja2.sandbox import ImmutableSandboxedEnvironment

CPU_SECONDS, MEGABYTES, CHARACTERS = 2, 300, 2**24
DATE_MARK = "date mark"  # a variable that no template can name
# These tags mark the assistant's text for training, and print nothing.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")
_START = "import sys; sys.path[:] = sys.argv[1:]; from runpy import run_path; run_path(sys.path.pop(), run_name='__main__')"

_lock = threading.Lock()
_workers: dict[int, subprocess.Popen[bytes]] = {}  # by our process id: a fork must not share one


class TemplateFailure(Exception):
    pass


class OverLimit(Exception):
    pass


def render(source: str, variables: dict[str, Any]) -> str:
    request = json.dumps([source, variables]).encode() + b"\n"
    with _lock:
        worker = _workers.get(os.getpid())
        if worker is None or worker.poll() is not None:
            command = [sys.executable, "-c", _START, *sys.path, __file__]
            worker = _workers[os.getpid()] = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        try:
            text, failure = _ask(worker, request)
        except BaseException:
            _stop()
            raise
    if failure is not None:
        raise TemplateFailure(failure)
    return text


def _ask(worker: subprocess.Popen[bytes], request: bytes) -> tuple[str, str | None]:
    assert worker.stdin and worker.stdout
    worker.stdin.write(request)
    worker.stdin.flush()
    # Watched from outside, because macOS does not enforce a process's own limit on memory.
    with suppress(psutil.Error):
        while not select.select([worker.stdout], [], [], 0.005)[0]:
            if psutil.Process(worker.pid).memory_info().rss > MEGABYTES * 1e6:
                raise OverLimit
    if not (reply := worker.stdout.readline()):
        raise OverLimit
    return json.loads(reply)


@atexit.register
def _stop() -> None:
    if worker := _workers.pop(os.getpid(), None):
        with suppress(OSError), worker:
            worker.kill()


def _fail(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """With transformers' arguments. Jinja's own filter escapes HTML."""
    text = json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return (
        re.sub(r"\\ud800(?!\\ud[c-f])", "\ud800", text) if ensure_ascii else text
    )  # our mark on a special token


def _serve() -> None:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    helpers = {"raise_exception": _fail, "strftime_now": lambda spec: datetime.now().strftime(spec)}
    compiled = cache(
        lambda source: environment.from_string(_GENERATION_TAG.sub(r"\1with\2", source), helpers)
    )
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # its signal ends the process
        source, variables = json.loads(line)
        if mark := variables.get(DATE_MARK):
            variables["strftime_now"] = lambda spec, mark=mark: mark + spec + mark
        try:
            text, failure = compiled(source).render(variables), None
        except MemoryError:
            return
        except Exception as error:  # a template is a program, and can fail in any way
            text, failure = "", str(error)[:500]
        if len(text) > CHARACTERS:
            return
        sys.stdout.write(json.dumps([text, failure]) + "\n")
        sys.stdout.flush()


if __name__ == "__main__":
    _serve()
