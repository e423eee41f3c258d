"""Models that break per-example gradient shortcuts. Every size is 4, as is the batch."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from tests.helpers import Net

VECTORS, SEQUENCES, IMAGES, VOLUMES, TOKENS = (4,), (4, 4), (4, 5, 6), (4, 4, 3, 5), "tokens"


def inputs(kind, examples, dtype):
    if kind == TOKENS:
        return torch.randint(4, (examples, 4))
    return torch.randn(examples, *kind, dtype=dtype)


def linear(**options):
    return nn.Linear(4, 4, **options)


def net(function, **parts):
    """`function` gives features, which are pooled with unequal weights and classified."""

    def classify(self, x):
        features = function(self, x).tanh().flatten(1)
        features = F.pad(features, (0, -features.shape[1] % 4)).unflatten(1, (-1, 4))
        weights = torch.linspace(0.5, 1.5, features.shape[1]).to(features)[:, None]
        return self.head((features * weights).mean(1))

    return Net(classify, **parts, head=nn.Linear(4, 3))


def stack(*layers):
    return net(lambda m, x: m.body(x), body=nn.Sequential(*layers))


def with_statistics(norm):
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x.sin())


class Conv1D(nn.Module):
    """Stores its weight as Hugging Face's does."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(4))

    def forward(self, x):
        return torch.addmm(self.bias, x.reshape(-1, 4), self.weight).view(x.shape)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return gain * x**3

    @staticmethod
    def backward(ctx, grad):
        x, gain = ctx.saved_tensors
        return grad * gain * 3 * x**2, (grad * x**3).sum(0)


def hooked():
    layer = linear()
    layer.register_forward_hook(lambda module, args, out: out * out + module.bias)
    layer.register_forward_pre_hook(lambda module, args: args[0].cos())
    return stack(layer)


def gradient_hook(m, x):
    hidden = m.a(x)
    if hidden.requires_grad:
        hidden.register_hook(lambda grad: 0.5 * grad)
    return hidden


def tied():
    model = Net(lambda m, x: m.out(m.table(x).tanh()), table=nn.Embedding(4, 4), out=linear())
    model.out.weight = model.table.weight
    return model


def pruned():
    layer = linear()
    prune.random_unstructured(layer, "weight", 0.5)
    layer.weight = layer.weight.detach()  # so that the reference can copy it
    return stack(layer)


def frozen():
    model = net(lambda m, x: m.b(m.a(x)), a=linear(), b=linear(), unused=linear())
    model.b.weight.requires_grad_(False)
    model.a.bias.requires_grad_(False)
    return model


def experts(m, x):
    tokens = x.reshape(-1, 4)
    out = torch.zeros_like(tokens)
    for expert, chosen in ((m.a, tokens[:, 0] > 0), (m.b, tokens[:, 0] <= 0)):
        out[chosen] = expert(tokens[chosen])
    return out.view(x.shape)


def sorted_tokens(m, x):
    tokens = x.reshape(-1, 4)
    order = tokens[:, 0].argsort()
    return m.a(tokens[order])[order.argsort()].view(x.shape)


def packed(m, x):
    lengths = 1 + (x[:, :3, 0] > 0).sum(1)
    sequences = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
    return m.rnn(sequences)[1][0]


def attend(m, x):
    return m.attention(x, x, x, key_padding_mask=F.pad(x[:, 1:, 0] > 0, (1, 0)))[0]


def attention():
    return nn.MultiheadAttention(4, 2, batch_first=True)


def encoder():
    return stack(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True))


def checkpointed(reentrant):
    def function(m, x):
        return checkpoint(m.body, m.a(x), use_reentrant=reentrant)

    return net(function, a=linear(), body=nn.Sequential(linear(), nn.GELU(), nn.LayerNorm(4)))


# name: (builder, kind of input). Every parameter of these has a fast rule.
FAST = {
    "in-place": (lambda: stack(linear(), nn.ReLU(inplace=True), linear()), VECTORS),
    "in-place sequence": (lambda: stack(linear(), nn.SiLU(inplace=True), linear()), SEQUENCES),
    "residual": (
        lambda: net(lambda m, x: x + m.b(m.a(x).add_(x)), a=linear(), b=linear()),
        VECTORS,
    ),
    "dropout": (lambda: stack(linear(), nn.Dropout(0.5)), VECTORS),
    "batch norm": (lambda: stack(linear(), with_statistics(nn.BatchNorm1d(4))), VECTORS),
    "batch norm 2d": (lambda: stack(with_statistics(nn.BatchNorm2d(4))), IMAGES),
    "layer norm": (lambda: stack(linear(), nn.LayerNorm(4), nn.LayerNorm((4, 4))), SEQUENCES),
    "group norm": (lambda: stack(nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4)), IMAGES),
    "rms norm": (lambda: stack(linear(), nn.RMSNorm(4)), SEQUENCES),
    "prelu": (lambda: stack(nn.PReLU(4), nn.Conv2d(4, 4, 2), nn.PReLU()), IMAGES),
    "conv1d": (lambda: stack(nn.Conv1d(4, 4, 2, dilation=2, padding=1, stride=2)), SEQUENCES),
    "conv groups": (lambda: stack(nn.Conv2d(4, 6, (2, 3), (2, 1), (0, 2), (2, 1), 2)), IMAGES),
    "conv depthwise": (lambda: stack(nn.Conv2d(4, 8, 3, groups=4, bias=False)), IMAGES),
    "conv uneven": (lambda: stack(nn.Conv2d(4, 4, (2, 4), padding="same")), IMAGES),
    "conv reflect": (lambda: stack(nn.Conv2d(4, 4, 3, 2, 1, padding_mode="reflect")), IMAGES),
    "conv channels last": (
        lambda: stack(nn.Conv2d(4, 4, 3, 1, 1), nn.Conv2d(4, 2, 1, 2)).to(
            memory_format=torch.channels_last
        ),
        IMAGES,
    ),
    "conv3d": (lambda: stack(nn.Conv3d(4, 2, (2, 1, 3), padding=(1, 0, 1), groups=2)), VOLUMES),
    "conv frames": (
        lambda: net(
            lambda m, x: m.a(x.flatten(0, 1)[:, None]).unflatten(0, (-1, 4)), a=nn.Conv2d(1, 2, 2)
        ),
        IMAGES,
    ),
    "transposed 1d": (lambda: stack(nn.ConvTranspose1d(4, 2, 2, 1, 0, 1, dilation=2)), SEQUENCES),
    "transposed 2d": (lambda: stack(nn.ConvTranspose2d(4, 6, 3, 2, (1, 0), 1, groups=2)), IMAGES),
    "transposed 3d": (lambda: stack(nn.ConvTranspose3d(4, 2, 2, (1, 2, 1), 1)), VOLUMES),
    "called twice": (lambda: net(lambda m, x: m.a(m.a(x).tanh()), a=linear()), VECTORS),
    "conv twice": (lambda: net(lambda m, x: m.a(m.a(x).tanh()), a=nn.Conv2d(4, 4, 2)), IMAGES),
    "tied": (tied, TOKENS),
    "tied transposed": (lambda: net(lambda m, x: m.a(x).tanh() @ m.a.weight, a=linear()), VECTORS),
    "hugging face linear": (lambda: stack(Conv1D()), SEQUENCES),
    "attention": (lambda: net(attend, attention=attention()), SEQUENCES),
    "cross attention": (
        lambda: net(lambda m, x: m.attention(x[:, :2], x, x.sin())[0], attention=attention()),
        SEQUENCES,
    ),
    "encoder": (encoder, SEQUENCES),
    "bare": (
        lambda: net(
            lambda m, x: (x * m.gain - m.shift) / m.temperature.exp() + m.gain,
            gain=torch.randn(4),
            shift=torch.randn(4, 1),
            temperature=torch.tensor(0.3),
        ),
        SEQUENCES,
    ),
    "class token": (
        lambda: net(
            lambda m, x: torch.cat([m.token.expand(len(x), 1, 4), x], 1), token=torch.randn(1, 1, 4)
        ),
        SEQUENCES,
    ),
    "repeated token": (
        lambda: net(
            lambda m, x: torch.cat([m.token.repeat(len(x), 1, 1), x], 1), token=torch.randn(1, 2, 4)
        ),
        SEQUENCES,
    ),
    "cosine classifier": (
        lambda: net(
            lambda m, x: F.linear(x, F.normalize(m.w)) * m.scale.clamp(max=9).exp(),
            w=torch.randn(4, 4),
            scale=torch.tensor(0.5),
        ),
        VECTORS,
    ),
    "embedding": (lambda: stack(nn.Embedding(4, 4)), TOKENS),
    "embedding padding": (lambda: stack(nn.Embedding(4, 4, padding_idx=1)), TOKENS),
    "embedding sparse": (lambda: stack(nn.Embedding(4, 4, sparse=True)), TOKENS),
    "position table": (
        lambda: net(
            lambda m, x: x + m.table(torch.arange(4).to(x.device)), table=nn.Embedding(6, 4)
        ),
        SEQUENCES,
    ),
    "position slice": (
        lambda: net(lambda m, x: x + m.table[:4], table=torch.randn(6, 4)),
        SEQUENCES,
    ),
    "shared projection": (
        lambda: net(lambda m, x: x * m.a(m.table), a=linear(), table=torch.randn(4, 4)),
        SEQUENCES,
    ),
    "time-major": (
        lambda: net(
            lambda m, x: m.b(m.a(x.transpose(0, 1))).transpose(0, 1), a=linear(), b=nn.LayerNorm(4)
        ),
        SEQUENCES,
    ),
    "flattened": (
        lambda: net(lambda m, x: m.a(x.reshape(-1, 4)).view(x.shape), a=linear()),
        SEQUENCES,
    ),
    "siamese": (
        lambda: net(lambda m, x: torch.mul(*m.a(torch.cat([x, x.cos()])).chunk(2)), a=linear()),
        VECTORS,
    ),
    "lstm": (
        lambda: net(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(4, 4, 2, batch_first=True)),
        SEQUENCES,
    ),
    "gru": (
        lambda: net(
            lambda m, x: m.rnn(x.transpose(0, 1))[0][-1], rnn=nn.GRU(4, 2, bidirectional=True)
        ),
        SEQUENCES,
    ),
    "checkpoint": (lambda: checkpointed(reentrant=False), SEQUENCES),
    "reentrant checkpoint": (lambda: checkpointed(reentrant=True), SEQUENCES),
    "frozen and unused": (frozen, VECTORS),
    "weight norm": (lambda: stack(parametrizations.weight_norm(linear())), SEQUENCES),
    "pruned": (pruned, VECTORS),
    "subclass": (lambda: stack(Doubled(4, 4)), VECTORS),
    "forward hooks": (hooked, VECTORS),
    "lora": (
        lambda: net(
            lambda m, x: m.a(x) + 2 * m.up(m.down(x)),
            a=linear(),
            down=nn.Linear(4, 2, bias=False),
            up=nn.Linear(2, 4, bias=False),
        ),
        SEQUENCES,
    ),
}

# These need the general path for some parameters, or may.
ODD = {
    "instance norm": (lambda: stack(nn.InstanceNorm2d(4, affine=True)), IMAGES),
    "tiled": (lambda: net(lambda m, x: x * m.w.repeat(len(x), 2), w=torch.randn(1, 2)), VECTORS),
    "bilinear": (lambda: net(lambda m, x: m.a(x, x.sin()), a=nn.Bilinear(4, 4, 4)), VECTORS),
    "embedding bag": (lambda: stack(nn.EmbeddingBag(4, 4)), TOKENS),
    "embedding by frequency": (lambda: stack(nn.Embedding(4, 4, scale_grad_by_freq=True)), TOKENS),
    "einsum": (
        lambda: net(lambda m, x: torch.einsum("bti,tio->bto", x, m.w), w=torch.randn(4, 4, 4)),
        SEQUENCES,
    ),
    "weight first": (lambda: net(lambda m, x: (m.w @ x.T).T, w=torch.randn(4, 4)), VECTORS),
    "scaled addmm": (
        lambda: net(lambda m, x: torch.addmm(m.a.bias, x, m.a.weight, beta=3, alpha=2), a=linear()),
        VECTORS,
    ),
    "weight in the output": (
        lambda: net(lambda m, x: m.a(x) + m.a.weight.square().sum(0), a=linear()),
        VECTORS,
    ),
    "spectral norm": (lambda: stack(parametrizations.spectral_norm(linear())), VECTORS),
    "reversed batch": (
        lambda: net(lambda m, x: m.a(x.flip(0)).flip(0) * m.a(x), a=linear()),
        VECTORS,
    ),
    "features as rows": (
        lambda: net(lambda m, x: m.a(x.T[..., None])[..., 0].T, a=nn.Linear(1, 1)),
        VECTORS,
    ),
    "experts": (lambda: net(experts, a=linear(), b=linear()), SEQUENCES),
    "sorted tokens": (lambda: net(sorted_tokens, a=linear()), SEQUENCES),
    "branch": (
        lambda: net(
            lambda m, x: torch.stack([m.a(v) if v[0] > 0 else m.b(m.a(v)) for v in x]),
            a=linear(),
            b=linear(),
        ),
        VECTORS,
    ),
    "packed sequences": (lambda: net(packed, rnn=nn.GRU(4, 4)), SEQUENCES),
    "custom function": (
        lambda: net(lambda m, x: Cube.apply(m.a(x), m.gain), a=linear(), gain=torch.randn(4)),
        VECTORS,
    ),
    "gradient hook": (lambda: net(gradient_hook, a=linear()), VECTORS),
}

MODELS = FAST | ODD
