"""`qiln ps`"""

import json
import os
from argparse import ArgumentParser, Namespace
from datetime import datetime, timezone
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from qiln.cli.table import print_table
from qiln.errors import OptionError
from qiln.progress import notice
from qiln.wording import size_text

_TIMEOUT_SECONDS = 10
_UNITS = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "example: qiln ps --port 11434"
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the server's address (default: %(default)s)")
    add("--port", type=int, default=8000, help="its port (default: %(default)s)")
    add("--api-key", metavar="KEY", help="its key (default: QILN_API_KEY)")
    add("--json", action="store_true", help="print one JSON object a line")


def run(args: Namespace) -> int:
    models = _ask(args)
    if args.json:
        for model in models:
            print(json.dumps(model))
    elif models:
        print_table([["NAME", "MEMORY", "CONTEXT", "UNLOADS"], *map(_row, models)])
    else:
        notice("no model is loaded")
    return 0


def _ask(args: Namespace) -> list[dict[str, Any]]:
    address = f"{f'[{args.host}]' if ':' in args.host else args.host}:{args.port}"
    key = args.api_key or os.environ.get("QILN_API_KEY")
    try:
        request = Request(f"http://{address}/api/ps", headers={"x-api-key": key} if key else {})
        # The key is for the server, and not for a proxy.
        with build_opener(ProxyHandler({})).open(request, timeout=_TIMEOUT_SECONDS) as answer:
            return list(json.load(answer)["models"])
    except HTTPError as error:
        advice = "give its key with --api-key" if error.code == 401 else "is it Qiln's?"
        raise OptionError(f"the server at {address} answered {error.code}; {advice}") from None
    except (OSError, HTTPException, ValueError, LookupError, TypeError, OverflowError):
        advice = "start one with `qiln serve`, or give its --host and --port"
        raise OptionError(f"no Qiln server answers at {address}; {advice}") from None


def _row(model: dict[str, Any]) -> list[str]:
    expires = datetime.fromisoformat(model["expires_at"])
    seconds = max((expires - datetime.now(timezone.utc)).total_seconds(), 0)
    unit = next((unit for unit, size in _UNITS.items() if seconds >= 2 * size), "seconds")
    when = "never" if expires.year > 2200 else f"in {seconds / _UNITS[unit]:.0f} {unit}"
    name = model["name"].removesuffix(":latest")
    return [name, size_text(model["size"]), str(model["context_length"]), when]
