"""The benchmarks' pictures."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

STOCK, SHADOW = "#c0504d", "#1f6fb2"


def through_a_kill(results: dict[str, Any], path: Path) -> None:
    from benchmarks.takeover import BUCKET

    kills = sorted(results["shadow"]["kills"], key=lambda kill: kill["pauses_ms"][-1])
    typical, stock = kills[len(kills) // 2], results["stock"]
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    axes = figure.subplots(1, 2, sharey=True)
    panels = (
        (stock, STOCK, f"Stock: back after {stock['first_token_ms'] / 1000:.0f} s, streams lost"),
        (typical, SHADOW, f"Shadow: streams pause for at most {typical['pauses_ms'][-1]:.0f} ms"),
    )
    for axis, (run, colour, title) in zip(axes, panels, strict=True):
        rates = run["timeline"]
        edges = [n * BUCKET - 2 for n in range(len(rates) + 1)]
        axis.stairs(rates, edges, fill=True, color=colour)
        axis.axvline(0, color="black", linewidth=0.8, linestyle="--")
        axis.set(title=title, xlabel="seconds since SIGKILL", xlim=(edges[0], edges[-1]))
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("tokens a second, all clients")
    figure.suptitle(f"{stock['hardware']}. Note the two time scales.", fontsize=9)
    figure.savefig(path, dpi=130)
