"""A sound and an image to send to a server, made from the standard library alone."""

from __future__ import annotations

import base64
import io
import math
import struct
import wave
import zlib

_RATE = 16_000
_SIDE = 224


def sound() -> bytes:
    """A WAV file with one second of a rising tone."""
    times = (step / _RATE for step in range(_RATE))
    values = [round(8000 * math.sin(2 * math.pi * (220 + 110 * t) * t)) for t in times]
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, _RATE, 0, "NONE", ""))
        file.writeframes(struct.pack(f"<{len(values)}h", *values))
    return buffer.getvalue()


def image(red: int, green: int, blue: int) -> str:
    """A PNG file of one colour, as a data address."""

    def chunk(kind: bytes, content: bytes) -> bytes:
        return struct.pack(
            f">I4s{len(content)}sI", len(content), kind, content, zlib.crc32(kind + content)
        )

    header = struct.pack(">IIBBBBB", _SIDE, _SIDE, 8, 2, 0, 0, 0)
    rows = zlib.compress((b"\0" + bytes((red, green, blue)) * _SIDE) * _SIDE)
    png = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    return "data:image/png;base64," + base64.b64encode(png).decode()
