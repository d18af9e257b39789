"""The measurements as Markdown tables, and as a chart."""

import math
import statistics
from html import escape

from benchmarks.charts import OURS_COLOUR, bars
from benchmarks.peers.work import WORKLOADS

Q8, Q4, F16, Q6 = (f"llama.cpp {format}" for format in ("Q8_0", "Q4_0", "F16", "Q6_K"))
OURS, ALL_PEERS = "Qiln q6", "the fastest peer"
IK_Q8, IK_Q6, IK_Q4 = (f"ik_llama.cpp {format}" for format in ("Q8_0", "Q6_0", "Q4_0"))
# Each is a workload, our engine, and the peers of which the fastest counts.
COMPARISONS = [
    *((work, OURS, [Q8]) for work in ("decode", "prefill", "batch8", "batch16")),
    *((work, OURS, ALL_PEERS) for work in ("decode", "prefill", "batch8", "batch16")),
    ("deep", OURS, [Q8, IK_Q8]),
    ("decode", "Qiln q8", [Q8, IK_Q8]),
    ("decode", "Qiln q4", [Q4, IK_Q4, "onnxruntime-genai int4"]),
    ("decode", "Qiln exact", [F16]),
    ("prefill", "Qiln exact", [F16]),
    ("prefill", "Qiln exact", ["transformers float32"]),
    ("prefill", "Qiln exact", ["transformers bfloat16"]),
    ("decode", OURS, [Q6, IK_Q6]),
    ("prefill", OURS, [Q6, IK_Q6]),
    *((work, OURS, ["Qiln mxfp6"]) for work in ("decode", "prefill", "batch16")),
]


def _markdown(rows: list[list[str]]) -> str:
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def figures(results: dict[str, dict]) -> str:
    columns = {"size": ("MB", 1e-6, 0), "kl": ("KL", 1, 4)}
    columns |= {
        key: (work.title, 1, 1 if work.new and work.sequences == 1 else 0)
        for key, work in WORKLOADS.items()
    }
    columns["start"] = ("start, s", 1, 2)
    shown = [key for key in columns if any(key in runs for runs in results.values())]
    rows = [["engine", *(columns[key][0] for key in shown)]]
    for name, runs in results.items():
        cells = []
        for key in shown:
            _, unit, digits = columns[key]
            cells.append(f"{statistics.median(runs[key]) * unit:.{digits}f}" if key in runs else "")
        rows.append([name, *cells])
    return _markdown(rows)


def ratios(results: dict[str, dict]) -> str:
    """A ratio is taken within each round; the table has the median, and the range."""
    rows = [["work", "engine", "against", "ratio", "range"]]
    for work, ours, wanted in COMPARISONS:
        names = [n for n in results if not n.startswith("Qiln")] if wanted is ALL_PEERS else wanted
        names = [name for name in names if work in results.get(name, ())]
        if not names or work not in results.get(ours, ()):
            continue
        peer = max(names, key=lambda name: statistics.median(results[name][work]))
        found = [a / b for a, b in zip(results[ours][work], results[peer][work], strict=True)]
        against = f"{ALL_PEERS}: {peer}" if wanted is ALL_PEERS else peer
        spread = f"{min(found):.2f} to {max(found):.2f}"
        rows.append(
            [WORKLOADS[work].title, ours, against, f"{statistics.median(found):.2f}", spread]
        )
    return _markdown(rows)


def chart(results: dict[str, dict], caption: str) -> str:
    """An SVG with a panel of bars for each of three workloads."""
    works = [key for key in ("decode", "prefill", "batch16") if key in results[OURS]]
    names = [name for name, runs in results.items() if all(key in runs for key in works)]
    labels = {
        name: name + (f" (KL {results[name]['kl'][0]:.3f})" if "kl" in results[name] else "")
        for name in names
    }
    panels = {
        f"{WORKLOADS[key].title}, tokens/s": {
            labels[name]: statistics.median(results[name][key]) for name in names
        }
        for key in works
    }
    return bars(panels, caption)


def size_chart(results: dict[str, dict], caption: str) -> str:
    """An SVG of size against KL, on a logarithmic scale. Lower and further left is better."""
    points = {
        name: (runs["size"][0] / 1e6, math.log10(runs["kl"][0]))
        for name, runs in results.items()
        if runs.get("kl", [0])[0] > 1e-4
    }
    sizes, logs = zip(*points.values(), strict=True)
    left, right = (min(sizes) // 100) * 100, (max(sizes) // 100 + 1) * 100
    low, high = math.floor(min(logs)), math.floor(max(logs)) + 1

    def place(size: float, log: float) -> tuple[int, int]:
        across, down = (size - left) / (right - left), (high - log) / (high - low)
        return round(70 + 540 * across), round(20 + 360 * down)

    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" width="780" height="440" '
        'font-family="sans-serif" font-size="12" fill="#222">',
        '<rect width="780" height="440" fill="#fff"/>',
        f'<text x="10" y="430" fill="#666">KL against size in MB. {escape(caption)}</text>',
    ]
    for power in range(low, high + 1):
        y = place(left, power)[1]
        parts.append(f'<path d="M70 {y}H610" stroke="#ddd"/>')
        parts.append(f'<text x="62" y="{y + 4}" text-anchor="end">{10.0**power:g}</text>')
    for size in (left + (right - left) * step / 4 for step in range(5)):
        x = place(size, low)[0]
        parts.append(f'<text x="{x}" y="400" text-anchor="middle">{size:.0f}</text>')
    labels: list[tuple[int, int]] = []
    for name, point in sorted(points.items(), key=lambda item: item[1][1]):
        (x, y), colour = place(*point), OURS_COLOUR if name.startswith("Qiln") else "#64748b"
        # From the bottom up, each label rises clear of those below it.
        line = min([y, *(below - 14 for near, below in labels if abs(near - x) < 160)])
        labels.append((x, line))
        parts.append(f'<circle cx="{x}" cy="{y}" r="4" fill="{colour}"/>')
        parts.append(f'<path d="M{x} {y}L{x + 12} {line}" stroke="{colour}"/>')
        parts.append(f'<text x="{x + 14}" y="{line + 4}" fill="{colour}">{escape(name)}</text>')
    return "\n".join([*parts, "</svg>\n"])
