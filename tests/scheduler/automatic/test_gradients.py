"""Losses and norms with their gradients, written out by hand. Each returns several values that share work."""

import inspect

import numpy as np
import pytest

import hopsack as hs
from tests.support.automatic import check, kernels, normal


def row_sum(x):
    return hs.sum(x, axis=-1, keepdims=True)


def row_mean(x):
    return hs.mean(x, axis=-1, keepdims=True)


def one_hot(labels, x):
    return (hs.arange(x.shape[-1]) == labels[:, None]).astype(x.dtype)


def mse(x, y, scalar):
    error = x - y
    gradient = error * (2 * scalar / (x.shape[0] * x.shape[1]))
    return hs.mean(error * error), gradient, -gradient


def weighted_mse(x, y, row, row2):
    error, scale = x - y, row * 2
    losses = hs.mean(error * error, axis=1)
    return scale, losses * scale, error * (scale * row2)[:, None], losses * row2


def huber(x, y, row):
    error = x - y
    losses = hs.where(hs.abs(error) < 1, error * error / 2, hs.abs(error) - 0.5)
    return hs.sum(losses, axis=1), hs.sum(losses), hs.clip(error, -1, 1) * row[:, None]


def cross_entropy(x, labels, row):
    logs = hs.log_softmax(x)
    losses = -hs.take_along_axis(logs, labels[:, None])[:, 0]
    return losses, hs.mean(losses), (hs.exp(logs) - one_hot(labels, x)) * row[:, None]


def masked_cross_entropy(x, labels, scalar):
    """As autograd derives it, with a scale for each row that ignores label 0."""
    logs, kept = hs.log_softmax(x), (labels != 0).astype(x.dtype)
    scale = kept * scalar / (hs.sum(kept) + 1)
    upstream = -one_hot(labels, x) * scale[:, None]
    return scale, hs.sum(logs * upstream), upstream - hs.exp(logs) * row_sum(upstream)


def soft_cross_entropy(x, y, row):
    logs, targets, scale = hs.log_softmax(x), hs.softmax(y), -row
    upstream = targets * scale[:, None]
    return scale, hs.sum(targets * logs, axis=1) * scale, upstream - hs.exp(logs) * row_sum(upstream)


def kl_divergence(x, y, row):
    p, q = hs.log_softmax(x), hs.log_softmax(y)
    losses = row_sum(hs.exp(q) * (q - p))
    scale = row[:, None] / x.shape[0]
    return hs.sum(losses), scale, (hs.exp(p) - hs.exp(q)) * scale, hs.exp(q) * (q - p - losses) * scale


def binary_cross_entropy(x, y, column, scalar):
    targets = hs.sigmoid(y)
    losses = hs.relu(x) - x * targets + hs.log1p(hs.exp(-hs.abs(x)))
    gradient = (hs.sigmoid(x) - targets) * column * scalar
    return hs.mean(losses * column), gradient, hs.sum(gradient, axis=0), hs.sum(losses, axis=0) * scalar


def cosine_similarity(x, y, row):
    a, b = hs.rsqrt(row_sum(x * x) + 1e-6), hs.rsqrt(row_sum(y * y) + 1e-6)
    cosine, scale = row_sum(x * y) * a * b, -row[:, None]
    return (
        cosine[:, 0],
        scale,
        scale * (y * a * b - cosine * x * a * a),
        scale * (x * a * b - cosine * y * b * b),
    )


def triplet(x, y, z, row):
    near, far = hs.sqrt(row_sum((x - y) ** 2) + 1), hs.sqrt(row_sum((x - z) ** 2) + 1)
    scale = hs.sigmoid(near - far) * row[:, None]
    pull, push = scale * (x - y) / near, scale * (x - z) / far
    return hs.mean(hs.relu(near - far + 1)), pull - push, -pull, push


def gaussian_likelihood(x, y, row):
    error, precision = x - y, hs.exp(-row)
    squares = hs.sum(error * error, axis=1) * precision
    return precision, hs.mean(squares + row), error * precision[:, None], 1 - squares


def softmax(x, y):
    p = hs.softmax(x)
    return p, p * (y - row_sum(p * y))


def logsumexp(x, row):
    total, scale = hs.logsumexp(x, axis=1), row * 2
    return scale, total * scale, hs.exp(x - total[:, None]) * scale[:, None]


def layer_norm(x, y, column):
    mean = row_mean(x)
    scale = hs.rsqrt(row_mean((x - mean) ** 2) + 1e-5)
    unit, upstream = (x - mean) * scale, y * column
    gradient = scale * (upstream - row_mean(upstream) - unit * row_mean(upstream * unit))
    return mean, scale, gradient, hs.sum(y * unit, axis=0), hs.sum(y, axis=0)


def rms_norm(x, y, column, row):
    """From the saved mean square of each row."""
    scale = hs.rsqrt(row * row + 1)[:, None]
    through_scale = row_mean(y * column * x) * scale**3
    return scale, through_scale, y * column * scale - x * through_scale, hs.sum(y * x * scale, axis=0)


def batch_norm(x, y, column):
    mean = hs.mean(x, axis=0)
    scale = hs.rsqrt(hs.var(x, axis=0) + 1e-5)
    unit, of_bias = (x - mean) * scale, hs.sum(y, axis=0)
    of_gain = hs.sum(y * unit, axis=0)
    return column * scale * (y - (of_bias + unit * of_gain) / x.shape[0]), of_gain, of_bias, mean


def linear_cross_entropy(x, square, labels):
    logits = x @ square.T
    gradient = hs.softmax(logits) - one_hot(labels, x)
    return logits, hs.logsumexp(logits, axis=1), gradient @ square, gradient.T @ x, hs.sum(gradient, axis=0)


def residual_mlp(x, y, square, square2):
    before = x @ square.T
    hidden = hs.tanh(before)
    error = hidden @ square2.T + hidden - y
    upstream = (error @ square2 + error) * (1 - hidden * hidden)
    return before, hs.mean(error * error), error.T @ hidden, upstream.T @ x, upstream @ square


def attention(x, y, z):
    p = hs.softmax(x @ y.T / x.shape[1])
    result = p @ z
    upstream = p * (result @ z.T - row_sum(result * result))
    return result, upstream @ y, upstream.T @ x, p.T @ result


def contrastive(x, y):
    scores = x @ y.T / x.shape[1]
    gradient = hs.softmax(scores, axis=0) + hs.softmax(scores, axis=1)
    loss = hs.mean(hs.logsumexp(scores, axis=0) + hs.logsumexp(scores, axis=1))
    return loss, gradient @ y, gradient.T @ x, hs.sum(gradient * scores)


GRADIENTS = [mse, weighted_mse, huber, cross_entropy, masked_cross_entropy, soft_cross_entropy, kl_divergence]
GRADIENTS += [binary_cross_entropy, cosine_similarity, triplet, gaussian_likelihood, softmax, logsumexp]
GRADIENTS += [layer_norm, rms_norm, batch_norm, linear_cross_entropy, residual_mlp, attention, contrastive]


def specs(function, rows, columns, dtype):
    """An argument's name says its shape; any other is a matrix of `rows` by `columns`."""
    shapes = {"row": [rows], "labels": [rows], "column": [columns], "square": [columns] * 2, "scalar": []}
    return [
        hs.Spec(shapes.get(name.rstrip("2"), [rows, columns]), hs.int64 if name == "labels" else dtype)
        for name in inspect.signature(function).parameters
    ]


@pytest.mark.parametrize("function", GRADIENTS)
@pytest.mark.parametrize(("rows", "columns", "dtype"), [(4096, 1024, hs.bfloat16), (8, 32_000, hs.float32)])
def test_a_gradient_lowers_at_real_sizes(function, rows, columns, dtype):
    assert kernels(function, *specs(function, rows, columns, dtype))


@pytest.mark.parametrize("function", GRADIENTS)
def test_a_gradient_agrees_with_the_reference(device, function):
    inputs = [
        np.arange(12) * 7 % 40 if spec.dtype is hs.int64 else normal(*spec.shape, seed=at)
        for at, spec in enumerate(specs(function, 12, 40, hs.float32))
    ]
    check(device, function, *inputs, error=1e-4)
