"""Routed experts that a mock engine can make up, and their form in a reply."""

import base64
import io

import numpy


def routing(ids, salt=0, layers=12):
    """A row for each id but the last. It depends on the id, its position and `salt`."""
    seeds = numpy.array(ids[:-1]) + 7 * numpy.arange(len(ids) - 1) + salt
    return (seeds[:, None, None] + numpy.arange(2 * layers).reshape(layers, 2)).astype("u2")


def encoded(array):
    file = io.BytesIO()
    numpy.save(file, array)
    return base64.b64encode(file.getvalue()).decode()


def decoded(text):
    return text and numpy.load(io.BytesIO(base64.b64decode(text, validate=True))).tolist()
