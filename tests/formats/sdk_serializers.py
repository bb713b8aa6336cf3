"""Posts tensors with the SageMaker SDK's own serializers. It runs in the SDK's venv."""

import json
import sys
import urllib.request

import numpy as np
from sagemaker import deserializers, serializers

url, images = sys.argv[1], np.load(sys.argv[2])["images"][:3]
rows = images.reshape(len(images), -1)
PAIRS = {
    "npy": (
        serializers.NumpySerializer(),
        deserializers.NumpyDeserializer(allow_pickle=False),
        images,
    ),
    "csv": (serializers.CSVSerializer(), deserializers.CSVDeserializer(), rows),
    "json": (serializers.JSONSerializer(), deserializers.JSONDeserializer(), images),
    "instances": (
        serializers.JSONSerializer(),
        deserializers.JSONDeserializer(),
        {"instances": images},
    ),
    "lines": (
        serializers.JSONLinesSerializer(),
        deserializers.JSONLinesDeserializer(),
        images.tolist(),
    ),
    "csv to npy": (
        serializers.CSVSerializer(),
        deserializers.NumpyDeserializer(allow_pickle=False),
        rows,
    ),
}
answers = {}
for name, (serializer, deserializer, given) in PAIRS.items():
    body = serializer.serialize(given)
    headers = {"Content-Type": serializer.CONTENT_TYPE, "Accept": ", ".join(deserializer.ACCEPT)}
    request = urllib.request.Request(url, body.encode() if isinstance(body, str) else body, headers)
    reply = urllib.request.urlopen(request)
    found = deserializer.deserialize(reply, reply.headers["Content-Type"])
    answers[name] = np.float64(found["predictions"] if isinstance(found, dict) else found).tolist()
print(json.dumps(answers))
