"""The report as one HTML page, with no script and nothing to fetch."""

import functools
import html
from importlib.resources import files

import jinja2

from edge8.reports.record import Results
from edge8.reports.render import plots, summary
from edge8.reports.render.terminal import counted


@functools.cache
def template() -> jinja2.Template:
    assets = files(__package__) / "assets"
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (assets / name).read_text("utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"plots": plots, "summary": summary}
    environment.filters |= {
        "db": summary.db,
        "ms": summary.ms,
        "size": summary.size,
        "span": summary.span,
        "counted": counted,
        "f": format,
    }
    return environment.get_template("page.html")


def render(report: Results) -> str:
    return template().render(report=report, titles=summary.titles(report))


def framed(page: str) -> str:
    """For a notebook. A frame keeps the page's styles and the notebook's apart."""
    style = "width:100%;height:820px;border:0"
    return f'<iframe sandbox style="{style}" srcdoc="{html.escape(page)}"></iframe>'
