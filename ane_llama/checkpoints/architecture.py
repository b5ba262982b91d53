"""A model's config, from its settings and its tensors, which must fit each other."""

from dataclasses import dataclass, replace

from ane_llama.checkpoints.families import Family, family_of
from ane_llama.checkpoints.formats import StoredTensor
from ane_llama.checkpoints.settings import Settings
from ane_llama.checkpoints.tensors import Tensors, layer_prefix, role, spell
from ane_llama.config import GLOBAL, LOCAL
from ane_llama.errors import AneLlamaError
from ane_llama.model.mixers import Attention
from ane_llama.model.mixers.base import Shape
from ane_llama.model.spec import LayerSpec, ModelConfig

_MISMATCH = "Give the params and weights of one model."


def _check_heads(attention: Attention, origins: dict[str, str]) -> None:
    if attention.head_dim % 2 or attention.n_heads % attention.n_kv_heads:
        raise AneLlamaError(
            f"{origins['n_heads']} does not fit {origins['n_kv_heads']} and "
            f"{origins['head_dim']}: heads need an even size, and the same number of them for "
            "each KV head. Correct the counts."
        )


@dataclass(frozen=True)
class Architecture:
    tensors: Tensors
    settings: Settings
    style: int
    files: str  # for messages

    @property
    def family(self) -> Family:
        return family_of(self.settings)

    def config(self) -> ModelConfig:
        settings, n_layers = self.settings, self._count_layers()
        sizes, origins = self._sizes()
        layers = tuple(self.family.layer(sizes, settings, index) for index in range(n_layers))
        lengths = filter(None, (settings.trained_length, settings.rope.limit))
        windowed = LOCAL if settings.local_rope else GLOBAL
        config = ModelConfig(
            dim=sizes["dim"],
            vocab_size=sizes["vocab_size"],
            norm_eps=settings.norm_eps,
            layers=layers,
            ropes={},  # once the heads' sizes are checked
            windows={windowed: settings.sliding_window} if settings.sliding_window else {},
            logit_cap=settings.logit_cap,
            trained_length=min(lengths, default=None),
            rope_limit=settings.rope.limit,
            bos_id=settings.bos_id,
            stop_ids=settings.stop_ids,
            generation=settings.generation,
        )
        expected = self._expected_shapes(config)
        self._check_names(expected, layers)
        self._check_shapes(expected, origins)

        head_dims = {GLOBAL: sizes["head_dim"]}
        for mixer in config.mixers():
            if isinstance(mixer, Attention):
                _check_heads(mixer, origins)
                head_dims[mixer.group] = mixer.head_dim
        stated = {GLOBAL: settings.rope, LOCAL: settings.local_rope or settings.rope}
        ropes = {group: stated[group].build(head_dim) for group, head_dim in head_dims.items()}
        return replace(config, ropes=ropes)

    def _count_layers(self) -> int:
        numbers = (int(name.split(".")[1]) for name in self.tensors if layer_prefix(name))
        count, settings = 1 + max(numbers, default=0), self.settings
        if settings.sizes.get("n_layers", count) != count:
            raise AneLlamaError(
                f"{settings.source} has {settings.quotes['n_layers']}, but {self.files} holds "
                f"{count} layers. {_MISMATCH}"
            )
        if len(settings.layer_types) not in (0, count):
            raise settings.keys.invalid("layer_types", f"one type for each of {count} layers")
        return count

    def _required(self, name: str) -> StoredTensor:
        if name in self.tensors:
            return self.tensors[name]
        advice = "Check that the file is complete and goes with"
        if name == "head":
            advice = (
                'If the model reuses its embedding as the head, set "tie_word_embeddings": true in'
            )
        raise AneLlamaError(
            f"Tensor {spell(name, self.family, self.style)} is missing from {self.files}. "
            f"{advice} {self.settings.source}."
        )

    def _sizes(self) -> tuple[dict[str, int], dict[str, str]]:
        """Each size, and in words where it comes from."""
        sizes, quotes = dict(self.settings.sizes), self.settings.quotes
        origins = {size: f"{quote} in {self.settings.source}" for size, quote in quotes.items()}
        for size, measure in self.family.measures.items():
            if size not in sizes:
                tensor = self._required(measure.tensor)
                divisor = sizes[measure.per] if measure.per else 1
                sizes[size] = max(tensor.shape[0] // divisor, 1)
                origins[size] = f"{size} {sizes[size]} (from {tensor.name})"
        return sizes, origins

    def _expected_shapes(self, config: ModelConfig) -> dict[str, Shape]:
        dim, vocab_size = config.dim, config.vocab_size
        # Where the settings are silent on a bias, the tensors decide.
        has = {role(name): True for name in self.tensors} | self.settings.extras
        shapes: dict[str, Shape] = {}
        for index, layer in enumerate(config.layers):
            own = layer.tensor_shapes(dim)
            for name, (rows, _) in layer.matrix_shapes(dim).items():
                if has.get(f"{name}.bias"):
                    own[f"{name}.bias"] = (rows,)
            shapes |= {f"layers.{index}.{name}": shape for name, shape in own.items()}
        if self.family.table and config.table_shape:
            shapes |= self.family.table.shapes(config, self.settings)
        return {"embedding": (vocab_size, dim), "norm": (dim,), "head": (vocab_size, dim)} | shapes

    def _check_names(self, expected: dict[str, Shape], layers: tuple[LayerSpec, ...]) -> None:
        for name in expected:
            self._required(name)
        leftovers = self.family.leftover_names(layers)
        surplus = sorted(self.tensors.keys() - expected.keys() - leftovers)
        if surplus:
            raise AneLlamaError(
                f"{self.files} holds tensor {self.tensors[surplus[0]].name}, which "
                f"{self.settings.source} does not provide for. Give the model's own file; in a "
                'params.json, biases need "attention_qkv_bias", and Q/K norms need "use_qk_norm" '
                'and "qk_norm_before_rope".'
            )

    def _origin_of_key(self, key: str) -> str:
        keys = self.settings.keys
        return f"{keys.show(key)} in {keys.source}" if key in keys else key

    def _check_shapes(self, expected: dict[str, Shape], origins: dict[str, str]) -> None:
        for name, shape in expected.items():
            tensor = self.tensors[name]
            if tuple(tensor.shape) == shape:
                continue
            axes = self.family.roles[role(name)].axes
            wrong = [axis for i, axis in enumerate(axes) if tensor.shape[i : i + 1] != (shape[i],)]
            sizes = (size for axis in wrong or axes for size in axis.split("*"))
            causes = (origins.get(size) or self._origin_of_key(size) for size in sizes)
            raise AneLlamaError(
                f"Tensor {tensor.name} in {tensor.file} has shape {list(tensor.shape)}, but "
                f"{list(shape)} follows from {' and '.join(causes)}. {_MISMATCH}"
            )
