"""Bar and percentile plots as small SVG documents."""

import math
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

WIDTH = 760
HEADER = 56
BAR = 13

# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = {
    "geminga": "#0072b2",
    "baseline": "#56b4e9",
    "pulsar": "#d55e00",
    "bookkeeper": "#cc79a7",
    "kafka": "#009e73",
    "nats": "#e69f00",
}

Curve = Sequence[tuple[float, float]]


class Canvas:
    def __init__(self, title: str, systems: Sequence[str], height: int) -> None:
        self.root = Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
        self.root.attrib |= {"viewBox": f"0 0 {WIDTH} {height}", "width": str(WIDTH)}
        self.root.attrib |= {"font-family": "sans-serif", "font-size": "12"}
        self.add("title").text = title
        self.add("rect", width=WIDTH, height=height, fill="white")
        self.text(12, 22, title, font_size=15, font_weight="bold")
        for index, system in enumerate(systems):
            self.add("rect", x=12 + 110 * index, y=33, width=11, height=11, fill=colour(system))
            self.text(28 + 110 * index, 43, system)

    def add(self, tag: str, **attributes: str | float) -> Element:
        shown = {
            name.replace("_", "-"): value if isinstance(value, str) else f"{round(value, 1):g}"
            for name, value in attributes.items()
        }
        return SubElement(self.root, tag, shown)

    def text(self, x: float, y: float, text: str, **attributes: str | float) -> None:
        self.add("text", x=x, y=y, **attributes).text = text

    def rule(self, x1: float, y1: float, x2: float, y2: float) -> None:
        self.add("line", x1=x1, y1=y1, x2=x2, y2=y2, stroke="#ddd")

    def __str__(self) -> str:
        return tostring(self.root, encoding="unicode") + "\n"


def colour(system: str) -> str:
    return COLOURS.get(system, "gray")


def bars(title: str, groups: Mapping[str, Mapping[str, float]]) -> str:
    """Each group is scaled to its own largest value, since workloads differ a hundredfold."""
    left, right = 200, WIDTH - 90
    systems = list(dict.fromkeys(system for group in groups.values() for system in group))
    canvas = Canvas(title, systems, HEADER + sum(BAR * (len(each) + 1) for each in groups.values()))
    y = HEADER
    for name, group in groups.items():
        canvas.text(left - 8, y + BAR * len(group) / 2 + 4, name, text_anchor="end")
        for system, value in group.items():
            length = (right - left) * value / max(group.values())
            canvas.add("rect", x=left, y=y, width=length, height=BAR - 1, fill=colour(system))
            canvas.text(left + length + 5, y + BAR - 3, f"{value:,.0f}", font_size=11)
            y += BAR
        y += BAR
    return str(canvas)


def nines(percent: float) -> float:
    return -math.log10(1 - percent / 100)


def duration(microseconds: float) -> str:
    unit, size = [("µs", 1), ("ms", 1e3), ("s", 1e6)][(microseconds >= 1e3) + (microseconds >= 1e6)]
    return f"{microseconds / size:g} {unit}"


def percentiles(title: str, solid: Mapping[str, Curve], dashed: Mapping[str, Curve]) -> str:
    """Curves of microseconds by percentile, with both axes logarithmic."""
    left, right, top, bottom = 64, WIDTH - 30, HEADER + 8, 310
    canvas = Canvas(title, list(solid), bottom + 30)
    canvas.text(right, 43, "solid: publish; dashed: end to end", text_anchor="end")
    points = [point for curve in [*solid.values(), *dashed.values()] for point in curve]
    decades = [math.log10(max(value, 1)) for _, value in points]
    low, high = math.floor(min(decades)), math.floor(max(decades)) + 1
    widest = max(1, math.ceil(max(nines(percent) for percent, _ in points) - 1e-6))

    def x(percent: float) -> float:
        return left + (right - left) * nines(percent) / widest

    def y(value: float) -> float:
        return bottom - (bottom - top) * (math.log10(max(value, 1)) - low) / (high - low)

    for value in (10**decade for decade in range(low, high + 1)):
        canvas.rule(left, y(value), right, y(value))
        canvas.text(left - 6, y(value) + 4, duration(value), text_anchor="end")
    for percent in [50, *(100 - 100 / 10**count for count in range(1, widest + 1))]:
        canvas.rule(x(percent), top, x(percent), bottom)
        canvas.text(x(percent), bottom + 18, f"p{percent:g}", text_anchor="middle")
    for curves, dashes in [(solid, "none"), (dashed, "5 4")]:
        for system, curve in curves.items():
            path = " ".join(f"{x(percent):.1f},{y(value):.1f}" for percent, value in curve)
            stroke = {"stroke": colour(system), "stroke_width": "2", "stroke_dasharray": dashes}
            canvas.add("polyline", points=path, fill="none", **stroke)
    return str(canvas)
