"""What the stages examine: a .pte, its source, the texts to run them on, and earlier results."""

from dataclasses import replace
from functools import cached_property

from torch import Tensor

from ane_llama.analysis.source import FILE, Inputs
from ane_llama.checkpoints import Checkpoint, open_tokenizer
from ane_llama.checkpoints.probing import checked_order, resolved
from ane_llama.model.reference import reference_logits
from ane_llama.model.weights import Weights
from ane_llama.pte.container import read_contents
from ane_llama.quantization.samples import openings, sample
from ane_llama.quantization.store import weights_of
from ane_llama.runtime.engines import Engine
from ane_llama.runtime.session import Session
from ane_llama.tokenizers import Tokenizer, unpack_tokenizer
from ane_llama.tokenizers.prose import PROSE
from ane_llama.tokenizers.text import PASSAGE

Text = list[int]
FEW_TEXTS = slice(None, None, 3)  # enough to compare two computations of the same weights

_PASSAGE_TOKENS, _PROSE_TOKENS = 160, 96
_SAMPLE_TOKENS, _SEED = 32, 0
_SAMPLES_ALONE, _SAMPLES_BESIDE_PROSE = 12, 4
_EARLY_TOKENS = 1024  # marks the KL of the first release, which had no prose


class Subject:
    # Each stage that runs the file leaves its logits for the next, which compares its own to them.
    stored_logits: list[Tensor]  # the file's weights in fp32
    emulated_logits: list[Tensor]  # on the few texts
    emulated_long_logits: Tensor
    emulated_wide_logits: Tensor  # where the file has other shapes

    def __init__(self, inputs: Inputs):
        self.path = FILE.check("model", inputs.model)
        contents = read_contents(self.path)
        self.signature = contents.signature
        source = inputs.open_checkpoint(resolve=False)
        carried = unpack_tokenizer(contents.tokenizer) if contents.tokenizer else None
        self.carries_tokenizer = carried is not None

        self.tokenizers: dict[str, Tokenizer] = {}  # by origin; a run would use the first
        if inputs.tokenizer:
            self.tokenizers["`tokenizer`"] = open_tokenizer(inputs.tokenizer)
        if carried:
            self.tokenizers["the .pte"] = carried
        if source.tokenizer:
            self.tokenizers["the checkpoint's folder"] = source.tokenizer

        if isinstance(source, Checkpoint):
            # Probe the settings as export did, with its tokenizer. A stage reports any fault.
            if source.config.vocab_size == self.signature.vocab_size:
                source = replace(source, named_tokenizer=carried)
            source = resolved(checked_order(source, force=True), force=True)
        self.source = source

    @cached_property
    def weights(self) -> Weights:
        return weights_of(self.source).resident()

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The one that a run would use, unless the source is of another vocabulary."""
        tokenizer = next(iter(self.tokenizers.values()), None)
        fits = self.source.config.vocab_size == self.signature.vocab_size
        return tokenizer if fits else None

    @cached_property
    def passage(self) -> Text:
        return self.tokenizer.encode_prompt(PASSAGE)[:_PASSAGE_TOKENS] if self.tokenizer else []

    @cached_property
    def samples(self) -> list[Text]:
        """Text that the model writes itself."""
        count = _SAMPLES_BESIDE_PROSE if self.prose else _SAMPLES_ALONE
        scripts = openings(self.source.config, self.tokenizer, count, _SEED)
        return sample(self.weights, scripts, _SAMPLE_TOKENS, _SEED).tokens.tolist()

    @cached_property
    def prose(self) -> list[Text]:
        """Empty where export measured the file's KL on the model's own samples alone."""
        tokenizer, quality = self.tokenizer, self.signature.quality
        on_prose = quality.on_prose if quality else None
        if on_prose is None:
            exported_as = self.signature.upgraded_from or self.signature.format_version
            is_early = exported_as == 1 and quality and quality.tokens == _EARLY_TOKENS
            on_prose = self.carries_tokenizer and not is_early
        if tokenizer is None or not on_prose:
            return []
        return [tokenizer.with_bos(tokenizer.encode(text)) for text in PROSE]

    @cached_property
    def texts(self) -> list[Text]:
        """In the mix of export's measure, and cut so that the file's cache evicts nothing."""
        prose = [text[:_PROSE_TOKENS] for text in self.prose]
        return [text[: self.signature.cache_size + 1] for text in (*prose, *self.samples)]

    @cached_property
    def long_text(self) -> Text:
        return [token for text in (*self.prose, self.passage, *self.samples) for token in text]

    @cached_property
    def source_logits(self) -> list[Tensor]:
        return [reference_logits(self.weights, text) for text in self.texts]

    def logits_on(self, engine: Engine, texts: slice = slice(None)) -> list[Tensor]:
        session = Session(engine, all_shapes=False)
        return [session.logits_after(text, 0) for text in self.texts[texts]]
