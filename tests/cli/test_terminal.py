"""`chat` on a real terminal."""

import os
import pty
import select
import signal
import subprocess

from conftest import COMMAND


def test_paste_history_editing_and_ctrl_c(tiny):
    ours, theirs = pty.openpty()
    spy = (
        # A shell's background job starts with SIGINT ignored.
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "import sys, ane_llama.runtime.model as m, ane_llama.runtime.replying as r; "
        "ask = m.Model.chat_request;"
        "m.Model.chat_request = lambda s, x, **k: "
        "print('ASKED', len(x), ascii(x[-1]['content']), file=sys.stderr) "
        "or ask(s, x, **k); r.Reply.take = lambda _: r.Fragment('', '.'); "
        "r.decode = lambda *_, **__: iter(int, 1);"
    )
    command = [*COMMAND[:2], spy + COMMAND[2], "chat", "--use_eager", "-c", tiny.folder]
    process = subprocess.Popen(
        command, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    )

    def until(expected):
        seen = b""
        while expected not in seen:
            assert select.select([ours], [], [], 120)[0], seen
            seen = seen[-200:] + os.read(ours, 1)

    try:
        for keys, asked in (
            (b"\x1b[200~one\ntwo\x1b[201~\r", rb"ASKED 1 'one\ntwo'"),
            (b"\x1b[Ao\r", rb"ASKED 3 'one\ntwoo'"),
            (b"bc\x01a\r", b"ASKED 5 'abc'"),
        ):
            until(b"\x1b[?2004h")  # it is reading
            until(b">")
            os.write(ours, keys)
            until(asked)
            until(b"...")  # a reply that would never end
            process.send_signal(signal.SIGINT)
            until(b"The reply is stopped.")
        until(b">")
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
