"""A language model's bundle on its own runner."""

import io
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from edge8.exporters.errors import Edge8Error, blamed_on
from edge8.exporters.runtimes.quiet import quiet


def require(module: str) -> Any:
    if not find_spec(module):
        raise Edge8Error(f'{module} is not installed. Run: pip install "edge8[generate]"')
    return import_module(module)


def is_bundle(path: Path) -> bool:
    return path.suffix.lower() == ".litertlm" or (path / "genai_config.json").is_file()


def open_bundle(path: Path, threads: int = 1) -> Generator:
    if not (path.exists() and is_bundle(path)):
        raise Edge8Error(
            f"{path} is no .litertlm file, nor a folder with genai_config.json. Give one."
        )
    with blamed_on(path, "its runner cannot open it", "Check that it was copied whole."):
        return (Genai if path.is_dir() else LiteRtLm)(path, threads)


class Generator(ABC):
    runtime: str
    context: int

    @abstractmethod
    def logits(self, tokens: Any, prefix: int) -> Iterator[Any]:
        """Prefill with `prefix` tokens, then give the logits after each of the others in turn."""

    @abstractmethod
    def reply(self, prompt: str, most: int | None = None) -> Iterator[str]:
        """The likeliest tokens, in pieces of text."""

    @abstractmethod
    def speeds(self, count: int, rounds: int) -> list[tuple[float, float]]:
        """Tokens a second, to prefill `count` and to decode as many."""

    def close(self) -> None:  # noqa: B027
        """Let go of what `logits` needed."""

    def room(self, needed: int) -> int:
        if needed >= self.context:
            raise Edge8Error(
                f"the prompt takes {needed} tokens, and the context holds {self.context}. Shorten "
                "it, or quantise with a longer --context."
            )
        return self.context - needed


class Genai(Generator):
    def __init__(self, path: Path, threads: int) -> None:
        self.api = api = require("onnxruntime_genai")
        api.disable_telemetry_events()
        config, options = api.Config(str(path)), {"intra_op_num_threads": threads}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
        self.model, self.runtime = api.Model(config), f"onnxruntime-genai {api.__version__}"
        self.context = json.loads((path / "genai_config.json").read_bytes())["model"][
            "context_length"
        ]

    def _started(self, tokens: Any) -> Any:
        generator = self.api.Generator(self.model, self.api.GeneratorParams(self.model))
        generator.append_tokens(np.asarray(tokens, np.int32))
        return generator

    def logits(self, tokens: Any, prefix: int) -> Iterator[Any]:
        generator = self._started(tokens[:prefix])
        for token in tokens[prefix:]:
            generator.append_tokens(np.array([token], np.int32))
            yield generator.get_logits().ravel()

    def reply(self, prompt: str, most: int | None = None) -> Iterator[str]:
        tokenizer = self.api.Tokenizer(self.model)
        chat = json.dumps([{"role": "user", "content": prompt}])
        tokens, stream = (
            tokenizer.encode(tokenizer.apply_chat_template(chat)),
            tokenizer.create_stream(),
        )
        room = self.room(len(tokens))
        generator = self._started(tokens)
        for _ in range(min(room, most or room)):
            generator.generate_next_token()
            if (token := generator.get_next_tokens()[0]) in tokenizer.eos_token_ids:
                return
            yield stream.decode(token)

    def speeds(self, count: int, rounds: int) -> list[tuple[float, float]]:
        return [self._speeds(count) for _ in range(rounds)]

    def _speeds(self, count: int) -> tuple[float, float]:
        tokens, start = np.arange(2 * count) % 8 + 8, time.perf_counter()
        generator, middle = self._started(tokens[:count]), time.perf_counter()
        for token in tokens[count:]:
            generator.append_tokens(np.array([token], np.int32))
            generator.get_logits().argmax()
        return count / (middle - start), count / (time.perf_counter() - middle)


class LiteRtLm(Generator):
    """The runner gives no logits, so those come from the bundle's model on LiteRT."""

    def __init__(self, path: Path, threads: int) -> None:
        self.api, self.path = require("litert_lm"), path
        self.api.set_min_log_severity(self.api.LogSeverity.SILENT)
        self.backend = self.api.Backend.CPU(thread_count=threads)
        self.runtime = f"LiteRT-LM {metadata.version('litert-lm-api')}"
        require("litert_lm_builder")
        peek = import_module("litert_lm_builder.litertlm_peek")
        header = peek.read_litertlm_header(str(path), io.StringIO()).SectionMetadata()
        kind = peek.schema.AnySectionDataType.TFLiteModel  # its weights may be another section
        sections = (
            s for s in map(header.Objects, range(header.ObjectsLength())) if s.DataType() == kind
        )
        (section,) = (s for s in sections if peek.get_model_type(s) == "tf_lite_prefill_decode")
        self.span = section.BeginOffset(), section.EndOffset()
        mapped = np.memmap(path, mode="r")[slice(*self.span)]
        flat = import_module("ai_edge_litert.schema_py_generated").Model.GetRootAs(mapped)
        signature = flat.SignatureDefs(0)
        (mask,) = (
            x for x in map(signature.Inputs, range(signature.InputsLength())) if x.Name() == b"mask"
        )
        self.context = int(
            flat.Subgraphs(signature.SubgraphIndex()).Tensors(mask.TensorIndex()).Shape(3)
        )

    @cached_property
    def _model(self) -> tuple[Any, dict[str, Any], bytes]:
        """One buffer is both a cache's input and its output, so it is updated in place."""
        with self.path.open("rb") as file:  # mapped pages would count beside their copy
            content = file.read(self.span[1] - file.seek(self.span[0]))
        # It would otherwise log as the process ends, after the command's last line.
        lite = import_module("ai_edge_litert.environment")
        options = lite.EnvironmentOptions(
            runtime_path=str(Path(lite.__file__ or "").parent),
            min_logger_severity=lite.LogSeverity.ERROR,
        )
        compiled = import_module("ai_edge_litert.compiled_model").CompiledModel
        model = compiled.from_buffer(content, environment=lite.Environment.create(options=options))
        signatures = model.get_signature_list()
        names = [name for name in signatures["decode"]["inputs"] if name.startswith("kv_cache")]
        caches = {name: model.create_input_buffer_by_name("decode", name) for name in names}
        for name, cache in caches.items():
            cache.write(
                np.zeros(model.get_input_tensor_details("decode")[name]["shape"], np.float32)
            )
        makers = {
            "inputs": model.create_input_buffer_by_name,
            "outputs": model.create_output_buffer_by_name,
        }
        buffers = {
            key: [
                {n: caches.get(n) or make(key, n) for n in signature[side]}
                for side, make in makers.items()
            ]
            for key, signature in signatures.items()
        }
        return model, buffers, content

    def logits(self, tokens: Any, prefix: int) -> Iterator[Any]:
        with quiet():
            model, buffers, _ = self._model
        words = model.get_output_tensor_details("decode")["logits"]["shape"][-1]
        for end in range(prefix, len(tokens) + 1):
            key, positions = (
                (f"prefill_{prefix}", np.arange(end))
                if end == prefix
                else ("decode", np.array([end - 1]))
            )
            inputs, outputs = buffers[key]
            inputs["tokens"].write(np.asarray(tokens[positions], np.int32))
            inputs["input_pos"].write(positions.astype(np.int32))
            inputs["mask"].write(
                np.where(np.arange(self.context) <= positions[:, None], 0, -1e30).astype("f4")
            )
            model.run_by_name(key, inputs, outputs)
            if end > prefix:
                yield outputs["logits"].read(words, np.float32)

    def close(self) -> None:
        with quiet():
            vars(self).pop("_model", None)

    def reply(self, prompt: str, most: int | None = None) -> Iterator[str]:
        with quiet():
            engine = self.api.Engine(str(self.path), self.backend, cache_dir=":nocache")
        greedy = self.api.SamplerConfig(top_k=1)
        with engine, engine.create_conversation(sampler_config=greedy) as chat:
            room = self.room(len(engine.tokenize(chat.render_message_to_string(prompt))))
            for piece in chat.send_message_stream(
                prompt, max_output_tokens=min(room, most or room)
            ):
                yield "".join(part.get("text", "") for part in piece.get("content", ()))

    def speeds(self, count: int, rounds: int) -> list[tuple[float, float]]:
        with self.api.Benchmark(
            str(self.path), self.backend, count, count, cache_dir=":nocache"
        ) as timer:
            runs = [timer.run() for _ in range(rounds)]
        return [(r.last_prefill_tokens_per_second, r.last_decode_tokens_per_second) for r in runs]
