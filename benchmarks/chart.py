"""The headline rows as a bar chart."""

from pathlib import Path

from .timing import Row


def draw(title: str, rows: list[Row], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10})
    figure = Figure(figsize=(7.5, 3.6), layout="constrained")
    axes = figure.subplots()
    places = range(len(rows))
    peer = axes.barh([p - 0.2 for p in places], [r.peer for r in rows], 0.38, color="#a9afb8")
    ours = axes.barh([p + 0.2 for p in places], [r.ours for r in rows], 0.38, color="#1f6feb")
    axes.bar_label(peer, [f"{r.peer:.0f}" for r in rows], padding=3)
    axes.bar_label(ours, [f"{r.ours:.0f}  ({r.speedup:.1f}x faster)" for r in rows], padding=3)
    axes.set_yticks(places, [r.name for r in rows])
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set(xlabel="nanoseconds per call", title=title)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend([peer, ours], ["peer", "torch_dlpack_ext"], frameon=False, loc="upper right")
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
