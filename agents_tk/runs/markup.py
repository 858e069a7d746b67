"""HTML in which all text stays text, and which asks nothing of the network."""

import base64
import html
from collections.abc import Iterable, Sequence

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; margin: 0 auto;
  max-width: 62rem; padding: 1.5rem; overflow-wrap: anywhere; }
h1 { font-size: 1.6rem; margin-bottom: 0; }
h2 { font-size: 1.25rem; margin-top: 2.2rem; border-bottom: 1px solid #d5dbe3; }
h3 { font-size: 1rem; margin-bottom: 0.3rem; }
img { max-width: 100%; }
.table { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal; }
th, td { padding: 0.25rem 0.7rem; text-align: right; border-bottom: 1px solid #e6eaf0; }
th:first-child, td:first-child { text-align: left; padding-left: 0; }
th { font-size: 0.85rem; color: #55606e; }
meter { width: 12rem; }
summary { cursor: pointer; margin: 0.6rem 0; }
.finding { border-left: 4px solid #d98a00; background: #fff8ea; padding: 0.5rem 0.9rem; }
.aside { color: #55606e; }
"""
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class Markup(str):
    """What has been escaped already."""


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """Returns an element. `class_` stands for `class`."""
    head = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
    )
    end = "" if name in ("img", "meta") else f"{joined(children)}</{name}>"
    return Markup(f"<{name}{head}>{end}")


def joined(parts: Iterable[object]) -> Markup:
    """Puts text and elements one after another."""
    return Markup("".join(x if isinstance(x, Markup) else html.escape(str(x)) for x in parts))


def table(rows: Sequence[Sequence[object]]) -> Markup:
    """The first row is the heading."""
    lines = (tag("tr", *(tag("td" if i else "th", x) for x in row)) for i, row in enumerate(rows))
    return tag("div", tag("table", *lines), class_="table")


def picture(svg: bytes, description: str) -> Markup:
    """As an image, an SVG can run no script."""
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return tag("img", src=source, alt=description)


def page(title: str, body: Iterable[Markup]) -> str:
    """Returns a whole document."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", title),
        tag("style", Markup(_STYLE)),
    )
    content = tag("body", tag("h1", title), Markup("\n".join(body)))
    return f"<!DOCTYPE html>\n{tag('html', head, content, lang='en')}\n"
