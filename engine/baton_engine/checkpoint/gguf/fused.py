"""Lists the matrices that a converter fused as the separate tensors that they were made from."""

from dataclasses import replace

from baton_engine.checkpoint.gguf.header import Header
from baton_engine.checkpoint.gguf.tensors import Entry

_FUSED_IN_THE_MODEL = ("phi3",)
_GATED_QUERIES = ("qwen35", "qwen35moe", "qwen3next")  # q_proj also has the rows of an output gate


def split_qkv(header: Header) -> Header:
    """Undo `--fuse-qkv`. The result is the same model, with the same fingerprint, as a file without it."""
    architecture, entries = header.metadata["general.architecture"], header.tensors

    def split(name: str, entry: Entry) -> dict[str, Entry]:
        layer, is_fused, suffix = name.partition(".attn_qkv.")
        output = entries.get(f"{layer}.attn_output.weight")  # a Gated DeltaNet layer has none
        if not is_fused or output is None or architecture in _FUSED_IN_THE_MODEL:
            return {name: entry}
        queries = output.shape[-1] * (2 if architecture in _GATED_QUERIES else 1)
        keys, odd_row = divmod(entry.shape[0] - queries, 2)
        spans = {"q": (0, queries), "k": (queries, keys), "v": (queries + keys, keys)}
        row_bytes = entry.size // entry.shape[0]
        pieces = {
            f"{layer}.attn_{part}.{suffix}": Entry(
                entry.type, [rows, *entry.shape[1:]], entry.start + first * row_bytes, rows * row_bytes
            )
            for part, (first, rows) in spans.items()
        }
        # What cannot be split stays, and is refused by name as a tensor that the model has no place for.
        return {name: entry} if keys <= 0 or odd_row or pieces.keys() & entries.keys() else pieces

    parts = [
        part._replace(tensors=dict(each for item in part.tensors.items() for each in split(*item).items()))
        for part in header.parts
    ]
    return replace(header, parts=parts)
