"""Write real sentence embeddings for the benchmarks, as a .npy file. Needs ``transformers``.

The sentences are short ones from the docstrings of the installed scientific packages.
"""

import argparse
import random
import re
import sysconfig
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCE = re.compile(r"\b[A-Z][a-z]+(?:,?\s+[a-z]+){4,14}(?=[.:,])")


def sentences(count):
    found = set()
    for folder in ("purelib", "stdlib"):
        for path in Path(sysconfig.get_path(folder)).rglob("*.py"):
            found.update(" ".join(s.split()) for s in SENTENCE.findall(path.read_text("latin-1")))
    return random.Random(0).sample(sorted(found), count)


@torch.inference_mode()
def embed(texts):
    """The mean of the tokens' vectors, at unit length."""
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    model.bfloat16()
    tokens = tokenizer(texts)["input_ids"]
    lengths, vectors = torch.tensor(list(map(len, tokens))), torch.empty(len(texts), 384)
    for length in lengths.unique():
        for rows in (lengths == length).nonzero()[:, 0].split(128):
            batch = torch.tensor([tokens[row] for row in rows.tolist()])
            vectors[rows] = model(batch).last_hidden_state.float().mean(1)
    return torch.nn.functional.normalize(vectors).numpy()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="such as $TORCHDENSITY_DATA/embeddings.npy")
    parser.add_argument("--count", type=int, default=54_000)
    arguments = parser.parse_args()
    np.save(arguments.output, embed(sentences(arguments.count)))
