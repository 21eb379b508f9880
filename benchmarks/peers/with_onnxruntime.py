"""ONNX Runtime's quantisers, after the pre-processing that its docs ask for."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from onnxruntime import quantization

from benchmarks.cases import Case, Feed

LINEAR_OPS = ["Conv", "Gemm", "MatMul"]
DYNAMIC_OPS = ["Gather", "MatMul"]  # a dynamic convolution is several times slower than float
SAMPLES_AT_ONCE = 8


class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, batches: list[Feed]) -> None:
        self.batches = batches
        self.remaining: Iterator[Feed] = iter(batches)

    def __len__(self) -> int:
        return len(self.batches)

    def set_range(self, start_index: int, end_index: int) -> None:
        self.remaining = iter(self.batches[start_index:end_index])

    def get_next(self) -> Feed | None:
        return next(self.remaining, None)


def quantize_static(case: Case, source: Path, out: Path, ops: list[str] | None) -> None:
    reader = Reader(case.batches("calibration"))
    # The calibrator holds every activation of a stride, which must divide the number of batches.
    most = max(1, SAMPLES_AT_ONCE // case.batch)
    stride = max(size for size in range(1, most + 1) if len(reader) % size == 0)
    # With every op quantised, an attention mask's -3.4e38 would reach the histograms.
    has_mask = case.network.task not in ("image", "published") and ops is None
    methods = quantization.CalibrationMethod
    quantization.quantize_static(
        source,
        out,
        reader,
        op_types_to_quantize=ops,
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
        calibrate_method=methods.MinMax if has_mask else methods.Percentile,
        extra_options={"CalibStridedMinMax": stride},
    )


def main() -> None:
    case, given = Case.parse("out", modes=("static", "static-linear", "dynamic"))
    prepared = given.out.with_name("prepared.onnx")
    source = case.float_file
    if case.network.member and (model := onnx.load(source)).opset_import[0].version < 13:
        # A scale for each channel needs that opset.
        onnx.save(onnx.version_converter.convert_version(model, 13), source := prepared)
    quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
    if given.mode == "dynamic":
        quantization.quantize_dynamic(prepared, given.out, DYNAMIC_OPS, per_channel=True)
    else:
        quantize_static(case, prepared, given.out, None if given.mode == "static" else LINEAR_OPS)
    prepared.unlink()


if __name__ == "__main__":
    main()
