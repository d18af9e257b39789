"""Turns a checkpoint that today's transformers saved into one as it is found elsewhere."""

import json

from safetensors.numpy import load_file, save_file


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, *dropped, **settings):
    config = {key: value for key, value in read_config(folder).items() if key not in dropped}
    (folder / "config.json").write_text(json.dumps({**config, **settings}))
    return folder


def edit_tensors(folder, change):
    """`change` takes the tensors by name, and returns those to save."""
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path, metadata={"format": "pt"})
    return folder
