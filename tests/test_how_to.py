"""Runs the code on each page of docs/how-to, on tiny models that have the pages' names."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import task_cases
import torch
from language_cases import TEXT, saved
from torch import nn

import edge8
from edge8 import cli
from edge8.exporters import progress

ROOT = Path(__file__).parents[1]


@pytest.fixture
def follow(monkeypatch, capfd, tmp_path):
    """Gives all that the page's code printed."""

    def command(line):
        if not line.startswith("edge8 "):
            return subprocess.run(line, shell=True).returncode
        monkeypatch.setattr(sys, "argv", shlex.split(line, comments=True))
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code

    def run(name):
        page = (ROOT / "docs" / "how-to" / f"{name}.md").read_text()
        for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
            if language == "python":
                exec(code, {})
            elif language == "cpp":
                Path(re.search(r"Save this as `(.*?)`", page)[1]).write_text(code)
            for line in code.replace("\\\n", "").splitlines() if language == "sh" else ():
                assert command(line) == (3 if "exits with 3" in line else 0), line
        return capfd.readouterr().out

    monkeypatch.chdir(tmp_path)
    yield run
    progress.listener.set(None)


def test_a_first_model_and_then_a_poor_one(follow):
    assert float(re.search(r"([\d.]+)% right", follow("first-model"))[1]) > 97
    assert "was calibrated on 0 to 0.0625" in follow("poor")
    assert edge8.Report.load("out").ok and not edge8.Report.load("wrong").ok


@pytest.mark.skipif(not os.environ.get("ORT_INCLUDE"), reason="needs ONNX Runtime's headers")
def test_a_program_in_cpp(follow):
    follow("first-model")
    assert follow("deploy") == "digit 7\n"


def test_a_detector_on_an_ethos_u(follow, tmp_path):
    pytest.importorskip("ethosu")
    task_cases.yolo_file(tmp_path).rename("yolov8n.onnx")
    task_cases.photos(tmp_path)
    said = follow("detector")
    assert "boxes kept" in said and re.search(r"class 0 at \[.* 1[5-7]\. +1[5-7]\.\]", said)
    assert Path("out/vela/yolov8n.ethos-u55_vela.tflite").exists()


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.hear, self.head = nn.Linear(320, 16), nn.Linear(16, 3)
        self.memory = nn.Buffer(torch.zeros(1, 16))

    def forward(self, frame):
        self.memory = (self.hear(frame) + 0.5 * self.memory).tanh()
        return {"logits": self.head(self.memory)}


def test_a_stream_on_a_microcontroller(follow):
    pytest.importorskip("tflite_micro")
    random = np.random.default_rng(0)
    edge8.export(Keywords().eval(), "keywords.onnx", np.zeros((1, 320), "f4"))
    Path("recordings").mkdir()
    for take in range(20):
        soundfile.write(f"recordings/{take}.wav", random.normal(0, 0.2, 6400), 16000)
    assert "steady" in follow("stream")
    assert "STATE_0_INPUT" in Path("out/keywords_tflite_micro_model.h").read_text()


@pytest.mark.networks
def test_a_chat_model(follow, tmp_path):
    saved("Llama", tmp_path / "net")
    shutil.move("net", "SmolLM2-135M-Instruct")
    Path("text.txt").write_text("\n".join(TEXT))
    report, _, replies = follow("chat").partition("report.html\n")
    expected = "".join(
        edge8.generate(
            "out/SmolLM2-135M-Instruct.litert.litertlm", "Why is the sky blue?", max_tokens=40
        )
    )
    assert "tokens/s" in report and expected
    assert replies.startswith(expected[:8]) and replies.endswith(f"\n{expected}\n")


def test_every_link_in_the_docs_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}

    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "benchmarks/README.md"):
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (
                page,
                path,
                anchor,
            )


def test_the_tables_are_those_of_the_kept_results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import tables

    for page in tables.PAGES:
        assert "<!-- table: " in (text := page.read_text()) and tables.filled(text) == text
