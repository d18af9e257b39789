import numpy as np
import pytest

from qiln.media.antialias import resampled_table_rows, taps_needed


@pytest.mark.parametrize(("side", "least"), [(16, 256), (16, 1), (5, 24), (1, 4)])
def test_the_table_is_resampled_as_siglip2_does_it(side, least):
    import torch
    from transformers.models.siglip2.modeling_siglip2 import Siglip2VisionEmbeddings

    resize = Siglip2VisionEmbeddings.resize_positional_embeddings
    table = np.random.default_rng(0).standard_normal((side * side, 3), np.float32)
    square, taps = torch.from_numpy(table.reshape(side, side, 3)), taps_needed(side, least)
    for short in range(1, 21):
        long = -(-least // short)
        for grid in (short, long), (long, short):
            want = resize(square, torch.tensor([grid]), short * long)[0]
            given = resampled_table_rows(side, *grid, taps)
            got = (table[given["table_rows"]] * given["table_weights"][..., None]).sum(1)
            np.testing.assert_allclose(got, want, atol=1e-5)
