"""A bar chart as SVG. It has no background, and its colours read on a light page or a dark one."""

from html import escape

_INK, _OURS, _OTHERS = "#737d89", "#2f81f7", "#8b949e"
_LABELS, _PANEL, _BAR, _ROW, _TOP = 180, 145, 100, 24, 54


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{escape(text)}</text>'


def bars(title: str, panels: dict[str, dict[str, float]], ours: list[str]) -> str:
    """A row for each engine, and side by side a panel for each size, on a scale of its own."""
    names = list(next(iter(panels.values())))
    tops = {name: _TOP + index * _ROW for index, name in enumerate(names)}
    bold = ' font-weight="600"'
    parts = [_text(0, 16, title, bold)]
    parts += [_text(_LABELS - 10, tops[name] + 13, name, ' text-anchor="end"') for name in names]
    for index, (label, values) in enumerate(panels.items()):
        left = _LABELS + index * _PANEL
        parts.append(_text(left, _TOP - 10, label, bold))
        for name, value in values.items():
            length = _BAR * value / max(values.values())
            parts += [
                f'<rect x="{left}" y="{tops[name]}" width="{length:.1f}" height="17" rx="2" '
                f'fill="{_OURS if name in ours else _OTHERS}" '
                f'opacity="{1 if name == ours[0] else 0.55}"/>',
                _text(left + length + 5, tops[name] + 13, f"{value:.0f}"),
            ]
    width, height = _LABELS + len(panels) * _PANEL, _TOP + len(names) * _ROW
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img" font-family="sans-serif" font-size="13" '
        f'fill="{_INK}">'
    )
    return "\n".join([opening, f"<title>{escape(title)}</title>", *parts, "</svg>\n"])
