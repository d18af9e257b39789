"""`qiln serve`."""

import os
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from qiln.cli.flags import add_model_flags, given, llm_arguments
from qiln.cli.replies import add_format_flag
from qiln.errors import OptionError, UnsupportedError
from qiln.serve.hosts import names_for
from qiln.serve.settings import ServerSettings

# These describe one checkpoint, so among several they are the first one's.
_FIRST_MODELS_OWN = (
    "adapters",
    "chat_template",
    "config_overrides",
    "revision",
    "speculate",
    "draft_tokens",
)


def add_arguments(parser: ArgumentParser) -> None:
    default = ServerSettings()
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help="require this key (default: QILN_API_KEY)")
    add("--served-model-name", metavar="NAME", help="the first model's name (default: MODEL)")
    add(
        "--adapter-dir",
        type=Path,
        metavar="FOLDER",
        help="let clients load and unload adapters, from within this folder only",
    )
    add("--log-prompts", action="store_true", help="write each request's prompt to the log")
    add(
        "--allow-origin",
        dest="allowed_origins",
        action="append",
        metavar="ORIGIN",
        help="let web pages of this origin call the server (CORS); * is any; repeatable",
    )
    add(
        "--allow-host",
        dest="allowed_hosts",
        action="append",
        metavar="NAME",
        help="also answer to this name in the Host header, as behind a proxy; * is any; repeatable",
    )
    add(
        "--no-recommended-sampling",
        dest="recommended_sampling",
        action="store_false",
        default=None,
        help="do not fill what a request leaves out from the model's generation_config.json",
    )
    add(
        "--no-page",
        dest="page",
        action="store_false",
        default=None,
        help="do not serve the page at /, on which models can be tried in a browser",
    )
    add_format_flag(add)

    add = parser.add_argument_group("limits").add_argument
    for name, kind, meaning in (
        ("max_body_bytes", int, "a larger request gets 413"),
        ("max_picture_bytes", int, "what a request's pictures may take beyond that, in base64"),
        ("max_audio_bytes", int, "the largest upload of a recording"),
        ("max_audio_seconds", float, "the longest recording, once it is decoded"),
        ("max_queue", int, "completions that may wait behind a full batch; more get 429"),
        ("stall_seconds", float, "/health fails when one step lasts longer"),
        ("drain_seconds", float, "how long requests may go on after SIGTERM"),
        ("client_timeout_seconds", float, "a client that stops sending or reading is then dropped"),
        ("max_stored_bytes", int, "the memory for responses that previous_response_id can name"),
    ):
        flag = "--" + name.replace("_", "-")
        add(flag, type=kind, metavar="N", help=f"{meaning} (default: {getattr(default, name):.0f})")

    add = parser.add_argument_group("several machines").add_argument
    add("--ray", metavar="ADDRESS", help="run as Ray Serve replicas on this cluster")
    add("--replicas", type=int, metavar="N", help="with --ray (default: as many as fit)")
    add_model_flags(parser, several=True)
    parser.epilog = "example: qiln serve HuggingFaceTB/SmolLM2-360M-Instruct --adapter sql=./sql"


def run(args: Namespace) -> int:
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client", "python_multipart"))):
        raise UnsupportedError("the server's libraries are missing: pip install 'qiln[serve]'")
    if not 0 <= args.port <= 65535:
        raise OptionError(f"--port must be from 0 to 65535, not {args.port}")
    chosen = given(args, *(field.name for field in fields(ServerSettings)))
    chosen["allowed_hosts"] = names_for(args.host, args.allowed_hosts or ())
    settings = ServerSettings(
        **{"served_model_name": args.model[0], "api_key": os.environ.get("QILN_API_KEY"), **chosen}
    )
    if len(set(args.model)) < len(args.model):
        raise OptionError("a MODEL is named twice; name each once")
    arguments = [_arguments_for(args, model) for model in args.model]
    if args.ray is not None:
        if len(arguments) > 1:
            raise OptionError("--ray serves one model; name one, or leave --ray out")
        from qiln.cluster.replicas import serve_until_signalled

        serve_until_signalled(
            args.ray, args.host, args.port, settings, replicas=args.replicas, **arguments[0]
        )
        return 0
    if args.replicas is not None:
        raise OptionError("--replicas needs --ray ADDRESS; on one machine, one engine is fastest")
    from qiln.serve.loading import open_models
    from qiln.serve.process import bind, run_server

    with bind(args.host, args.port) as listener, ExitStack() as opened:
        run_server(open_models(arguments, opened), settings, listener)
    return 0


def _arguments_for(args: Namespace, model: str) -> dict[str, Any]:
    others = () if model == args.model[0] else _FIRST_MODELS_OWN
    return {**{k: v for k, v in llm_arguments(args).items() if k not in others}, "model": model}
