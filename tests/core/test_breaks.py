"""Graph breaks: what cannot be followed by rows runs in torch, and the rest in the kernels."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from pixserve.handlers.compiler.attention import attend
from pixserve.handlers.compiler.graph import Op, Unsupported
from pixserve.handlers.compiler.tracer.assignments import assigned
from tests.core import drawn
from tests.core.running import Planned, assert_close, in_torch, on_cpu, program_of
from tests.networks import conv
from tests.support import by_hand, decibels, load_zoo, photo, result_for


def assert_same(module, image, rows=None):
    return assert_close(Planned(module, image.shape[2:], on_cpu(), rows), module, image)


def functions_of(planned):
    return [node["call"].function for node in planned.graph.nodes if node.op is Op.BREAK]


def rolled_windows(x):
    windows = x.roll((-1, -3), (2, 3)).view(1, 8, 3, 4, 4, 4).permute(0, 2, 4, 3, 5, 1)
    mixed = windows + windows.cumsum(3)
    return mixed.permute(0, 5, 1, 3, 2, 4).reshape(x.shape).roll((1, 3), (2, 3))


def attention_with_a_sorted_softmax(x):
    tokens = functional.normalize(x.flatten(2), dim=-1)
    scores = tokens @ tokens.mT
    scores *= 3
    return (scores.softmax(-1).sort().values @ x.flatten(2)).view_as(x)


def overlapping_windows(x):
    keys = functional.unfold(x, 6, stride=4, padding=1).view(8, 36, 12).permute(2, 0, 1)
    queries = x.view(8, 3, 4, 4, 4).permute(1, 3, 2, 4, 0).reshape(12, 16, 8)
    mixed = (queries @ keys).softmax(-1) @ keys.mT
    return x + mixed.view(3, 4, 4, 4, 8).permute(4, 0, 2, 1, 3).reshape(x.shape)


def in_place_after_a_break(x):
    flipped = x.flip(2)
    flipped[:, 2:5] *= 2
    return flipped.relu_()


def in_place_through_a_whole_slice(x):
    flipped = x.flip(2)
    torch.ops.aten.slice(flipped, 0)[:, 2:5] *= 2
    return flipped


def one_hot_by_hand(x):
    codes = torch.zeros(12 * 16, 8)
    codes.scatter_(1, x.flatten(2)[0].argmax(0)[:, None], 1)
    return (codes @ torch.eye(8)).T.reshape(x.shape)


def written_under_masks(x):
    own, shifted = torch.zeros(x.shape), x + 1
    own[x > 0] = 2 - torch.sqrt(x[x > 0]) ** 3 % 1
    shifted[own == 0] *= x[own == 0] / 3
    shifted[shifted > 1.2] = 0.5
    return shifted + own


def copied_under_masks(x):
    own, above, other = x.flip(2), x > 0, x.flip(3)
    own[above] = other[above]
    other[above.flip(2)] = own[above]
    rows = above[..., 0]
    own[rows] = x[rows]
    return own + other


def assigned_in_parts(x):
    flipped = x.flip(2)
    flipped[..., :3, :] = x[..., 4:7, :]
    between = flipped.cumsum(3)  # which runs last, and must not see what follows
    flipped[:, 1, 2] = 0.5
    flipped[..., [1, 5]] = x[..., :2]
    return flipped + between


def sorted_and_put_back(x):
    values, order = x.flatten(2)[0].sort()
    back = torch.zeros_like(order)
    for channel in range(8):
        back[channel, order[channel]] = torch.arange(12 * 16)
    return values.cumsum(1).gather(1, back).view_as(x)


def a_rolled_residual(x):
    rolled = x.roll((2, 3), (2, 3))
    return (functional.max_pool2d(rolled.flip(1), 3, 1, 1) + rolled) * x + rolled


@pytest.mark.parametrize("rows", [None, 5])
@pytest.mark.parametrize(
    "unusual",
    [
        lambda x: x.flip(2),
        lambda x: x.transpose(2, 3),
        lambda x: x[:, :, ::2],
        lambda x: x / x.max(),
        lambda x: x * x.amax((2, 3), keepdim=True),
        lambda x: x - x.mean(2, keepdim=True),
        lambda x: x * (x.cumsum(3) > 0),
        lambda x: torch.cat([x[:, :3], x[:, 3:].flip(3)], 1),
        lambda x: x + torch.fft.irfft2(torch.fft.rfft2(x) * 1j, x.shape[2:]),
        lambda x: functional.pad(x, (1, 1, 1, 1), "circular"),
        lambda x: functional.conv2d(x, x.mean((2, 3)).view(8, 1, 1, 1), groups=8),
        rolled_windows,
        attention_with_a_sorted_softmax,
        overlapping_windows,
        in_place_after_a_break,
        in_place_through_a_whole_slice,
        one_hot_by_hand,
        written_under_masks,
        copied_under_masks,
        assigned_in_parts,
        lambda x: functional.unfold(x, (3, 2), (2, 1), (2, 0), (1, 2)).view(1, 8, -1, 16),
        sorted_and_put_back,
        a_rolled_residual,
        lambda x: x + x.roll(2, 2),
        lambda x: torch.cat([x[:, :3], x[:, 3:].roll((-14, 5), (2, 3))], 1),
        lambda x: x.flatten(2).softmax(2).view_as(x),
    ],
)
def test_the_kernels_run_the_layers_round_a_break(unusual, rows):
    torch.manual_seed(0)
    first, last, image = conv(3, 8), conv(8, 3), torch.rand(1, 3, 12, 16)
    planned = assert_same(lambda x: last(unusual(first(x))), image, rows)
    assert planned.program.breaks and len(planned.convolutions) == 2


@pytest.mark.parametrize("tokens", [(24, 64), (1, 1536), (2, 3, 256), (1536, 1)])
def test_linear_layers_after_a_break_run_on_the_kernels(tokens):
    torch.manual_seed(0)
    mlp = nn.Sequential(nn.Linear(3, 20), nn.ReLU(), nn.LayerNorm(20), nn.Linear(20, 3))

    def forward(x):
        scrambled = x.flip(2).reshape(*tokens, 3)
        return (mlp(scrambled) + scrambled).cumsum(-2).reshape(x.shape)

    planned = assert_same(forward, torch.rand(1, 3, 32, 48))
    assert len(planned.convolutions) == 2


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "on_the_kernels"),
    [(3, 1, 1, 2), (5, 1, 2, 2), (1, 1, 0, 2), (3, 2, 1, 0), (3, 1, 0, 0)],
)
def test_a_batch_of_patches_after_a_break_runs_on_the_kernels(
    kernel, stride, padding, on_the_kernels
):
    torch.manual_seed(0)
    first, last = (nn.Conv2d(*sizes, kernel, stride, padding) for sizes in [(3, 9), (9, 3)])

    def forward(x):
        patches = functional.unfold(x, 8, stride=4).mT.reshape(-1, 3, 8, 8)
        return last(first(patches).relu()).transpose(0, 1).flatten(1, 2).flip(1)[None]

    planned = assert_same(forward, torch.rand(1, 3, 12, 16), rows=7)
    assert len(planned.convolutions) == on_the_kernels


def demodulated(weight, style):
    weight = weight * style.view(1, 1, -1, 1, 1)
    return weight.mul_(weight.square().sum((2, 3, 4), keepdim=True).rsqrt())


@pytest.mark.parametrize(
    ("modulate", "is_on_the_kernels"),
    [
        (demodulated, True),
        (lambda weight, style: style.view(-1, 1, 1) * weight, True),
        (lambda weight, style: weight[0] * style.view(-1, 1, 1, 1), True),
        (lambda weight, style: weight * style.view(-1, 1), False),
        (lambda weight, style: weight * style.view(-1, 1, 1) + 0.1, False),
        (lambda weight, style: (weight * style.view(-1, 1, 1)).transpose(1, 2), False),
        (lambda weight, style: weight[:, :, :1] * style.view(-1, 1, 1), False),
    ],
)
@pytest.mark.parametrize("pool", [torch.mean, torch.amax])
@pytest.mark.parametrize("bias", [lambda _: None, lambda _: torch.arange(3.0), torch.cos])
def test_a_modulated_convolution_gets_fixed_weights(modulate, is_on_the_kernels, pool, bias):
    torch.manual_seed(0)
    weight = torch.randn(1, 3, 3, 3, 3)

    def forward(x):
        style = pool(x * torch.arange(1.0, 4).view(3, 1, 1), (0, 2, 3))
        own = modulate(weight, style).reshape(3, 3, 3, 3)
        return functional.conv2d(x.flip(2), own, bias(style), (1, 2), 1)

    planned = assert_same(forward, torch.rand(1, 3, 12, 16))
    assert bool(planned.convolutions) == is_on_the_kernels


BIAS = torch.linspace(-2, 2, 48)


@pytest.mark.parametrize(
    ("weigh", "is_fused"),
    [
        (lambda scores: scores.softmax(-1), True),
        (lambda scores: functional.dropout(scores.softmax(-1), 0.5, training=False), True),
        (lambda scores: (scores * 3 / 2 + BIAS).softmax(scores.ndim - 1), True),
        (lambda scores: scores.mul_(3).add_(BIAS * torch.ones(192, 1)).softmax(-1), True),
        (lambda scores: ((scores + BIAS) * 3).softmax(-1), False),
        (lambda scores: torch.add(scores, BIAS, alpha=2).softmax(-1), False),
        (lambda scores: (scores * -3).softmax(-1), False),
        (lambda scores: scores.softmax(-1) * 2, False),
        (lambda scores: scores.softmax(-2), False),
    ],
)
@pytest.mark.parametrize(("batch", "depths"), [((2,), (4, 4)), ((1, 2), (2, 4)), ((2, 1), (4, 3))])
def test_attention_in_a_break_never_stores_its_scores(weigh, is_fused, batch, depths):
    torch.manual_seed(0)
    first = conv(3, 8)

    def forward(x):
        tokens = 3 * first(x).flip(2).reshape(*batch, 4, 192).mT
        queries, few = tokens[..., : depths[0]], tokens[..., ::4, :]
        mixed = weigh(queries @ few[..., -depths[0] :].mT) @ few[..., : depths[1]]
        return mixed.mT.reshape(1, -1, 12, 16)

    planned = assert_same(forward, torch.rand(1, 3, 12, 16))
    assert (attend in functions_of(planned)) == is_fused


@given(st.data(), st.integers(3, 20), st.integers(3, 20), st.none() | st.integers(1, 9))
def test_random_graphs_with_breaks(data, height, width, rows):
    torch.manual_seed(0)
    assert_same(drawn.BrokenTangle(data.draw), torch.rand(1, 3, height, width), rows)


def overwrites_some_rows(x):
    doubled = x * 2
    doubled[:, :, :3] = 0
    return doubled


def assigns_through_a_view(x):
    flipped = x.flip(2)
    flipped[0][:, :3] = 0
    return flipped


def reads_a_view_after_an_assignment(x):
    view = (flipped := x.flip(2))[:, :, :8]
    flipped[:, :, :3] = 0
    return view


def overwrites_a_view_under_a_mask(x):
    doubled = x * 2
    doubled[0, 0][x[0, 0] > 0.5] = 0
    return doubled


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x if x.flip(2).mean() > 0 else -x,
        lambda x: x * x[x > 0.5].mean(),
        lambda x: x.flip(2).as_strided(x.shape, (0, 1, 3, 48)),
        lambda x: x * len(x[x > 0.5]),
        lambda x: x * torch.numel(x[x > 0.5]) if torch.any(x[x > 2]) else x,
        overwrites_some_rows,
        assigns_through_a_view,
        reads_a_view_after_an_assignment,
        overwrites_a_view_under_a_mask,
    ],
)
def test_what_a_recording_would_get_wrong_is_refused(forward):
    with pytest.raises(Unsupported):
        program_of(forward, 16, 16)


def test_filling_a_picture_row_by_row_copies_it_once():
    def forward(x):
        result = x.flip(2)
        for row in range(16):
            result[:, :, row] = x[:, :, row] * row
        return result

    planned = assert_same(forward, torch.rand(1, 3, 16, 16))
    assert functions_of(planned).count(assigned) == 1


def test_noise_is_drawn_anew_for_each_picture():
    image = torch.rand(1, 3, 64, 64)
    planned = Planned(lambda x: x + x.new_empty(1, 1, 64, 64).normal_(), (64, 64), in_torch())
    first, second = (planned(image) - image for _ in range(2))
    assert [first.std(), (first - second).std()] == pytest.approx([1, 2**0.5], abs=0.1)


@pytest.mark.parametrize("reads_weights", [False, True])
@pytest.mark.parametrize("in_a_break", [False, True])
def test_the_weights_of_multihead_attention_cost_nothing_unless_read(reads_weights, in_a_break):
    def forward(x):
        tokens = first(x.flip(2))
        tokens = (tokens.flip(3) if in_a_break else tokens).flatten(2).permute(2, 0, 1)
        mixed, weights = attention(tokens, tokens, tokens)
        mixed = mixed * weights.amax(2).T[..., None] if reads_weights else mixed
        return mixed.permute(1, 2, 0).reshape(1, 8, 6, 5)

    first, attention = conv(3, 8), nn.MultiheadAttention(8, 2).eval()
    planned, image = Planned(forward, (6, 5), on_cpu()), torch.rand(1, 3, 6, 5)
    with torch.inference_mode(), torch.profiler.profile() as profile:
        planned(image)
    assert ("aten::softmax" in {event.name for event in profile.events()}) == reads_weights
    assert_same(forward, image)


def test_a_long_break_keeps_few_tensors_and_can_be_put_aside():
    def forward(x):
        for _ in range(1200):
            x = x.flip(3)
        return x

    held, planned = [], Planned(forward, (4, 4), on_cpu())
    planned(
        torch.rand(1, 3, 4, 4), lambda run: held.append(sum(node.op is Op.BREAK for node in run))
    )
    assert len(held) > 1200 and max(held) == 2


def test_a_constant_that_a_network_keeps_stays_a_plain_tensor():
    class Keeps(nn.Module):
        mean = torch.tensor(0.4)

        def forward(self, x):
            self.mean = self.mean.type_as(x := x.flip(2))
            return x - self.mean

    assert_same(module := Keeps(), torch.rand(1, 3, 4, 4))
    assert type(module.mean) is torch.Tensor


def test_a_network_with_breaks_gets_the_kernels_whole_and_in_tiles(tmp_path):
    module, pipeline = load_zoo("Attention", tmp_path, memory_mb=16, runtime="native", tiles=True)
    for size, fit, least in ((32, 32), "whole", 55), ((200, 300), "tiles", 35):
        result = result_for(pipeline, photo(*size))
        assert result.notes["Fit"].startswith(fit) and result.notes["Runtime"].startswith("native")
        assert decibels(result.rgb, by_hand(module, photo(*size))) > least
