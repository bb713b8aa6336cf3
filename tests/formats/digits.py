"""Trains a small digit classifier, and saves it as TF Serving wants it. Needs TensorFlow.

python digits.py FOLDER writes digits/1, words/ (a model with a vocabulary) and held-out.npz.
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image, ImageDraw, ImageFont


def drawn(count, rng):
    digits, images = rng.integers(0, 10, count), []
    fonts = [ImageFont.load_default(size) for size in range(18, 25)]
    for digit in digits:
        image = Image.new("L", (28, 28))
        centre, font = tuple(14 + rng.integers(-2, 3, 2)), fonts[rng.integers(len(fonts))]
        ImageDraw.Draw(image).text(centre, str(digit), 255, font, "mm")
        images.append(np.asarray(image.rotate(rng.uniform(-12, 12), Image.Resampling.BILINEAR)))
    return np.float32(images)[..., None] / 255, digits


class Digits(tf.Module):
    def __init__(self, rng):
        shapes = [(5, 5, 1, 16), (3, 3, 16, 32), (32 * 7 * 7, 10)]
        self.weights = [
            tf.Variable(np.float32(rng.normal(0, np.prod(s[:-1]) ** -0.5, s))) for s in shapes
        ]

    def logits(self, image):
        for kernel in self.weights[:2]:
            image = tf.nn.max_pool2d(
                tf.nn.relu(tf.nn.conv2d(image, kernel, 1, "SAME")), 2, 2, "SAME"
            )
        return tf.reshape(image, (-1, 32 * 7 * 7)) @ self.weights[2]

    @tf.function
    def learn(self, images, digits):
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(digits, self.logits(images))
        for weight, slope in zip(self.weights, tape.gradient(losses, self.weights), strict=True):
            weight.assign_sub(0.003 * slope)

    @tf.function(input_signature=[tf.TensorSpec((None, 28, 28, 1), tf.float32, "image")])
    def serve(self, image):
        return {"probabilities": tf.nn.softmax(self.logits(image))}


class Words(tf.Module):
    def __init__(self, vocabulary):
        lines = tf.lookup.TextFileInitializer(str(vocabulary), tf.string, -2, tf.int64, -1)
        self.table = tf.lookup.StaticHashTable(lines, -1)

    @tf.function(input_signature=[tf.TensorSpec((None,), tf.string, "word")])
    def serve(self, word):
        return {"index": self.table.lookup(word), "loud": tf.strings.upper(word)}


def main(folder):
    rng = np.random.default_rng(0)
    model = Digits(rng)
    for _ in range(200):
        model.learn(*drawn(32, rng))
    tf.saved_model.save(model, str(folder / "digits/1"), model.serve)
    images, digits = drawn(50, rng)
    np.savez(folder / "held-out.npz", images=images, digits=digits, **model.serve(images))

    (folder / "vocabulary.txt").write_text("tea\ncoffee\n")
    words = Words(folder / "vocabulary.txt")
    tf.saved_model.save(words, str(folder / "words"), words.serve)
    (folder / "vocabulary.txt").unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
