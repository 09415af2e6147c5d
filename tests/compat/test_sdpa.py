"""foveal.scaled_dot_product_attention against torch's, and patch_sdpa under real models."""

import copy

import pytest
import torch
from peer_support import assert_agree, compiled, leaves, passes
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close

import foveal
from foveal import scaled_dot_product_attention as ours

theirs = torch._C._nn.scaled_dot_product_attention

SHAPES = {
    "2-D": ((5, 8), (7, 8), (7, 6)),
    "3-D": ((3, 5, 8), (3, 7, 8), (3, 7, 6)),
    "4-D": ((2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8)),
    "5-D": ((2, 2, 3, 7, 8), (2, 2, 3, 5, 8), (2, 2, 3, 5, 6)),
    "shared keys": ((2, 3, 5, 8), (7, 8), (7, 6)),
    "shared queries": ((5, 8), (2, 3, 7, 8), (2, 3, 7, 6)),
    "crossed": ((2, 1, 3, 5, 8), (4, 1, 7, 8), (2, 1, 3, 7, 6)),
    "grouped": ((2, 6, 5, 8), (2, 2, 7, 8), (2, 2, 7, 6)),
    "grouped unevenly": ((2, 12, 5, 8), (2, 2, 7, 8), (1, 3, 7, 6)),
    "no keys": ((2, 3, 5, 8), (2, 3, 0, 8), (2, 3, 0, 8)),
}


@pytest.mark.parametrize("name", SHAPES)
def test_shapes_broadcast_and_mask_as_in_torch(name):
    q, k, v = tensors = leaves(*SHAPES[name])
    common = {"enable_gqa": name.startswith("grouped")}
    rows, columns = q.shape[-2], k.shape[-2]
    (bias,) = leaves((*q.shape[-3:-2], 1, columns))
    visible = torch.rand(rows, columns) < 0.6
    visible[1] = False
    for arguments in ({}, {"is_causal": True, "scale": 0.3}, {"attn_mask": visible}, {"attn_mask": bias}):
        inputs = tensors + [bias] * (arguments.get("attn_mask") is bias)
        found, expected = (f(q, k, v, **arguments, **common) for f in (ours, theirs))
        assert_agree(found, expected, inputs) if columns else assert_close(found, expected)


def test_a_mask_with_three_axes_is_read_per_head():
    q, k, v, bias = tensors = leaves(*[(3, 3, 5, 8)] * 3, (3, 5, 5))
    assert_agree(ours(q, k, v, bias), theirs(q, k, v, bias), tensors)


def test_a_mask_and_is_causal_both_apply():
    q, k, v = tensors = leaves(*SHAPES["4-D"])
    visible = torch.rand(5, 7) < 0.7
    assert_agree(ours(q, k, v, visible, is_causal=True), theirs(q, k, v, visible.tril()), tensors)


@pytest.mark.parametrize("make", [causal_upper_left, causal_lower_right])
def test_causal_bias_objects(make):
    q, k, v = tensors = leaves(*SHAPES["4-D"])
    bias = make(5, 7)
    expected = theirs(q, k, v, bias._materialize())
    assert_agree(ours(q, k, v, bias), expected, tensors)
    with foveal.patch_sdpa():  # a name imported before the patch must still understand the object
        assert_agree(theirs(q, k, v, bias), expected, tensors)
    with pytest.raises(ValueError, match="only one of them"):
        ours(q, k, v, bias, is_causal=True)


def test_dropout_follows_torchs_generator():
    q, k = torch.zeros(2, 1, 4, 64, 64).unbind()
    identity = torch.eye(64).expand(1, 4, 64, 64)
    torch.manual_seed(1)
    first, second = (ours(q, k, identity, dropout_p=0.25) for _ in range(2))
    torch.manual_seed(1)
    assert torch.equal(ours(q, k, identity, None, 0.25), first) and not torch.equal(first, second)
    assert abs((first == 0).float().mean() - 0.25) < 0.02
    assert_close(first.max(), torch.tensor(1 / 64 / 0.75))


def test_jagged_tensors_are_packed_sequences():
    q, k, v = tensors = leaves((9, 4, 8), (12, 2, 8), (12, 2, 6))
    of_q, of_k = torch.tensor([0, 2, 9]), torch.tensor([0, 7, 12])
    nest = lambda x, offsets: torch.nested.nested_tensor_from_jagged(x, offsets).transpose(1, 2)
    nested = nest(q, of_q)
    out = ours(nested, nest(k, of_k), nest(v, of_k), is_causal=True, enable_gqa=True)
    assert out.shape == (*nested.shape[:3], 6)
    pieces = zip(q.split([2, 7]), k.split([7, 5]), v.split([7, 5]), strict=True)
    expected = [theirs(*(x.transpose(0, 1) for x in qkv), is_causal=True, enable_gqa=True) for qkv in pieces]
    assert_agree(out.values(), torch.cat(expected, 1), tensors)


@pytest.mark.parametrize(
    ("shapes", "arguments", "error", "words"),
    [
        (((8,), (7, 8), (7, 8)), {}, ValueError, r"each must be \[..., seq, dim\]"),
        (SHAPES["grouped"], {}, ValueError, "pass enable_gqa=True"),
        (((2, 5, 8), (4, 7, 8), (4, 7, 8)), {"enable_gqa": True}, ValueError, "must divide"),
        (((2, 1, 5, 8), (3, 1, 7, 8), (3, 1, 7, 8)), {}, ValueError, "batch axes must broadcast"),
        (SHAPES["4-D"], {"attn_mask": torch.ones(2, 5, 7)}, ValueError, r"must broadcast to \[2, 3, 5, 7\]"),
        (SHAPES["4-D"], {"attn_mask": torch.ones(5, 7).long()}, TypeError, "attn_mask is torch.int64"),
        (SHAPES["4-D"], {"attn_mask": causal_lower_right(4, 7)}, ValueError, "is for 4 queries"),
        (SHAPES["4-D"], {"dropout_p": 1.5}, ValueError, "dropout is 1.5"),
    ],
)
def test_mistakes_raise(shapes, arguments, error, words):
    with pytest.raises(error, match=words):
        ours(*leaves(*shapes), **arguments)


def test_a_patched_call_compiles_once_for_all_sizes():
    def function(q, k, v, bias):
        return functional.scaled_dot_product_attention(q, k, v, attn_mask=bias, enable_gqa=True)

    run = compiled(function, dynamic=True)
    for n, (batch, seq) in enumerate([(3, 5), (7, 9)]):
        tensors = leaves((batch, 4, seq, 8), (1, 2, seq + 6, 8), (1, 2, seq + 6, 8), (seq, seq + 6))
        stance = torch.compiler.set_stance("fail_on_recompile" if n else "default")
        with stance, foveal.patch_sdpa(), passes() as seen:
            out = run(*tensors)
        assert len(seen) == 1
        assert_agree(out, function(*tensors), tensors)


def test_the_patch_nests_and_is_undone():
    state = lambda: (functional.scaled_dot_product_attention, torch.backends.mha.get_fastpath_enabled())
    patch = foveal.patch_sdpa()
    try:
        with pytest.raises(KeyError), foveal.patch_sdpa():
            raise KeyError
        assert state() == (ours, False)
    finally:
        patch.close()
    assert state() == (theirs, True)


def check_model(model, call, layers):
    """The patched model has the same outputs and gradients, and each layer runs foveal in both passes."""
    model = model.double()
    stock = copy.deepcopy(model)
    expected = call(stock)
    upstream = torch.randn_like(expected)
    expected.backward(upstream)
    with foveal.patch_sdpa(), passes() as seen:
        out = call(model)
        out.backward(upstream)
    assert len(seen) == 2 * layers
    assert_close(out, expected)
    assert_close([p.grad for p in model.parameters()], [p.grad for p in stock.parameters()])


def test_multihead_attention():
    x, memory = leaves((2, 5, 16), (2, 7, 16))
    padding = torch.arange(7) >= torch.tensor([[7], [4]])
    arguments = {
        "key_padding_mask": padding,
        "attn_mask": torch.ones(5, 7).triu(2).bool(),
        "need_weights": False,
    }
    layer = torch.nn.MultiheadAttention(16, 2, batch_first=True)
    check_model(layer, lambda layer: layer(x, memory, memory, **arguments)[0], 1)


def test_an_encoder_leaves_its_fast_path():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    encoder, x = torch.nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 16)
    with torch.no_grad():
        expected = encoder(x)
        with foveal.patch_sdpa(), passes() as seen:
            assert_close(encoder(x), expected)
    assert len(seen) == 2


def test_timm():
    models = pytest.importorskip("timm.models")
    images = torch.randn(2, 3, 32, 32, dtype=torch.float64)
    sizes = {"img_size": 32, "embed_dim": 16, "num_classes": 3}
    vit = models.VisionTransformer(patch_size=8, depth=2, num_heads=2, **sizes)
    check_model(vit, lambda model: model(images), 2)
    swin = models.SwinTransformer(depths=(2,), num_heads=(2,), window_size=4, drop_path_rate=0.0, **sizes)
    for module in swin.modules():  # off by default for Swin, whose bias has a gradient
        if hasattr(module, "fused_attn"):
            module.fused_attn = True
    check_model(swin, lambda model: model(images), 2)


def test_diffusers():
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(8,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=6,
        attention_head_dim=2,
    )
    latents, text = leaves((2, 4, 6, 6), (2, 5, 6))
    mask = (torch.arange(5) < torch.tensor([[5], [3]])).double()
    check_model(unet, lambda model: model(latents, 3, text, encoder_attention_mask=mask).sample, 4)
