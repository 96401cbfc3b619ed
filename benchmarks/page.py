"""Write the saved results into the performance page, between its markers."""

import re
from pathlib import Path

from benchmarks import headlines, results, tables

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"


def write():
    from benchmarks import plots

    if not (devices := results.load()):
        return
    parts = {"setup": [tables.setups(devices)]}
    for device, suites in devices.items():
        found = {suite: tables.table(runs) for suite, runs in suites.items()}
        if results.RELEASE in suites:
            found[results.RELEASE] = tables.comparison_table(suites[results.RELEASE][0]["rows"])
        found["headlines"] = headlines.table(suites)
        found["summary"] = tables.summary(suites)
        for name, (description, figure) in plots.draw(suites).items():
            image = f"images/{name}{'' if device == 'cpu' else f'-{device}'}.svg"
            plots.save(figure, PAGE.parent / image)
            found[f"{name} plot"] = f"![{description}]({image})"
        for marker, text in found.items():
            title = [] if device == "cpu" else [f"On the {device.upper()}:"]
            parts.setdefault(marker, []).extend([*title, text])
    page = PAGE.read_text(encoding="utf-8")
    for marker, texts in parts.items():
        start, end = f"<!-- {marker} -->", f"<!-- /{marker} -->"
        if not (old := re.search(f"{start}.*?{end}", page, re.DOTALL)):
            raise ValueError(f"{PAGE.name} has no {start} and {end} to write between.")
        page = page.replace(old[0], "\n\n".join([start, *texts, end]))
    PAGE.write_text(page, encoding="utf-8")
