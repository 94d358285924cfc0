"""A grid of labelled cells that prints as text, and shows as SVG in a notebook."""

from dataclasses import dataclass
from itertools import groupby
from xml.etree.ElementTree import Element, SubElement, tostring

# In pixels. A character of the 12-pixel monospace font is a little over 7 wide.
CELL, LINE, CHARACTER, MARGIN = 12, 16, 8, 8
TICK_EVERY = 16
_FILLS = {".": "#eeeeee", "+": "#a9c8e8", "#": "#3b7dbd", "!": "#d62728"}
_CYCLE = ("#8ecae6", "#ffcf70", "#a7d7a0", "#e4b5dd", "#f4a988", "#c5c0f0")


@dataclass(frozen=True, repr=False)
class Picture:
    """Each of `rows` is a label and a character for each column. A column spans `step` positions.

    `print` gives it as text. A notebook shows it as SVG, which `svg()` returns.
    """

    title: str
    rows: tuple[tuple[str, str], ...]
    step: int
    legend: str

    def __repr__(self) -> str:
        indent = self._label_width + 2
        axis = "".join(f"{column * self.step:<{TICK_EVERY}}" for column in self._ticks)
        lines = [f"{label:<{indent}}{cells}" for label, cells in (("", axis), *self.rows)]
        return "\n".join(_printable(line).rstrip() for line in (self.title, *lines, self.legend))

    def svg(self) -> str:
        """Returns the picture as an SVG document."""
        left, top = MARGIN + (self._label_width + 1) * CHARACTER, MARGIN + 2 * LINE
        longest = max(len(_printable(self.title)), len(self.legend)) * CHARACTER
        width = max(left + (self._columns + 8) * CELL, longest + 2 * MARGIN)
        bottom = top + len(self.rows) * LINE
        root = Element("svg", {"font-family": "monospace", "font-size": "12"})
        _set(root, xmlns="http://www.w3.org/2000/svg", width=width, height=bottom + LINE + MARGIN)
        # With its own background, it can be read in a dark notebook too.
        _set(SubElement(root, "rect"), width="100%", height="100%", fill="white")

        def write(x: int, y: int, text: str) -> None:
            _set(SubElement(root, "text"), x=x, y=y + LINE - 4).text = _printable(text)

        write(MARGIN, MARGIN, self.title)
        for column in self._ticks:
            write(left + column * CELL, top - LINE, str(column * self.step))
        for i, (label, cells) in enumerate(self.rows):
            x, y = left, top + i * LINE
            write(MARGIN, y, label)
            for mark, run in groupby(cells):
                size = len(list(run)) * CELL
                fill = _FILLS.get(mark) or _CYCLE[int(mark, 36) % len(_CYCLE)]
                _set(SubElement(root, "rect"), x=x, y=y, width=size - 1, height=LINE - 1, fill=fill)
                write(x + 2, y, mark)
                x += size
        write(MARGIN, bottom, self.legend)
        return tostring(root, encoding="unicode")

    _repr_svg_ = svg

    @property
    def _label_width(self) -> int:
        return max((len(label) for label, _ in self.rows), default=0)

    @property
    def _columns(self) -> int:
        return max((len(cells) for _, cells in self.rows), default=0)

    @property
    def _ticks(self) -> range:
        return range(0, self._columns, TICK_EVERY)


def _set(element: Element, **attributes: object) -> Element:
    element.attrib.update({name: str(value) for name, value in attributes.items()})
    return element


def _printable(text: str) -> str:
    """Returns the text with control characters spelled out, since XML cannot hold them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
