"""A tokenizer as plain tables, for runners that have none of its libraries.

docs/runner-contract.md specifies them. The tokenizer stays the oracle: export compares the two.
"""

from ane_llama.tokenizers.digest.checking import checked_digest
from ane_llama.tokenizers.digest.record import Digest, Undigestible

__all__ = ["Digest", "Undigestible", "checked_digest"]
