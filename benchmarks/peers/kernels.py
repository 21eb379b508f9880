"""Under litert-torch, transformers asks for GPU kernels, which a CPU build cannot load."""


def do_without() -> None:
    import transformers

    transformers.PreTrainedModel.set_use_kernels = lambda *_, **__: None
