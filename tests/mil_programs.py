"""Small Core ML .pte files, written by coremltools' builder and ExecuTorch's serializer."""

import functools
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import coremltools as ct
import numpy as np
import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import types
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.exir import schema
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.scalar_type import ScalarType

SCALAR_TYPES = {
    types.fp16: ScalarType.HALF,
    types.fp32: ScalarType.FLOAT,
    types.int32: ScalarType.INT,
}
FOLDER = tempfile.TemporaryDirectory()


def half(*shape):
    return mb.TensorSpec(shape, types.fp16)


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float16)


def quantized(rows, columns, blocks=1, bits=4):
    """A compressed weight, and the same weight expanded by numpy."""
    data = np.random.default_rng(1).integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (rows, columns))
    scale = random(rows, blocks) / np.float16(16)
    stored = data.astype(types.np_int4_dtype if bits == 4 else np.int8)
    expanded = data.astype(np.float16) * scale.repeat(columns // blocks, 1)
    return mb.constexpr_blockwise_shift_scale(data=stored, scale=scale), expanded


def write_pte(path, build, *specs, methods=("forward",), shared=False, host_op=None, segments=True):
    """Writes `build` as one delegate, op for op: coremltools' optimizations are off."""
    program = mb.program(input_specs=list(specs), opset_version=ct.target.iOS18)(build)
    function = program.functions["main"]
    inputs = [var for var in function.inputs.values() if not types.is_state(var.sym_type)]
    values = [_tensor(var) for var in (*inputs, *function.outputs)]
    model = ct.convert(
        program,
        minimum_deployment_target=ct.target.iOS18,
        compute_precision=ct.precision.FLOAT32,
        pass_pipeline=ct.PassPipeline.EMPTY,
        skip_model_load=True,
    )
    payload = CoreMLBackend.preprocess_model(model, CoreMLBackend.MODEL_TYPE.MODEL).processed_bytes
    named = None
    if shared:
        store = NamedDataStore()
        store.add_named_data("model", payload)
        named = store.get_named_data_store_output()
        pointer = {"version": 1, "key": "model", "functionName": "main"}
        payload = b"CMJR" + json.dumps(pointer).encode()
    ids = list(range(len(values)))
    calls = [schema.DelegateCall(0, ids)]
    if host_op:
        calls.append(schema.KernelCall(0, ids))

    def plan(index, name):
        reference = schema.BackendDelegateDataReference(schema.DataLocation.INLINE, index)
        return schema.ExecutionPlan(
            name=name,
            container_meta_type=schema.ContainerMetadata("", ""),
            values=values,
            inputs=ids[: len(inputs)],
            outputs=ids[len(inputs) :],
            chains=[schema.Chain([], [], [schema.Instruction(call) for call in calls], None)],
            operators=[schema.Operator(host_op, "out")] if host_op else [],
            delegates=[
                schema.BackendDelegate(
                    "CoreMLBackend", reference, [CompileSpec("compute_units", b"cpu_and_ne")]
                )
            ],
            non_const_buffer_sizes=[0],
        )

    plans = [plan(index, name) for index, name in enumerate(methods)]
    payloads = [schema.BackendDelegateInlineData(payload) for _ in methods]
    whole = schema.Program(
        0, plans, [schema.Buffer(b"")], payloads, [], schema.SubsegmentOffsets(0, [])
    )
    data = serialize_pte_binary(
        PTEFile(whole, named_data=named), extract_delegate_segments=segments
    )
    path.write_bytes(bytes(data))
    return path


def _tensor(var):
    shape = [int(length) if isinstance(length, int | np.integer) else 64 for length in var.shape]
    order = list(range(len(shape)))
    static = schema.TensorShapeDynamism.STATIC
    return schema.EValue(
        schema.Tensor(SCALAR_TYPES[var.dtype], 0, shape, order, False, 0, 0, None, static)
    )


@functools.cache
def example_export(*flags):
    """A tiny model exported by ExecuTorch's own Llama example, and the module that it traced."""
    from executorch.examples.apple.coreml.llama import export, llama_transformer

    folder = Path(tempfile.mkdtemp(dir=FOLDER.name))
    params = {
        "dim": 64,
        "n_layers": 1,
        "n_heads": 4,
        "n_kv_heads": 2,
        "vocab_size": 96,
        "hidden_dim": 128,
    }
    (folder / "params.json").write_text(json.dumps(params))
    torch.manual_seed(0)
    model = llama_transformer.Transformer(llama_transformer.ModelArgs(**params))
    torch.save(model.state_dict(), folder / "m.pth")
    files = ["-n", folder / "m.pte", "-p", folder / "params.json", "-c", folder / "m.pth"]
    argv = ["export", *map(str, files), "--seq_length", "8", "--max_seq_length", "32", *flags]
    with (
        mock.patch.object(sys, "argv", argv),
        mock.patch("torch.export.export", wraps=torch.export.export) as spy,
    ):
        export.main()
    return folder / "m.pte", spy.call_args_list[0].args[0]
