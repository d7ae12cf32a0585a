"""The equations in float64 NumPy. Each maps a series of gradients to a series of steps."""

import numpy as np


def average(values, beta, start=0.0):
    result = np.empty(values.shape, np.result_type(values, np.float64))
    for t, value in enumerate(values.astype(result.dtype)):
        start = result[t] = beta * start + (1 - beta) * value
    return result


def correction(beta, like, ahead=0):
    steps = np.arange(1, len(like) + 1) + ahead
    return (1 - beta**steps).reshape(-1, *[1] * (like.ndim - 1))


def _size(g):
    return abs(g.astype(np.result_type(g, np.float64)))


def adam(
    g, b1=0.9, b2=0.999, eps=1e-8, eps_root=0.0, nesterov=False, eps_hat=False, bias_correction=True
):
    m, v = average(g, b1), average(_size(g) ** 2, b2)
    c1, c1_next, c2 = correction(b1, g), correction(b1, g, 1), correction(b2, g)
    if not bias_correction:
        c1 = c1_next = c2 = 1
    m_hat = b1 * m / c1_next + (1 - b1) * (g / c1) if nesterov else m / c1
    if eps_hat:
        return np.sqrt(c2) * m_hat / (np.sqrt(v + eps_root) + eps)
    return m_hat / (np.sqrt(v / c2 + eps_root) + eps)


def adamax(g, b1=0.9, b2=0.999, eps=1e-8):
    norms = [0]
    for size in _size(g):
        norms.append(np.maximum(b2 * norms[-1], size + eps))
    return average(g, b1) / correction(b1, g) / np.array(norms[1:])


def lp_adam(g, p, b1=0.9, b2=0.999, eps=1e-8):
    v = average(_size(g) ** p, b2**p) / correction(b2**p, g)
    return average(g, b1) / correction(b1, g) / (v ** (1 / p) + eps)


def amsgrad(g, b1=0.9, b2=0.999, eps=1e-8, raw_max=False, eps_hat=False):
    v, c2 = average(_size(g) ** 2, b2), correction(b2, g)
    v_hat = np.maximum.accumulate(v) / c2 if raw_max else np.maximum.accumulate(v / c2)
    return (
        average(g, b1)
        / correction(b1, g)
        / (np.sqrt(v_hat) + (eps / np.sqrt(c2) if eps_hat else eps))
    )


def rmsprop(g, decay=0.9, eps=1e-8, centered=False):
    v = average(_size(g) ** 2, decay) - centered * abs(average(g, decay)) ** 2
    return g / np.sqrt(v + eps)


def sgd(g, momentum=0.0):
    return average(g, momentum) / (1 - momentum)


def adabelief(g, b1=0.9, b2=0.999, eps=1e-16, eps_root=1e-16):
    m = average(g, b1)
    s = average(abs(g - m) ** 2 + eps_root / (1 - b2), b2)
    return m / correction(b1, g) / (np.sqrt(s / correction(b2, g)) + eps)


def radam(g, b1=0.9, b2=0.999, eps=1e-8, threshold=5.0):
    t, c2 = np.arange(1, len(g) + 1)[:, None], correction(b2, g)
    top = 2 / (1 - b2) - 1
    rho = top - 2 * t * b2**t / c2
    r = np.sqrt(abs((rho - 4) * (rho - 2) * top / ((top - 4) * (top - 2) * rho)))
    return np.where(rho >= threshold, r * adam(g, b1, b2, eps), average(g, b1) / correction(b1, g))


def lion(g, b1=0.9, b2=0.99):
    before = np.concatenate([0 * g[:1], average(g, b2)[:-1]])
    return np.sign(b1 * before + (1 - b1) * g)


def lamb(g, weights, rate, eps=1e-6):
    steps = []
    for u in adam(g, eps=eps):
        steps.append(u * np.linalg.norm(weights) / np.linalg.norm(u))
        weights = weights - rate * steps[-1]
    return np.array(steps)


def lazy_adam(table, batches, rate, b1=0.9, b2=0.999, eps=1e-8, weight_decay=0.0):
    """The table after steps on (indices, gradient rows). −1 is padding."""
    table = np.array(table, np.float64)
    m, v = np.zeros_like(table), np.zeros_like(table)
    for t, (indices, rows) in enumerate(batches, 1):
        for i in set(indices.ravel().tolist()) - {-1}:
            g = np.float64(rows)[indices == i].sum(0)
            m[i], v[i] = b1 * m[i] + (1 - b1) * g, b2 * v[i] + (1 - b2) * g * g
            step = m[i] / (1 - b1**t) / (np.sqrt(v[i] / (1 - b2**t)) + eps)
            table[i] -= rate * (step + weight_decay * table[i])
    return table


def factored_adam(g, axes=None, b1=0.9, b2=0.999, eps=1e-8, limit=4.0):
    """`axes` are the averaged ones of one gradient, counted from the end."""
    v, c2 = average(_size(g) ** 2, b2), correction(b2, g)
    if axes == (-1,):
        v = v.mean(-1, keepdims=True)
    elif axes:
        rows, columns, both = (v.mean(axis, keepdims=True) for axis in (*axes, axes))
        v = np.maximum(rows * columns / both, np.minimum(rows, columns) / 4)
    largest = np.sqrt(c2 / (1 - b2))
    means = [0.0]
    for n in np.clip(g / np.maximum(np.sqrt(v / c2), eps), -largest, largest):
        means.append(b1 * np.clip(means[-1], -limit, limit) + (1 - b1) * n)
    return np.array(means[1:]) / correction(b1, g)
