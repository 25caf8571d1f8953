"""Ordinary torch functions that a compiler must get right, each with the shapes of its inputs."""

import torch
import torch.nn.functional as F

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MATRIX, ROW, LONG = (24, 130), (130,), (6, 4100)
HEADS = (2, 3, 17, 16)


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotary(x):
    angles = torch.arange(2000, 2017)[:, None] / 10000 ** (torch.arange(0, 16, 2) / 16)
    cos, sin = (torch.cat([part, part], -1).to(x.dtype) for part in (angles.cos(), angles.sin()))
    return x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin


def causal(scores):
    return scores.masked_fill(torch.ones_like(scores).triu(1).bool(), torch.finfo(scores.dtype).min)


def adam_step(weight, gradient, mean, square):
    mean.lerp_(gradient, 0.1)
    square.abs_().mul_(0.99).addcmul_(gradient, gradient, value=0.01)
    weight.addcdiv_(mean, square.sqrt() + 1e-3, value=-0.01)


def add_then_norm(x, residual, weight):
    residual.add_(x)
    return rms_norm(residual, weight), residual


def write_cache(cache, new):
    cache[:, 3:7] = new
    return cache.sum(1)


def rows(x, count):
    return torch.arange(count) * 7 % len(x)


OPS = {
    # Reductions
    "sum": (lambda x: x.sum(), LONG),
    "sum of rows": (lambda x: x.sum(-1), LONG),
    "sum of columns": (lambda x: x.sum(0), (4100, 6)),
    "sum that cancels": (lambda x: (x - x.mean()).sum(), MATRIX),
    "mean of squares": (lambda x: (x * x).mean(-1), LONG),
    "dot": (lambda x, y: (x * y).sum(), ROW, ROW),
    "variance and mean": (lambda x: torch.var_mean(x + 30, -1), MATRIX),
    "standard deviation": (lambda x: x.std(0), MATRIX),
    "largest and where": (lambda x: x.max(-1), MATRIX),
    "argmax of a sum": (lambda x, y: (x * 1.3 + y).argmax(-1), (900, 40), (900, 40)),
    "product": (lambda x: (1 + x / 9).prod(-1), MATRIX),
    "running sum": (lambda x: x.cumsum(-1), MATRIX),
    "logsumexp": (lambda x: (9 * x).logsumexp(-1), MATRIX),
    "vector norm": (lambda x: torch.linalg.vector_norm(x, dim=-1), LONG),
    "any and all": (lambda x: ((x > 2).any(-1), (x > -2).all(0)), MATRIX),
    # Matrix products
    "matmul": (torch.matmul, MATRIX, (130, 33)),
    "batched matmul": (torch.bmm, (3, 9, 70), (3, 70, 5)),
    "matrix by vector": (lambda a, v: a @ v, MATRIX, ROW),
    "linear and gelu": (lambda x, w, b: F.gelu(F.linear(x, w, b)), MATRIX, (40, 130), (40,)),
    "einsum": (lambda a, b: torch.einsum("bij,kj->bki", a, b), (2, 7, 30), (9, 30)),
    "gated mlp": (lambda x, a, b: (F.silu(x @ a / 9) * (x @ b / 9)) @ a.T, MATRIX, (130, 20), (130, 20)),
    "convolution": (lambda x, w: F.conv2d(x, w, padding=1).relu(), (2, 3, 9, 9), (4, 3, 3, 3)),
    "attention by hand": (lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v, HEADS, HEADS, HEADS),
    "fused attention": (lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), *[HEADS] * 3),
    # Softmax
    "softmax": (lambda x: x.softmax(-1), LONG),
    "sharp softmax": (lambda x: (x * 11.3).softmax(0), MATRIX),
    "log softmax": (lambda x: x.log_softmax(-1), MATRIX),
    "masked softmax": (lambda x: (causal(x * 0.3), causal(x * 0.3).softmax(-1)), (40, 40)),
    "cross entropy": (lambda x: F.cross_entropy(x, rows(x, 24)), MATRIX),
    # Norms
    "layer norm": (lambda x, w, b: F.layer_norm(x + 5, ROW, w, b), MATRIX, ROW, ROW),
    "rms norm": (rms_norm, MATRIX, ROW),
    "group norm": (lambda x: F.group_norm(x, 2), (3, 4, 50)),
    "batch norm": (lambda x, m, v: F.batch_norm(x, m, v.abs() + 0.1), MATRIX, ROW, ROW),
    "normalize": (F.normalize, MATRIX),
    "cosine similarity": (F.cosine_similarity, MATRIX, MATRIX),
    # Pointwise
    "gelu": (lambda x: F.gelu(3 * x), MATRIX),
    "soft cap": (lambda x: 30 * torch.tanh(x / 30), MATRIX),
    "exponential": (lambda x: (2.3 * x).exp(), MATRIX),
    "softplus and sigmoid": (lambda x: F.softplus(4 * x) - torch.sigmoid(x), MATRIX),
    "quotient": (lambda x, y: (x + 1) / (y * y + 0.01), MATRIX, MATRIX),
    "threshold": (lambda x, y: torch.where(x * y > 0.5, x, y + 3), MATRIX, MATRIX),
    "rotary": (rotary, HEADS),
    "average pool": (lambda x: F.avg_pool2d(x, 3), (2, 3, 12, 12)),
    # Indexing
    "embedding": (lambda x: F.embedding(rows(x, 9), x) * 1.7, MATRIX),
    "gather": (lambda x: x.gather(0, rows(x, 130).expand(3, 130)), MATRIX),
    "scatter add": (lambda x, y: x.index_add(0, rows(x, 99), y), MATRIX, (99, 130)),
    "top k": (lambda x: x.topk(4), MATRIX),
    "sort": (lambda x: x.sort(stable=True), MATRIX),
    "concatenate and flip": (lambda x, y: torch.cat([x, y.flip(0)]).T[::2] + 1, MATRIX, MATRIX),
    "views": (lambda x: (x[1:, ::2], x.T), MATRIX),
    # In place
    "add in place": (lambda x, y: x.add_(y, alpha=0.3), MATRIX, ROW),
    "clamp a slice in place": (lambda x: x[::2].mul_(3).clamp_(-1, 1), MATRIX),
    "index copy in place": (lambda x, y: x.index_copy_(0, rows(x, 5), y), MATRIX, (5, 130)),
    "write a cache": (write_cache, (3, 9, 16), (3, 4, 16)),
    "add then norm": (add_then_norm, MATRIX, MATRIX, ROW),
    "adam step": (adam_step, MATRIX, MATRIX, MATRIX, MATRIX),
}


def make_op(name, dtype, seed=0):
    function, *shapes = OPS[name]
    generator = torch.Generator().manual_seed(seed)
    return function, tuple(torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
