"""Prints the paths that docs/backbones.md lists, from `check-backbone` on a tiny random model of each architecture."""

import argparse
import contextlib
import io
import json
import tempfile

from processors.cli.main import main as run_command
from tests.support.zoo import ZOO, make_backbone


def row_of(name):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as printed:
        make_backbone(name).save_pretrained(folder)
        run_command(["check-backbone", folder, "--json"])
    check = json.loads(printed.getvalue())
    attends = ("both ways" if check["two_way"] else "causally") + (", with a window" if check["window"] else "")
    errors = [f"{check[name]:.0e}" if check[name] else "0" for name in ("error", "leak")]
    return [f"`{name}`", check["path"], attends, *errors]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architectures", nargs="+", choices=list(ZOO), default=list(ZOO), metavar="NAME")
    args = parser.parse_args(argv)
    print("| architecture | path | attends | error | leak |\n|---|---|---|---|---|")
    for name in args.architectures:
        print(f"| {' | '.join(row_of(name))} |", flush=True)


if __name__ == "__main__":
    main()
