"""`qiln cache`"""

import json
from argparse import ArgumentParser, Namespace
from typing import Any

from qiln.cli.table import print_table
from qiln.errors import OptionError
from qiln.progress import notice
from qiln.store import entries
from qiln.store.cache import KINDS, Cache
from qiln.store.entries import Entry
from qiln.wording import size_text, suggestion

SHORTEST_KEY = 6


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [list | remove | prune | path] [MODEL|KEY ...] [options]"
    parser.epilog = (
        "The cache is $QILN_HOME, or else the user's cache folder. Downloads lie in the Hugging "
        "Face cache, which this leaves alone. Example: qiln cache remove gpt2 --kind export"
    )
    add = parser.add_argument
    add(
        "action",
        nargs="?",
        choices=("list", "remove", "prune", "path"),
        default="list",
        help="list the entries (the default), remove some, prune the exports that compiles have "
        "left behind, or print the cache's folder",
    )
    add("names", nargs="*", metavar="MODEL|KEY", help="a model's name, or the start of a key")
    add("--kind", choices=KINDS, help="only this kind; a part is weights that packages share")
    add("--all", action="store_true", help="choose every model")
    add("--yes", action="store_true", help="let prune remove what it lists")
    add("--json", action="store_true", help="list one JSON object a line")


def run(args: Namespace) -> int:
    cache = Cache()
    if args.action == "path":
        print(cache.root)
        return 0
    if args.action == "remove" and bool(args.names) == args.all:
        raise OptionError("say what to remove: either names and keys from `qiln cache`, or --all")
    if args.yes and args.action != "prune":
        raise OptionError("--yes is for `qiln cache prune`; leave it out")
    cached = entries.list_entries(cache)
    chosen = [entry for entry in _named(cached, args.names) if args.kind in (None, entry.kind)]
    if args.action == "prune":
        _prune(cache, cached, chosen, args)
    elif args.action == "remove":
        _remove(cache, cached, chosen)
        if args.all and not args.kind:
            entries.remove_digests(cache)
    else:
        _print(chosen, args.json)
        if not args.json:
            notice(f"{size_text(entries.disk_use(chosen))} in {cache.root}")
    return 0


def _prune(cache: Cache, cached: list[Entry], chosen: list[Entry], args: Namespace) -> None:
    leftovers = [entry for entry in entries.leftover_exports(cache, cached) if entry in chosen]
    if not leftovers:
        notice("there is nothing to prune")
        return
    _print(leftovers, args.json)
    notice(
        "these exports were made by an earlier release, and compiled; their packages run without "
        "them, but the cache cannot tell whether you also use their ONNX files"
    )
    if args.yes:
        _remove(cache, cached, leftovers)
    else:
        notice(f"add --yes to remove them, and free {size_text(entries.disk_use(leftovers))}")


def _remove(cache: Cache, cached: list[Entry], chosen: list[Entry]) -> None:
    for entry in chosen:
        entries.remove_entry(cache, entry)
    entries.sweep_staging(cache)
    freed = entries.disk_use(cached) - entries.disk_use(entries.list_entries(cache))
    notice(f"removed {len(chosen)} of {len(cached)} entries, which frees {size_text(freed)}")


def _named(cached: list[Entry], names: list[str]) -> list[Entry]:
    def matches(entry: Entry, name: str) -> bool:
        model = entry.manifest.model if entry.manifest else ""
        by_key = len(name) >= SHORTEST_KEY and entry.key.startswith(name)
        return by_key or (bool(name) and name in (model, model.rpartition("/")[2]))

    for name in names:
        if not any(matches(entry, name) for entry in cached):
            hint = suggestion(name, {e.manifest.model for e in cached if e.manifest})
            raise OptionError(f"{name!r} is not in the cache{hint or '; `qiln cache` lists it'}")
    return [entry for entry in cached if not names or any(matches(entry, n) for n in names)]


def _facts(entry: Entry) -> dict[str, Any]:
    content = entry.manifest.content if entry.manifest else {}
    return {
        "model": content.get("model"),
        "kind": entry.kind,
        "key": entry.key,
        "size": entries.disk_use([entry]),
        "options": content.get("options", {}),
        "path": str(entry.folder),
    }


def _print(chosen: list[Entry], as_json: bool) -> None:
    if as_json:
        for entry in chosen:
            print(json.dumps(_facts(entry)))
        return
    rows = [["MODEL", "KIND", "FOR", "SIZE", "KEY"]] if chosen else []
    for facts in map(_facts, chosen):
        purpose = " ".join(filter(None, map(facts["options"].get, ("target", "weights"))))
        model = facts["model"] or "(unreadable)"
        rows.append([model, facts["kind"], purpose, size_text(facts["size"]), facts["key"]])
    print_table(rows, left=range(5))
