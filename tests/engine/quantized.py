"""Random matrices in each format of quantized safetensors: their tensors, and their values."""

from functools import partial

import torch

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _words(fields, bits, order=None):
    """Packs the last axis into 32-bit words, lowest field first."""
    fields = fields.unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (fields << bits * torch.arange(32 // bits)).sum(-1).to(torch.int32)


def _integers(shape, bits, group, symmetric, dtype=torch.float16):
    grid = shape[0], shape[1] // (group or shape[1])
    codes, scales = torch.randint(2**bits, shape), ((torch.rand(grid) + 1) / 2**bits / 3).to(dtype)
    zeros = torch.full(grid, 2 ** (bits - 1)) if symmetric else torch.randint(5, 11, grid) << bits - 4
    values = (codes.unflatten(1, (grid[1], -1)) - zeros[..., None]) * scales[..., None].float()
    return codes, scales, zeros, values.flatten(1)


def awq(shape):
    codes, scales, zeros, values = _integers(shape, 4, 64, symmetric=False)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {
        "qweight": _words(codes.T, 4, order),
        "qzeros": _words(zeros.T, 4, order),
        "scales": scales.T,
    }, values


def gptq(shape, bits=4, group=32, symmetric=True, less=1):
    codes, scales, zeros, values = _integers(shape, bits, group, symmetric)
    return {
        "qweight": _words(codes, bits).T,
        "qzeros": _words(zeros.T - less, bits),
        "scales": scales.T,
        "g_idx": (torch.arange(shape[1]) // (group or shape[1])).to(torch.int32),
        "bias": torch.zeros(shape[0], dtype=torch.float16),
    }, values


def packed(shape, bits=4, group=16, symmetric=True):
    codes, scales, zeros, values = _integers(shape, bits, group, symmetric, torch.bfloat16)
    tensors = {
        "weight_packed": _words(codes, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor(shape),
    }
    return tensors | ({} if symmetric else {"weight_zero_point": _words(zeros.T, bits).T}), values


def int8(shape):
    codes, scales, _, values = _integers(shape, 8, None, symmetric=True, dtype=torch.float32)
    return {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}, values


def fp8(shape):
    codes, scales = torch.randn(shape).to(torch.float8_e4m3fn), (torch.rand(shape[0], 1) + 1) / 12
    return {"weight": codes, "weight_scale": scales, "input_scale": torch.ones(1)}, codes.float() * scales


def fp8_scaled_by(shape, grid):
    """`grid` is the shape of the scales: () or (1,) for the whole matrix, or -1 for a vector by row."""
    codes = torch.randn(shape).to(torch.float8_e4m3fn)
    scales = (torch.rand(shape[:1] if grid == -1 else grid) + 1) / 12
    return {"weight": codes, "weight_scale": scales}, codes.float() * scales.reshape(-1, 1)


def modelopt_mixed(shape):
    """The experts, which are the only matrices of width 128, are NVFP4, and attention is fp8."""
    return nvfp4(shape, modelopt=True) if 128 in shape else fp8_scaled_by(shape, ())


def auto_round(shape, **settings):
    """The experts have 4 bits, and attention has 8 if it is symmetric."""
    tensors, values = gptq(shape, **settings or {"bits": 4 if 128 in shape else 8})
    return {name: tensors[name] for name in ("qweight", "qzeros", "scales")}, values


def _fp4(shape, scales):
    codes = torch.randint(16, shape)
    values = FP4[codes] * scales.repeat_interleave(shape[1] // scales.shape[1], 1)
    return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8), values


def mxfp4(shape):
    exponents = torch.randint(121, 124, (shape[0], shape[1] // 32))
    codes, values = _fp4(shape, 2.0 ** (exponents - 127))
    return {"weight_packed": codes, "weight_scale": exponents.to(torch.uint8)}, values


def nvfp4(shape, modelopt=False):
    scales = (torch.rand(shape[0], shape[1] // 16) * 300 + 100).to(torch.float8_e4m3fn)
    whole = torch.rand(()) / 1e4 + 1e-4 if modelopt else torch.rand(1) * 1e3 + 6e3
    codes, values = _fp4(shape, scales.float() * whole if modelopt else scales.float() / whole)
    names = ("weight", "weight_scale_2", "input_scale")
    if not modelopt:
        names = ("weight_packed", "weight_global_scale", "input_global_scale")
    return dict(zip(names, (codes, whole, whole), strict=True)) | {"weight_scale": scales}, values


def compressed(stored_as, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": stored_as, "config_groups": groups}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False}
INT4 = compressed("pack-quantized", type="int", num_bits=4)
INT8 = compressed("pack-quantized", type="int", num_bits=8)
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int", "sym": True}
MIXED = {
    "quant_method": "modelopt",
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {"self_attn": {"quant_algo": "FP8"}, "experts": {"quant_algo": "W4A16_NVFP4"}},
}
FORMATS = {
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}),
    "gptq": (gptq, GPTQ),
    "gptq with zero points": (partial(gptq, symmetric=False), GPTQ),
    "gptq v2": (partial(gptq, symmetric=False, less=0), GPTQ | {"checkpoint_format": "gptq_v2"}),
    "gptq, 8 bits by row": (
        partial(gptq, bits=8, group=None),
        GPTQ | {"bits": 8, "group_size": -1, "desc_act": True},
    ),
    "compressed, 4 bits": (packed, INT4),
    "compressed, with zero points": (partial(packed, group=32, symmetric=False), INT4),
    "compressed, 8 bits": (partial(packed, bits=8, group=64), INT8),
    "compressed int8": (int8, compressed("int-quantized", type="int", num_bits=8)),
    "compressed fp8": (fp8, compressed("float-quantized", type="float", num_bits=8)),
    "compressed mxfp4": (mxfp4, compressed("mxfp4-pack-quantized", type="float", num_bits=4)),
    "compressed nvfp4": (nvfp4, compressed("nvfp4-pack-quantized", type="float", num_bits=4)),
    "modelopt nvfp4": (partial(nvfp4, modelopt=True), {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
}
# Other names and mixes for the same encodings, which therefore need not be run again.
SPELLINGS = {
    "fp8, one scale": (
        partial(fp8_scaled_by, grid=()),
        {"quant_method": "fp8", "activation_scheme": "static"},
    ),
    "fp8, one scale in a vector": (partial(fp8_scaled_by, grid=(1,)), {"quant_method": "fp8"}),
    "fp8, one scale beside blocks": (
        partial(fp8_scaled_by, grid=(1, 1)),
        {"quant_method": "fp8", "weight_block_size": [16, 16]},
    ),
    "fbgemm's fp8": (fp8, {"quant_method": "fbgemm_fp8"}),
    "modelopt's fp8 by row": (partial(fp8_scaled_by, grid=-1), {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}),
    "modelopt's mix": (modelopt_mixed, MIXED),
    "auto-round": (
        auto_round,
        AUTO_ROUND | {"packing_format": "auto_round:auto_gptq", "extra_config": {"self_attn": {"bits": 8}}},
    ),
    "auto-round with zero points": (
        partial(auto_round, symmetric=False, less=0),
        AUTO_ROUND | {"packing_format": "auto_round", "sym": False},
    ),
    "auto-round as awq": (awq, AUTO_ROUND | {"backend": "auto_round:awq"}),
}
