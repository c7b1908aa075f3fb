"""Prints the table in docs/backbones.md: `jev-dataset check-backbone` on a tiny random model of each architecture."""

import contextlib
import io
import json
import tempfile

from processors.cli.main import main
from tests.support.zoo import ZOO, make_backbone

if __name__ == "__main__":
    print("| architecture | path | attends | error | leak |\n|---|---|---|---|---|")
    for name in ZOO:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as printed:
            make_backbone(name).save_pretrained(folder)
            main(["check-backbone", folder, "--json"])
        check = json.loads(printed.getvalue())
        attends = ("both ways" if check["two_way"] else "causally") + ", with a window" * bool(check["window"])
        print(
            f"| `{name}` | {check['path']} | {attends} | {check['error']:.0e} | {check['leak']:.0e} |".replace(
                "0e+00", "0"
            )
        )
