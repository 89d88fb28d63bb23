"""The results that the benchmarks kept in TFLOOP_BENCH_RESULTS, as one Markdown table."""

import json
import os
from pathlib import Path

import harness

if __name__ == "__main__":
    print()
    harness.print_machine()
    print("\n| case | measure | result | target |\n| --- | --- | --- | --- |")
    for line in Path(os.environ["TFLOOP_BENCH_RESULTS"]).read_text().splitlines():
        print(f"| {' | '.join(json.loads(line))} |")
