import pytest

from tests.support.encoders import sentence_folder, tiny_pooled


@pytest.fixture(scope="session")
def bare(tmp_path_factory):
    return tiny_pooled(tmp_path_factory.mktemp("pooled") / "bare")


@pytest.fixture(scope="session")
def embedder(bare):
    """A folder with most of what sentence-transformers can say, and that library's model of it."""
    import torch
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize

    torch.manual_seed(0)
    later = [Dense(32, 40), Dense(40, 24, False, torch.nn.GELU(), use_residual=True), Normalize()]
    folder, prompts = bare.parent / "embedder", {"query": "query: ", "document": "the text: "}
    return folder, sentence_folder(
        folder, bare, "mean", *later, include_prompt=False, prompts=prompts
    )


@pytest.fixture(scope="session")
def classifier(bare):
    labels = dict(enumerate(["low", "middle", "high"]))
    folder = bare.parent / "classifier"
    return tiny_pooled(folder, "bert", "ForSequenceClassification", id2label=labels)


@pytest.fixture(scope="session")
def reranker(bare):
    return tiny_pooled(bare.parent / "reranker", "bert", "ForSequenceClassification", num_labels=1)
