"""The report, and its four forms: terminal, Markdown, HTML and JSON."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from edge8.exporters.errors import Edge8Error
from edge8.reports.record import Results
from edge8.reports.render import page, text

FORMAT, VERSION = "edge8 report", 1
FILE_NAMES = ("report.json", "report.html", "report.md")


@dataclass(frozen=True, repr=False)
class Report(Results):
    def __str__(self) -> str:
        return text.terminal(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return page.framed(self.to_html())

    def to_html(self) -> str:
        return page.render(self)

    def to_markdown(self) -> str:
        return text.markdown(self)

    def to_json(self) -> str:
        record = {"format": FORMAT, "version": VERSION, "ok": self.ok, **asdict(self)}
        return json.dumps(record, indent=1, allow_nan=False, default=float) + "\n"

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write report.json, report.html and report.md. Each is replaced whole."""
        contents = self.to_json(), self.to_html(), self.to_markdown()
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, content in zip(FILE_NAMES, contents, strict=True):
            draft = Path(folder, f".{name}.{os.getpid()}")
            try:
                draft.write_text(content, "utf-8", "backslashreplace")
                draft.replace(Path(folder, name))
            finally:
                draft.unlink(missing_ok=True)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Report:
        """Read a report.json, or the one in a folder."""
        path = Path(path, FILE_NAMES[0]) if Path(path).is_dir() else Path(path)
        try:
            record = json.loads(path.read_bytes())
            if record["format"] != FORMAT:
                raise ValueError(f"its format is {record['format']!r}")
            if record["version"] > VERSION:
                raise Edge8Error(f"{path} was written by a later edge8. Upgrade to read it.")
            report = msgspec.convert(record, Report, strict=False)
        except (OSError, ValueError, KeyError, TypeError) as fault:
            message = f"{path} cannot be read as a report: {fault}. Give a report.json of edge8's."
            raise Edge8Error(message) from fault
        return report
