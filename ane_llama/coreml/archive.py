"""The folder that ExecuTorch's Core ML backend packs into each delegate: list it, or write it out.

The files lie back to back. A JSON index follows with its bytes reversed, and then perhaps padding.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ane_llama.pte.flatbuffer import region

_INDEX_LIMIT = 1 << 20
_FILE, _FOLDER = 0, 1  # a node's kind


def list_files(archive: memoryview) -> dict[str, memoryview]:
    """Maps each relative path to its bytes, without copying them."""
    tail = bytes(archive[-_INDEX_LIMIT:])[::-1].decode("utf-8", "replace")
    nodes = json.JSONDecoder().raw_decode(tail, tail.index("{"))[0]["nodes"]

    def walk(folder: dict[str, Any], prefix: str) -> Iterator[tuple[str, memoryview]]:
        for name, index in folder["children"].items():
            if name in ("", ".", "..") or "/" in name or "\\" in name:
                raise ValueError(f"it holds a file named {name!r}")
            node = nodes[index]
            if node["kind"] == _FOLDER:
                yield from walk(node, f"{prefix}{name}/")
            else:
                place = node["dataRegion"]
                yield prefix + name, region(archive, place["offset"], place["size"])

    return dict(walk(nodes[-1], ""))


def index_of(regions: Mapping[str, tuple[int, int]]) -> bytes:
    """The end of an archive whose files have these paths, offsets and sizes."""
    nodes: list[dict[str, Any]] = []

    def add(name: str, path: str) -> int:
        """A node comes after its children."""
        prefix = path and f"{path}/"
        below = {own[len(prefix) :].split("/")[0] for own in regions if own.startswith(prefix)}
        children = {child: add(child, prefix + child) for child in sorted(below)}
        offset, size = regions.get(path, (0, 0))
        place = {"offset": offset, "size": size}
        kind = _FOLDER if children else _FILE
        nodes.append({"children": children, "dataRegion": place, "kind": kind, "name": name})
        return len(nodes) - 1

    add("lowered_module", "")
    return json.dumps({"nodes": nodes}, separators=(",", ":")).encode()[::-1]


def model_suffix(files: Mapping[str, memoryview]) -> str:
    is_compiled = any(name.startswith("model.mlmodelc/") for name in files)
    return ".mlmodelc" if is_compiled else ".mlpackage"


def write_model(files: Mapping[str, memoryview], target: Path) -> None:
    prefix = f"model{model_suffix(files)}/"
    for name, data in files.items():
        if name.startswith(prefix):
            path = target / name.removeprefix(prefix)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
