"""Helpers for tests of packed weights."""

import json
import os

from baton.shared.models.loader import ModelPlan
from baton.shared.options import ModelOptions


def load(model, rank_info=None, **options):
    return ModelPlan(ModelOptions(str(model), **options), rank_info).load()


def index_offset(contents):
    return int.from_bytes(contents[16:24], "little")


def tensors_in(file):
    """Returns a packed file's table of tensors and their bytes, in either version."""
    contents = file.read_bytes()
    offset = index_offset(contents)
    index, _ = json.JSONDecoder().raw_decode(contents[offset:].decode("latin-1"))
    return index["tensors"], contents[24:offset]


def flip_bit(file, position, bit=0):
    with file.open("r+b") as stream:
        stream.seek(position)
        (byte,) = stream.read(1)
        stream.seek(position)
        stream.write(bytes([byte ^ 1 << bit]))


def change_weights(model):
    """Changes the last 2,000 bytes of each weight file in place, and keeps its size and mtime."""
    for file in model.glob("*.safetensors"):
        before = file.stat()
        with file.open("r+b") as stream:
            stream.seek(-2000, os.SEEK_END)
            stream.write(bytes(2000))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
