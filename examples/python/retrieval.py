"""Answers a question from text files, with an embedding model, a reranker and a chat model."""

import argparse
import operator
import re
import textwrap
from pathlib import Path

from tokenloom import Client

CANDIDATES, SOURCES = 20, 2
LONGEST = 800  # Characters in a passage.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--address", default="127.0.0.1:50051")
parser.add_argument("question")
parser.add_argument("files", type=Path, nargs="+")
arguments = parser.parse_args()
question = arguments.question

origins = {}  # Each paragraph is a passage, and a long one is several.
for path in arguments.files:
    try:
        paragraphs = re.split(r"\n\s*\n", path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError) as error:
        parser.error(f"{path} cannot be read as UTF-8 text: {error}")
    for paragraph in paragraphs:
        origins |= dict.fromkeys(textwrap.wrap(" ".join(paragraph.split()), LONGEST), path)
if not origins:
    parser.error("the files have no text")

# No call names a model, since the gateway has one of each kind.
with Client(arguments.address) as client:
    passages = list(origins)
    index = client.embed(passages, prompt_name="document", truncate=True)

    # The fingerprint makes sure that the query's vector is from the index's model.
    query = client.embed(question, prompt_name="query", fingerprint=index[0].fingerprint)
    likeness = [sum(map(operator.mul, query.vector, vector)) for vector in index.vectors]
    nearest = [text for _, text in sorted(zip(likeness, passages, strict=True), reverse=True)]

    best = client.rerank(question, nearest[:CANDIDATES], top_n=SOURCES, truncate=True)
    for each in best:
        print(f"{origins[each.document]} ({each.score:.1f}): {each.document[:70]}")

    notes = "\n\n".join(each.document for each in reversed(best))
    chat = [{"role": "user", "content": f"{notes}\n\nAnswer from the text above. {question}"}]
    print()
    for delta in client.stream(chat, max_new_tokens=60):
        print(delta.text, end="", flush=True)
    print()
