"""A quantization scheme: the values that a weight may take, and which weights share a scale."""

from dataclasses import dataclass, field

from ane_llama.errors import AneLlamaError


@dataclass(frozen=True)
class Scheme:
    bits: int
    group_size: int | None = None  # None is one scale per output channel
    zero_points: bool = False
    tabled: bool = False  # the codes index a lookup table
    name: str = field(default="", compare=False)  # as its option has it

    @staticmethod
    def of_linears(name: str, group_size: int | None = None, zero_points: bool = False) -> "Scheme":
        """From `coreml_quantize`."""
        return Scheme(8 if name == "c8w" else 4, group_size, zero_points, name == "lut4", name)

    @staticmethod
    def of_embedding(text: str, zero_points: bool = False) -> "Scheme":
        """From `embedding_quantize`."""
        bits, _, group = (part.strip() for part in text.partition(","))
        if bits not in ("4", "8") or not group.isdecimal():
            raise AneLlamaError(
                "`embedding_quantize` takes BITS,GROUP with 4 or 8 bits, such as 8,0 "
                f"(a scale per row) or 4,32; not {text!r}."
            )
        return Scheme(int(bits), int(group) or None, zero_points, name=f"{bits},{int(group)}")

    @property
    def top(self) -> int:
        """Codes run from -top to top - 1."""
        return 2 ** (self.bits - 1)

    def raised(self) -> "Scheme":
        """For a matrix that 4 bits would hurt. Core ML has 6-bit tables, but no such integers."""
        return Scheme(6 if self.tabled else 8, None, self.zero_points, self.tabled)

    def stored_bytes(self, shape: tuple[int, int], float_bytes: int) -> int:
        rows, width = shape
        groups = rows * (width // (self.group_size or width))
        codes = rows * width + (groups if self.zero_points else 0)
        return codes * self.bits // 8 + groups * float_bytes


EIGHT_BIT = Scheme(8)
