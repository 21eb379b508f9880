"""Makes a plan take a camera's uint8 pixels, with the mean and standard deviation inside it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import numpy as np
import onnx_ir as ir

from edge8.exporters.boundary import Array, Feed, Pixels
from edge8.exporters.graph.nodes import insert, name_of
from edge8.exporters.plan.choice import Choice, Weights
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.plan.formats import INT8
from edge8.exporters.plan.plan import Plan

RAW = Encoding(1.0, -128)


def exact_encoding(pixels: Pixels) -> Encoding | None:
    """The encoding whose codes are the pixels themselves, if one range suits every channel."""
    zero = 255 * pixels.mean[0]
    if len({*pixels.mean}) == len({*pixels.std}) == 1 and 0 <= zero == round(zero):
        return Encoding(1 / (255 * pixels.std[0]), round(zero) - 128)
    return None


def take_pixels(plan: Plan) -> Plan:
    """The plan, whose boundary is int8, with a uint8 one.

    Unless the input has its exact encoding, a depthwise layer of one weight a channel turns pixels
    into the input's codes. It rounds once, as the caller would have had to.
    """
    pixels = Pixels.taken(plan.preprocessing)
    assert pixels
    plan, codes = replace(plan, unsigned=frozenset(plan.boundary)), plan.boundary[pixels.input]
    if codes == exact_encoding(pixels):
        return plan
    model, choices = plan.model, dict(plan.choices)
    source = next(value for value in model.graph.inputs if value.name == pixels.input)
    uses, first = list(source.uses()), model.graph[0]

    def add(
        op: str, inputs: list[object], label: str, choice: Choice, **settings: object
    ) -> ir.Value:
        value = insert(first, op, inputs, source, f"{pixels.input}#{label}", **settings)
        choices[name_of(value)] = choice
        return value

    std, count = np.array(pixels.std, np.float32), len(pixels.std)
    gain, bias = 1 / (255 * std), -np.array(pixels.mean, np.float32) / std
    weights = Weights(np.full((count, 1, 1, 1), 127, np.int8), gain / 127)
    window = {"strides": [1, 1], "dilations": [1, 1], "pads": [0] * 4, "group": count}
    x, moves = source, replace(INT8, weights=None)
    if pixels.channel_axis != 1:
        x = add("Transpose", [x], "planes", Choice(moves, (RAW,), RAW), perm=[0, 3, 1, 2])
    inputs = [x, gain.reshape(-1, 1, 1, 1), bias]
    x = add("Conv", inputs, "normalized", Choice(INT8, (RAW,), codes, bias=bias), **window)
    rounded = {name_of(cast(ir.Node, x.producer()).inputs[1]): weights}
    if pixels.channel_axis != 1:
        x = add("Transpose", [x], "image", Choice(moves, (codes,), codes), perm=[0, 2, 3, 1])
    for reader, position in uses:
        reader.replace_input_with(position, x)
    boundary = {**plan.boundary, pixels.input: RAW}
    return replace(plan, choices=choices, weights={**plan.weights, **rounded}, boundary=boundary)


def less_offsets(feed: Mapping[str, Array], offsets: Mapping[str, float]) -> Feed:
    return {k: x - np.float32(offsets[k]) if k in offsets else x for k, x in feed.items()}


def as_taken(plan: Plan, feed: Mapping[str, Array]) -> Feed:
    """The source's feed as the plan's graph takes it: less its offsets, or as raw pixels."""
    feed = less_offsets(feed, plan.offsets)
    pixels = Pixels.taken(plan.preprocessing)
    if pixels is None or plan.boundary[pixels.input] != RAW:
        return dict(feed)
    return {**feed, pixels.input: pixels.raw(feed[pixels.input]).astype(np.float32)}
