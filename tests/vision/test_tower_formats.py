"""A tower is calibrated on a picture, measured on another, and takes more bits if at fault."""

import numpy as np
import pytest

from qiln import LLM
from qiln.targets.cpu.compile import drawings, samples
from tests.cpu.test_calibration import edited
from tests.support.oracle import mean_kl
from tests.vision.kits import asking, picture, reference_chat_logits, seeing_checkpoint

MESSAGES = asking(picture(150, 70), "Say what is in this picture, and where it could have been.")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return seeing_checkpoint(tmp_path_factory.mktemp("idefics3"), "idefics3")


def divergence(llm, folder):
    return mean_kl(reference_chat_logits(folder, MESSAGES)[-50:], llm.logits(MESSAGES)[-50:])


def test_a_tower_that_rounding_hurts_takes_more_bits_alone(plain, tmp_path):
    def add_terms_that_cancel(tensors):
        for fc2 in [name for name in tensors if name.endswith("mlp.fc2.weight")]:
            for fc1 in (fc2.replace("fc2", "fc1"), fc2.replace("fc2.weight", "fc1.bias")):
                tensors[fc1][16:32] = tensors[fc1][:16]
            large = 200 * tensors[fc2][:, 32:48]
            tensors[fc2][:, :32] += np.hstack([large, -large])

    frail = edited(plain, tmp_path / "frail", add_terms_that_cancel)
    with LLM(plain) as usual, LLM(frail) as llm, LLM(frail, weights="q8") as named:
        formats = usual.package.details["formats"]
        assert formats["tower"] != "exact"
        assert llm.package.details["formats"] == {**formats, "tower": "exact"}
        assert divergence(llm, frail) <= 0.02 < divergence(named, frail)


def test_only_a_picture_shows_a_towers_loud_channels(plain, tmp_path, monkeypatch):
    def amplify(tensors):
        """Six channels get a large offset, which the next matrix's bias takes away again."""
        for name in [name for name in tensors if name.endswith("layer_norm2.bias")]:
            fc1 = name.replace("layer_norm2.bias", "mlp.fc1")
            tensors[name][:6] += 100
            tensors[f"{fc1}.bias"] -= 100 * tensors[f"{fc1}.weight"][:, :6].sum(1)

    loud = edited(plain, tmp_path / "loud", amplify)
    with LLM(loud, weights="q8") as llm:
        calibrated = divergence(llm, loud)
    monkeypatch.setenv("QILN_HOME", str(tmp_path / "home"))
    usual = samples.for_calibration
    monkeypatch.setattr(samples, "for_calibration", lambda *a: samples.Samples(usual(*a).texts))
    with LLM(loud, weights="q8") as llm:
        assert calibrated < divergence(llm, loud) / 2


def test_the_two_drawings_differ_and_are_the_same_each_time():
    seen, unseen = drawings.FOR_CALIBRATION, drawings.HELD_OUT
    assert seen.draw() == seen.draw()
    assert (np.asarray(seen.draw()) != np.asarray(unseen.draw())).mean() > 0.5
