"""Draws one layer of a decode step from a trace, as SVG. docs/timeline.svg was made with:

    echo Hello | jumar chat MODEL --max-tokens 16 --multi-stream on --prefetch on --trace trace.json
    python3 scripts/draw_timeline.py trace.json > docs/timeline.svg
"""

import json
import sys
from html import escape
from itertools import pairwise
from pathlib import Path
from typing import Any

Event = dict[str, Any]

COLOURS = {"main": "#4c78a8", "alternate": "#e8871e", "prefetch": "#4a9c55"}
WIDTH, MARGIN, ROW, BAR = 960, 80, 52, 26


def typical_layer(spans: list[Event]) -> tuple[float, float]:
    """Of all the times from one fork of a decode step to the next, the median one, begun a little before its fork."""
    forks = sorted(span["ts"] for span in spans if span["track"] == "alternate" and span["args"]["tokens"] == 1)
    if len(forks) < 2:
        sys.exit("the trace has no decode step with --multi-stream on")
    layers = sorted(pairwise(forks), key=lambda layer: layer[1] - layer[0])
    start, end = layers[len(layers) // 2]
    return start - (end - start) / 8, end - (end - start) / 8


def draw(events: list[Event]) -> str:
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    events = [event | {"track": tracks[event["tid"]]} for event in events if tracks[event["tid"]] in COLOURS]
    spans = [event for event in events if event["ph"] == "X"]
    start, end = typical_layer(spans)
    top = {track: 14 + ROW * row for row, track in enumerate(COLOURS)}
    height = ROW * len(COLOURS) + 24

    def x(time: float) -> float:
        return round(MARGIN + (WIDTH - MARGIN - 10) * (min(max(time, start), end) - start) / (end - start), 1)

    shapes = [f'<text x="8" y="{y + 17}">{track}</text>' for track, y in top.items()]
    for span in spans:
        if span["ts"] < end and span["ts"] + span["dur"] > start:
            left, y, name = x(span["ts"]), top[span["track"]], span["name"]
            width = max(round(x(span["ts"] + span["dur"]) - left, 1), 2)
            fill = f'fill="{COLOURS[span["track"]]}" stroke="white" stroke-width="0.5"'
            shapes.append(f'<rect x="{left}" y="{y}" width="{width}" height="{BAR}" {fill}/>')
            if width > 6.5 * len(name):
                shapes.append(f'<text x="{left + 5}" y="{y + 17}" fill="white">{escape(name)}</text>')
            elif span["track"] != "main":
                shapes.append(f'<text x="{left + width + 5}" y="{y + 17}">{escape(name)}</text>')
    records = {event["id"]: event for event in events if event["ph"] == "s"}
    for wait in (event for event in events if event["ph"] == "f" and start < event["ts"] < end):
        record = records[wait["id"]]
        down = top[record["track"]] < top[wait["track"]]
        ends = f"M{x(record['ts'])} {top[record['track']] + BAR * down}L{x(wait['ts'])} {top[wait['track']] + BAR * (not down)}"
        shapes.append(f'<path d="{ends}" stroke="#444" marker-end="url(#head)"/>')
    caption = f"{end - start:.0f} µs of a decode step on a CPU. Arrows run from a record to its wait."
    shapes.append(f'<text x="{MARGIN}" y="{height - 10}">{caption}</text>')
    return "\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12">',
        '<marker id="head" markerWidth="6" markerHeight="6" refX="6" refY="3" orient="auto"><path d="M0 0L6 3L0 6z"/></marker>',
        '<rect width="100%" height="100%" fill="white"/>',
        *shapes,
        "</svg>",
    ])


if __name__ == "__main__":
    print(draw(json.loads(Path(sys.argv[1]).read_text())["traceEvents"]))
