"""A session with its tokenizer and drafter: prompt ids in, streamed text out."""

from collections.abc import Iterator

from ane_llama.errors import AneLlamaError
from ane_llama.pte.ngram_table import NgramTable
from ane_llama.runtime.drafting import Drafter
from ane_llama.runtime.generation import Generation, Limits, decode
from ane_llama.runtime.sampling import Sampler, Sampling
from ane_llama.runtime.session import Session
from ane_llama.tokenizers import TextStream, Tokenizer


class Runner:
    def __init__(self, session: Session, tokenizer: Tokenizer, successors: NgramTable | None = None):
        tokenizer.check_fits(session.signature.config.vocab_size)
        self.session, self.tokenizer, self._successors = session, tokenizer, successors
        self._stop_ids = {*session.signature.stop_ids, *tokenizer.stop_ids}

    def encode(self, prompt: str) -> list[int]:
        if ids := self.tokenizer.encode_prompt(prompt):
            return ids
        raise AneLlamaError(
            "the prompt has 0 tokens, and this model needs at least 1: it uses no BOS. Give a --prompt."
        )

    def restart(self, sampling: Sampling, speculation: bool, n_sinks: int | None = None) -> None:
        self.session.manager.reset(n_sinks=n_sinks)
        self._sampler = Sampler(sampling, self.tokenizer.vocab_size)
        self._drafter = Drafter(self._successors) if speculation else None

    def continue_with(self, ids: list[int], limits: Limits) -> tuple[Generation, Iterator[str]]:
        """A result, and the stream of text that fills it in."""
        limits.check(self.session.manager.position + len(ids))
        result = Generation(self.session.engine.name, ids)
        tokens = decode(self.session, result, self._sampler, self._drafter, limits, self._stop_ids)
        return result, self._text(tokens, result)

    def _text(self, tokens: Iterator[int], result: Generation) -> Iterator[str]:
        stream = TextStream(self.tokenizer, result.prompt_token_ids)
        for token in tokens:
            if fragment := stream.push(token):
                result.text += fragment
                yield fragment
        if fragment := stream.flush():
            result.text += fragment
            yield fragment
