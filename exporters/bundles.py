"""A language model's file with its tokenizer, template and stop tokens, as its runner opens it."""

import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from edge8.exporters.graph.decoders import attentions, for_genai, for_litert_lm, width_of
from edge8.exporters.graph.nodes import attributes, name_of, operand
from edge8.exporters.plan.plan import Plan
from edge8.exporters.sources.language import Vocabulary
from edge8.exporters.write import write_file

# LiteRT-LM gives a message's content as a list of parts, and templates expect text.
AS_TEXT = (
    "{%- set flat = namespace(all=[]) -%}{%- for m in messages -%}"
    "{%- set text = m.content if m.content is string "
    "else m.content | map(attribute='text') | join -%}"
    "{%- set flat.all = flat.all + [{'role': m.role, 'content': text}] -%}"
    "{%- endfor -%}{%- set messages = flat.all -%}"
)
# For a model that only continues text.
NO_TEMPLATE = "{%- for m in messages -%}{{ m.content }}{%- endfor -%}"


def write_bundle(plan: Plan, vocabulary: Vocabulary, context: int, path: Path) -> int:
    """A .litertlm file, or else a folder for onnxruntime-genai. Gives the model's own bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return (_for_litert_lm if path.suffix == ".litertlm" else _for_genai)(
        plan, vocabulary, context, path
    )


def _template(vocabulary: Vocabulary) -> str:
    """The runners know nothing of the special tokens' names."""
    names = {k: v for k, v in vocabulary.tokenizer.special_tokens_map.items() if isinstance(v, str)}
    template = (
        vocabulary.template or "{{ bos_token }}" * (vocabulary.start is not None) + NO_TEMPLATE
    )
    used = (
        f"{{%- set {k} = {json.dumps(v, ensure_ascii=False)} -%}}"
        for k, v in names.items()
        if k in template
    )
    return "".join(used) + template


def _for_litert_lm(plan: Plan, vocabulary: Vocabulary, context: int, path: Path) -> int:
    from litert_lm_builder import litertlm_builder as bundles
    from litert_lm_builder.runtime.proto import llm_metadata_pb2

    about = llm_metadata_pb2.LlmMetadata(max_num_tokens=context)
    about.jinja_prompt_template = AS_TEXT + _template(vocabulary)
    about.llm_model_type.generic_model.SetInParent()
    for token in vocabulary.stops:
        about.stop_tokens.add().token_ids.ids.append(token)
    with TemporaryDirectory(dir=path.parent) as scratch, path.open("wb") as file:
        model, tokenizer, metadata = (
            Path(scratch, n) for n in ("m.tflite", "tokenizer.json", "m.pb")
        )
        write_file(replace(plan, program=for_litert_lm(plan.model, context)), model)
        vocabulary.tokenizer.backend_tokenizer.save(str(tokenizer), pretty=False)
        metadata.write_bytes(about.SerializeToString())
        builder = bundles.LitertLmFileBuilder().add_llm_metadata(str(metadata))
        builder.add_hf_tokenizer(str(tokenizer))
        builder.add_tflite_model(str(model), about.TF_LITE_PREFILL_DECODE)
        builder.build(file, weights_in_model_graph=True)  # so that LiteRT alone can run it too
        return model.stat().st_size


def _for_genai(plan: Plan, vocabulary: Vocabulary, context: int, folder: Path) -> int:
    layers, program = attentions(plan.model.graph), for_genai(plan.model)
    depth, (queries, keys) = (
        attributes(layers[0])["depth"],
        (width_of(operand(layers[0], i)) for i in (0, 1)),
    )
    inputs = {name: name for name in map(name_of, program.main.graph.inputs) if "." not in name}
    decoder = {
        "filename": "model.onnx",
        "head_size": depth,
        "hidden_size": queries,
        "num_attention_heads": queries // depth,
        "num_key_value_heads": keys // depth,
        "num_hidden_layers": len(layers),
        "inputs": inputs
        | {f"past_{side}_names": f"past_key_values.%d.{side}" for side in ("key", "value")},
        "outputs": {"logits": "logits"}
        | {f"present_{side}_names": f"present.%d.{side}" for side in ("key", "value")},
        "session_options": {"provider_options": []},
    }
    model = {
        "type": "decoder",
        "context_length": context,
        "vocab_size": width_of(plan.model.graph.outputs[0]),
        "bos_token_id": vocabulary.start or 0,
        "eos_token_id": vocabulary.stops,
        "pad_token_id": vocabulary.stops[0],
        "decoder": decoder,
    }
    search = {"max_length": context, "past_present_share_buffer": True, "do_sample": False}
    vocabulary.tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(_template(vocabulary), "utf-8")
    (folder / "genai_config.json").write_text(
        json.dumps({"model": model, "search": search}, indent=1)
    )
    write_file(replace(plan, program=program, own_ops=True), folder / "model.onnx")
    return sum(file.stat().st_size for file in folder.glob("model.onnx*"))
