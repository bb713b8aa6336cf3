"""Sentence embeddings with all-MiniLM-L6-v2. See docs/reference/text-models.md."""

import torch
from texts import read_request
from transformers import AutoModel, AutoTokenizer

MOST_TOKENS = 256  # the model's own max_seq_length
AT_ONCE = 32


def model_fn(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True)
    return tokenizer, AutoModel.from_pretrained(folder, local_files_only=True)


def input_fn(body, content_type):
    return read_request(body, content_type)[0]


@torch.inference_mode()
def predict_fn(texts, model):
    """One unit vector a text: the mean over its tokens."""
    tokenizer, encoder = model
    sums = []
    for start in range(0, len(texts), AT_ONCE):
        tokens = tokenizer(
            texts[start : start + AT_ONCE],
            padding=True,
            truncation=True,
            max_length=MOST_TOKENS,
            return_tensors="pt",
        )
        states = encoder(**tokens).last_hidden_state
        sums.append((states * tokens["attention_mask"][..., None]).sum(1))
    return torch.nn.functional.normalize(torch.cat(sums))
