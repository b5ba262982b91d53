"""Run chat templates in a process of their own, which is stopped past a time or a size.

Jinja's sandbox keeps a template away from Python's objects, but not from looping for ever or
filling the memory.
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

CPU_SECONDS = 2
MEGABYTES = 300
CHARACTERS = 2**24
_WATCH_SECONDS = 0.005
_FAILURE_CHARACTERS = 500
DATE_MARK = "date mark"  # a variable that no template can name
# These tags mark the assistant's text for training, and print nothing.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")
# The worker runs this file alone, with our import path. The arguments are that path, then the file.
_START = """
import sys
*sys.path[:], script = sys.argv[1:]
import runpy
runpy.run_path(script, run_name="__main__")
"""

_lock = threading.Lock()
_workers: dict[int, subprocess.Popen[bytes]] = {}  # by our process id: a fork must not share one


class TemplateFailure(Exception):
    pass


class OverLimit(Exception):
    pass


def _running_worker() -> subprocess.Popen[bytes]:
    worker = _workers.get(os.getpid())
    if worker is None or worker.poll() is not None:
        worker = _workers[os.getpid()] = subprocess.Popen(
            [sys.executable, "-c", _START, *sys.path, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    return worker


def render(source: str, variables: dict[str, Any]) -> str:
    request = json.dumps([source, variables]).encode() + b"\n"
    with _lock:
        worker = _running_worker()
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
        while not select.select([worker.stdout], [], [], _WATCH_SECONDS)[0]:
            if psutil.Process(worker.pid).memory_info().rss > MEGABYTES * 1e6:
                raise OverLimit
    reply = worker.stdout.readline()
    if not reply:
        raise OverLimit
    return json.loads(reply)


@atexit.register
def _stop() -> None:
    worker = _workers.pop(os.getpid(), None)
    if worker:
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
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _serve() -> None:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    helpers = {"raise_exception": _fail, "strftime_now": lambda spec: datetime.now().strftime(spec)}

    @cache
    def compiled(source: str) -> jinja2.Template:
        return environment.from_string(_GENERATION_TAG.sub(r"\1with\2", source), helpers)

    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # its signal ends the process
        source, variables = json.loads(line)
        mark = variables.get(DATE_MARK)
        if mark:
            variables["strftime_now"] = lambda spec, mark=mark: mark + spec + mark
        try:
            text, failure = compiled(source).render(variables), None
        except MemoryError:
            return
        except Exception as error:  # a template is a program, and can fail in any way
            text, failure = "", str(error)[:_FAILURE_CHARACTERS]
        if len(text) > CHARACTERS:
            return
        sys.stdout.write(json.dumps([text, failure]) + "\n")
        sys.stdout.flush()


if __name__ == "__main__":
    _serve()
