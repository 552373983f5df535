"""Tells in constant memory that an id is certainly new: a Bloom filter."""

_BITS_EXPONENT = 24  # 2 MiB. With a million ids, one new id in a hundred is taken for seen.
_MASK = 2**_BITS_EXPONENT - 1


class SeenIds:
    def __init__(self) -> None:
        self._bits = bytearray(2**_BITS_EXPONENT // 8)
        # Until every earlier id has been added, none is known to be new.
        self.is_complete = False

    def add(self, id_: str) -> None:
        for bit in _bits_of(id_):
            self._bits[bit >> 3] |= 1 << (bit & 7)

    def is_new(self, id_: str) -> bool:
        bits = _bits_of(id_)
        return self.is_complete and not all(self._bits[bit >> 3] >> (bit & 7) & 1 for bit in bits)


def _bits_of(id_: str) -> tuple[int, int]:
    digest = hash(id_)
    return digest & _MASK, digest >> _BITS_EXPONENT & _MASK
