"""wav2vec2's and Parakeet's speed, word errors and peak memory, beside transformers.

python -m benchmarks.recognisers [wav2vec2] [parakeet_ctc] [parakeet_tdt] [--seconds 29]
    [--rounds 3] [--layers 24]

Parakeet has the shape of the 0.6B models and random weights, so only its speed counts. Its
transducer is biased to skip two frames, and so takes about as many steps as a real one.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.random_weights import write_random_checkpoint
from benchmarks.speech import compare, qiln_worker, transformers_worker
from benchmarks.spoken import say, talk, write_wav
from benchmarks.worker import Worker


def random_parakeet(folder: Path, family: str, layers: int) -> Path:
    import torch
    import transformers
    from safetensors.torch import load_file, save_file
    from tokenizers import Tokenizer, decoders, models

    config = transformers.AutoConfig.for_model(family, encoder_config={"num_hidden_layers": layers})
    kind = getattr(transformers, f"ParakeetFor{family[-3:].upper()}")
    with torch.device("meta"):
        state = kind(config).state_dict()
    shapes = {name: tuple(x.shape) for name, x in state.items() if x.is_floating_point()}
    config.architectures, config.decoder_start_token_id = [kind.__name__], config.vocab_size - 1
    write_random_checkpoint(folder, config.to_dict(), shapes)
    if family == "parakeet_tdt":
        tensors = load_file(folder / "model.safetensors")
        tensors["joint.head.bias"][-5:] = torch.tensor([-99, -99, -50, -99, -99])
        save_file(tensors, folder / "biased")
        (folder / "biased").replace(folder / "model.safetensors")
    backend = Tokenizer(models.BPE({f"\u2581w{n}": n for n in range(config.vocab_size)}, []))
    backend.decoder = decoders.Metaspace()
    tokenizer = transformers.ParakeetTokenizer(tokenizer_object=backend)
    extractor = transformers.ParakeetFeatureExtractor()
    transformers.ParakeetProcessor(extractor, tokenizer).save_pretrained(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", default=["wav2vec2"])
    parser.add_argument("--seconds", type=float, default=29, help="at most, and within one window")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layers", type=int, default=24, help="of Parakeet")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_wav(warm_up := Path(folder, "warm.wav"), say("The first one is not timed."))
        recordings = []
        for seed in range(args.rounds):
            samples, said = talk(args.seconds, seed)
            write_wav(path := Path(folder, f"{seed}.wav"), samples)
            recordings.append((path, said))
        for family in args.families:
            model = "facebook/wav2vec2-base-960h"
            if family != "wav2vec2":
                model = str(random_parakeet(Path(folder, family), family, args.layers))
            ours = {"model": model, "fallback": False, "converts": True}
            engines = {
                "Qiln q8": Worker(sys.executable, qiln_worker, **ours, weights="q8"),
                "Qiln float32": Worker(sys.executable, qiln_worker, **ours, weights="exact"),
                "transformers": Worker(sys.executable, transformers_worker, model=model),
            }
            for engine in engines.values():
                engine(warm_up)
            compare(family, engines, recordings)
            for engine in engines.values():
                engine.close()


if __name__ == "__main__":
    main()
