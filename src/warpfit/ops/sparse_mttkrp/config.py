MOST_FACTORS = 10  # whose addresses fit among a kernel's arguments
LONGEST_MODEL = 512  # bytes of one model's components: a vector for each lane of a warp
THREADS = 256
CHUNK = 128  # entries that a group of lanes adds in turn
_COPIES_BYTES = 16 << 20  # they should stay in the cache
_MOST_COPIES = 64


def copies_for(out_bytes: int, blocks: int) -> int:
    """Atomics on a crowded row wait for each other, so blocks add to different copies."""
    return max(min(_COPIES_BYTES // out_bytes, _MOST_COPIES, blocks), 1)
