"""The GPU paths, on a stand-in that computes on the CPU and refuses what a real GPU would."""

import pytest
import torch
from tiny_models import hf_model
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

MIXING = {"__getitem__", "__setitem__", "copy_"}
NOT_ON_METAL = {"linalg_cholesky", "linalg_solve_triangular", "linalg_qr"}


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


class Gpu(TorchFunctionMode):
    def __init__(self, kind):
        super().__init__()
        self.device, self.products = torch.device(kind), 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        on_gpu = any(isinstance(x, OnGpu) for x in tensors)
        if name == "__get__" and on_gpu and function.__self__.__name__ in ("device", "is_cpu"):
            return self.device if function.__self__.__name__ == "device" else False
        target = kwargs.pop("device", None) or next(
            (x for x in args if isinstance(x, torch.device)), None
        )
        if name in ("to", "cpu") and (target or name == "cpu"):
            wanted = name == "to" and target == self.device
            result = args[0].to(*(x for x in args[1:] if isinstance(x, torch.dtype)))
            return (
                result
                if wanted == on_gpu
                else result.clone().as_subclass(OnGpu if wanted else torch.Tensor)
            )
        if on_gpu:
            assert name != "numpy" and not (self.device.type == "mps" and name in NOT_ON_METAL), (
                name
            )
            placed = (
                tensors[:1] + tensors[-1:] * (name == "__setitem__") if name in MIXING else tensors
            )
            assert name == "copy_" or all(isinstance(x, OnGpu) or not x.dim() for x in placed), (
                f"{name} mixes devices"
            )
            self.products += name in ("linear", "matmul")
        result = function(*args, **kwargs)
        for x in tree_leaves(result):
            if type(x) is torch.Tensor and (on_gpu or target == self.device):
                assert x.dtype != torch.float64 or self.device.type != "mps", name
                x.__class__ = OnGpu
        return result


@pytest.fixture(params=["cuda", "mps"])
def gpu(request, monkeypatch):
    monkeypatch.setattr(
        torch.cuda if request.param == "cuda" else torch.backends.mps, "is_available", lambda: True
    )
    monkeypatch.setattr("ane_llama.exporting.cost._multiply_adds_per_second", lambda device: 1e9)
    return Gpu(request.param)


def test_calibration_on_a_gpu_gives_the_cpus_weights(cli, gpu, tmp_path, unlowered):
    hf_model(tmp_path, "qwen3", attention_bias=True)
    flags = (
        "export",
        "-c",
        tmp_path,
        "-n",
        tmp_path / "m.pte",
        "--coreml-quantize",
        "c4w",
        "--calibration_tokens",
        1024,
    )
    with gpu:
        result = cli(*flags, "--verbose")
    assert result.status == 0 and f" on {gpu.device.type}," in result.err and gpu.products > 1000
    cli(*flags, "--device", "cpu", "--no_cache")
    ours, expected = (made.weights.head.blocks[0] for made in unlowered)
    assert (
        torch.equal(ours.values, expected.values) and unlowered[0].quality == unlowered[1].quality
    )


def test_eval_on_a_gpu(cli, gpu, tiny, text):
    flags = (
        "eval",
        "-c",
        tiny.folder,
        "--text",
        text,
        "--window_size",
        32,
        "--windows",
        1,
        "--json",
        "--verbose",
    )
    with gpu:
        on_gpu = cli(*flags, "--device", gpu.device.type).json
        assert on_gpu and on_gpu == cli(*flags, "--device", "cpu").json
    assert gpu.products


def test_an_absent_device_is_refused(refused, tiny, text, fp32_pte, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "--device cuda needs an NVIDIA GPU" in refused(
        "eval", "-c", tiny.folder, "--text", text, "--device", "cuda"
    )
    assert "no effect" in refused("eval", "-m", fp32_pte, "--text", text, "--device", "cuda")
