"""litert-torch's float export of the PyTorch module, with images channel-last."""

import litert_torch
import torch

from benchmarks.cases import Case
from benchmarks.networks import load
from benchmarks.peers import kernels


def main() -> None:
    case, given = Case.parse("out")
    if case.network.task != "image":
        kernels.do_without()
    module = load(case.network)
    example = [torch.from_numpy(array) for array in case.batches("calibration")[0].values()]
    if case.network.task == "image":
        module = litert_torch.to_channel_last_io(module, args=[0]).eval()
        example = [example[0].permute(0, 2, 3, 1).contiguous()]
    litert_torch.convert(module, tuple(example)).export(str(given.out))


if __name__ == "__main__":
    main()
