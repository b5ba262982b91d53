"""Rewrite a released .pte in the current format, with its lowered pieces as they are."""

import logging
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from ane_llama.exporting.pipeline import pte_path
from ane_llama.exporting.runner_parts import chat_format, tokenizer_digest
from ane_llama.files import check_outputs, check_space, replacing
from ane_llama.options import PATH
from ane_llama.progress import quiet_libraries
from ane_llama.pte.container import Contents, read_contents, write_checksum
from ane_llama.pte.ngram_table import with_scorer
from ane_llama.pte.signature import FORMAT_VERSION, Signature
from ane_llama.records import frozen
from ane_llama.tokenizers import unpack_tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Upgraded:
    path: Path
    bytes: int
    from_format: int
    signature: Signature


def upgrade(model: str | Path, output_name: str | Path) -> Upgraded:
    """Write the .pte `model` again as `output_name`. It needs no checkpoint."""
    old_path, path = Path(PATH.check("model", model)), pte_path(output_name)
    old = read_contents(old_path)
    check_outputs([path], [old_path])
    with replacing(path) as unfinished:
        way_out = "Free some, or choose an `output_name` on another disk."
        check_space(unfinished.parent, old_path.stat().st_size, "the upgrade", way_out)
        if old.signature.format_version == FORMAT_VERSION:
            log.info("%s already has format %d, so it is copied.", old_path, FORMAT_VERSION)
            new = old
            shutil.copyfile(old_path, unfinished)
        else:
            new = _current_contents(old)
            with quiet_libraries():
                from ane_llama.exporting.two_methods import write_with_head_apart

                write_with_head_apart(old_path, new, unfinished)
            write_checksum(unfinished)
            if old.signature.quantization.calibration_tokens:
                log.warning(
                    "if %s was exported with `calibration`, its drafter's table holds runs of that "
                    "text, and so does the new file's. The file does not say whether it was. "
                    "Export it again before you share it.",
                    old_path,
                )
    return Upgraded(path, path.stat().st_size, old.signature.format_version, new.signature)


def _current_contents(old: Contents) -> Contents:
    signature = old.signature
    tokenizer = unpack_tokenizer(old.tokenizer) if old.tokenizer else None
    stop_ids = {*signature.stop_ids, *(tokenizer.stop_ids if tokenizer else ())}
    current = replace(
        signature,
        format_version=FORMAT_VERSION,
        upgraded_from=signature.format_version,
        interface=signature.interface.with_head_apart(signature.config.dim),
        stored_config=frozen(signature.config.to_json()),
        stop_ids=tuple(sorted(stop_ids)),
    )
    chat, digest = chat_format(tokenizer), tokenizer_digest(tokenizer)
    return Contents(current, old.tokenizer, with_scorer(old.ngram_table), chat, digest)
