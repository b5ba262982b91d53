"""What a .pte carries for runners that have no tokenizer library and no Jinja."""

import json
import logging
from functools import lru_cache

from ane_llama.pte.tables import pack_tables
from ane_llama.tokenizers import Tokenizer
from ane_llama.tokenizers.digest import Undigestible, checked_digest
from ane_llama.tokenizers.reply_form import USUAL_THINK_TAGS
from ane_llama.tokenizers.turn_format import turn_format
from ane_llama.tokenizers.turn_variants import turn_variants

log = logging.getLogger(__name__)


def runner_bytes(tokenizer: Tokenizer | None) -> int:
    return len(chat_format(tokenizer) or b"") + len(tokenizer_digest(tokenizer) or b"")


@lru_cache(maxsize=1)  # a limit on the file's size asks for both, before lowering does
def chat_format(tokenizer: Tokenizer | None) -> bytes | None:
    if tokenizer is None or tokenizer.chat_template is None:
        return None
    found = turn_format(tokenizer.chat_template)
    if "problem" in found:
        log.info("The C++ runner will take only plain prompts: %s", found["problem"])
    else:
        lacking = " or ".join(r for r in ("system", "assistant") if r not in found["roles"])
        if lacking:
            log.info("With this chat template, the C++ runner will take no %s messages.", lacking)
        found["variants"] = turn_variants(tokenizer.chat_template)
    return json.dumps(found).encode()


@lru_cache(maxsize=1)
def tokenizer_digest(tokenizer: Tokenizer | None) -> bytes | None:
    if tokenizer is None:
        return None
    try:
        digest = checked_digest(tokenizer)
    except Undigestible as part:
        log.warning(
            "only Python can run this file: the tokenizer uses %s, which the C++ runner lacks. "
            "For an app, give the model's tokenizer.model as `tokenizer`, if it has one.",
            part,
        )
        return pack_tables({"problem": str(part)}, {})
    tags = {"think_tags": tokenizer.think_tags(), "usual_think_tags": USUAL_THINK_TAGS}
    return pack_tables(digest.fields | tags, digest.arrays)
