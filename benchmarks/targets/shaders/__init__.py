"""The shaders section: what the vendors' compilers make of our kernels. Nothing is executed."""

import itertools
import json
import subprocess
import tempfile

from benchmarks.targets.shaders.vendors import MESA, VENDORS


def compiled_by(vendor):
    """A row for each distinct kernel."""
    if not MESA.exists():
        raise SystemExit("The shaders section needs a current Mesa. Run scripts/mesa first.")
    command, environment = VENDORS[vendor].command("benchmarks.targets.shaders.worker")
    with tempfile.NamedTemporaryFile() as node:
        environment["MOCK_NODE"] = node.name
        done = subprocess.run(
            [*command, vendor], env=environment, stdout=subprocess.PIPE, check=True
        )
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith(b"{")]


def _worst(vendor, workload, kernels):
    def most(name):
        return f"{max(kernel[name] for kernel in kernels):,}"

    products = [x for x in kernels if x["kernel"].startswith(("product", "attention"))]
    return {
        f"{vendor}: the worst of all kernels, compiled only": workload,
        "Kernels": str(len(kernels)),
        "Registers": most("registers"),
        "Spills and scratch": most("spills"),
        "Shared bytes": most("shared"),
        "Instructions": most("instructions"),
        "Share of waves": min(kernel["waves"] for kernel in kernels),
        "Fewest invocations in a product": f"{min(x['invocations'] for x in products):,}",
    }


def shaders(options):
    return [
        [
            _worst(vendor, workload, list(kernels))
            for workload, kernels in itertools.groupby(compiled_by(vendor), lambda x: x["workload"])
        ]
        for vendor in VENDORS
    ]
