"""DeepGEMM as a rival. It compiles for about 10 s for each new shape, and keeps the result on disk.

Its time includes a kernel that transposes the scales of A, which a server's quantization would write that way.
../block_scales_against_deepgemm.py times it without.
"""

from _peer import library, tensors

from tokenspeed_rs import Op, Unsupported, kernel

deep_gemm = library("deep_gemm", "tokenspeed-deepgemm")

# TMA needs rows that start on 16 bytes.
K_ALIGNMENT = 16
N_ALIGNMENT = 8


@kernel(family="gemm", mode="mm", dtypes=["fp8"], device="cuda", supports=["block_scales"])
def deepgemm_mm(op: Op) -> None:
    if not op.shape.get("block_scales"):
        raise Unsupported("needs block scales")
    if op.shape["K"] % K_ALIGNMENT or op.shape["N"] % N_ALIGNMENT:
        raise Unsupported(f"needs K % {K_ALIGNMENT} == 0 and N % {N_ALIGNMENT} == 0")
    a, a_scales, b, b_scales, out = tensors(op.a, op.a_scales, op.b, op.b_scales, op.out)
    deep_gemm.fp8_gemm_nt((a, a_scales), (b, b_scales), out)
