"""The mangled settings of a model that sees or hears give an answer or a refusal."""

import json
from functools import partial

import pytest

import qiln
from tests.support.fuzz import fuzz, mutate_json
from tests.support.recognisers import sound, tiny_parakeet, tiny_qwen3_asr, tiny_wav2vec2
from tests.vision.kits import asking, every_kit, picture, seeing_checkpoint

HEARING = {
    "wav2vec2": tiny_wav2vec2,
    "parakeet": lambda folder: tiny_parakeet(folder, "tdt"),
    "qwen3_asr": tiny_qwen3_asr,
}


@pytest.mark.slow
def test_any_setting_of_a_tower_or_its_processor(tmp_path):
    def attempt(rng):
        family = rng.choice([*sorted(every_kit()), *HEARING])
        if not (folder := tmp_path / family).exists():
            HEARING.get(family, partial(seeing_checkpoint, family=family))(folder)
        names = ("config.json", "preprocessor_config.json", "processor_config.json")
        path = rng.choice([path for name in names if (path := folder / name).exists()])
        settings = json.loads(original := path.read_text())
        if "vision_config" in settings:
            settings["vision_config"] = mutate_json(rng, settings["vision_config"])
        else:
            settings = mutate_json(rng, settings)
        path.write_text(json.dumps(settings))
        try:
            with qiln.LLM(folder, weights="exact", threads=1) as llm:
                if family in HEARING:
                    assert llm.transcribe([sound(1)])[0].duration == 1
                else:
                    assert len(llm.logits(asking(picture(50, 30), "What?")))
        finally:
            path.write_text(original)

    assert all(fuzz(attempt, rounds=150))
