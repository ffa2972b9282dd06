"""Plot a dense suite of `peers.py`'s results: time against M, beside the peers and the floor."""

import argparse
import json
from pathlib import Path

from problems import DENSE_SUITES, floor_microseconds
from qgemm._cli import plot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file that peers.py wrote")
    parser.add_argument("suite", choices=DENSE_SUITES)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    results = json.loads(args.results.read_text())
    timings = {tuple(row["shape"]): row["microseconds"] for row in results[args.suite]}
    title = f"{args.suite} GEMMs on an {results['device']}: lower is faster"
    plot.plot_times(timings, args.picture, title=title, floor=floor_microseconds)


if __name__ == "__main__":
    main()
