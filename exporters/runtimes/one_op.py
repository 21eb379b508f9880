"""Cut one op out of a .tflite file, without a flatbuffer library. Runs on devices too."""

from __future__ import annotations

import struct
from collections.abc import Sequence

# Field numbers in TFLite's schema.
MODEL_SUBGRAPHS, MODEL_SIGNATURES = 2, 7
GRAPH_INPUTS, GRAPH_OUTPUTS, GRAPH_OPERATORS = 1, 2, 3


def only_op(content: bytes, index: int, inputs: Sequence[int], outputs: Sequence[int]) -> bytes:
    """The same file with one op left in its main graph, and these tensors as its boundary."""

    def target(pointer: int) -> int:
        return pointer + int(struct.unpack_from("<I", content, pointer)[0])

    def field(table: int, number: int) -> int:
        """Where the table holds the field, or 0 if it is absent."""
        layout = table - struct.unpack_from("<i", content, table)[0]
        if 4 + 2 * number >= struct.unpack_from("<H", content, layout)[0]:
            return 0
        offset = int(struct.unpack_from("<H", content, layout + 4 + 2 * number)[0])
        return offset and table + offset

    model = target(0)
    graph = target(target(field(model, MODEL_SUBGRAPHS)) + 4)
    operators = target(field(graph, GRAPH_OPERATORS))
    chosen = target(operators + 4 + 4 * index)
    words = {operators: 1, operators + 4: chosen - (operators + 4)}
    tail = bytes(-len(content) % 4)
    for number, tensors in ((GRAPH_INPUTS, inputs), (GRAPH_OUTPUTS, outputs)):
        pointer = field(graph, number)
        words[pointer] = len(content) + len(tail) - pointer  # pointers only lead forwards
        tail += struct.pack(f"<I{len(tensors)}i", len(tensors), *tensors)
    if signatures := field(model, MODEL_SIGNATURES):
        words[target(signatures)] = 0
    # This runs for every op of a large file, so the weights are copied only once.
    pieces: list[bytes | memoryview] = []
    start = 0
    for position, word in sorted(words.items()):
        pieces += [memoryview(content)[start:position], struct.pack("<I", word)]
        start = position + 4
    return b"".join([*pieces, memoryview(content)[start:], tail])
