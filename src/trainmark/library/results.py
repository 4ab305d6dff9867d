"""What the functions return: the records of the commands' JSON, which also give tables and data frames."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from trainmark.analysis.compare.across_runs import RunComparison
from trainmark.analysis.procurement.bids import Tender
from trainmark.analysis.regression.references import Verdict
from trainmark.analysis.report import Report
from trainmark.library.arguments import require_switches
from trainmark.library.frames import as_frame, trials_sheet
from trainmark.library.notebook import as_html
from trainmark.present.brief import brief
from trainmark.present.document import Document, as_text
from trainmark.present.formats import View
from trainmark.present.report import REPORT
from trainmark.present.views.bids import TENDER
from trainmark.present.views.checks import VERDICT
from trainmark.present.views.comparison import COMPARISON

if TYPE_CHECKING:
    import pandas


class _Shown:
    """Shows a record as its command prints it: as text at a prompt, and as HTML in a notebook."""

    _view: ClassVar[View[Any]]

    def _document(self) -> Document:
        return self._view.document(self)

    def __repr__(self) -> str:
        return as_text(self._document()).rstrip()

    def _repr_html_(self) -> str | None:
        return as_html(self._document())

    def to_pandas(self) -> "pandas.DataFrame":
        """Return the rows and the columns of the command's CSV."""
        return as_frame(self._view.sheet(self))


@dataclass(frozen=True, repr=False)
class RunResult(_Shown, Report):
    """A run's results, with the fields of `trainmark report --format json`. `run` is its path."""

    _view = REPORT
    weights: str | None = None  # the suite that `load` was given to score with

    def _document(self) -> Document:
        return brief(self)

    def to_pandas(self, *, rounds: bool = False) -> "pandas.DataFrame":
        """Return a row for each case, as in the CSV report. With `rounds`, return a row for each trial."""
        require_switches(rounds=rounds)
        return as_frame(trials_sheet(self)) if rounds else super().to_pandas()


class CompareResult(_Shown, RunComparison):
    """Two runs side by side, with the fields of `trainmark compare --format json`."""

    _view = COMPARISON


class RankingResult(_Shown, Tender):
    """The ranking of bids, with the fields of `trainmark compare --plan FILE --format json`."""

    _view = TENDER


class CheckResult(_Shown, Verdict):
    """A run against its references, with the fields of `trainmark check --format json`."""

    _view = VERDICT

    def __bool__(self) -> bool:
        """Return `passed`, so that `assert trainmark.check(...)` can fail."""
        return self.passed
