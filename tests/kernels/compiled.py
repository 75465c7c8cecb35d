"""Finds faults in a compiled Triton kernel without running it, from its IR and its SASS."""

import re
import subprocess
import tempfile

import triton

MOST_INSTRUCTIONS = 5  # for each weight of up to 4 bits


def bounds_only(ttir):
    """List the variables that a loop carries only to be the bounds of inner loops.

    Triton 3.6 and 3.7 treat such a variable as dead, and keep its first value.
    """
    lines = [line.split(" loc(")[0] for line in ttir.splitlines()]
    found = []
    for at, header in enumerate(lines):
        if carried := re.search(r"scf\.for .* iter_args\((.*?)\) ->", header):
            indent = header[: len(header) - len(header.lstrip())]
            body = lines[at + 1 : next(n for n in range(at, len(lines)) if lines[n].startswith(indent + "}"))]
            for name in re.findall(r"(%\w+) =", carried[1]):
                uses = [line for line in body if re.search(rf"{name}\b", line)]
                if uses and all(
                    "scf.for" in use and not re.search(rf"iter_args.*{name}\b", use) for use in uses
                ):
                    found.append(name)
    return found


def inner_loops(kernel):
    """Return the SASS of each innermost loop that multiplies."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", listing)}
    # A loop ends in a conditional jump, or in a conditional call that steps over a plain jump.
    back = r"(?:^@.*BRA|BRA.* !?U?P\d,|@.*CALL.*;BRA).* 0x([0-9a-f]+)"
    pairs = {
        at: f"{code[at - 16]};{text}" if "CALL" in code.get(at - 16, "") else text
        for at, text in code.items()
    }
    jumps = ((re.search(back, text), at) for at, text in pairs.items())
    loops = sorted((range(int(jump[1], 16), at + 16, 16) for jump, at in jumps if jump), key=len)
    on_tensor_cores = r"(?<!\.)MMA"  # HFMA2.MMA only loads a constant
    multiplies = (
        on_tensor_cores if any(re.search(on_tensor_cores, text) for text in code.values()) else "FFMA"
    )
    counts = {loop: sum(bool(re.search(multiplies, code[at])) for at in loop) for loop in loops}
    inner = []
    for loop in loops:
        nested = [other for other in inner if other.start in loop]
        # Attention's loop over keys has one inside it only where a head is multiplied in parts.
        if (
            counts[loop] >= (64 if multiplies == "FFMA" else 1)
            and not any("EX2" in code[at] for other in nested for at in other)
            and (not nested or kernel.name == "_attend")
        ):
            inner.append(loop)
    return [[code[at] for at in loop] for loop in inner]


def _count(instruction, loops):
    return sum(bool(re.search(rf"\b({instruction})\b", text)) for loop in loops for text in loop)


def _loop_faults(kernel, named, device):
    loops, tile, packing = inner_loops(kernel), named.get("T"), named.get("P")
    if not loops:
        yield "has no loop that multiplies"
    if spills := _count("LDL|STL", loops):
        yield f"spills {spills} times in its loop"
    if device.capability != 90:  # only there has the speed been tuned
        return
    # The assembler serializes `wgmma` if, for example, a branch of the loop zeroes an accumulator.
    if (products := _count("HGMMA", loops)) > 4 and _count("DEPBAR.LE gsb0, 0x0", loops) >= products:
        yield "waits for each of its wgmma instructions in turn"
    # Attention reads the next tile's block ids, and a persistent loop holds its epilogue.
    is_pipelined = kernel.name == "_matmul" or (
        named.get("STAGES", 1) > 1 and named["DIMS"] >= named["S"].key_row
    )
    if is_pipelined and (loads := _count("LDG", loops)) > named.get("KEYS", 0) // 16:
        yield f"waits for {loads} plain loads in its loop"
    if packing and packing.bits <= 4 and tile.rows == 16 and loops:
        each = max(map(len, loops)) / (tile.columns * tile.depth / (32 * tile.warps))
        if each > MOST_INSTRUCTIONS:
            yield f"takes {each:.1f} instructions a weight"


def faults(kernel, named, device):
    """Yield each fault of a compiled kernel. `named` has the keyword arguments of its launch."""
    ttir = kernel.asm["ttir"]
    if kernel.metadata.shared > device.shared_bytes:
        yield f"takes {kernel.metadata.shared:,} of {device.shared_bytes:,} bytes of shared memory"
    if dropped := bounds_only(ttir):
        yield f"carries {dropped} only as a loop's bound, which the compiler drops"
    if named.get("launch_pdl") and "griddepcontrol.wait" not in ttir:
        yield "starts early, but never waits for its inputs"
    if "matmul" in kernel.name and "%residual:" in ttir and "arith.addf" not in ttir:
        yield "starts its sums from the residual, where other tiles add that last"
    if device.vendor == "cuda" and (widths := set(re.findall(r"kWidth = ([48])", kernel.asm["ttgir"]))):
        yield f"takes its terms in runs of {widths}, and so in another order than other tiles do"
    multiplies = "attend" in kernel.name or ("matmul" in kernel.name and named["INPUTS"] == 4096)
    if multiplies and device.vendor == "cuda":  # shorter sums get unrolled
        yield from _loop_faults(kernel, named, device)
