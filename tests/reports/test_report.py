import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from report_cases import chain, min_max, rows, samples_of

from edge8.exporters.errors import Edge8Error
from edge8.exporters.targets.catalogue import TARGETS
from edge8.reports.build import build_report
from edge8.reports.candidate import Written
from edge8.reports.context import Context
from edge8.reports.metrics.budget import Budget
from edge8.reports.metrics.intervals import Estimate
from edge8.reports.metrics.speed import why_slower
from edge8.reports.record import OpTime, Speed
from edge8.reports.report import Report

HOSTILE = "<script>alert(1)</script> | =1+1 `x` [a](b) \x1b[2J {}"


def first_output(run, samples):
    return float(run(next(samples.batches(1)))[0].max())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("report")


@pytest.fixture(scope="module")
def report(folder):
    model = chain(folder / "float.onnx", name=HOSTILE)
    good = min_max(model, folder / "=1+1.onnx")
    bad = min_max(model, folder / "bad.onnx", rows() / 20)
    (folder / "cut.onnx").write_bytes(good.read_bytes()[:999])
    entries = [
        Written(good, notes=(HOSTILE,)),
        Written(bad),
        Written(folder / "cut.onnx"),
        Written(folder / "absent.tflite", TARGETS["litert"], failure=f"no {HOSTILE}"),
    ]
    context = Context(HOSTILE, HOSTILE, {"model": "0" * 64}, {"mean": [0.5]}, held_back=True)
    budget = Budget(min_sqnr=20, metric=first_output)
    return build_report(model, entries, samples_of(rows()), budget, context)


@pytest.fixture(scope="module")
def large(folder):
    model = chain(folder / "deep.onnx", depth=201, residual=True, name="blocks.{}.mlp.linear")
    assert model.read_bytes().count(b"node_") > 600
    file = min_max(model, folder / "deep.int8.onnx", rows(8))
    return build_report(model, [Written(file), Written(file)], samples_of(rows(8)))


def test_one_failure_keeps_the_other_files(report):
    verdicts = [file.verdict for file in report.files]
    assert verdicts == ["budget met", "collapsed", "failed", "failed"]
    assert (report.ok, report.exit_status) == (False, 1)
    assert replace(report, files=report.files[:2]).exit_status == 3
    assert replace(report, files=report.files[:1]).exit_status == 0


def test_a_sound_file_has_every_figure(report):
    file = report.files[0]
    assert file.caveats == ()
    assert file.metric == pytest.approx(report.reference.metric, rel=0.1)
    assert file.placement.integer == 5
    assert [op.count for op in file.ops if op.kernel == "integer"] == [5]
    assert 0 < file.speed.p50 <= file.speed.p90
    assert "held back" in str(report)


def test_a_saved_report_opens_whole_and_names_no_folder(report, folder, tmp_path):
    report.save(tmp_path)
    assert Report.load(tmp_path) == report
    assert len(list(tmp_path.iterdir())) == 3
    assert not any(folder.name in path.read_text("utf-8") for path in tmp_path.iterdir())


def test_a_report_of_the_first_format_still_opens_whole():
    path = Path(__file__).with_name("report-v1.json")

    def within(old, new):
        if isinstance(old, dict):
            return all(within(value, new[key]) for key, value in old.items() if key != "version")
        if isinstance(old, list):
            return all(within(*pair) for pair in zip(old, new, strict=True))
        return old == new

    report = Report.load(path)
    assert within(json.loads(path.read_bytes()), json.loads(report.to_json()))
    assert report.files[0].diagnosis.findings[0].layer in report.to_html()


@pytest.mark.parametrize(
    ("content", "message"),
    [("[1", "cannot be read"), ('{"format": "edge8 report", "version": 99}', "later edge8")],
)
def test_other_json_is_refused(tmp_path, content, message):
    (tmp_path / "report.json").write_text(content)
    with pytest.raises(Edge8Error, match=message):
        Report.load(tmp_path)


def test_names_stay_text(report):
    rendered = MarkdownIt("commonmark").enable("table").render(report.to_markdown())
    assert "&lt;script&gt;alert(1)&lt;/script&gt; | =1+1 `x` [a](b)" in rendered
    assert rendered.count("<th>") == 5
    assert "<a " not in rendered
    for page in (rendered, report.to_html(), report._repr_html_()):
        assert "<script" not in page
    assert "\x1b" not in str(report) + report.to_markdown()


def test_without_a_device_target_flash_is_the_size_and_ram_cannot_be_met(report, folder):
    entries, budget = [Written(folder / "=1+1.onnx")], Budget(max_ram=1000, max_flash=1000)
    [file] = build_report(folder / "float.onnx", entries, samples_of(rows(4)), budget).files
    gaps = {shortfall.limit: shortfall.gap for shortfall in file.shortfalls}
    assert gaps == {"max_flash": file.size - 1000, "max_ram": None, "unproven": None}


def test_a_slow_file_is_explained_but_chance_is_not():
    before = [OpTime("Conv", "other", 9, 5.0), OpTime("QuickGelu", "other", 9, 1.0)]
    after = [
        OpTime("DequantizeLinear", "other", 9, 4.0),
        OpTime("QLinearConv", "integer", 9, 2.0),
        OpTime("Mish", "float", 9, 1.0),
    ]
    assert why_slower(Speed(7, 7, 6, 6, Estimate(0.86, 0.8, 0.9)), after, before) == (
        "Slower than float, at 0.86 times its speed. Convolutions and matrix products take 2 ms "
        "against 5 ms in float; conversions between float and integers take 4 ms "
        "(DequantizeLinear); ops that still run in float take 1 ms (Mish)."
    )
    assert why_slower(Speed(7, 7, 6, 6, Estimate(0.95, 0.8, 1.1)), after, before) is None


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    program = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    if program is None:
        pytest.skip("needs Chromium")
    with api.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.mark.parametrize("width", [1280, 360])
@pytest.mark.parametrize("which", ["report", "large"])
def test_the_page_in_a_browser(request, browser, tmp_path, which, width):
    shown = request.getfixturevalue(which)
    shown.save(tmp_path)
    path = tmp_path / "report.html"
    assert path.stat().st_size < 1_000_000
    page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
    fetched, complaints = [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(path.as_uri())
    assert (fetched, complaints) == ([path.as_uri()], [])
    assert page.locator(".badge").all_inner_texts() == [file.verdict for file in shown.files]
    assert page.locator(".badge").first.bounding_box()["y"] < 800
    assert page.locator("svg[role=img]").first.bounding_box()["height"] > 200
    page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.evaluate("document.scripts.length") == 0
    finding = shown.files[0].diagnosis.findings[0]
    assert page.locator(".finding h4").first.text_content() == f"1{finding.layer}"
    page.locator(".finding .paste").first.click()
    assert page.evaluate("getSelection().toString()").strip() == finding.remedy
