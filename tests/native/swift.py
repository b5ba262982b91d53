"""The Swift package's tests and example, as `make swift-tests` built them."""

import json
import os
import subprocess
import sys

from native.probe import BUILD

PRODUCTS = BUILD.parents[1] / ".build" / "debug"


def is_built():
    return any(PRODUCTS.glob("*.xctest"))


def run_swift_tests(path, prompt, result, only=None, **more):
    """`result` is Python's greedy one for the prompt. Returns what XCTest printed."""
    expected = {
        "path": str(path),
        "prompt": prompt,
        "promptTokens": result.prompt_token_ids,
        "tokens": result.token_ids,
        "text": result.text,
    }
    (bundle,) = PRODUCTS.glob("*.xctest")
    chosen = [f"AneLlamaTests.ModelTests/{only}"] if only else []
    words = [bundle, *chosen]
    if sys.platform == "darwin":
        words = ["xcrun", "xctest", "-XCTest", *(chosen or ["All"]), bundle]
    env = os.environ | {"ANE_LLAMA_EXPECTED": json.dumps(expected | more)}
    done = subprocess.run(words, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def assert_swift_agrees(path, prompt, result):
    """Where there is no Swift, tests/native/test_swift.py says so."""
    if is_built():
        assert "Executed 1 test" in run_swift_tests(path, prompt, result, "testTheIdsArePythons")
