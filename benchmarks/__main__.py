"""`python -m benchmarks`."""

import argparse
import re
from importlib import metadata

import torch

import spinkernels as sk
from spinkernels.cli.info import machine_facts

from . import further, product, report
from .cases import CASES
from .measure import measure
from .sweep import sweep


def _shown(items, row):
    for item in items:
        print(" | ".join(row(item)), flush=True)
        yield item


def _machine():
    facts = machine_facts()
    peers = (
        "torch",
        "executorch",
        "onnxruntime",
        "fht-cpu",
        "opencv-python-headless",
        "numpy",
        "llvmlite",
    )
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in peers)
    return f"CPU: {facts['CPU']}, target {facts['target'].split()[0]}. Versions: {versions}."


def main():
    parser = argparse.ArgumentParser(description="With no options, rewrites docs/performance.md.")
    parser.add_argument("--only", type=re.compile, help="print only the cases that match this")
    parser.add_argument("--sweep", action="store_true", help="print unlisted shapes, worst first")
    arguments = parser.parse_args()
    pattern = arguments.only or re.compile("")
    sk.set_num_threads(1)
    torch.set_num_threads(1)

    if arguments.sweep:
        list(_shown(sorted(sweep(pattern), key=lambda result: result.ratio), report.case_row))
        return
    chosen = (case for case in CASES if pattern.search(case.label))
    results = list(_shown((measure(c.label, c.goal, c.contest()) for c in chosen), report.case_row))
    products = (case for case in product.CASES if pattern.search(product.label(*case)))
    rows = [r.row() for r in _shown((product.measure(*c) for c in products), product.Result.row)]
    groups = (group for group in further.GROUPS if pattern.search(group.__name__))
    figures = list(_shown((figure for group in groups for figure in group()), report.figure_row))
    if not arguments.only:
        report.write_docs(_machine(), results, figures)
        report.fill_in(product=f"{_machine()}\n\n{report.table(product.HEADER, rows)}")


main()
