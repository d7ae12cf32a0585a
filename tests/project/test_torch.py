"""The PyTorch rows of docs/migrating.md."""

import numpy as np
import pytest

import adam_jax
from tests.helpers import noisy, relative_error, run

torch = pytest.importorskip("torch")

ROWS = [
    ("Adam", {}, adam_jax.adam(0.01)),
    (
        "Adam",
        {"weight_decay": 0.1},
        adam_jax.chain(adam_jax.add_decayed_weights(0.1), adam_jax.adam(0.01)),
    ),
    ("Adam", {"amsgrad": True}, adam_jax.amsgrad(0.01, raw_max=True)),
    ("AdamW", {}, adam_jax.adamw(0.01, weight_decay=0.01)),
    ("Adamax", {}, adam_jax.adamax(0.01)),
    ("RMSprop", {}, adam_jax.rmsprop(0.01, decay=0.99, eps_in_sqrt=False)),
    (
        "RMSprop",
        {"centered": True, "momentum": 0.9},
        adam_jax.rmsprop(0.01, decay=0.99, eps_in_sqrt=False, centered=True, momentum=0.9),
    ),
    ("SGD", {"momentum": 0.9, "nesterov": True}, adam_jax.sgd(0.01, momentum=0.9, nesterov=True)),
]


@pytest.mark.parametrize(("name", "options", "tx"), ROWS)
def test_same_weights_as_pytorch(name, options, tx):
    grads = noisy(100, scales=(1e-8, 10)) * 0.97 ** np.arange(100, dtype="f")[:, None]
    weights = torch.ones(64, dtype=torch.float64, requires_grad=True)
    optimizer = getattr(torch.optim, name)([weights], lr=0.01, **options)
    for g in grads:
        weights.grad = torch.tensor(g, dtype=torch.float64)
        optimizer.step()
    ours = run(tx, grads, np.ones(64, "f"))[1]
    assert relative_error(ours - 1, weights.detach().numpy() - 1) < 1e-5


def test_row_updates_are_sparse_adam():
    table = torch.ones(20, 8, dtype=torch.float64, requires_grad=True)
    optimizer, tx = (
        torch.optim.SparseAdam([table], 0.01, eps=1e-3),
        adam_jax.adam(0.01, eps=1e-3, eps_hat=True),
    )
    ours = np.ones((20, 8), "f")
    state, batches = tx.init(ours), np.random.default_rng(0).integers(20, size=(30, 6))
    for rows, g in zip(batches, noisy(30, 48).reshape(30, 6, 8), strict=True):
        table.grad = torch.sparse_coo_tensor(
            rows[None], np.float64(g), table.shape, check_invariants=True
        )
        optimizer.step()
        updates, state = tx.update(g, state, ours, rows=rows)
        ours = ours + updates
    assert relative_error(ours - 1, table.detach().numpy() - 1) < 1e-5
