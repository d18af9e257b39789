import pytest

from tests.support.encoder_decoders import tiny_encoder_decoder


def _checkpoint(family):
    @pytest.fixture(scope="session", name=family)
    def fixture(tmp_path_factory):
        return tiny_encoder_decoder(tmp_path_factory.mktemp(family), family)

    return fixture


whisper, bart, t5 = map(_checkpoint, ("whisper", "bart", "t5"))
