"""A second writer of containers, from docs/format.md, for models that no family describes. All weights are f32."""

import json
import struct
from pathlib import Path

import xxhash
import zstandard
from support.slab_reader import (
    DESCRIPTION,
    MAGIC,
    MANIFEST,
    NO_LAYER,
    SLAB_TABLE,
    TENSOR_RECORD,
    TENSOR_TABLE,
    Container,
)

BLOCK = 4096
EMBEDDING = (NO_LAYER, 0)
checksum = xxhash.xxh3_64_intdigest


def padded(data, alignment):
    return data + bytes(-len(data) % alignment)


def empty_manifest(description):
    slot = padded(bytes(16 + 4 * len(description["layers"]) * description["experts"]["count"]), BLOCK)[8:]
    return 2 * (struct.pack("<Q", checksum(slot)) + slot)


def trunk_order(description, tensors):
    """For an untied head."""
    main_layers = len(description["layers"]) - description.get("prediction_layers", 0)
    return dict(sorted(tensors.items(), key=lambda item: (item[0] == EMBEDDING, main_layers <= item[0][0] < NO_LAYER)))


def lay_out_weights(start, tensors, experts):
    """The bytes of all weights, for offset `start`, and their two tables."""
    body = tensor_table = slab_table = b""
    for key, tensor in tensors.items():
        data, shape = tensor.astype("<f4").tobytes(), (1, 1, *tensor.shape)[-3:]
        tensor_table += struct.pack(TENSOR_RECORD, *key, 0, 0, *shape, start + len(body), len(data), checksum(data))
        body += padded(data, 64)
    body = padded(body, BLOCK)
    for key in sorted(experts):
        data = padded(b"".join(padded(part.astype("<f4").tobytes(), 64) for part in experts[key]), BLOCK)
        slab_table += struct.pack("<IIQQQ", *key, start + len(body), len(data), checksum(data))
        body += data
    return body, tensor_table, slab_table


def write_container(path, version, description, tensors, experts):
    """`tensors` has arrays by (layer, role), and `experts` has [gate, up, down] by (layer, expert)."""
    text, manifest = json.dumps(description).encode(), empty_manifest(description)
    tensors = trunk_order(description, tensors)

    def entries(start):
        _, tensor_table, slab_table = lay_out_weights(start, tensors, experts)
        kinds = {DESCRIPTION: zstandard.compress(text), TENSOR_TABLE: tensor_table, SLAB_TABLE: slab_table}
        directory = stored = b""
        for kind, data in (kinds | {MANIFEST: manifest}).items():
            stored = padded(stored, BLOCK if kind == MANIFEST else 64)
            inflated, digest = len(text) if kind == DESCRIPTION else 0, 0 if kind == MANIFEST else checksum(data)
            directory += struct.pack("<5Q", kind, BLOCK + len(stored), len(data), inflated, digest)
            stored += data
        return directory, stored

    start = BLOCK + len(entries(0)[1])
    (directory, stored), body = entries(start), lay_out_weights(start, tensors, experts)[0]
    head = struct.pack("<8sIIQQQQ40x", MAGIC, version, len(directory) // 40, 0, 0, start + len(body), BLOCK)
    head = (head + directory).ljust(BLOCK - 8, b"\0")
    Path(path).write_bytes(head + struct.pack("<Q", checksum(head)) + stored + body)


def change_description(source, target, change):
    """Copies a container, with its description as `change` leaves it. That must fit where the old one lies."""
    file = Container(source)
    change(file.description)
    text = json.dumps(file.description, separators=(",", ":")).encode()
    data, stored = bytearray(file.data), zstandard.compress(text, 19)
    offset, size, _, _ = file.entries[DESCRIPTION]
    assert offset + len(stored) <= min(start for start, *_ in file.entries.values() if start > offset)
    data[offset : offset + max(size, len(stored))] = stored.ljust(size, b"\0")
    entry = 88 + 40 * list(file.entries).index(DESCRIPTION)
    struct.pack_into("<5Q", data, entry, DESCRIPTION, offset, len(stored), len(text), checksum(stored))
    struct.pack_into("<Q", data, BLOCK - 8, checksum(data[: BLOCK - 8]))
    Path(target).write_bytes(data)
    return target
