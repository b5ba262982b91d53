"""Seeded texts from all over Unicode, with the runs that tokenizers have rules for."""

RUNS = [" ", "  ", "\n", "\r\n", "\t", "the ", "tin", "A", "'s", "'LL", "'\u017f", "1", "2345", "."]
RUNS += ["nn", "\u2581", "\u00a0", "\u3000", "\u0301", "\u0323", "\u200d", "\ufb01", "\0", "<"]
BLOCKS = [
    (0x20, 0x7F),
    (0x1, 0x250),
    (0x300, 0x370),  # combining marks
    (0x370, 0x1100),
    (0x1100, 0x1200),  # Hangul's letters, which compose
    (0x1200, 0x3400),
    (0x4E00, 0xD800),
    (0xE000, 0x20000),
    (0x20000, 0x110000),
]


def random_text(rng):
    parts = []
    for _ in range(rng.randint(1, 12)):
        codes = rng.choices(range(*rng.choice(BLOCKS)), k=rng.randint(1, 3))
        parts += rng.choices(RUNS, k=rng.randrange(3)) + list(map(chr, codes))
    return "".join(parts)
