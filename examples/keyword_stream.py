"""Train a streaming keyword model on WAV files, and write it as a C array for a Cortex-M.

    python examples/keyword_stream.py clips/ out/

`clips` has a folder of recordings for each word. keyword_loop.h is the firmware's side.
"""

import sys
from pathlib import Path

import soundfile
import soxr
import torch
from torch import nn

import edge8

RATE, FRAME, BANDS, WIDTH = 16000, 320, 32, 32


class Keywords(nn.Module):
    """It hears 20 ms at a time. What it remembers is a buffer, which edge8 makes a state."""

    def __init__(self, words):
        super().__init__()
        phases = torch.outer(torch.linspace(100, 4000, BANDS), torch.arange(FRAME) / RATE)
        waves = torch.cat([(2 * torch.pi * phases).cos(), (2 * torch.pi * phases).sin()])
        self.basis = nn.Buffer(waves.T * torch.hann_window(FRAME)[:, None])
        self.memory = nn.Buffer(torch.zeros(1, 1, WIDTH))
        self.gru, self.head = nn.GRU(BANDS, WIDTH, batch_first=True), nn.Linear(WIDTH, words)

    def listen(self, frames, memory=None):
        real, imaginary = (frames @ self.basis).chunk(2, -1)
        heard, memory = self.gru((real**2 + imaginary**2).sqrt().log1p(), memory)
        return self.head(heard), memory

    def forward(self, frame):
        logits, self.memory = self.listen(frame[:, None], self.memory)
        return {"logits": logits[:, 0]}


def train(clips, steps=150):
    words, sounds, labels = sorted(path for path in Path(clips).iterdir() if path.is_dir()), [], []
    for label, word in enumerate(words):
        for path in sorted(word.glob("*.wav")):
            sound, rate = soundfile.read(path, dtype="float32", always_2d=True)
            sounds.append(torch.tensor(soxr.resample(sound.mean(1), rate, RATE)))
            labels.append(label)
    frames = nn.utils.rnn.pad_sequence(sounds, batch_first=True).unfold(1, FRAME, FRAME)
    model, labels = Keywords(len(words)), torch.tensor(labels)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for rows in torch.randint(len(frames), (steps, 32)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model.listen(frames[rows])[0][:, -1], labels[rows]).backward()
        optimizer.step()
    return model.eval()


def main(clips, out):
    model, options = train(clips), edge8.DataOptions(sample_rate=RATE, frame=FRAME)
    result = edge8.quantize(model, clips, "tflite-micro", options=options, io="int16", out=out)
    print(result.report)
    return model, result


if __name__ == "__main__":
    main(*sys.argv[1:3])
