"""The few kinds of chart that the pages use."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainmark.analysis.stats import Estimate
from trainmark.present.document import Table, number, span
from trainmark.present.html.blocks import Chart

MAX_ROWS = 60
BLUE, GREY = "#3b82d6", "#8793a2"
VERDICT_COLOURS = {"faster": "#2fa372", "slower": "#d0574b", "same": BLUE}
_ROW_PIXELS, _FRAME_PIXELS = 30, 56
_WIDE_SPREAD = 20
_RATIO_STEPS, _MAX_EVEN_SPREAD, _MAX_TICKS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.25, 0.5), 5, 6
_MIN_BAND_SHARE = 0.03  # of the axis
_MAX_LINES = 8  # the number of colours in page.js


@dataclass(frozen=True)
class Row:
    """A row of a dot chart."""

    label: str
    estimate: Estimate
    note: str = ""
    colour: str = BLUE


@dataclass(frozen=True)
class Line:
    """A line of a line chart. `style` overrides the fields of its Plotly trace."""

    name: str
    points: Sequence[tuple[Any, Estimate | float | None]]
    style: Mapping[str, Any] | None = None


def _whiskers(estimates: Sequence[Estimate | None]) -> dict[str, Any]:
    def reach(side: str) -> list[float | None]:
        bounds = ((estimate, getattr(estimate, side, None)) for estimate in estimates)
        return [
            abs(bound - estimate.value) if estimate and bound is not None else None
            for estimate, bound in bounds
        ]

    return {"type": "data", "array": reach("high"), "arrayminus": reach("low"), "thickness": 1.5, "width": 3}


def _labelled(labels: Sequence[str]) -> dict[str, Any]:
    return {"tickvals": [*range(len(labels))], "ticktext": labels, "range": [len(labels) - 0.5, -0.7]}


def _with_rows(title: str, rows: int) -> str:
    return title if rows <= MAX_ROWS else f"{title} (the first {MAX_ROWS} of {rows:,})"


def _ratio_ticks(lowest: float, highest: float) -> list[float]:
    """Return a few round ratios between the ends of an axis, of which 1 is always one."""
    decades = range(math.floor(math.log10(lowest)), math.ceil(math.log10(highest)) + 1)
    ladders = [
        *([1 + step * n for n in range(-_MAX_TICKS, _MAX_TICKS + 1)] for step in _RATIO_STEPS),
        [digit * 10.0**decade for decade in decades for digit in (1, 2, 5)],
        *([10.0**decade for decade in decades if decade % stride == 0] for stride in (1, 3)),
    ]
    for ladder in ladders[0 if highest < _MAX_EVEN_SPREAD * lowest else len(_RATIO_STEPS) :]:
        if len(ticks := [round(tick, 12) for tick in ladder if lowest <= tick <= highest]) <= _MAX_TICKS:
            return ticks
    return [1.0]


def _ratio_layout(ends: Sequence[float], margin: float) -> dict[str, Any]:
    """Return a logarithmic axis, on which half and twice are equally far from the line at 1."""
    low, high = math.log10(min(*ends, 1 - 2 * margin, 0.98)), math.log10(max(*ends, 1 + 2 * margin, 1.02))
    low, high = low - (high - low) / 5, high + (high - low) / 5
    ticks = _ratio_ticks(10**low, 10**high)
    upright = {"yref": "paper", "y0": 0, "y1": 1}
    shapes = [{**upright, "type": "line", "x0": 1, "x1": 1, "line": {"color": GREY, "width": 1.5}}]
    if math.log10((1 + margin) / (1 - margin)) > _MIN_BAND_SHARE * (high - low):
        band = {"type": "rect", "x0": 1 - margin, "x1": 1 + margin, "line": {"width": 0}}
        shapes.append({**upright, **band, "fillcolor": GREY, "opacity": 0.25, "layer": "below"})
    axis = {"type": "log", "range": [low, high], "tickvals": ticks, "ticktext": [f"{t:g}" for t in ticks]}
    return {"xaxis": axis, "shapes": shapes}


def _value_layout(ends: Sequence[float], form: str) -> dict[str, Any]:
    if max(ends) > _WIDE_SPREAD * min(ends) and not form:
        reach = [math.log10(min(ends)) - 0.4, math.log10(max(ends)) + 0.4]
        return {"xaxis": {"type": "log", "dtick": 1, "tickformat": "~s", "range": reach}}
    return {
        "xaxis": {"range": [0, 1.15 * max(*ends, 0.9 if form.endswith("%") else 0.0)], "tickformat": form}
    }


def _interval(estimate: Estimate, form: str) -> str:
    if form and estimate.low is not None and estimate.high is not None:
        return f"{estimate.low:{form}} to {estimate.high:{form}}"
    return span(estimate.low, estimate.high)


def dots(
    title: str, all_rows: Sequence[Row], *, margin: float | None = None, form: str = "", note: str = ""
) -> Chart:
    """Return a chart with a dot and its interval for each row.

    With a `margin`, the values are ratios, and a grey band shows the margin around 1 if it is wide enough to
    see. `form` is the format of the numbers, such as `.0%`.
    """
    rows = all_rows[:MAX_ROWS]
    ends = [end for row in rows for end in vars(row.estimate).values() if end] or [1.0]
    layout = _value_layout(ends, form) if margin is None else _ratio_layout(ends, margin)
    layout.update(yaxis=_labelled([row.label for row in rows]), showlegend=False)
    if margin:
        band = " (the grey band)" if len(layout["shapes"]) > 1 else ""
        note = (
            f"A difference is clear only if its whole interval is over {margin:.0%}{band} from the line at 1."
        )
    shown = [format(row.estimate.value, form) if form else number(row.estimate.value) for row in rows]
    cells = [
        [row.label, text, _interval(row.estimate, form), row.note]
        for row, text in zip(rows, shown, strict=True)
    ]
    trace = {
        "x": [row.estimate.value for row in rows],
        "y": [*range(len(rows))],
        "mode": "markers+text",
        "text": shown if margin is None else [f"{value}, {verdict}" for _, value, _, verdict in cells],
        "textposition": "top center",
        "textfont": {"size": 10},
        "cliponaxis": False,
        "marker": {"size": 8, "color": [row.colour for row in rows]},
        "error_x": {**_whiskers([row.estimate for row in rows]), "color": GREY},
        "hovertext": [
            f"{label}: {value} {remark} ({interval})".removesuffix(" (-)")
            for label, value, interval, remark in cells
        ],
        "hoverinfo": "text",
    }
    figures = Table(["case", ">value" if margin is None else ">ratio", "95% interval", ""], cells)
    height = _FRAME_PIXELS + _ROW_PIXELS * len(rows)
    return Chart(_with_rows(title, len(all_rows)), [trace] if rows else [], layout, height, note, figures)


def shares(
    title: str, all_rows: Sequence[tuple[str, Mapping[str, float]]], colours: Mapping[str, str]
) -> Chart:
    """Return a chart with a stacked bar for each row, divided among its parts."""
    rows = all_rows[:MAX_ROWS]
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "marker": {"color": colours[name]},
            "x": [parts.get(name, 0) for _, parts in rows],
            "y": [*range(len(rows))],
            "hovertemplate": "%{x:.0%}",
        }
        for name in dict.fromkeys(name for _, parts in rows for name, share in parts.items() if share)
    ]
    layout = {
        "barmode": "stack",
        "showlegend": True,
        "xaxis": {"range": [0, 1], "tickformat": ".0%"},
        "yaxis": _labelled([label for label, _ in rows]),
    }
    kinds = [str(trace["name"]) for trace in traces]
    figures = Table(
        ["case", *(f">{name}" for name in kinds)],
        [[label, *(f"{parts.get(name, 0):.0%}" for name in kinds)] for label, parts in rows],
    )
    height = 2 * _FRAME_PIXELS + _ROW_PIXELS * len(rows)
    return Chart(_with_rows(title, len(all_rows)), traces, layout, height, figures=figures)


def lines(title: str, all_lines: Sequence[Line], x_title: str, x: Any = None, y: Any = None) -> Chart:
    """Return a line chart. `x` and `y` are further Plotly settings for the axes."""
    traces = []
    title += f" ({_MAX_LINES} of {len(all_lines):,} lines)" if len(all_lines) > _MAX_LINES else ""
    for line in all_lines[:_MAX_LINES]:
        values = [
            value if isinstance(value, Estimate) or value is None else Estimate(value)
            for _, value in line.points
        ]
        if any(values):
            traces.append(
                {
                    "name": line.name,
                    "x": [position for position, _ in line.points],
                    "y": [value.value if value else None for value in values],
                    "mode": "lines+markers" if len(values) <= 20 else "lines",
                    "marker": {"size": 5},
                    "line": {"width": 1.8},
                    **(
                        {"error_y": _whiskers(values)} if any(value and value.low for value in values) else {}
                    ),
                    **(line.style or {}),
                }
            )
    layout = {
        "xaxis": {"title": {"text": x_title, "standoff": 6}, **(x or {})},
        "yaxis": y or {},
        "showlegend": len(traces) > 1,
    }
    return Chart(title, traces, layout, 240 + 20 * (len(traces) // 2))


FROM_ZERO = {"rangemode": "tozero"}
PERCENT = {"tickformat": ".0%"}
