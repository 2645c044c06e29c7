"""Labels and summary rows that several sections put in their tables."""

import statistics


def spelled(shape):
    return " x ".join(map(str, shape))


def with_mean(rows, columns):
    means = {c: statistics.geometric_mean(row[c] for row in rows) for c in columns if c in rows[0]}
    return [*rows, {next(iter(rows[0])): "Geometric mean", **means}]
