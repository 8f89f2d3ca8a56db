"""cuDNN's attention as a rival, by its own front end. That takes a paged cache and a given output; SDPA does not."""

import functools
from typing import Any

from _peer import is_even_batch, library, softmax_scale, tensors, torch

from tokenspeed_rs import Op, Unsupported, kernel

cudnn = library("cudnn", "nvidia-cudnn-frontend")


@functools.cache
def handle() -> Any:
    return cudnn.create_handle()


class Plan:
    """A built graph of one attention, for operands of given layouts."""

    def __init__(self, inputs: dict[str, Any], out: Any, options: dict[str, object]) -> None:
        compute = cudnn.data_type.FLOAT
        self.graph = cudnn.pygraph(handle=handle(), intermediate_data_type=compute, compute_data_type=compute)
        self.inputs = {
            name: self.graph.tensor(dim=list(tensor.shape), stride=list(tensor.stride()), data_type=tensor.dtype)
            for name, tensor in inputs.items()
        }
        self.out, _ = self.graph.sdpa(**self.inputs, **options, generate_stats=False)
        self.out.set_output(True).set_dim(list(out.shape)).set_stride(list(out.stride())).set_data_type(out.dtype)
        try:
            self.graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        except cudnn.cudnnGraphNotSupportedError as error:
            raise Unsupported(str(error)) from error
        self.workspace = torch.empty(self.graph.get_workspace_size(), dtype=torch.uint8, device=out.device)

    def run(self, inputs: dict[str, Any], out: Any) -> None:
        buffers = {self.inputs[name]: tensor for name, tensor in inputs.items()}
        cudnn.set_stream(handle=handle(), stream=torch.cuda.current_stream().cuda_stream)
        self.graph.execute(buffers | {self.out: out}, self.workspace, handle=handle())


plans: dict[object, Plan] = {}


def attend(inputs: dict[str, Any], out: Any, **options: object) -> None:
    """Operands are [batch, heads, tokens, head size], with any strides."""
    layouts = tuple((name, tensor.shape, tensor.stride(), tensor.dtype) for name, tensor in inputs.items())
    key = (layouts, out.stride(), tuple(options.items()))
    if key not in plans:
        plans[key] = Plan(inputs, out, options)
    plans[key].run(inputs, out)


@kernel(family="attention", mode="mha_prefill", dtypes=["fp16", "bf16"], device="cuda", supports=["scale"])
def cudnn_prefill(op: Op) -> None:
    if not is_even_batch(op):
        raise Unsupported("needs sequences of one length, or offsets in a form of its own")
    packed = tensors(op.q, op.k, op.v, op.out)
    q, k, v, out = (tensor.unflatten(0, (op.shape["batch_size"], -1)).transpose(1, 2) for tensor in packed)
    attend({"q": q, "k": k, "v": v}, out, attn_scale=softmax_scale(op), diagonal_band_right_bound=0)


@functools.cache
def one_query_each(batch: int) -> Any:
    return torch.ones(batch, 1, 1, 1, dtype=torch.int32, device="cuda")


@kernel(family="attention", mode="decode", dtypes=["fp16", "bf16"], device="cuda", supports=["scale"])
def cudnn_decode(op: Op) -> None:
    q, k_cache, v_cache, page_table, lengths, out = tensors(
        op.q, op.k_cache, op.v_cache, op.page_table, op.seq_lens, op.out
    )
    batch, pages_per_sequence = page_table.shape
    table = page_table.view(batch, 1, pages_per_sequence, 1)
    inputs = {
        "q": q[:, :, None],
        "k": k_cache.transpose(1, 2),
        "v": v_cache.transpose(1, 2),
        "paged_attention_k_table": table,
        "paged_attention_v_table": table,
        "seq_len_q": one_query_each(batch),
        "seq_len_kv": lengths.view(batch, 1, 1, 1),
    }
    capacity = pages_per_sequence * op.shape["page_size"]
    options = {"attn_scale": softmax_scale(op), "use_padding_mask": True, "paged_attention_max_seq_len_kv": capacity}
    attend(inputs, out[:, :, None], **options)
