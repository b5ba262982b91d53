"""Export and run a tiny model with only what a plain install brings. See `.ci/plain-install`."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import tokenizers
import torch
from safetensors.torch import save_file
from tiny_models import DEFAULTS, save_tokenizer


def ane_llama(*arguments):
    command = [Path(sys.executable).with_name("ane-llama"), *arguments, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


assert not find_spec("transformers"), "this environment has extras"
tokenizer = tokenizers.Tokenizer.from_file(str(save_tokenizer("model")))
shapes = {"embed_tokens": (320, 64), "norm": (64,)}
layer = {"input_layernorm": (64,), "post_attention_layernorm": (64,), "mlp.down_proj": (64, 96)}
layer |= {f"self_attn.{x}_proj": (32 if x in "kv" else 64, 64) for x in "qkvo"}
layer |= {f"mlp.{x}_proj": (96, 64) for x in ("gate", "up")}
shapes |= {f"layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
torch.manual_seed(0)
save_file(
    {f"model.{name}.weight": torch.randn(shape) / 8 for name, shape in shapes.items()},
    "model/model.safetensors",
)
Path("model/config.json").write_text(
    json.dumps(DEFAULTS | {"model_type": "llama", "tie_word_embeddings": True})
)

ane_llama(
    "export",
    "-c",
    "model",
    "-n",
    "m.pte",
    "--coreml-quantize",
    "c8w",
    "--compute_units",
    "cpu_only",
)
result = ane_llama("run", "-m", "m.pte", "--prompt", "the tin", "--n_steps", "8", "--seed", "0")
assert result["prompt_token_ids"] == tokenizer.encode("the tin").ids
assert result["text"] == tokenizer.decode(result["token_ids"]) != ""
assert ane_llama("verify", "-m", "m.pte", "-c", "model")["ok"]
print("The plain install exports, runs and verifies.")
