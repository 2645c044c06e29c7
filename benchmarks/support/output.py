"""Writes the results as JSON, as Markdown tables and as a chart."""

import json


def _cell(value):
    if isinstance(value, str):
        return value
    if 0 < abs(value) < 0.01:
        return f"{value:.1e}"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.{1 if abs(value) >= 10 else 2}f}"


def markdown(rows):
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [
        columns,
        ["---"] * len(columns),
        *([_cell(r.get(c, "")) for c in columns] for r in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _chart(rows, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "staged"})
    figure, axes = plt.subplots(figsize=(8, 1.2 + 0.42 * len(rows)), layout="constrained")
    labels = {
        "float32": "float32, over the faster of ONNX Runtime and OpenVINO",
        "float16": "float16, over the same",
        "bfloat16": "bfloat16, over OpenVINO's bfloat16",
    }
    for shift, (column, label) in enumerate(labels.items()):
        if column in rows[0]:
            places = [at + (shift - 1) * 0.27 for at in range(len(rows))]
            axes.barh(places, [row[column] for row in rows], 0.27, label=label)
    axes.set_yticks(range(len(rows)), [next(iter(row.values())) for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("staged's time over the peer's: shorter is faster")
    figure.legend(loc="outside upper center", frameon=False)
    figure.savefig(path, metadata={"Date": None})


def write(folder, results):
    """`results` has each section's command, machine and tables."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    parts = ["# Results\n\nWritten by the benchmark suite."]
    for name, section in results.items():
        parts.append(
            f"## {name[0].upper() + name[1:]}\n\n`{section['command']}` on {section['machine']}."
        )
        parts += ["![The first table as a chart](models.svg)"] * (name == "models")
        parts += map(markdown, section["tables"])
    (folder / "README.md").write_text("\n\n".join(parts) + "\n")
    if "models" in results:
        _chart(results["models"]["tables"][0], folder / "models.svg")
