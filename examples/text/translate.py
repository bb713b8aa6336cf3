"""Translation from English with google-t5/t5-small. See docs/reference/text-models.md."""

import torch
from texts import read_request
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from pixserve.handlers.errors import BadRequest

LANGUAGES = ("German", "French", "Romanian")
MOST_TOKENS = 512


def model_fn(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True)
    return tokenizer, AutoModelForSeq2SeqLM.from_pretrained(folder, local_files_only=True)


def input_fn(body, content_type):
    texts, options = read_request(body, content_type)
    language = options.get("to", LANGUAGES[0])
    if language not in LANGUAGES:
        raise ValueError(f'"to" must be one of {", ".join(LANGUAGES)}')
    return [f"translate English to {language}: {text}" for text in texts]


def predict_fn(prompts, model):
    tokenizer, translator = model
    encoded = [tokenizer(prompt, return_tensors="pt") for prompt in prompts]
    if max(tokens["input_ids"].shape[1] for tokens in encoded) > MOST_TOKENS:
        raise BadRequest(f"A text has over {MOST_TOKENS} tokens. Send it sentence by sentence.")
    with torch.inference_mode():
        results = [translator.generate(**tokens, max_new_tokens=MOST_TOKENS) for tokens in encoded]
    return [tokenizer.decode(result[0], skip_special_tokens=True) for result in results]
