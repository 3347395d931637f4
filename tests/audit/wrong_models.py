"""Model code with one silent bug each, on the line marked BUG. The labels are model-labelled.

Each function returns a program and its arguments.
"""

import einops
import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import lax

from tests.audit.stand_ins import abstract, flags, floats, integers, random_key


def grpo_sequence_objective():
    def fn(logits, tokens, old_logp, mask, rewards):
        tok_logp = -optax.softmax_cross_entropy_with_integer_labels(logits, tokens)
        log_ratio = ((tok_logp - old_logp) * mask).sum(-1) / mask.sum(-1)
        ratio = jnp.exp(log_ratio)
        groups = rewards.reshape(-1, 4)
        adv = (groups - groups.mean(1, keepdims=True)) / (groups.std(1, keepdims=True) + 1e-4)
        adv = adv.reshape(-1, 1)  # BUG
        return -jnp.minimum(ratio * adv, jnp.clip(ratio, 0.8, 1.2) * adv).mean()

    return fn, (floats(20, 96, 5000), integers(20, 96), floats(20, 96), floats(20, 96), floats(20))


def sampling_stop_flags():
    def fn(key, hidden, unembed, finished, total_logp):
        logp = jax.nn.log_softmax(hidden @ unembed / 0.7)
        token = jax.random.categorical(key, logp)
        picked = jnp.take_along_axis(logp, token[:, None], axis=-1)
        total_logp = total_logp + jnp.where(finished, 0.0, picked)  # BUG
        token = jnp.where(finished, 0, token)
        return token, finished | (token == 2), total_logp

    return fn, (random_key(), floats(12, 640), floats(640, 32000), flags(12), floats(12))


def packed_segments_mask():
    def fn(q, k, v, segment_ids):
        t = q.shape[1]
        same = segment_ids[:, :, None] == segment_ids[:, None, :]
        allowed = same & jnp.tril(jnp.ones((t, t), bool))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
        scores = jnp.where(allowed, scores, -1e30)  # BUG
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)

    return fn, (
        floats(8, 256, 8, 64),
        floats(8, 256, 8, 64),
        floats(8, 256, 8, 64),
        integers(8, 256),
    )


def translation_cross_mask():
    attn = nnx.MultiHeadAttention(6, 288, decode=False, rngs=nnx.Rngs(0))

    def fn(dec, enc, src_tokens, tgt_tokens):
        src_ok = src_tokens > 0
        tgt_ok = tgt_tokens > 0
        mask = nnx.make_attention_mask(src_ok, tgt_ok)  # BUG
        ctx = attn(dec, enc, enc, mask=mask)
        return (dec + ctx) * tgt_ok[..., None]

    return fn, (floats(10, 80, 288), floats(10, 80, 288), integers(10, 80), integers(10, 80))


def multiple_choice_scores():
    def fn(tokens, table, w, v, answer):
        flat = einops.rearrange(tokens, "b c t -> (b c) t")
        h = jnp.tanh(table[flat].mean(1) @ w)
        scores = einops.rearrange(h @ v, "(c b) -> b c", c=4)  # BUG
        return optax.softmax_cross_entropy_with_integer_labels(scores, answer).mean()

    return fn, (
        integers(18, 4, 60),
        floats(12000, 256),
        floats(256, 192),
        floats(192),
        integers(18),
    )


def moe_flat_gate_weights():
    def fn(x, router, w):
        n = x.shape[0]
        top, idx = lax.top_k(x @ router, 2)
        gates = jax.nn.softmax(top, axis=-1)
        rows = jnp.repeat(jnp.arange(n), 2)
        y = jnp.einsum("nd,ndf->nf", x[rows], w[idx.ravel()])
        y = y * gates.T.ravel()[:, None]  # BUG
        return jax.ops.segment_sum(y, rows, n)

    return fn, (floats(224, 128), floats(128, 16), floats(16, 128, 192))


def beam_expand_encoder():
    def fn(enc, beam_state, w_out):
        b, k, d = beam_state.shape
        state = beam_state.reshape(b * k, d)
        memory = jnp.tile(enc, (k, 1, 1))  # BUG
        att = jax.nn.softmax(jnp.einsum("nd,nsd->ns", state, memory))
        ctx = jnp.einsum("ns,nsd->nd", att, memory)
        return jax.nn.log_softmax((state + ctx) @ w_out).reshape(b, k, -1)

    return fn, (floats(6, 43, 256), floats(6, 5, 256), floats(256, 16000))


def rope_interleaved_tables():
    def fn(q, positions):
        d = q.shape[-1]
        inv_freq = 10000.0 ** (-jnp.arange(0, d, 2) / d)
        angles = positions[:, None] * inv_freq
        angles = jnp.tile(angles, (1, 2))  # BUG
        rotated = jnp.stack([-q[..., 1::2], q[..., ::2]], axis=-1).reshape(q.shape)
        return q * jnp.cos(angles) + rotated * jnp.sin(angles)

    return fn, (floats(3, 10, 170, 96), integers(170))


def learned_position_table():
    def fn(tokens, table, pos, w):
        x = table[tokens.T] * table.shape[1] ** 0.5
        x = x + pos[: x.shape[0]]  # BUG
        x = jax.nn.standardize(x, axis=-1)
        return jax.nn.relu(x @ w).swapaxes(0, 1)

    return fn, (integers(64, 64), floats(20000, 256), floats(512, 256), floats(256, 1024))


def per_head_temperature():
    def fn(q, k, v, log_temp):
        q = q / jnp.linalg.norm(q, axis=-1, keepdims=True)
        k = k / jnp.linalg.norm(k, axis=-1, keepdims=True)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k)
        scores = scores * jnp.exp(log_temp)[:, None]  # BUG
        probs = jax.nn.softmax(scores, axis=-1)
        return jnp.einsum("bhqk,bkhd->bqhd", probs, v)

    return fn, (floats(6, 16, 16, 48), floats(6, 77, 16, 48), floats(6, 77, 16, 48), floats(16))


def value_einsum_letter():
    def fn(x, wq, wk, wv, wo):
        q = jnp.einsum("btc,chd->bthd", x, wq)
        k = jnp.einsum("btc,chd->bthd", x, wk)
        v = jnp.einsum("btc,chd->bthd", x, wv)
        p = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 6.0)
        o = jnp.einsum("bhqk,bqhd->bqhd", p, v)  # BUG
        return x + jnp.einsum("bthd,hdc->btc", o, wo)

    return fn, (
        floats(11, 84, 252),
        floats(252, 7, 36),
        floats(252, 7, 36),
        floats(252, 7, 36),
        floats(7, 36, 252),
    )


def dense_mixture_router():
    def fn(x, router, w_up, w_down):
        gates = jax.nn.softmax(x @ router, axis=1)  # BUG
        h = jax.nn.silu(jnp.einsum("btd,edf->btef", x, w_up))
        y = jnp.einsum("btef,efd->bted", h, w_down)
        return x + (gates[..., None] * y).sum(2)

    return fn, (floats(4, 120, 256), floats(256, 6), floats(6, 256, 704), floats(6, 704, 256))


def beam_finished_lookup():
    def fn(logp, scores, finished):
        b, k, v = logp.shape
        best, flat = lax.top_k((scores[..., None] + logp).reshape(b, k * v), k)
        parent = flat // v
        token = flat % v
        done = jnp.take(finished, parent)  # BUG
        return best, jnp.where(done, 0, token), done | (token == 1)

    return fn, (floats(7, 4, 9000), floats(7, 4), flags(7, 4))


def double_dqn():
    def q_net(p, x):
        return jax.nn.relu(x @ p["w1"]) @ p["w2"]

    def fn(p, obs, next_obs, actions, reward, next_q_target):
        best = q_net(p, next_obs).argmax(-1)
        target = reward + 0.99 * jnp.take_along_axis(next_q_target, best[:, None], axis=1)[:, 0]

        def loss(p):
            q = q_net(p, obs)
            q_taken = q[:, actions]  # BUG
            return optax.huber_loss(q_taken - target).mean()

        return jax.value_and_grad(loss)(p)

    return fn, (
        {"w1": floats(11, 120), "w2": floats(120, 5)},
        floats(64, 11),
        floats(64, 11),
        integers(64),
        floats(64),
        floats(64, 5),
    )


def supcon_loss():
    def fn(z, labels):
        z = z / jnp.linalg.norm(z, axis=-1, keepdims=True)
        logits = z @ z.T / 0.07
        others = 1.0 - jnp.eye(z.shape[0])
        positives = (labels[:, None] == labels[None, :]) * others
        log_denominator = jnp.log((jnp.exp(logits) * others).sum(1))
        log_prob = logits - log_denominator  # BUG
        return -((positives * log_prob).sum(1) / jnp.maximum(positives.sum(1), 1.0)).mean()

    return fn, (floats(96, 128), integers(96))


def graph_transformer():
    def fn(attn, norm, nodes, adj):
        allowed = adj | jnp.eye(38, dtype=bool)
        h = norm(nodes)
        h = attn(h, mask=allowed)  # BUG
        return (nodes + h).mean(axis=1)

    return fn, (
        abstract(nnx.MultiHeadAttention, 8, 96, decode=False),
        abstract(nnx.LayerNorm, 96),
        floats(8, 38, 96),
        flags(8, 38, 38),
    )


def entity_attention_alive():
    def team(units, alive, wq, wk):
        logits = (units @ wq) @ (units @ wk).T / 24**0.5
        logits = logits + (1.0 - alive)[:, None] * -1e9  # BUG
        return jax.nn.softmax(logits, axis=-1) @ units

    def fn(units, alive, wq, wk, w_out):
        mixed = jax.vmap(team, in_axes=(0, 0, None, None))(units, alive, wq, wk)
        return (units + mixed) @ w_out

    return fn, (floats(32, 11, 40), floats(32, 11), floats(40, 24), floats(40, 24), floats(40, 14))


def gat_concat_heads():
    def fn(x, adj, w, a, w_out):
        def head(w, a):
            h = x @ w
            e = jax.nn.leaky_relu((h @ a[0])[:, None] + (h @ a[1])[None, :], 0.2)
            return jax.nn.softmax(jnp.where(adj, e, -1e9), axis=1) @ h

        heads = jax.vmap(head)(w, a)
        h = heads.reshape(70, 64)  # BUG
        return jax.nn.elu(h) @ w_out

    return fn, (floats(70, 21), flags(70, 70), floats(4, 21, 16), floats(4, 2, 16), floats(64, 7))


def ppo_flat_batch():
    def fn(logits, actions, old_logp, values, rewards):
        def back(ret, r):
            ret = r + 0.99 * ret
            return ret, ret

        _, returns = lax.scan(back, values[-1], rewards, reverse=True)
        adv = (returns - values).T.reshape(-1)  # BUG
        logp = jnp.take_along_axis(jax.nn.log_softmax(logits), actions[..., None], -1)[..., 0]
        ratio = jnp.exp(logp - old_logp).reshape(-1)
        return -jnp.minimum(ratio * adv, jnp.clip(ratio, 0.8, 1.2) * adv).mean()

    return fn, (floats(128, 8, 6), integers(128, 8), floats(128, 8), floats(128, 8), floats(128, 8))


def nchw_conv_bias():
    def fn(x, kernel, bias, w):
        y = lax.conv(x, kernel, (1, 1), "SAME")
        y = y + bias  # BUG
        y = jax.nn.relu(y)
        return y.mean(axis=(2, 3)) @ w

    return fn, (floats(5, 3, 40, 64), floats(64, 3, 7, 7), floats(64), floats(64, 10))


def edge_conditioned_conv():
    def fn(nodes, edge_feat, senders, receivers, w_edge):
        filters = jnp.einsum("ef,fio->eio", edge_feat, w_edge)
        source = nodes[senders]
        messages = jnp.einsum("eii,ei->ei", filters, source)  # BUG
        return jax.nn.relu(nodes + jax.ops.segment_sum(messages, receivers, 29))

    return fn, (floats(29, 32), floats(110, 5), integers(110), integers(110), floats(5, 32, 32))


def c51_expected_value():
    def fn(h, w):
        logits = (jax.nn.relu(h) @ w).reshape(32, 6, 51)
        probs = jax.nn.softmax(logits, axis=1)  # BUG
        support = jnp.linspace(-10.0, 10.0, 51)
        q = (probs * support).sum(axis=2)
        return q.argmax(axis=1)

    return fn, (floats(32, 512), floats(512, 306))


def flip_augmentation():
    def fn(key, images, labels, conv):
        coin = jax.random.bernoulli(key, 0.5, (24, 1, 1, 1))
        mirrored = jnp.flip(images)  # BUG
        logits = conv(jnp.where(coin, mirrored, images)).mean((1, 2))
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return fn, (
        random_key(),
        floats(24, 32, 40, 3),
        integers(24),
        abstract(nnx.Conv, 3, 10, (5, 5)),
    )


def dit_unpatchify():
    def fn(tokens, w, noise):
        patches = jnp.einsum("bnd,dpqc->bnpqc", jax.nn.standardize(tokens), w)
        grid = patches.reshape(6, 12, 16, 2, 2, 5)
        eps = grid.reshape(6, 24, 32, 5)  # BUG
        return jnp.mean((eps - noise) ** 2)

    return fn, (floats(6, 192, 384), floats(384, 2, 2, 5), floats(6, 24, 32, 5))


def segmentation_channels_first():
    def fn(feats, w, labels):
        logits = jnp.einsum("bchw,ck->bkhw", feats, w)
        flat = logits.reshape(-1, w.shape[1])  # BUG
        ce = optax.softmax_cross_entropy_with_integer_labels(flat, labels.reshape(-1))
        return ce.mean()

    return fn, (floats(4, 64, 60, 80), floats(64, 21), integers(4, 60, 80))


def vocoder_condition_upsample():
    def fn(wave, mel, w_wave, w_mel):
        frames = wave.reshape(wave.shape[0], mel.shape[1], 64)
        frames = frames - frames.mean(-1, keepdims=True)
        h = frames.reshape(wave.shape[0], -1, 1) * w_wave
        cond = jnp.tile(mel @ w_mel, (1, 64, 1))  # BUG
        a, b = jnp.split(h + cond, 2, axis=-1)
        return jnp.tanh(a) * jax.nn.sigmoid(b)

    return fn, (floats(3, 3200), floats(3, 50, 80), floats(112), floats(80, 112))


def last_token_pooling():
    def fn(hidden, pad_mask, w, label_prior):
        last = pad_mask.sum(-1) - 1
        normed = hidden * lax.rsqrt((hidden**2).mean(-1, keepdims=True) + 1e-6)
        pooled = normed[:, last]  # BUG
        return jax.nn.log_softmax(pooled @ w + label_prior)

    return fn, (floats(6, 90, 256), integers(6, 90), floats(256, 3), floats(3))


def conformer_lengths():
    def fn(frames, lengths, attn, ctc):
        valid = jnp.arange(210) < lengths[:, None]
        mask = valid[:, None, :, None]  # BUG
        h = frames + attn(frames, mask=mask)
        return nnx.log_softmax(ctc(h))

    return fn, (
        floats(5, 210, 144),
        integers(5),
        abstract(nnx.MultiHeadAttention, 4, 144, decode=False),
        abstract(nnx.Linear, 144, 29),
    )


def gpt_position_table():
    def fn(tokens, wte, wpe, labels):
        x = wte[tokens]  # (batch, time, width)
        pos = wpe[: tokens.shape[1]]
        x = x + pos[:, None, :]  # BUG
        causal_mean = jnp.cumsum(jax.nn.gelu(x), axis=1) / jnp.arange(1, 65)[:, None]
        return optax.softmax_cross_entropy_with_integer_labels(
            causal_mean[:, -1] @ wte.T, labels
        ).mean()

    return fn, (integers(64, 64), floats(3000, 192), floats(512, 192), integers(64))


def mel_normalisation():
    def fn(power, filters, mel_mean, conv):
        mel = jnp.log(jnp.einsum("btf,fm->bmt", power, filters) + 1e-6)
        mel = mel - mel_mean  # BUG
        h = nnx.gelu(conv(mel.swapaxes(1, 2)))
        return h.mean(axis=1)

    return fn, (floats(6, 80, 201), floats(201, 80), floats(80), abstract(nnx.Conv, 80, 144, (3,)))


def colour_whitening():
    def fn(images, kernel):
        pixels = images.reshape(3, -1)  # BUG
        mean = pixels.mean(axis=1)[:, None, None]
        std = pixels.std(axis=1)[:, None, None]
        normed = (images - mean) / (std + 1e-6)
        return jax.nn.relu(lax.conv(normed, kernel, (2, 2), "SAME"))

    return fn, (floats(10, 3, 28, 44), floats(16, 3, 5, 5))
