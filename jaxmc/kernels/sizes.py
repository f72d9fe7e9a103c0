"""How much is worked on at once."""

import jax

LONG_LOOP = 2**12
"""About the length from which the CPU shares a loop among threads."""


def batch_elements() -> int:
    """How many numbers one array of a batch holds: about the cache, or enough to fill a GPU."""
    return 2**20 if jax.default_backend() == "cpu" else 2**24


VECTOR_WIDTH = 8
"""Two threads halve a loop, and the generator makes four numbers at each step."""


def round_to(size: int, step: int, up: bool = True) -> int:
    """The nearest multiple of `step` on one side."""
    return size + -size % step if up else size - size % step


def pad_to_vector_width(size: int) -> int:
    """The next length at which a loop keeps its vector instructions when threads share it."""
    return round_to(size, VECTOR_WIDTH)


def vector_length(size: int) -> int:
    """The same, but a loop too short to be shared keeps its length."""
    return size if size < LONG_LOOP else pad_to_vector_width(size)


def even_size(terms: int, largest: int, overshoot: bool) -> int:
    """A batch size that threads, blocks and rows all divide.

    It divides the terms if a nearby one does, since then nothing is masked. If none does, equal
    batches hold up to a thirty-second more than the terms with `overshoot`, and less without.
    """
    fewest = -(-terms // largest)
    size = -(-terms // fewest) if overshoot else terms // fewest
    counts = range(fewest, min(fewest + fewest // 2 + 1, fewest + 4096) + 1)
    exact = (terms // count for count in counts if terms % count == 0)
    if size < LONG_LOOP:
        return next(exact, size)
    step = floor_power_of_two(size // 32)
    rounded = round_to(size, step, up=overshoot and round_to(size, step) <= largest)
    return next((size for size in exact if size % 200 == 0 or size % 256 == 0), rounded)


def floor_power_of_two(limit: int) -> int:
    return 1 << max(limit.bit_length() - 1, 0)
