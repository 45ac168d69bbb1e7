from scoreboard import by_hand, measured
from scoreboard.cases import LAYOUTS, with_tokens


def table():
    lines = ["| Layout | Ranks | GiB by hand | Bytes | Arithmetic | Peak |", "|---|---|---|---|---|---|"]
    for name, layout in LAYOUTS.items():
        case = with_tokens("Llama-3 8B", 8192, layers=4, **layout)
        theirs = by_hand.costs(case)
        eager, jitted = (run(case).over(theirs) for run in (measured.eager, measured.jitted))
        ratios = [f"{getattr(eager, key):.2f} / {getattr(jitted, key):.2f}" for key in ("received", "flops", "peak")]
        ranks = " x ".join(map(str, case.axes.values()))
        lines.append(f"| {name} | {ranks} | {theirs.received / 2**30:.1f} | {' | '.join(ratios)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
