"""Embeds, reranks and answers against one server. Neither side needs torch.

    pip install 'qiln[serve]' openai
    qiln serve HuggingFaceTB/SmolLM2-360M-Instruct sentence-transformers/all-MiniLM-L6-v2 \\
        cross-encoder/ms-marco-MiniLM-L6-v2
    python examples/retrieval.py "When does the library close on Saturdays?"
"""

import argparse

import numpy as np
from openai import OpenAI, omit

NOTICES = [
    "The library is open from 9 am to 8 pm on weekdays.",
    "On Saturdays the library closes at 4 pm, and on Sundays it does not open.",
    "A book may be borrowed for three weeks, and renewed twice.",
    "The swimming pool is open until 10 pm on Saturdays.",
    "Parking behind the town hall is free after 6 pm.",
    "Glass is collected on the first Monday of each month.",
    "The farmers' market is held in the square every Saturday morning.",
    "Dogs must be kept on a lead in the rose garden.",
]
CANDIDATES = 4


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("question")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    args = parser.parse_args()
    # No request names a model, so each route takes the one that can do its work.
    client = OpenAI(base_url=args.url, api_key="none")

    embedded = client.embeddings.create(model=omit, input=[args.question, *NOTICES])
    question, *notices = (np.array(each.embedding) for each in embedded.data)
    nearest = [NOTICES[n] for n in np.argsort(-(notices @ question))[:CANDIDATES]]

    body = {"query": args.question, "documents": nearest}
    ranked = client.post("/rerank", body=body, cast_to=object)["results"]
    for each in ranked:
        print(f"{each['relevance_score']:.3f} {each['document']['text']}")

    prompt = f"Notice: {ranked[0]['document']['text']}\n\nAnswer from the notice: {args.question}"
    messages = [{"role": "user", "content": prompt}]
    reply = client.chat.completions.create(
        model=omit, messages=messages, temperature=0, max_tokens=48
    )
    print(f"\n{reply.choices[0].message.content}")


if __name__ == "__main__":
    main()
