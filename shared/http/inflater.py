"""Inflates a compressed body, never further than its reader asks."""

import zlib
from collections.abc import Iterator

from baton.shared.protocol.errors import ApiError

_PIECE_BYTES = 1 << 16
_GZIP_OR_ZLIB, _BARE = 32 + zlib.MAX_WBITS, -zlib.MAX_WBITS


class Inflater:
    def __init__(self, encoding: str) -> None:
        """`encoding` is the body's Content-Encoding. One that names no compression is ignored."""
        self._encoding = encoding.strip().lower()
        if self._encoding in ("br", "zstd"):
            message = f"Content-Encoding {self._encoding} is not supported. Use gzip or deflate."
            raise ApiError(message, status=415)
        self._stream: zlib._Decompress | None = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yields what the body's next bytes stand for, in pieces of a bounded size."""
        if self._encoding not in ("gzip", "deflate"):
            yield data
            return
        while data:
            if self._stream is None or self._stream.eof:  # gzip files may be concatenated.
                bare = self._encoding == "deflate" and data[0] & 0x0F != zlib.DEFLATED
                self._stream = zlib.decompressobj(_BARE if bare else _GZIP_OR_ZLIB)
            stream = self._stream
            try:
                yield (piece := stream.decompress(data, _PIECE_BYTES))
                while len(piece) == _PIECE_BYTES and not stream.eof:
                    yield (piece := stream.decompress(stream.unconsumed_tail, _PIECE_BYTES))
            except zlib.error:
                raise self._damaged() from None
            data = stream.unused_data

    def finish(self) -> None:
        if self._stream and not self._stream.eof:
            raise self._damaged()

    def _damaged(self) -> ApiError:
        return ApiError(f"The body does not match its encoding, which is {self._encoding}.")
