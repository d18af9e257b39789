"""`qiln export`"""

from argparse import ArgumentParser, Namespace

from qiln.cli.flags import add_checkpoint_flags, checkpoint_arguments


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Prints the path of the .onnx file. Example: qiln export gpt2 --out gpt2-onnx"
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub id, or a checkpoint folder")
    add("-o", "--out", metavar="FOLDER", help="a folder, or a .onnx path (default: the cache)")
    add(
        "--continuous-batching",
        action="store_true",
        help="add the batch_index input, which picks each row's cache slot",
    )
    add(
        "--no-kv-cache",
        dest="kv_cache",
        action="store_false",
        help="write the cache-less graph, which takes input_ids and a left-padded attention_mask",
    )
    add_checkpoint_flags(parser, "bake a PEFT LoRA adapter into the graph, as lora_ids 1, 2, ...")


def run(args: Namespace) -> int:
    from qiln.pipeline import export

    form = {"continuous_batching": args.continuous_batching, "kv_cache": args.kv_cache}
    print(export(args.model, args.out, **form, **checkpoint_arguments(args)))
    return 0
