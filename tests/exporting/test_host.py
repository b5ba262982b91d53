"""As a library, `export` prints nothing and leaves its host's settings alone."""

import subprocess
import sys

HOST = """
import gc, logging, sys, tempfile, threading
import ane_llama

def settings():
    root = logging.root
    return (
        gc.isenabled(), gc.get_freeze_count(), root.manager.disable, root.level, [*root.handlers],
        sys.stdout, sys.stderr, tempfile.gettempdir(), sys.modules.get("sklearn", 0) is None,
    )

def watch():
    while not done.wait(0.005):
        seen.append(settings())

before, seen, done = settings(), [], threading.Event()
watcher = threading.Thread(target=watch, daemon=True)
watcher.start()
checkpoint, path = sys.argv[1:]
for backend in ("coreml", "xnnpack"):
    ane_llama.export(checkpoint, path, backend=backend, seq_length=4, cache_size=8)
done.set()
changes = [each for each in (*seen, settings()) if each != before]
assert len(seen) > 10 and not changes, (before, changes[0], len(changes))
"""


def test_a_thread_of_the_host_sees_no_change(tiny, tmp_path):
    command = [sys.executable, "-c", HOST, tiny.folder, tmp_path / "m.pte"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
