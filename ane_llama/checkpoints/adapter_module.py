"""What a LoRA adapter holds for one of the model's modules, whichever library saved it."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ane_llama.checkpoints.adapter_files import ADAPTER_CONFIG
from ane_llama.checkpoints.formats import StoredTensor
from ane_llama.checkpoints.tensors import bare_name, layer_prefix, role
from ane_llama.errors import AneLlamaError

# The kinds of tensor, beside "A", "B", "B.bias", and the module's own "weight" and "bias".
MAGNITUDES = "magnitude_vector"  # DoRA gives each output a length of its own
ROW_MAGNITUDES = "row_magnitudes"  # or, in MLX's embeddings, each token
TRAINED_ROWS = "trainable_tokens_delta"  # despite the name, these replace the rows
COPY = "copy."  # before a weight or bias that replaces this module's, and not a tied head's

EMBEDDING, HEAD = "embed_tokens", "lm_head"
# These start the adapter as a part of the base's weights, which peft subtracts at every load.
SUBTRACTED_INITS = ("pissa", "olora")


@dataclass
class AdaptedModule:
    """A is [rank, inputs] and B is [outputs, rank], as in peft."""

    layer: str  # such as "layers.3.", or empty
    name: str  # such as "self_attn.q_proj"
    path: str  # as the adapter spells it
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    scaling: float = 1.0
    trained_rows: tuple[int, ...] = ()
    subtracted_init: str | None = None
    roles: tuple[str, ...] = ()  # the base's tensors whose rows it holds, in order
    _initial: tuple[Tensor, Tensor] | None = None

    @property
    def is_embedding(self) -> bool:
        """Its weight is [inputs, outputs], where every other is [outputs, inputs]."""
        return self.name.startswith(EMBEDDING)

    def load(self, kind: str) -> Tensor:
        return self.tensors[kind].load().float()

    def replacement(self, kind: str) -> StoredTensor | None:
        """The adapter's own "weight" or "bias", if it has one in place of the base's."""
        return self.tensors.get(COPY + kind) or self.tensors.get(kind)

    def product(self) -> Tensor:
        """What LoRA adds to the weight."""
        product = self.scaling * self.load("B") @ self.load("A")
        return product.T if self.is_embedding else product

    def check_factors(self, rank: int) -> None:
        tensors = self.tensors
        first = tensors.get("A") or tensors.get("B") or next(iter(tensors.values()))
        if "A" not in tensors or "B" not in tensors or "A.bias" in tensors:
            raise unused(first, "LoRA is a matrix A and a matrix B")
        if tensors["A"].shape[:1] != (rank,) or tensors["B"].shape[1:] != (rank,):
            shapes = " and ".join(str(list(tensors[kind].shape)) for kind in "AB")
            raise unused(first, f"{ADAPTER_CONFIG} gives rank {rank}, and A and B are {shapes}")

    def expected_shape(self, kind: str, weight: tuple[int, ...]) -> tuple[int, ...]:
        """Of its tensor of that kind, for a weight of that shape."""
        own = self.tensors[kind].shape
        outputs, inputs = weight[::-1] if self.is_embedding else (weight[0], weight[-1])
        shapes = {
            "A": (*own[:1], inputs),
            "B": (outputs, *own[-1:]),
            "B.bias": (outputs,),
            "weight": weight,
            "bias": (outputs,),
            MAGNITUDES: (outputs,),
            TRAINED_ROWS: (*own[:1], *weight[1:]),
            ROW_MAGNITUDES: weight[:1],
        }
        if kind.removeprefix(COPY) not in shapes:
            raise unused(self.tensors[kind], "it is not of a kind that is known here")
        return shapes[kind.removeprefix(COPY)]

    def merge_into(self, weight: Tensor) -> None:
        if TRAINED_ROWS in self.tensors:
            weight[list(self.trained_rows)] = self.load(TRAINED_ROWS)
        if "A" not in self.tensors:
            return
        if self.subtracted_init and not self.is_embedding:
            weight.addmm_(*self._initial_factors(weight), alpha=-1)
        outputs_first = weight.T if self.is_embedding else weight
        outputs_first.addmm_(self.load("B"), self.load("A"), alpha=self.scaling)
        for kind, rows in ((MAGNITUDES, outputs_first), (ROW_MAGNITUDES, weight)):
            if kind in self.tensors:
                gains = self.load(kind) / rows.norm(dim=1)
                rows.mul_(gains[:, None])

    def _initial_factors(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The adapter that PiSSA or OLoRA began with."""
        if self._initial is None:
            if self.subtracted_init == "pissa":
                left, values, right = torch.linalg.svd(weight, full_matrices=False)
                left = left * values
            else:
                left, right = torch.linalg.qr(weight)
                left = left * self.scaling
            rank = self.tensors["A"].shape[0]
            self._initial = left[:, :rank].clone(), right[:rank].clone()
        return self._initial


Modules = dict[str, AdaptedModule]  # by layer and name


def module_at(modules: Modules, path: str) -> AdaptedModule | None:
    """Added if it is new. None for a module outside the text model, such as in a vision tower."""
    bare = bare_name(f"{path}.")
    if bare is None:
        return None
    layer, name = layer_prefix(bare), role(bare).removesuffix(".")
    return modules.setdefault(layer + name, AdaptedModule(layer, name, path))


def unused(tensor: StoredTensor, why: str) -> AneLlamaError:
    return AneLlamaError(
        f"Tensor {tensor.name} in {tensor.file} would not be used: {why}. Give an adapter and the "
        "base that it was trained on, as they were saved."
    )
