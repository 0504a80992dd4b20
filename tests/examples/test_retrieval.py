"""A whole application on one service, from an environment that has only the small client."""

from tests.support.encoders import MINILM, RERANKER
from tests.support.processes import SMOLLM2
from tests.support.small_client import ROOT, environment_with_client, output_of

FILES = {
    "office.txt": "The office opens at nine.\n\nThe meeting room is painted green.",
    "garden.txt": "Tomatoes need full sun.\n\nThe spare key to the shed is under the blue bucket.",
    "soup.txt": "Simmer the lentils for an hour.\n\n" + "Stir the pot now and then. " * 150,
}


def test_the_example_finds_the_passage_and_answers_from_it(deployment, tmp_path):
    deployment.serve(*(f"--model={each}" for each in (SMOLLM2, MINILM, RERANKER)), "--threads=1")
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    python, example = environment_with_client(tmp_path), ROOT / "examples/python/retrieval.py"
    arguments = "--address", deployment.address, "Where is the spare key?", *FILES
    sources, answer = output_of(python, example, *arguments, cwd=tmp_path).split("\n\n", 1)
    assert sources.startswith("garden.txt")
    assert "blue bucket" in answer
