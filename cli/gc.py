"""Free the disk that no kept run, registered model or running stage needs.

Manifests stay, so lineage holds and nothing downstream runs again.
"""

import argparse

from ..core.errors import InputError
from ..flows import collect_garbage
from .output import out, print_json
from .tables import print_table, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="only list what would go")
    parser.add_argument(
        "--days",
        type=float,
        default=7,
        help="beside each recipe's newest outputs, keep the runs this recent (default: 7)",
    )


def run(args: argparse.Namespace) -> int:
    if not 0 <= args.days <= 100_000:
        raise InputError(f"`--days` cannot be {args.days}.", fix="Give 0 or more days.")
    garbage = collect_garbage(days=args.days, dry_run=args.dry_run)
    total = sum(item.bytes for item in garbage)
    if args.json:
        print_json({"dry_run": args.dry_run, "bytes": total, "removed": [vars(item) for item in garbage]})
    elif garbage:
        print_table(["what", "digest or key", "size"], ([i.what, i.path.name[:12], size(i.bytes)] for i in garbage))
        out.print(f"\n{'This would free' if args.dry_run else 'Freed'} {size(total)}.")
    else:
        out.print(f"Nothing to free: all is registered, newest, or from the last {args.days:g} days.")
    return 0
