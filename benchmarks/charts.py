"""Bar charts as SVG, for the manual."""

from html import escape

OURS_COLOUR, PEER_COLOUR = "#c2410c", "#94a3b8"


def bars(panels: dict[str, dict[str, float]], caption: str) -> str:
    """A panel for each title, side by side, with a bar for each engine."""
    names = list(next(iter(panels.values())))
    left, panel, top, line = 20 + 7 * max(map(len, names)), 220, 48, 22
    width, height = left + panel * len(panels), top + line * len(names) + 30
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="12" fill="#222">',
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
        f'<text x="10" y="{height - 10}" fill="#666">{escape(caption)}</text>',
    ]
    for row, name in enumerate(names):
        y = top + row * line + 12
        parts.append(f'<text x="{left - 10}" y="{y}" text-anchor="end">{escape(name)}</text>')
    for column, (title, figures) in enumerate(panels.items()):
        x, most = left + column * panel, max(figures.values())
        parts.append(f'<text x="{x}" y="{top - 14}" font-weight="bold">{escape(title)}</text>')
        for row, name in enumerate(names):
            y, length = top + row * line, (panel - 50) * figures[name] / most
            colour = OURS_COLOUR if name.startswith("Qiln") else PEER_COLOUR
            label = f"{figures[name]:.{0 if most >= 100 else 1}f}"
            parts.append(
                f'<rect x="{x}" y="{y}" width="{length:.0f}" height="16" fill="{colour}"/>'
            )
            parts.append(f'<text x="{x + length + 5:.0f}" y="{y + 12}">{label}</text>')
    return "\n".join([*parts, "</svg>\n"])
