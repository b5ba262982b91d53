"""llama.cpp's predictions. It needs `pip install llama-cpp-python`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import gguf
import llama_cpp
import torch
from scored_texts import Predictor, Text
from torch import Tensor

VERSION = llama_cpp.__version__
CONTEXT = 1024


def bytes_per_call(path: Path) -> int:
    """An embedding is only looked up, unless it is the head too."""
    sizes = {tensor.name: int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors}
    looked_up = sizes["token_embd.weight"] if "output.weight" in sizes else 0
    return sum(sizes.values()) - looked_up


def load(path: Path, **options: object) -> llama_cpp.Llama:
    threads = dict.fromkeys(("n_threads", "n_threads_batch"), torch.get_num_threads())
    return llama_cpp.Llama(str(path), n_ctx=CONTEXT, verbose=False, **threads, **options)


def predictor(path: Path) -> Predictor:
    def predict(given: Sequence[Text]) -> Iterator[Tensor]:
        model = load(path, logits_all=True)
        for text in given:
            model.reset()
            model.eval(text.ids[:-1])
            yield torch.tensor(model.scores[text.first : model.n_tokens])

    return predict
