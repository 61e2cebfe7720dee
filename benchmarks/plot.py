"""The benchmarks' pictures."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

STOCK, SHADOW = "#c0504d", "#1f6fb2"
BUCKET = 0.1  # seconds in each step of a timeline


def through_a_kill(results: dict[str, Any], path: Path) -> None:
    kills = results["shadow"]["kills"]
    kills = [kill for kill in kills if kill["load"] == kills[0]["load"]]
    kills.sort(key=lambda kill: kill["pauses_ms"][-1])
    typical, stock = kills[len(kills) // 2], results["stock"]
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    axes = figure.subplots(1, 2, sharey=True)
    back, pause = stock["first_token_ms"] / 1000, typical["pauses_ms"][-1]
    panels = (
        (stock, STOCK, f"Stock: back after {back:.0f} s, streams lost", (-2, back + 4)),
        (typical, SHADOW, f"Shadow: streams pause for at most {pause:.0f} ms", (-0.5, 1.5)),
    )
    for axis, (run, colour, title, span) in zip(axes, panels, strict=True):
        rates = run["timeline"]
        edges = [n * BUCKET - 2 for n in range(len(rates) + 1)]
        axis.stairs(rates, edges, fill=True, color=colour, antialiased=True)
        axis.axvline(0, color="black", linewidth=0.8, linestyle="--")
        axis.set(title=title, xlabel="seconds since SIGKILL", xlim=span)
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("tokens a second, all clients")
    figure.suptitle(f"{stock['hardware']}. The median kill. Note the two time scales.", fontsize=9)
    figure.savefig(path, dpi=130)


def behind_a_router(results: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(10, 5), layout="constrained")
    axes = figure.subplots(2, 2, sharex=True, sharey="row")
    for column, (name, colour) in zip(axes.T, (("stock", STOCK), ("shadow", SHADOW)), strict=True):
        good = [request for request in results[name] if request["rate"]]
        failed = [request["sent"] for request in results[name] if not request["rate"]]
        for axis, key in zip(column, ("first_token", "rate"), strict=True):
            axis.scatter([r["sent"] for r in good], [r[key] for r in good], 8, colour)
            axis.scatter(failed, [0] * len(failed), 40, "black", "x")
            axis.axvline(0, color="black", linewidth=0.8, linestyle="--")
            axis.spines[["top", "right"]].set_visible(False)
        column[0].set_title(f"{name.title()}: {len(failed)} of {len(results[name])} failed (x)")
        column[1].set_xlabel("when the request was sent, seconds since SIGKILL")
    axes[0, 0].set_ylabel("time to first token, s")
    axes[1, 0].set_ylabel("tokens a second, one user")
    figure.suptitle("CPU engines: two vLLM workers, a core each, behind sglang-router", fontsize=9)
    figure.savefig(path, dpi=130)
