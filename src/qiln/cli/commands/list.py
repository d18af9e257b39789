"""`qiln list`"""

import json
from argparse import ArgumentParser, Namespace

from qiln.cli.table import print_table
from qiln.progress import notice
from qiln.wording import size_text


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "With no MODEL, `qiln serve` offers these. Example: qiln list --json"
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")


def run(args: Namespace) -> int:
    from qiln.pipeline.library import file_bytes
    from qiln.serve.models.catalogue import on_this_machine
    from qiln.serve.models.description import abilities, stored, summary

    rows = [["NAME", "CAN", "WEIGHTS", "FILES", "COMPILED", "FROM"]]
    for offer in on_this_machine().values():
        model, can = stored(offer), abilities(offer).words
        files = file_bytes(offer.ollama.files if offer.ollama else model.files)
        origin = "ollama" if offer.ollama else offer.source if model.is_local else "hub"
        facts = {"name": offer.name, "capabilities": can, "weights": summary(offer).weights}
        sizes = {"file_bytes": files, "compiled_bytes": model.compiled_bytes}
        if args.json:
            print(json.dumps({**facts, **sizes, "from": origin}))
        shown = ",".join(word for word in can if word not in ("generate", "tools")) or "generate"
        figures = (size_text(size) if size else "-" for size in sizes.values())
        rows.append([offer.name, shown, str(facts["weights"] or "-"), *figures, origin])
    if len(rows) == 1:
        notice("there are no models yet; add one with `qiln pull OWNER/NAME`")
    elif not args.json:
        print_table(rows, left=(0, 1, 2, 5))
    return 0
