import random

import pytest
import xxhash

from baton.shared.kv import wire

HELLO = wire.Hello("a" * 32, wire.Fingerprint("w", "float32", "f"), b"\xff\x00")


def test_a_message_comes_back_as_it_went():
    assert wire.decode(wire.encode(HELLO, b"payload")) == (HELLO, b"payload")


def test_a_peer_of_the_first_version_is_understood_and_its_version_named():
    old = wire.Hello(HELLO.lease, wire.Fingerprint("w", "float32", "f", 1), HELLO.prompt_hash)
    theirs = wire.decode(wire.encode(old))[0].fingerprint
    assert HELLO.fingerprint.differences(theirs) == [f"wire version ({wire.VERSION} against 1)"]


def test_any_flipped_bit_is_noticed():
    frames = wire.encode(wire.Chunk(0, 2), b"payload")
    for which, frame in enumerate(frames):
        for bit in range(8 * len(frame)):
            damaged = bytearray(frame)
            damaged[bit // 8] ^= 1 << bit % 8
            with pytest.raises(wire.WireError, match="checksum"):
                wire.decode([*frames[:which], damaged, *frames[which + 1 :]])


def test_a_malformed_header_with_a_right_checksum_is_only_an_error():
    rng, refused = random.Random(0), 0
    for _ in range(5000):
        header = bytearray(wire.encode(HELLO)[1])
        for _ in range(rng.randint(1, 3)):
            header[rng.randrange(len(header))] = rng.randrange(256)
        try:
            wire.decode([xxhash.xxh3_128_digest(header), header, b""])
        except wire.WireError:
            refused += 1
    assert refused > 2500
