"""The GPU stress kernels as PTX, which the driver compiles for the installed GPU."""

from typing import Iterator

TILE, WARPS = 128, 4  # Each thread block of `multiply` computes a TILE x TILE output tile.

# Word i of a pattern is table[i % period] ^ (i * step).
_WORD_KERNEL_TEMPLATE = """
.visible .entry NAME(.param .u64 p_data, .param .u64 p_words, .param .u64 p_table,
                     .param .u64 p_period, .param .u64 p_step, .param .u64 p_wrong)
{
  .reg .pred done, same;
  .reg .u32 block, blocks, thread, threads;
  .reg .u64 data, words, table, period, step, wrong, i, stride, at, word, seen;
  ld.param.u64 data, [p_data];
  ld.param.u64 words, [p_words];
  ld.param.u64 table, [p_table];
  ld.param.u64 period, [p_period];
  ld.param.u64 step, [p_step];
  ld.param.u64 wrong, [p_wrong];
  mov.u32 block, %ctaid.x;
  mov.u32 blocks, %nctaid.x;
  mov.u32 thread, %tid.x;
  mov.u32 threads, %ntid.x;
  cvt.u64.u32 i, thread;
  mad.wide.u32 i, block, threads, i;
  mul.wide.u32 stride, blocks, threads;
NEXT:
  setp.ge.u64 done, i, words;
  @done ret;
  rem.u64 at, i, period;
  mad.lo.u64 at, at, 8, table;
  ld.global.u64 word, [at];
  mul.lo.u64 at, i, step;
  xor.b64 word, word, at;
  mad.lo.u64 at, i, 8, data;
  ACTION
  add.u64 i, i, stride;
  bra NEXT;
}
"""
_ACTIONS = {
    "fill": "st.global.u64 [at], word;",
    "verify": """ld.global.u64 seen, [at];
  setp.eq.u64 same, seen, word;
  @!same red.global.add.u64 [wrong], 1;""",
}

PATTERN_PTX = ".version 6.0\n.target sm_60\n.address_size 64\n" + "".join(
    _WORD_KERNEL_TEMPLATE.replace("NAME", name).replace("ACTION", action)
    for name, action in _ACTIONS.items()
)

# out[r][c] is the dot product of rows[r] and columns[c], in BF16. A warp computes 64 x 64.
# A thread loads eight adjacent terms at once, since their order does not affect the dot product.
_MULTIPLY_TEMPLATE = """.version 7.0
.target sm_80
.address_size 64
.visible .entry multiply(.param .u64 p_rows, .param .u64 p_columns, .param .u64 p_out,
                         .param .u64 p_side)
{
  .reg .pred more;
  .reg .u32 thread, line, quad, top, left, n, pitch, k;
  .reg .u64 rows, columns, out, at, eight;
  .reg .b32 a<32>, b<32>, pair;
  .reg .f32 sum<128>;
  ld.param.u64 rows, [p_rows];
  ld.param.u64 columns, [p_columns];
  ld.param.u64 out, [p_out];
  ld.param.u64 at, [p_side];
  cvt.u32.u64 pitch, at;
  shl.b32 pitch, pitch, 1;
  mul.wide.u32 eight, pitch, 8;
  mov.u32 thread, %tid.x;
  bfe.u32 quad, thread, 0, 2;
  bfe.u32 line, thread, 2, 3;
  bfe.u32 top, thread, 5, 1;
  bfe.u32 left, thread, 6, 1;
  mov.u32 n, %ctaid.y;
  mad.lo.u32 top, n, 2, top;
  mad.lo.u32 top, top, 64, line;
  mov.u32 n, %ctaid.x;
  mad.lo.u32 left, n, 2, left;
  mad.wide.u32 out, top, pitch, out;
  mad.wide.u32 out, left, 128, out;
  mad.wide.u32 out, quad, 4, out;
  mad.lo.u32 left, left, 64, line;
  mad.wide.u32 rows, top, pitch, rows;
  mad.wide.u32 rows, quad, 16, rows;
  mad.wide.u32 columns, left, pitch, columns;
  mad.wide.u32 columns, quad, 16, columns;
  CLEAR
  mov.u32 k, 0;
NEXT:
  ACCUMULATE
  add.u64 rows, rows, 64;
  add.u64 columns, columns, 64;
  add.u32 k, k, 64;
  setp.lt.u32 more, k, pitch;
  @more bra NEXT;
  STORE
  ret;
}
"""


def _format_vector(name: str, *numbers: int) -> str:
    return "{" + ", ".join(f"{name}{number}" for number in numbers) + "}"


def _generate_accumulate() -> Iterator[str]:
    for name, operand in (("a", "rows"), ("b", "columns")):
        for eighth in range(8):
            yield f"mad.lo.u64 at, eight, {eighth}, {operand};"
            registers = _format_vector(name, *range(4 * eighth, 4 * eighth + 4))
            yield f"ld.global.nc.v4.b32 {registers}, [at];"
    for half in (0, 2):
        for fragment in range(32):
            a, b = fragment // 8 * 8 + half, fragment % 8 * 4 + half
            sums = _format_vector("sum", *range(4 * fragment, 4 * fragment + 4))
            left, right = _format_vector("a", a, a + 4, a + 1, a + 5), _format_vector("b", b, b + 1)
            yield (
                f"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {sums}, "
                f"{left}, {right}, {sums};"
            )


def _generate_store() -> Iterator[str]:
    for eighth in range(8):
        yield f"mad.lo.u64 at, eight, {eighth}, out;"
        for column in range(8):
            first = eighth // 2 * 32 + column * 4 + eighth % 2 * 2
            yield f"cvt.rn.bf16x2.f32 pair, sum{first + 1}, sum{first};"
            yield f"st.global.b32 [at+{16 * column}], pair;"


MULTIPLY_PTX = (
    _MULTIPLY_TEMPLATE.replace(
        "CLEAR", "\n  ".join(f"mov.f32 sum{n}, 0f00000000;" for n in range(128))
    )
    .replace("ACCUMULATE", "\n  ".join(_generate_accumulate()))
    .replace("STORE", "\n  ".join(_generate_store()))
)
