"""Short right programs that resemble a bug, in families. They are model-labelled."""

# ruff: noqa: F722

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import lax
from jax.nn import log_softmax, logsumexp, softmax
from jaxtyping import Array, Float

import jreshape as jrs
from tests.audit.stand_ins import abstract, flags, floats, integers

N = 6
VECTOR, SQUARE, CUBE = floats(N), floats(N, N), floats(N, N, N)


def symmetrized(g: Float[Array, "x y i j"]) -> Float[Array, "x y i j"]:
    return (g + g.mT) / 2


WITH_ITS_TRANSPOSE = {
    "sum": lambda g: (g + g.mT) / 2,
    "difference": lambda g: g - g.swapaxes(-1, -2),
    "maximum": lambda g: jnp.maximum(g, g.mT),
    "comparison": lambda g: jnp.allclose(g, g.mT),
    "conjugate": lambda g: g + 1j * g.conj().mT,
    "triangles": lambda g: jnp.tril(g) + jnp.tril(g, -1).mT,
    "einsum": lambda g: g + jnp.einsum("...ij->...ji", g),
    "pattern": lambda g: g * jrs.rearrange(g, "... a b -> ... b a"),
    "trace of the square": lambda g: jnp.einsum("...ij,...ji", g, g),
    "stack": lambda g: jnp.stack([g, g.mT]).mean(0),
    "concatenation": lambda g: jnp.concatenate([g, g.mT]),
    "flattened": lambda g: g.ravel() + g.mT.ravel(),
    "after a layer": lambda g: (lambda z: z + z.mT)(g @ jnp.ones((N, N))),
    "slices": lambda g: g[..., 1:, 1:] + g.mT[..., 1:, 1:],
    "opposite blocks": lambda g: g[..., :3, 3:] - g[..., 3:, :3].mT,
    "rotation": lambda g: g + jnp.rot90(g, axes=(-2, -1)),
    "roll": lambda g: g + jnp.roll(g.mT, 1, -1),
    "running totals": lambda g: g.cumsum(-1) + g.mT.cumsum(-1),
    "after a write": lambda g: g.at[..., 0, 0].set(0) + g.mT,
    "after a sum": lambda g: jnp.stack([g, -g]).sum(0) + g.mT,
    "used again": lambda g: (lambda s: s * g + s @ s)(g + g.mT),
    "both orders": lambda g: (g.mT + g) * g - (g + g.mT) * g.mT,
}


def viterbi(add, axis):
    def program(initial, transitions, emissions):
        def step(best, emission):
            scores = add(best, transitions, emission)
            return scores.max(axis), scores.argmax(axis)

        last, pointers = lax.scan(step, initial + emissions[0], emissions[1:])
        return lax.scan(lambda s, p: (p[s], s), last.argmax(), pointers, reverse=True)

    return program


def viterbi_in_a_loop(initial, transitions, emissions):
    best = initial + emissions[0]
    for emission in emissions[1:]:
        best = (best[:, None] + transitions).max(0) + emission
    return best


def viterbi_backwards(initial, transitions, emissions):
    def step(best, emission):
        scores = transitions + best + emission
        return scores.max(1), scores.argmax(1)

    best, pointers = lax.scan(step, jnp.zeros_like(initial), emissions[1:], reverse=True)
    first = (initial + emissions[0] + best).argmax()
    return lax.scan(lambda s, p: (p[s], p[s]), first, pointers)


def forward_backward(initial, transitions, emissions):
    def forward(alpha, emission):
        alpha = logsumexp(alpha[:, None] + transitions, 0) + emission
        return alpha, alpha

    def backward(beta, emission):
        beta = logsumexp(transitions + (emission + beta)[None, :], 1)
        return beta, beta

    first, last = initial + emissions[0], jnp.zeros_like(initial)
    alphas = jnp.vstack([first, lax.scan(forward, first, emissions[1:])[1]])
    betas = jnp.vstack([lax.scan(backward, last, emissions[1:], reverse=True)[1], last])
    pairs = alphas[:-1, :, None] + transitions + (emissions + betas)[1:, None, :]
    return softmax(alphas + betas), softmax(pairs, (1, 2))


def forward_backward_in_a_loop(initial, transitions, emissions):
    alphas, betas = [initial + emissions[0]], [jnp.zeros_like(initial)]
    for t in range(1, len(emissions)):
        alphas.append(logsumexp(transitions.T + alphas[-1], -1) + emissions[t])
        betas.append(logsumexp(transitions + emissions[-t] + betas[-1], -1))
    return softmax(jnp.stack(alphas) + jnp.stack(betas[::-1]))


def scaled_forward_backward(initial, transitions, emissions):
    def forward(predicted, emission):
        alpha = predicted * emission / (predicted * emission).sum()
        return alpha @ transitions, alpha

    def backward(beta, emission):
        return transitions @ (emission * beta), beta

    _, alphas = lax.scan(forward, initial, emissions)
    _, betas = lax.scan(backward, jnp.ones_like(initial), emissions, reverse=True)
    posterior = alphas * betas
    counts = alphas[:-1].T @ (emissions * betas)[1:] * transitions
    return posterior / posterior.sum(1, keepdims=True), counts / counts.sum(1, keepdims=True)


RECURSIONS = {
    "viterbi": viterbi(lambda best, a, e: best[:, None] + a + e, 0),
    "viterbi with None twice": viterbi(lambda best, a, e: a + best[:, None] + e[None, :], 0),
    "viterbi, emissions first": viterbi(lambda best, a, e: best[:, None] + e + a, 0),
    "viterbi, transposed": viterbi(lambda best, a, e: a.T + best + e[:, None], 1),
    "viterbi in a loop": viterbi_in_a_loop,
    "viterbi backwards": viterbi_backwards,
    "forward-backward": forward_backward,
    "forward-backward in a loop": forward_backward_in_a_loop,
    "forward, with weighted states": lambda initial, a, e: logsumexp(
        a.T + logsumexp(a.T + initial, 1), 1
    ),
    "forward-backward, scaled": scaled_forward_backward,
}


def pick(scores, labels, axis):
    return jnp.take_along_axis(scores, jnp.expand_dims(labels, axis), axis).mean()


integer_labels = optax.softmax_cross_entropy_with_integer_labels
# Each takes the logits of images against texts, and the index of each one's partner.
CONTRASTIVE = {
    "diagonal by axis": lambda z, y: jnp.diag(log_softmax(z, 0) + log_softmax(z, 1)).mean(),
    "diagonals by axis": lambda z, y: sum(jnp.diag(log_softmax(z, i)).mean() for i in (0, 1)),
    "diagonals by .T": lambda z, y: (jnp.diag(log_softmax(z)) + jnp.diag(log_softmax(z.T))).sum(),
    "trace": lambda z, y: jnp.trace(log_softmax(z, 0)) + jnp.trace(log_softmax(z, 1)),
    "logsumexp": lambda z, y: (logsumexp(z, 0) + logsumexp(z, 1) - 2 * jnp.diag(z)).mean(),
    "logsumexp by .T": lambda z, y: (logsumexp(z, 1) + logsumexp(z.T, 1) - jnp.diag(z)).mean(),
    "optax by .T": lambda z, y: (integer_labels(z, y) + integer_labels(z.T, y)).mean(),
    "optax by axis": lambda z, y: (integer_labels(z, y, 0) + integer_labels(z, y, 1)).mean(),
    "picked by axis": lambda z, y: pick(log_softmax(z, 0), y, 0) + pick(log_softmax(z, 1), y, 1),
    "picked by .T": lambda z, y: pick(log_softmax(z), y, 1) + pick(log_softmax(z.T), y, 1),
    "indexed": lambda z, y: (log_softmax(z, 0)[y, y] + log_softmax(z, 1)[y, y]).mean(),
    "one-hot by axis": lambda z, y: sum(
        (jax.nn.one_hot(y, N) * log_softmax(z, i)).sum(i) for i in (0, 1)
    ).mean(),
    "one-hot, summed along rows": lambda z, y: sum(
        (jax.nn.one_hot(y, N) * log_softmax(z, i)).sum(1) for i in (0, 1)
    ).mean(),
    "one-hot by .T": lambda z, y: sum(
        optax.softmax_cross_entropy(x, jax.nn.one_hot(y, N)) for x in (z, z.T)
    ).mean(),
    "same label by axis": lambda z, y: (
        (y[:, None] == y[None, :]) * (log_softmax(z, 0) + log_softmax(z, 1))
    ).mean(),
    "same label by .T": lambda z, y: sum(
        ((y[:, None] == y[None, :]) * log_softmax(x)).sum(1) for x in (z, z.T)
    ).mean(),
    "soft targets": lambda z, y: sum(
        (softmax(x * 2) * log_softmax(x)).sum(-1) for x in (z, z.T)
    ).mean(),
}


def attend(q, k, mask):
    return softmax(jnp.where(mask, q @ k.mT, -1e9)) @ k


ONE_TOKEN = {
    "tril": lambda q, k: attend(q, q, jnp.tril(jnp.ones((1, 1), bool))),
    "tril against a cache": lambda q, k: attend(q, k, jnp.tril(jnp.ones((1, N), bool), N - 1)),
    "tril that is broadcast": lambda q, k: attend(q, k, jnp.tril(jnp.ones((1, 1), bool))),
    "positions": lambda q, k: attend(q, q, jnp.arange(1)[:, None] >= jnp.arange(1)),
    "a row of a table": lambda q, k: attend(q, k, jnp.tri(N, dtype=bool)[-1:]),
    "added": lambda q, k: softmax(q @ k.mT + jnp.triu(jnp.full((1, 1), -1e9), 1)) @ k,
    "Flax": lambda q, k: nnx.dot_product_attention(
        *[q.swapaxes(1, 2)] * 3, mask=nnx.make_causal_mask(q[:, 0, :, 0])
    ),
    "JAX": lambda q, k: jax.nn.dot_product_attention(*[q.swapaxes(1, 2)] * 3, is_causal=True),
    "Flax, against a cache": lambda q, k: attend(q, k, nnx.make_causal_mask(q[:, 0, :, 0])),
    "one example": lambda q, k: attend(q[0, 0], k[0, 0, :1], jnp.tri(1, dtype=bool)),
    "a batch of one": lambda q, k: attend(q[:1, 0], q[:1, 1], jnp.tri(1, dtype=bool)),
    "given positions": lambda q, k: attend(q, q, q[..., :1] >= q[..., :1].mT),
    "an offset": lambda q, k: attend(q, k, jnp.arange(N) <= q[:, :1, :, :1] + jnp.arange(1)),
}


def mixed_heads(mix):
    def program(q, k, *weights):
        return mix(softmax(q @ k.mT), *weights) @ k

    return program


def over_heads(layer):
    return lambda p, *weights: jnp.moveaxis(layer(jnp.moveaxis(p, 1, -1), *weights), -1, 1)


HEADS = floats(2, 3, N, 4)
OVER_THE_HEADS = {
    "einsum": (mixed_heads(lambda p, w: jnp.einsum("bhqk,hg->bgqk", p, w)), floats(3, 3)),
    "matmul": (mixed_heads(over_heads(lambda p, w, b: p @ w + b)), floats(3, 3), floats(3)),
    "Linear": (mixed_heads(over_heads(lambda p, f: f(p))), abstract(nnx.Linear, 3, 3)),
    "Linear, as the result": (
        lambda q, k, f: f(jnp.moveaxis(softmax(q @ k.mT), 1, -1)),
        abstract(nnx.Linear, 3, 1),
    ),
    "for one example": (
        lambda q, k, w: jnp.einsum("hqk,hg->gqk", softmax(q[0] @ k[0].mT), w) @ k[0],
        floats(3, 3),
    ),
    "into one map": (lambda q, k, w: jnp.einsum("bhqk,h->bqk", softmax(q @ k.mT), w), floats(3)),
    "weights that are computed": (
        mixed_heads(lambda p, w, v: jnp.einsum("bhqk,hg->bgqk", p, w @ v)),
        *(floats(3, 3), floats(3, 3)),
    ),
    "to pair features": (
        lambda q, k, w: jnp.einsum("bhqk,hcd->bqkcd", softmax(q @ k.mT), w),
        floats(3, 5, 2),
    ),
    "a weighted mean": (
        lambda q, k, w: (softmax(q @ k.mT) * w[:, None, None]).sum(1),
        floats(3),
    ),
}

THREE = floats(3, 3, 3)
IDENTITY = {
    "added": (lambda a: a + jnp.eye(3), THREE),
    "added to products": (lambda a: a @ a.mT + 1e-6 * jnp.eye(3), THREE),
    "added in front": (lambda a: jnp.eye(3) + a + a @ a / 2, THREE),
    "added to a layer's outputs": (
        lambda x, w: (x @ w).reshape(3, 3, 3) + jnp.eye(3),
        *(floats(3, 5), floats(5, 9)),
    ),
    "scaled by the trace": (
        lambda a: a - jnp.trace(a, axis1=1, axis2=2)[:, None, None] * jnp.eye(3),
        THREE,
    ),
    "added to covariances": (
        lambda x: jnp.linalg.cholesky(jnp.einsum("bni,bnj->bij", x, x) + jnp.eye(3)),
        floats(3, 7, 3),
    ),
    "added to mapped matrices": (
        lambda m, a: jnp.einsum("ij,bjk->bik", m, a) + jnp.eye(3),
        floats(3, 3),
        THREE,
    ),
    "added to running totals": (lambda a: jnp.cumsum(a, 0) + jnp.eye(3), THREE),
    "added before a scan": (
        lambda a: lax.scan(lambda p, m: (p @ m, p), a[0], a + jnp.eye(3)),
        THREE,
    ),
    "any constant matrix": (lambda a: a + jnp.tri(3), THREE),
}

NO_MASK = {
    "a bias for each head": (
        lambda q, b: softmax(q @ q.mT + b[:, None, None]) @ q,
        *(HEADS, floats(3)),
    ),
    "a bias for each query": (
        lambda q, b: softmax(q @ q.mT + b[:, None, :, None]) @ q,
        *(HEADS, floats(2, N)),
    ),
    "a scaled bias for each query": (
        lambda q, b: softmax(q @ q.mT - 0.5 * b[:, None, :, None] ** 2) @ q,
        *(HEADS, floats(2, N)),
    ),
    "the bias of a pooling's score": (
        lambda x, w, b: (softmax(x @ w + b, 1) * x).sum(1),
        *(floats(2, N, 5), floats(5, 5), floats(5)),
    ),
    "a shift for each row": (lambda z, shift: softmax(z - shift[:, None]), SQUARE, VECTOR),
    "constant logits": (lambda x: softmax(jnp.zeros((N, N)) + x[:, :1]) @ x, SQUARE),
    "constant logits beside a mask": (
        lambda x, keep: softmax(jnp.where(keep, jnp.zeros((N, N)), -1e9)) @ x,
        *(SQUARE, flags(N, N)),
    ),
    "uniform logits for finished rows": (
        lambda z, done: softmax(jnp.where(done[:, None], 0.0, z)),
        *(SQUARE, flags(N)),
    ),
    "a constant for each query": (
        lambda q: softmax(q @ q.mT - jnp.arange(N)[:, None] + jnp.arange(N)) @ q,
        HEADS,
    ),
    "constant logits for finished rows": (
        lambda z, done: softmax(jnp.where(done[:, None], jnp.full(N, -jnp.inf).at[0].set(0), z)),
        *(SQUARE, flags(N)),
    ),
    "equal logits for finished rows": (
        lambda z, done: softmax(jnp.where(done[:, None], -1.0, z)),
        *(SQUARE, flags(N)),
    ),
    "a uniform prior for finished rows": (
        lambda z, done: softmax(jnp.where(done[:, None], jnp.ones_like(z) / N, z)),
        *(SQUARE, flags(N)),
    ),
    "constant logits for each row": (
        lambda z: softmax(jnp.arange(N)[:, None] * 1.0 + z),
        SQUARE,
    ),
}


def pairs_by_name(column: Float[Array, "n 1"], row: Float[Array, "m"]):  # noqa: F821
    return column - row


OTHERS = {
    "a column times a row": (jnp.multiply, floats(8, 1), floats(1, 8)),
    "pairs by apply": (
        lambda a, b: jrs.apply(jnp.subtract, a, b, "n 1, 1 m -> n m").sum(),
        *(floats(8, 1), floats(1, 8)),
    ),
    "a shift for each example by apply": (
        lambda x, w, b: jrs.apply(jnp.add, x @ w, b, "b d, b"),
        *(floats(8, 5), floats(5, 8), floats(8)),
    ),
    "pairs by name": (pairs_by_name, floats(8, 1), floats(8)),
    "a bias for heads": (
        lambda x, w, b: jnp.einsum("nf,fhk->nhk", x, w) + b,
        *(floats(8, 5), floats(5, 3, 8), floats(3, 8)),
    ),
    "a shared bias for heads": (
        lambda x, w, b: jnp.einsum("nf,fhk->nhk", x, w) + b,
        *(floats(8, 5), floats(5, 3, 8), floats(8)),
    ),
    "rows of diagonals": (jax.vmap(jnp.diag), floats(4, 4)),
    "rows of a batched diag": (
        lambda x, w: jax.vmap(jax.vmap(lambda row: row @ w))(jax.vmap(jnp.diag)(x @ w)),
        *(floats(4, 4), floats(4, 4)),
    ),
    "rows of a batched diag, times its vector": (
        lambda x: jax.vmap(jax.vmap(jnp.multiply, (0, None)))(jax.vmap(jnp.diag)(x), x),
        floats(4, 4),
    ),
    "a diagonal by the identity": (lambda x: x[:, None] * jnp.eye(4) * x, floats(4)),
    "rows over their diagonal": (jax.vmap(lambda a: a / jnp.diag(a)[:, None]), floats(4, 4, 4)),
    "a histogram": (lambda x: jnp.histogramdd(x, 3, density=True)[0], floats(3, 3)),
}


def contrastive(loss, towers, labels):
    def program(images, texts, first, second, y):
        a, b = towers(images, texts, first, second)
        return loss(a @ b.T / 0.07, jnp.arange(N) if labels == "constant" else y)

    return program, floats(N, 5), floats(N, 5), floats(5, N), floats(5, N), integers(N)


TOWERS = {"inputs": lambda a, b, v, w: (a, b), "layers": lambda a, b, v, w: (a @ v, b @ w)}
PROGRAMS = {
    "transpose: annotated": (symmetrized, floats(2, 2, 3, 3)),
    "transpose: both through one layer": (
        lambda g, w: jnp.tanh(g @ w) + jnp.tanh(g.swapaxes(0, 1) @ w),
        *(jrs.named(floats(N, N, 3), "i j c"), floats(3, 4)),
    ),
    **{
        f"transpose: {name}, {names}": (function, jrs.named(floats(*shape), names))
        for name, function in WITH_ITS_TRANSPOSE.items()
        for names, shape in [("i j", (N, N)), ("b h i j", (2, 2, N, N)), ("...", (N, N, N))]
    },
    **{
        f"recursion: {name}, {steps} steps": (function, VECTOR, SQUARE, floats(steps, N))
        for name, function in RECURSIONS.items()
        for steps in (4, N)
    },
    **{
        f"recursion: {name}, mapped": (jax.vmap(f, (None, None, 0)), VECTOR, SQUARE, CUBE)
        for name, f in RECURSIONS.items()
    },
    **{
        f"contrastive: {name}, {towers}, {labels} labels": contrastive(loss, TOWERS[towers], labels)
        for name, loss in CONTRASTIVE.items()
        for towers in TOWERS
        for labels in ("constant", "given")
    },
    **{
        f"one token: {x}": (f, floats(2, 2, 1, 4), floats(2, 2, N, 4)) for x, f in ONE_TOKEN.items()
    },
    **{f"heads: {name}": (f, HEADS, HEADS, *xs) for name, (f, *xs) in OVER_THE_HEADS.items()},
    **{f"identity: {name}": program for name, program in IDENTITY.items()},
    **{f"no mask: {name}": program for name, program in NO_MASK.items()},
    **OTHERS,
}
