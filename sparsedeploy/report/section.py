"""A section of the report, as its template prints it."""

import base64
import io
import warnings
from dataclasses import dataclass, field

import matplotlib
from matplotlib.figure import Figure

from sparsedeploy.formatting import TextTable
from sparsedeploy.report.figures import FIGURE_WIDTH


@dataclass(frozen=True)
class Image:
    svg: str  # base64 for an img element, in which no script runs
    caption: str
    is_wide: bool


@dataclass
class Section:
    """`lists` maps titles to bullet points. `details` are tables that are initially collapsed."""

    title: str
    headline: str | None = None
    paragraphs: list[str] = field(default_factory=list)
    lists: dict[str, list[str]] = field(default_factory=dict)
    images: list[Image] = field(default_factory=list)
    tables: list[TextTable] = field(default_factory=list)
    details: list[TextTable] = field(default_factory=list)

    def add_figure(self, figure: Figure, caption: str) -> None:
        svg = io.BytesIO()
        # The browser draws the text, so glyphs missing from matplotlib's font are harmless.
        with (
            matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "sparsedeploy"}),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
            figure.savefig(svg, format="svg", dpi=150, metadata={"Date": None})
        encoded = base64.b64encode(svg.getvalue()).decode()
        self.images.append(Image(encoded, caption, figure.get_figwidth() > FIGURE_WIDTH))
