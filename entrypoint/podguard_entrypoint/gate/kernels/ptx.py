"""The kernels that need only a driver, in PTX that any since CUDA 9 compiles."""

from __future__ import annotations

TILE = 16
"""A group of threads has so many rows and columns."""

# Sets %address to this thread's word of `values`, and %word to what the pattern has there.
_PATTERN = """
    .reg .u32 %index, %group, %width, %seed, %word, %value;
    .reg .u64 %address, %offset;
    mov.u32 %group, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %index, %tid.x;
    mad.lo.u32 %index, %group, %width, %index;
    ld.param.u64 %address, [values];
    cvta.to.global.u64 %address, %address;
    mul.wide.u32 %offset, %index, 4;
    add.u64 %address, %address, %offset;
    ld.param.u32 %seed, [seed];
    mul.lo.u32 %word, %index, 2654435761;
    xor.b32 %word, %word, %seed;
"""
_FLAG_IF_IT_DIFFERS = """
    ld.param.u64 %address, [flag];
    cvta.to.global.u64 %address, %address;
    mov.u32 %value, 1;
    @%differs st.global.u32 [%address], %value;
"""
_KERNELS = {
    # Each thread turns its value x into 3 * x + its index.
    "probe(.param .u64 values)": """
    .reg .u32 %index, %value;
    .reg .u64 %address, %offset;
    ld.param.u64 %address, [values];
    cvta.to.global.u64 %address, %address;
    mov.u32 %index, %tid.x;
    mul.wide.u32 %offset, %index, 4;
    add.u64 %address, %address, %offset;
    ld.global.u32 %value, [%address];
    mad.lo.u32 %value, %value, 3, %index;
    st.global.u32 [%address], %value;
""",
    "fill(.param .u64 values, .param .u32 seed)": f"""{_PATTERN}
    st.global.u32 [%address], %word;
""",
    "compare(.param .u64 values, .param .u32 seed, .param .u64 flag)": f"""
    .reg .pred %differs;{_PATTERN}
    ld.global.u32 %value, [%address];
    setp.ne.u32 %differs, %value, %word;{_FLAG_IF_IT_DIFFERS}
""",
    # `rows` and `columns` each have `side` lines of a tile's width.
    "matmul(.param .u64 rows, .param .u64 columns, .param .u64 expected, .param .u32 side, "
    ".param .u64 flag)": f"""
    .reg .pred %differs, %more;
    .reg .u32 %index, %value, %left;
    .reg .u64 %row, %column, %address, %offset;
    .reg .f32 %sum, %a, %b;
    mov.u32 %index, %tid.x;
    ld.param.u64 %row, [rows];
    cvta.to.global.u64 %row, %row;
    div.u32 %value, %index, {TILE};
    mul.wide.u32 %offset, %value, 4;
    add.u64 %row, %row, %offset;
    ld.param.u64 %column, [columns];
    cvta.to.global.u64 %column, %column;
    rem.u32 %value, %index, {TILE};
    mul.wide.u32 %offset, %value, 4;
    add.u64 %column, %column, %offset;
    ld.param.u32 %left, [side];
    mov.f32 %sum, 0.0;
NEXT:
    ld.global.f32 %a, [%row];
    ld.global.f32 %b, [%column];
    fma.rn.f32 %sum, %a, %b, %sum;
    add.u64 %row, %row, {4 * TILE};
    add.u64 %column, %column, {4 * TILE};
    sub.u32 %left, %left, 1;
    setp.ne.u32 %more, %left, 0;
    @%more bra NEXT;
    ld.param.u64 %address, [expected];
    cvta.to.global.u64 %address, %address;
    mul.wide.u32 %offset, %index, 4;
    add.u64 %address, %address, %offset;
    ld.global.f32 %a, [%address];
    setp.neu.f32 %differs, %sum, %a;{_FLAG_IF_IT_DIFFERS}
""",
}


def source(target: str) -> str:
    entries = (f".visible .entry {head}\n{{{body}    ret;\n}}\n" for head, body in _KERNELS.items())
    return f".version 6.0\n.target {target}\n.address_size 64\n{''.join(entries)}"
