"""Pairwise masks that cancel in the sum over sites (Bonawitz et al., 2017), from X25519, HKDF and AES.

A mask depends on the pair's secret, the message's number and the whole of what both sites were sent. So
sites that were told different things yield noise, and since numbers only rise no mask serves twice.
"""

import secrets
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedkeel.privacy import words
from fedkeel.privacy.limits import Refusal
from fedkeel.privacy.roster import Member, neighbours
from fedkeel.privacy.shares import Garbled, Share

KEY_BYTES = 32
CHUNK_BYTES = 2**17  # a chunk and its mask stay in the processor's cache
NONCE = bytes(16)  # every key is used once


class Keys:
    """One site's keys for one session. They are never written down, so a restart makes new ones."""

    def __init__(self, name: str) -> None:
        self.name, self._private = name, X25519PrivateKey.generate()
        self.public = self._private.public_key().public_bytes_raw().hex()
        self.members: dict[str, Member] = {}
        self._secrets: dict[Member, bytes] = {}
        self.last_number = 0

    def masked(self, share: Share, present: Collection[str], number: int, context: bytes) -> Share:
        """`share` is used up, so that a model's words are not held twice."""
        if number <= self.last_number:
            raise Refusal("a mask would be used twice")
        self.last_number = number
        context += f"{number}{share.slots}".encode()
        others = neighbours(self.name, present)
        return _padded(share, [(self.name < other, self._key(other, b"mask", context)) for other in others])

    def sealed(self, share: Share, present: Collection[str], context: bytes) -> tuple[Share, dict[str, str]]:
        """Add a pad that cancels nowhere, so that only the sites, each sent its key, can read the total."""
        pad = secrets.token_bytes(KEY_BYTES)
        ciphers = {other: AESGCM(self._key(other, b"seal", context)) for other in present}
        boxes = {other: cipher.encrypt(NONCE, pad, None).hex() for other, cipher in ciphers.items()}
        return _padded(share, [(True, pad)]), boxes

    def opened(self, total: Share, sealer: str, boxes: Mapping[str, str], context: bytes) -> Share:
        try:
            box = bytes.fromhex(boxes[self.name])
            pad = AESGCM(self._key(sealer, b"seal", context)).decrypt(NONCE, box, None)
        except (InvalidTag, KeyError, ValueError):
            raise Garbled from None
        return _padded(total, [(False, pad)])

    def _key(self, other: str, use: bytes, context: bytes) -> bytes:
        member = self.members[other]
        if member not in self._secrets:
            if not member.genuine:
                raise Refusal(f"the key that it was sent for {other} is not signed by that site")
            public = X25519PublicKey.from_public_bytes(bytes.fromhex(member.key))
            self._secrets[member] = self._private.exchange(public)
        return HKDF(hashes.SHA256(), KEY_BYTES, salt=use, info=context).derive(self._secrets[member])


def _padded(share: Share, pads: Sequence[tuple[bool, bytes]]) -> Share:
    """Add or subtract the AES-CTR stream of each key. The results take their places in the share's list."""
    streams = [(adds, Cipher(algorithms.AES(key), modes.CTR(NONCE)).encryptor()) for adds, key in pads]
    size = min(CHUNK_BYTES, max(array.nbytes for array in share.words))
    zeros, noise = memoryview(bytes(size)), bytearray(size + len(NONCE))
    for place, array in enumerate(share.words):
        total = array.astype(array.dtype if array.ndim == 1 else np.int64, order="C")
        flat, length = total.reshape(-1), size // array.itemsize
        for start in range(0, len(flat), length):
            chunk = flat[start : start + length]
            plain, mask = zeros[: len(chunk) * array.itemsize], np.frombuffer(noise, array.dtype, len(chunk))
            for adds, stream in streams:
                stream.update_into(plain, noise)
                (np.add if adds else np.subtract)(chunk, mask, out=chunk)
        share.words[place] = total if array.ndim == 1 else words.carried(total)
    return share
