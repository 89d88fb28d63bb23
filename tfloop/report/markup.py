"""The page's building blocks and style. Whatever is not `Html` is escaped on its way in."""

import base64
import html
from collections.abc import Iterable, Sequence

from tfloop.util.formats import printable

_STYLE = """
*{box-sizing:border-box}
body{margin:0;background:#f5f7fa;color:#0f172a;
 font:14px/1.45 system-ui,-apple-system,"Segoe UI",Roboto,"Liberation Sans",sans-serif}
main{max-width:1180px;margin:auto;padding:28px 24px 48px}
h1{font-size:26px;margin:0 0 4px;overflow-wrap:anywhere}
h2{font-size:17px;margin:26px 0 10px}
h3{font-size:13px;margin:0 0 4px;overflow-wrap:anywhere}
p{color:#526077;margin:4px 0 10px;overflow-wrap:anywhere}
small{display:block;color:#526077;font-size:12px}
img{display:block;width:100%}
.grid{display:grid;gap:12px;margin-bottom:12px}
.tiles{grid-template-columns:repeat(auto-fit,minmax(128px,1fr))}
.plots{grid-template-columns:repeat(auto-fill,minmax(min(300px,100%),1fr))}
.tables{grid-template-columns:repeat(auto-fit,minmax(min(480px,100%),1fr))}
.card{background:#fff;border:1px solid #e2e8f0;border-radius:8px;padding:12px 14px;min-width:0}
.card>b{display:block;font-size:24px;font-weight:600}
.card>small{overflow-wrap:anywhere}
.scroll{max-height:560px;overflow:auto}
table{border-collapse:separate;border-spacing:0;width:100%;font-size:13px;
 font-variant-numeric:tabular-nums}
th,td{padding:5px 8px;text-align:right;border-bottom:1px solid #eef1f5;white-space:nowrap}
th{color:#526077;font-size:12px;font-weight:600;background:#fff}
thead th{position:sticky;top:0;border-color:#cbd5e1}
tbody tr:last-child>*{border:0}
.text{text-align:left;white-space:normal}
td.text{overflow-wrap:anywhere;min-width:7em}
.bar{display:inline-block;width:64px;height:6px;margin:0 0 1px 8px;background:#e8ecf2}
.bar i{display:block;height:100%;background:#2563eb}
.matrix{width:auto;margin:auto}
.matrix td{text-align:center;min-width:38px;border:1px solid #fff;padding:5px 4px}
.matrix th{border:0;position:static;text-align:center;vertical-align:bottom}
.matrix tbody th{text-align:right;max-width:14em;overflow:hidden;text-overflow:ellipsis}
.upright span{writing-mode:vertical-rl;rotate:180deg;max-height:10em;overflow:hidden;
 text-overflow:ellipsis}
.wide{overflow-x:auto}
summary{cursor:pointer;font-size:13px;font-weight:600}
@media print{body{background:#fff}.scroll{max-height:none}img{break-inside:avoid}}
"""


class Html(str):
    """Markup that is safe to put in the page as it is."""


def tag(name: str, *children: object, **attributes: str) -> Html:
    """An element. `kind` stands for the attribute `class`."""
    written = "".join(
        f' {"class" if key == "kind" else key}="{_escape(value)}"'
        for key, value in attributes.items()
        if value
    )
    return Html(f"<{name}{written}>{''.join(map(_escape, children))}</{name}>")


def document(title: str, parts: Iterable[Html]) -> str:
    """The whole page."""
    body = "\n".join(map(_escape, parts))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width,initial-scale=1">\n'
        f"{tag('title', title)}\n<style>{_STYLE}</style></head>\n"
        f"<body><main>\n{body}\n</main></body></html>\n"
    )


def section(title: str, *parts: Html) -> Html:
    """A heading over `parts`, or nothing if they are all empty."""
    return tag("section", tag("h2", title), *parts) if any(parts) else Html()


def grid(kind: str, cards: Sequence[Html]) -> Html:
    """Cards side by side. `kind` is "tiles", "plots" or "tables"."""
    return tag("div", *cards, kind=f"grid {kind}") if any(cards) else Html()


def card(title: str, content: Html, note: str = "") -> Html:
    """A box with a title."""
    return tag("div", tag("h3", title), tag("small", note) if note else "", content, kind="card")


def tile(label: str, value: str, *notes: str) -> Html:
    """One figure in large type."""
    below = (tag("small", note) for note in notes)
    return tag("div", tag("small", label), tag("b", value), *below, kind="card")


def plot(title: str, svg: bytes) -> Html:
    """A card with an embedded image."""
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return card(title, Html(f'<img alt="Plot: {_escape(title)}" src="{source}">'))


def table(head: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> Html:
    """A table that scrolls under its head when long. Text columns come first, then numbers."""

    def line(name: str, cells: Sequence[object]) -> Html:
        kinds = ("text" if index < text_columns else "" for index in range(len(cells)))
        return tag("tr", *(tag(name, cell, kind=kind) for cell, kind in zip(cells, kinds)))

    body = tag("tbody", *(line("td", row) for row in rows))
    header = tag("thead", line("th", head)) if head else ""
    return tag("div", tag("table", header, body), kind="scroll")


def with_bar(text: str, share: float) -> Html:
    """`text`, and a bar filled to `share`; an empty one for NaN."""
    filled = tag("i", style=f"width:{share:.0%}") if share > 0 else ""
    return tag("span", text, tag("span", filled, kind="bar"))


def matrix(names: Sequence[str], counts: Sequence[Sequence[int]]) -> Html:
    """A confusion matrix shaded by each cell's share of its row: blue if right, else orange."""
    upright = "upright" if len(names) * max(map(len, names)) > 50 else ""
    head = tag("tr", tag("th"), *(tag("th", tag("span", name), kind=upright) for name in names))
    rows = []
    for true, (name, row) in enumerate(zip(names, counts)):
        cells = [_shaded(count, sum(row), said == true) for said, count in enumerate(row)]
        rows.append(tag("tr", tag("th", name, title=name), *cells))
    content = tag("table", tag("thead", head), tag("tbody", *rows), kind="matrix")
    return tag("div", content, kind="wide")


def _shaded(count: int, total: int, right: bool) -> Html:
    if not count:
        return tag("td", "0", style="background:#f8fafc;color:#b6c0ce")
    # The root keeps a rare confusion visible.
    depth = (count / total) ** 0.5
    colour = f"rgba({'37,99,235' if right else '234,88,12'},{depth:.2f})"
    return tag("td", f"{count:,}", style=f"background:{colour}" + ";color:#fff" * (depth > 0.75))


def _escape(value: object) -> str:
    return value if isinstance(value, Html) else html.escape(printable(value))
