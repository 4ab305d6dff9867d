"""What a section of a run report is, and how it becomes text or a part of a page."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from trainmark.analysis.report import Report
from trainmark.present.document import Block, Document, Heading
from trainmark.present.html.blocks import Fold, Folds, Part, has_content, titled
from trainmark.store.artifacts.excerpts import Excerpts


@dataclass(frozen=True)
class Collapsed:
    """A long block. A page puts it in a fold with this label, and text and Markdown show it in full."""

    label: str
    block: Block


Blocks = Sequence[Block | Collapsed]


@dataclass(frozen=True)
class Section:
    """A titled part of a run report. It is left out of a format in which it has nothing to show."""

    title: str | Callable[[Report], str]
    # Sentences, lists and tables, for every format.
    blocks: Callable[[Report], Blocks] = lambda report: ()
    # A page shows the chart above the blocks, and the caption above the chart.
    chart: Callable[[Report], Part | None] = lambda report: None
    caption: str = ""
    # A page shows these below the blocks: folds, logs and pictures.
    page_extras: Callable[[Report, Excerpts], Sequence[Part]] = lambda report, excerpts: ()
    # An --each-host run repeats every case on every host, so most sections would be too long for it.
    runs: Literal["ordinary", "each_host", "all"] = "ordinary"
    # The short report has it too, because a run has this section only if it asked for what it shows.
    in_brief: bool | Callable[[Report], bool] = False

    def is_in_brief(self, report: Report) -> bool:
        """A fleet's suite asks for many measurements at once, so its short report has only its verdict's."""
        is_asked = self.in_brief(report) if callable(self.in_brief) else self.in_brief
        return is_asked and (self.runs == "each_host" or not report.fleet)

    def _applies_to(self, report: Report) -> bool:
        return self.runs in ("all", "each_host" if report.fleet else "ordinary")

    def _title_for(self, report: Report) -> str:
        return self.title if isinstance(self.title, str) else self.title(report)

    def for_text(self, report: Report) -> Document:
        """Return the heading and the blocks for text and Markdown."""
        if not self._applies_to(report):
            return []
        expanded = (block.block if isinstance(block, Collapsed) else block for block in self.blocks(report))
        blocks = [block for block in expanded if has_content(block)]
        return [Heading(self._title_for(report)), *blocks] if blocks else []

    def for_page(self, report: Report, excerpts: Excerpts) -> list[Part]:
        """Return the heading, the chart, the blocks and the extras for HTML."""
        if not self._applies_to(report):
            return []
        chart = self.chart(report)
        parts = [chart, *map(_folded, self.blocks(report)), *self.page_extras(report, excerpts)]
        return titled(self._title_for(report), parts, self.caption if has_content(chart) else "")


def _folded(block: Block | Collapsed) -> Part | None:
    if not isinstance(block, Collapsed):
        return block
    return Folds([Fold([block.label, ""], [block.block])]) if has_content(block.block) else None
