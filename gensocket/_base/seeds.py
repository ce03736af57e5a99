"""Independent seeds from one."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on every part, and is the same in every process and release.

    Torch's CPU generator keeps only the low 32 bits of a seed, so among millions of samples
    some would collide. NumPy's generators use them all.
    """
    text = "\0".join(str(part) for part in parts).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little") >> 1
