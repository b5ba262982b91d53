"""A quantization scheme: the values that a weight may take, and which weights share a scale."""

from dataclasses import dataclass, field

from ane_llama.errors import AneLlamaError

LINEAR_BITS = {"c4w": 4, "lut4": 4, "lut3": 3, "b4w": 4, "c8w": 8}
# What rounding a bell curve loses of its variance, by bits. Core ML has no 3- or 6-bit integers.
_TABLE_ERRORS = {3: 0.0345, 4: 0.0095, 6: 0.00064}
_INTEGER_ERRORS = {4: 0.0116, 8: 0.00008}
FEWEST_TABLE_BITS = min(_TABLE_ERRORS)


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
        return Scheme(LINEAR_BITS[name], group_size, zero_points, name.startswith("lut"), name)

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

    @property
    def error(self) -> float:
        return (_TABLE_ERRORS if self.tabled else _INTEGER_ERRORS)[self.bits]

    def raised(self) -> "Scheme | None":
        """The next larger one, for a matrix that this one would hurt."""
        if self.bits == 8:
            return None
        larger_tables = [bits for bits in _TABLE_ERRORS if bits > self.bits]
        if self.tabled and larger_tables:
            return Scheme(min(larger_tables), tabled=True)
        return Scheme(8, None, self.zero_points)

    def stored_bytes(self, shape: tuple[int, int], float_bytes: int) -> int:
        rows, width = shape
        groups = rows * (width // (self.group_size or width))
        codes = rows * width + (groups if self.zero_points else 0)
        return codes * self.bits // 8 + groups * float_bytes


EIGHT_BIT = Scheme(8)
