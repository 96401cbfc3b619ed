"""Pictures of the saved results: a line for each kind of work, and a dot for each case."""

import re

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from benchmarks import results, tables

# A case goes by the first pattern that matches "suite: work, against peer", or else by its suite.
WORKLOADS = {
    r"potentials: α = (0\.5|1\.3)": "probabilities, α = 0.5 and 1.3",
    "potentials: α = learned": "probabilities, learned α",
    r"potentials: α = 1\.0": "probabilities, α = 1",
    r"potentials: α = 1\.5": "probabilities, α = 1.5",
    "potentials: α = 2": "probabilities, α = 2",
    r"attention: α = \d": "attention, fixed α",
    "attention: α = learned": "attention, learned α",
    "losses: linear_loss": "linear_loss",
    "losses: (smoothed )?loss,": "loss",
    "losses: sample": "sample",
    "losses": "other methods of a potential",
    r"bandits: .* (\d|10) arms, \d\d+ runs.*numba": "bandits, up to 10 arms",
    r"bandits: .* arms, \d\d+ runs.*numba": "bandits, more arms",
    r"bandits: .* 1 run": "bandits, a single run",
    "bandits: .*vmap of scan": "bandits, against plain JAX",
    "baselines": "UCB, KL-UCB and Thompson sampling",
    "contexts": "SquareCB",
    "simulator: your own": "a learner of your own",
    "simulator: .*delay": "bandits with a delay",
    "simulator": "simulate under jit or vmap",
    "sweeps: Bethe": "Bethe sweeps",
    "sweeps: plaquettes": "plaquette sweeps against plain ones",
    "sweeps: `solve`": "a solve, with its tests",
    "kikuchi": "a plaquette solve",
    "derivatives: free energy": "gradient of the free energy",
    "derivatives": "gradient of a loss on the marginals",
    "startup: .*first marginals": "from arrays to the first marginals",
    "startup": "building plaquettes against a plain graph",
    "exact": "exact marginals",
    "reading": "reading a UAI file",
    "equilibria": "stability",
}
COLOURS = {"met": "#1f6fb2", "missed": "#d1491f", "other": "#8a8f98"}
MARKERS = {"met": "o", "missed": "X", "other": "o"}
LEGEND = {"met": "a case that meets its target", "missed": "a miss", "other": "no target"}


def draw(suites):
    """The description and the figure of each plot that there are results for, by its name."""
    peers, yardsticks, memory, growth = [], [], [], []
    for suite, (newest, *_) in suites.items():
        for row in newest["rows"]:
            if "peer" in row:
                order, label = _workload(suite, row)
                # Counts of sweeps vary from case to case.
                peer = re.sub(r"^\d+ |, \d+ sweeps$", "", row["peer"])
                targets, is_peer = row.get("at_least", {}), results.is_against_peer(row)
                if "ratio" in row:
                    dot = order, label, peer, row["ratio"], targets.get("ratio")
                    (peers if is_peer else yardsticks).append(dot)
                if row.get("bytes") and (is_peer or "memory_ratio" in targets):
                    ratio = max(row["peer_bytes"], 1) / row["bytes"]
                    memory.append((order, label, peer, ratio, targets.get("memory_ratio")))
            for kind in ("time", "memory"):
                if (name := f"{kind}_growth") in row:
                    limit = row.get("at_most", {}).get(name)
                    growth.append((len(growth), f"{row['work']}: {kind}", "", row[name], limit))
    setup = next(iter(suites.values()))[0]["setup"]
    machine = f"{setup['hardware']}, jax {setup['jax']}"
    plots = {
        "speed": ("Speed-up over the fastest peer", peers, 1),
        "yardsticks": ("Speed beside a simpler job", yardsticks, 1),
        "memory": ("The other side's peak memory, over jaxpot's", memory, 1),
        "scaling": ("Growth at ten times the size", growth, -1),
    }
    return {
        name: (title, _dots(title, machine, dots, sign))
        for name, (title, dots, sign) in plots.items()
        if dots
    }


def _workload(suite, row):
    text = f"{suite}: {row['work']}, against {row['peer']}"
    found = (pair for pair in enumerate(WORKLOADS.items()) if re.match(pair[1][0], text))
    order, (_, label) = next(found, (len(WORKLOADS), ("", suite)))
    return order, label


def _dots(title, machine, dots, sign):
    """`sign` is 1 where a target is a least value, and -1 where it is the most."""
    lines = {}
    for _, label, *dot in sorted(dots, key=lambda dot: dot[0]):
        lines.setdefault(label, []).append(dot)
    figure = Figure((9, 1.5 + 0.33 * len(lines)), layout="constrained")
    axes, kinds, margins = figure.subplots(), set(), []
    for y, cases in enumerate(lines.values()):
        for number, (_, value, target) in enumerate(cases):
            kind = "other" if not target else "met" if sign * value >= sign * target else "missed"
            kinds.add(kind)
            offset = 0.44 * ((number + 0.5) / len(cases) - 0.5)
            axes.plot(value, y + offset, **_style(kind), zorder=3)
        targets = sorted({target for *_, target in cases if target})
        axes.vlines(targets, y - 0.38, y + 0.38, color="black", linewidth=1.6)
        axes.axhspan(y - 0.5, y + 0.5, color="#f2f4f7", linewidth=0, alpha=y % 2, zorder=0)
        peers = ", ".join(sorted({peer for peer, *_ in cases}))
        margins.append(f"{tables.span([value for _, value, _ in cases])}   {peers}")
    axes.axvline(1 if sign > 0 else 10, color="#8a8f98", linewidth=0.8, linestyle="--")
    axes.set(xscale="log", ylim=(len(lines) - 0.5, -0.5))
    axes.set_yticks(range(len(lines)), list(lines))
    right = axes.secondary_yaxis("right")
    right.set_yticks(range(len(lines)), margins, color="#4a4f57", fontsize=9)
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1,) if high > 2000 * low else (1, 2, 5)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: tables.times(value)))
    axes.grid(axis="x", color="#dfe2e7", linewidth=0.6)
    axes.set_axisbelow(True)
    for side in axes, right:
        side.tick_params(length=0, labelsize=9)
        side.spines[:].set_visible(False)
    axes.set_title(title, fontweight="bold", pad=22)
    above = {"xycoords": "axes fraction", "textcoords": "offset points", "ha": "center"}
    axes.annotate(machine, (0.5, 1), (0, 7), **above, fontsize=9, color="#4a4f57")
    keys = [Line2D([], [], **_style(kind), label=LEGEND[kind]) for kind in LEGEND if kind in kinds]
    keys.append(Line2D([], [], color="black", marker="|", ms=12, mew=1.6, ls="", label="target"))
    figure.legend(handles=keys, loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return figure


def _style(kind):
    return {"color": COLOURS[kind], "marker": MARKERS[kind], "ms": 6, "mew": 0, "ls": ""}


def save(figure, path):
    path.parent.mkdir(exist_ok=True)
    # The same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": path.stem}):
        figure.savefig(path, metadata={"Date": None})
