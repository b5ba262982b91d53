"""The other quantizers in `quality.py`."""

from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from harness import hub, remembered, revision
from own_texts import SAMPLE_TOKENS, calibration_samples
from scored_texts import in_float32, scores, texts

from ane_llama.checkpoints import open_checkpoint, read_weights
from ane_llama.exporting.options import CALIBRATION_TOKENS
from ane_llama.model.matrix import Matrix
from ane_llama.model.mixers.base import SideInputs
from ane_llama.model.reference import Reference, embed
from ane_llama.model.weights import Head


def _llama_cpp(model: str, kind: str, prose: Path) -> dict:
    import llama_cpp_files
    import llama_cpp_peer as peer

    path = llama_cpp_files.quantized(model, kind)
    sizes = {"bytes": path.stat().st_size, "per_call": peer.bytes_per_call(path)}
    return sizes | scores(model, prose, peer.predictor(path))


def llama_cpp(model: str, kind: str, prose: Path) -> dict:
    from llama_cpp_peer import VERSION

    inputs = revision(model), VERSION, texts(model, prose)
    measure = partial(_llama_cpp, model, kind, prose)
    return remembered(f"quality-{model}-{kind}", measure, *inputs, of_our_code=False)


def _coremltools_gptq(model: str, prose: Path) -> dict:
    """Its GPTQ, per channel with activation order, on as many samples as we use."""
    from coremltools.optimize.torch.layerwise_compression.algorithms import GPTQ, ModuleGPTQConfig

    settings = ModuleGPTQConfig(
        weight_dtype="uint4", granularity="per_channel", use_activation_order_heuristic=True
    )

    def compress(matrix: Matrix, inputs: torch.Tensor) -> Matrix:
        linear = torch.nn.Linear(*reversed(matrix.values.shape), bias=False)
        linear.weight.data = matrix.dense().clone()
        gptq = GPTQ(linear, settings)
        gptq.add_batch(inputs, inputs)
        # It keeps these only for a debug message, and the head's would take 3 GB.
        gptq._inp1, gptq._out1 = inputs[:1], linear(inputs[:1])
        gptq.compress()
        return Matrix(linear.weight.data)

    checkpoint = open_checkpoint(hub(model))
    reference, weights = Reference(checkpoint.config), read_weights(checkpoint)
    tokens = torch.tensor(calibration_samples(model))[: CALIBRATION_TOKENS // SAMPLE_TOKENS]
    layers = []
    x, side = embed(weights.embedding, tokens), SideInputs(tokens)
    for layer in weights.layers:
        seen, stream = {}, x
        for sublayer in layer.sublayers:
            stream = reference.sublayer(sublayer, stream, side, seen.__setitem__)
        rounded = {name: compress(m, seen[f"{name}.in"]) for name, m in layer.matrices.items()}
        layers.append(layer.map(lambda name, _, rounded=rounded: rounded[name]))
        x = reference.layer(layers[-1], x, side)
    gain = weights.head.gain
    head = Head((compress(Matrix(checkpoint.read("head")), reference.norm(x, gain)),), gain)
    return scores(model, prose, in_float32(replace(weights, layers=layers, head=head)))


def coremltools_gptq(model: str, prose: Path) -> dict:
    inputs = revision(model), version("coremltools"), texts(model, prose)
    measure = partial(_coremltools_gptq, model, prose)
    return remembered(f"quality-{model}-coremltools", measure, *inputs, of_our_code=False)
