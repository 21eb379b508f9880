"""Quantise Whisper's encoder and its cached decoder, and transcribe English with both runtimes.

python examples/whisper_speech.py whisper-tiny/ recordings/ speech.wav out/
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import soundfile
import soxr
import torch
import transformers
from ai_edge_litert.interpreter import Interpreter
from torch import nn

import edge8

CONTEXT = 64


class Decoder(nn.Module):
    """One token a run. The keys and values are a buffer, which edge8 makes a state."""

    def __init__(self, whisper):
        super().__init__()
        self.decoder, self.head, config = whisper.model.decoder, whisper.proj_out, whisper.config
        self.heads = config.decoder_attention_heads
        self.cache = nn.Buffer(torch.zeros(1, 2 * config.decoder_layers, CONTEXT, config.d_model))

    def forward(self, token, position, sound):
        x = self.decoder.embed_tokens(token) + self.decoder.embed_positions.weight[position]
        unused, cache = -1e4 * (torch.arange(CONTEXT).flip(0) > position[0]), []
        for index, layer in enumerate(self.decoder.layers):
            own, y = layer.self_attn, layer.self_attn_layer_norm(x)
            for side, project in enumerate((own.k_proj, own.v_proj)):
                cache.append(torch.cat([self.cache[0, 2 * index + side, 1:], project(y)]))
            q, k, v = (
                z.unflatten(1, (self.heads, -1)).transpose(0, 1)
                for z in (own.q_proj(y), *cache[-2:])
            )
            x = x + own.out_proj(((q @ k.mT * own.scaling + unused).softmax(-1) @ v).reshape(1, -1))
            x = x + self.hear(layer.encoder_attn, layer.encoder_attn_layer_norm(x), sound[0])
            x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
        self.cache = torch.stack(cache)[None]
        return {"logits": self.head(self.decoder.layer_norm(x))}

    def hear(self, attention, x, sound):
        """Projecting the one query and its result is far less work than all the sound's frames."""
        keys, values = (
            p.weight.unflatten(0, (self.heads, -1)) for p in (attention.k_proj, attention.v_proj)
        )
        q = attention.q_proj(x).reshape(self.heads, 1, -1) * attention.scaling
        heard = ((q @ keys)[:, 0] @ sound.T).softmax(-1) @ sound
        return attention.out_proj(
            (heard[:, None] @ values.mT).reshape(1, -1) + attention.v_proj.bias
        )


def features(processor, path):
    sound, rate = soundfile.read(path, dtype="float32", always_2d=True)
    sound = soxr.resample(sound.mean(1), rate, 16000)
    return processor(sound, sampling_rate=16000, return_tensors="np").input_features


def runner(path):
    """Takes arrays by name, and gives them by name."""
    if path.suffix == ".tflite":
        return Interpreter(str(path)).get_signature_runner()
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return lambda **feed: dict(zip(names, session.run(None, feed), strict=True))


def transcribe(decode, sound, cache, prompt, end):
    tokens = [*prompt]
    for position in range(CONTEXT - 1):
        step = {"token": np.array([tokens[position]]), "position": np.array([position])}
        results = decode(**step, sound=sound, cache=cache)
        cache = results["cache_out"]
        if position == len(tokens) - 1:
            if (token := int(results["logits"].argmax())) == end:
                break
            tokens.append(token)
    return tokens


def main(folder, recordings, speech, out):
    processor = transformers.WhisperProcessor.from_pretrained(folder)
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(folder).eval()
    words = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    prompt, end = processor.tokenizer.convert_tokens_to_ids(words), whisper.config.eos_token_id
    decoder, streams = Decoder(whisper).eval(), []
    empty = decoder.cache.numpy().copy()

    @torch.no_grad()
    def in_float(cache, **feed):
        decoder.cache = torch.tensor(cache)
        logits = decoder(**{name: torch.tensor(x) for name, x in feed.items()})["logits"]
        cache, decoder.cache = decoder.cache.numpy(), torch.tensor(empty)
        return {"logits": logits, "cache_out": cache}

    for path in sorted(Path(recordings).glob("*.wav"))[:12]:  # each is one stream of tokens
        with torch.no_grad():
            sound = whisper.model.encoder(torch.tensor(features(processor, path)))[0].numpy()
        tokens = np.array(transcribe(in_float, sound, empty, prompt, end))
        repeated = np.broadcast_to(sound, (len(tokens), *sound.shape[1:]))
        streams.append({"token": tokens, "position": np.arange(len(tokens)), "sound": repeated})
    encoders = edge8.quantize(folder, recordings, out=Path(out, "encoder"))
    decoders = edge8.quantize(decoder, streams, out=Path(out, "decoder"))
    texts = {}
    for target, path in encoders.files.items():
        sound = runner(path)(input_features=features(processor, speech))["last_hidden_state"]
        tokens = transcribe(runner(decoders.files[target]), sound, empty, prompt, end)
        texts[target] = processor.tokenizer.decode(tokens, skip_special_tokens=True)
        print(f"{target}:{texts[target]}")
    return texts


if __name__ == "__main__":
    main(*sys.argv[1:5])
