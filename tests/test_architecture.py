import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ane_llama
from ane_llama.checkpoints.families import FAMILIES

PACKAGE = Path(ane_llama.__file__).parent
# A package may import those after it. The modules at the top are shared, and come last.
ORDER = [
    "cli",
    "server",
    "analysis",
    "exporting",
    "runtime",
    "quantization",
    "coreml",
    "pte",
    "checkpoints",
    "model",
    "tokenizers",
]
FILES = [path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py"]


def rank(name):
    return ORDER.index(name) if name in ORDER else len(ORDER)


def test_imports_point_downward_and_only_the_cli_prints():
    for path in FILES:
        own = path.relative_to(PACKAGE).with_suffix("").parts[0]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not node.module.startswith("executorch.examples"), path
                if node.module.startswith("ane_llama."):
                    assert rank(node.module.split(".")[1]) >= rank(own), (
                        f"{path} imports {node.module}"
                    )
                    assert own != "exporting" or ".runtime" not in node.module, path
                    assert own != "runtime" or ".quantization" not in node.module, path
            if isinstance(node, ast.Call) and own != "cli":
                assert ast.unparse(node.func) not in ("print", "sys.exit"), path


def test_only_the_command_layer_spells_flags(refused, fp32_pte):
    for path in (path for path in FILES if "cli" not in path.parts):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and node not in docstrings:
                assert not re.search(r"(^| )--[a-z]| -[cEmpt]\b", str(node.value)), (
                    f"{path}: {node.value}"
                )
    with pytest.raises(ane_llama.AneLlamaError, match=r"^`top_p` must"):
        ane_llama.load(fp32_pte).generate("a", top_p=0)
    assert "error: --top_p must" in refused("run", "-m", fp32_pte, "--top_p", 0)
    assert "needs --backend coreml" in refused(
        "export", "-c", "x", "--backend", "xnnpack", "--compute_units", "all"
    )


def test_only_a_familys_own_file_names_it():
    """In code. The default family is chosen once, and prose may give examples."""
    for path in (path for path in FILES if "families" not in path.parts):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.endswith("families"):
                assert not FAMILIES.keys() & {alias.name for alias in node.names}, path
            if isinstance(node, ast.Constant) and "tokenizers" not in path.parts:
                assert node.value not in FAMILIES, path


def test_the_runtime_never_reads_the_models_config():
    for path in (path for path in FILES if {"runtime", "server"} & set(path.parts)):
        attributes = (
            n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.Attribute)
        )
        assert "config" not in {node.attr for node in attributes}, path


def test_few_modules_lie_outside_the_packages():
    assert {path.stem for path in PACKAGE.glob("*.py")} == {
        "__init__",
        "config",
        "errors",
        "files",
        "options",
        "records",
        "progress",
    }


@pytest.mark.parametrize(
    ("arguments", "absent"),
    [
        (["--help"], {"torch"}),
        (["run", "--n_steps", "2", "-m"], {"coremltools", "executorch.exir", "transformers"}),
    ],
)
def test_what_a_command_leaves_unimported(c4w_pte, arguments, absent):
    code = "import atexit, sys, ane_llama.cli as c; atexit.register(lambda: print(*sys.modules)); "
    code += "sys.exit(c.main())"
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments, c4w_pte], capture_output=True, errors="replace"
    )
    assert done.returncode == 0 and "ane_llama.cli.run" in done.stdout
    assert not absent & set(done.stdout.split())
