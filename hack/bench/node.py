"""The node plugin's speed and size, as ratios in one run. docs/benchmarks.md has the method."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from hack.bench import calls, footprint, handover, lists, qrm
from tests.support import standin

PARTS = {
    "preferred": lambda library, _: calls.preferred(library),
    "allocate": lambda library, _: calls.allocation(library),
    "peer": lambda library, peer: calls.against_peer(library, peer) if peer else [],
    "placement": lambda library, _: calls.placement(library),
    "lists": lambda library, _: lists.run(library),
    "start": footprint.start,
    "handover": lambda library, _: handover.run(library),
    "qrm": lambda library, _: qrm.run(library),
    "rest": footprint.at_rest,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peer", type=Path, metavar="BINARY", help="NVIDIA's nvidia-device-plugin, to compare with"
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    if args.peer and not (args.peer.is_file() and os.access(args.peer, os.X_OK)):
        parser.error(f"--peer: {args.peer} is not a program")
    if args.only == ["peer"] and not args.peer:
        parser.error("--only peer needs --peer")
    with tempfile.TemporaryDirectory() as directory:
        library = standin.build(Path(directory))
        met = [
            verdict
            for name in args.only
            for verdict in PARTS[name](library, args.peer and args.peer.absolute())
        ]
    if not args.peer:
        print("Give --peer to compare with NVIDIA's plugin.")
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
