"""NNCF's post-training quantisation: for OpenVINO if the file is to be .xml, or else for ONNX."""

from functools import partial

import nncf

from benchmarks.cases import Case


def main() -> None:
    case, given = Case.parse("out")
    batches = case.batches("calibration")
    if given.out.suffix == ".xml":
        import openvino

        load, save = (
            openvino.Core().read_model,
            partial(openvino.save_model, compress_to_fp16=False),
        )
    else:
        import onnx

        load, save = onnx.load, onnx.save
    quantized = nncf.quantize(
        load(case.float_file),
        nncf.Dataset(batches),
        subset_size=len(batches),
        preset=nncf.QuantizationPreset.MIXED,
        model_type=nncf.ModelType.TRANSFORMER if case.network.transformer_like else None,
    )
    save(quantized, given.out)


if __name__ == "__main__":
    main()
