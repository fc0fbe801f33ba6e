//! How the names of Triton, NumPy and PyTorch are spelled here.

use crate::Diagnostic;

/// Names, with spaces between them, and what to write for any of them.
const SPELLINGS: &[(&str, &str)] = &[
    ("load make_block_ptr make_tensor_descriptor", "a load is written `x[m, n]`, and needs no mask"),
    ("store", "a store is written `out[m, n] = value`, and needs no mask"),
    ("program_id num_programs", "the grid is a loop: `for (m, n) in tiles(M by BM, N by BN)`"),
    ("arange", "write `iota(LENGTH)`, or `positions(s)` for those of a span"),
    ("zeros ones full zeros_like ones_like empty", "declare a tile, as in `var acc: [BM, BN] f32 = 0`"),
    ("dot matmul mm bmm", "write `a @ b`"),
    ("dot_scaled", "write `a @ dequantize(codes, scales).T`"),
    ("trans", "write `x.T`"),
    ("permute swapaxes", "write `transpose(x, [0, 2, 1])`"),
    ("view ravel flatten", "write `reshape(x, [-1])`"),
    ("expand_dims unsqueeze", "write `x[:, None]`"),
    ("squeeze", "index the axis away, as in `x[:, 0]`"),
    ("flip", "index with falling positions, as in `x[:, LENGTH - 1 - iota(LENGTH)]`"),
    ("interleave", "write `reshape(stack((a, b), -1), [ROWS, -1])`"),
    ("broadcast_to expand", "shapes broadcast by themselves; to force one, write `let y: [M, N] f32 = x`"),
    ("to cast astype", "a cast is a call of the type, as in `bf16(x)`"),
    ("cat concatenate", "write `concat((a, b), axis)`"),
    ("join", "write `stack((a, b), -1)`"),
    ("chunk", "write `split(x, COUNT, axis)`"),
    (
        "gather take take_along_axis",
        "index with a tile, as in `x[rows, :]`, or with matching ones, as in `x[zip(rows, columns)]`",
    ),
    ("associative_scan", "write `scan(x, axis, function)`"),
    ("cumprod", "write `scan(x, axis, times)`, and declare `fn times(a, b) { a * b }`"),
    ("prod", "write `reduce(x, axis, times)`, and declare `fn times(a, b) { a * b }`"),
    ("histogram bincount", "add to a tensor of counts, as in `atomic_add(counts[x], 1)`"),
    (
        "multiple_of max_contiguous max_constancy assume",
        "the compiler infers this; to show that a loaded number is aligned, write `start / 16 * 16`",
    ),
    ("amax", "write `max(x, axis)`"),
    ("amin", "write `min(x, axis)`"),
    ("fmax", "write `maximum(a, b)`"),
    ("fmin", "write `minimum(a, b)`"),
    ("mean", "write `sum(x, axis) / LENGTH`"),
    ("clip", "write `clamp(x, low, high)`"),
    ("power", "write `pow(x, y)`"),
    ("expm1", "write `exp(x) - 1`, or near 0, where that loses digits, `tanh(x * 0.5) * (exp(x) + 1)`"),
    ("fabs absolute", "write `abs(x)`"),
    ("rint", "write `round(x)`"),
    ("ceil", "write `-floor(-x)`"),
    ("relu", "write `maximum(x, 0)`"),
    ("fma", "write `a * b + c`, which is fused"),
    ("umulhi", "multiply as `i64`, and shift the product right by 32"),
    ("ceil_div", "write `cdiv(a, b)`"),
    ("top_k", "write `topk(x, K, axis)`"),
    ("randint4x rand4x randn4x", "write `philox(seed, offset)`, which gives four words of random bits"),
    ("device_print printf static_print", "write `print(\"text\", x)`"),
    ("device_assert", "write `assert(condition, \"message\")`"),
    ("static_range", "write `for i in unroll(n)`"),
    (
        "atomic_xchg atomic_and atomic_or atomic_xor",
        "the atomics are `atomic_add`, `atomic_min`, `atomic_max` and `atomic_cas`; build others in a `while` around `atomic_cas`",
    ),
    ("constexpr", "declare it at the top of the file, as in `const STEPS = 3`"),
    ("True", "write `true`"),
    ("False", "write `false`"),
    ("inf", "write `INF`"),
    ("nan", "write `NAN`"),
    ("newaxis", "write `None`"),
    ("float32 float", "write `f32`"),
    ("tfloat32", "write `tf32(a) @ tf32(b)`"),
    ("float16 half", "write `f16`"),
    ("bfloat16", "write `bf16`"),
    ("float8e4nv float8_e4m3fn", "write `e4m3`"),
    ("float8e4b8 float8_e4m3fnuz", "write `e4m3fnuz`"),
    ("float8e5 float8_e5m2", "write `e5m2`"),
    ("int1", "write `bool`"),
    ("int8", "write `i8`"),
    ("uint8", "write `u8`"),
    ("int32 int", "write `i32`"),
    ("int64 long", "write `i64`"),
];

/// The modules whose functions are built in here.
pub const MODULES: [&str; 7] = ["tl", "np", "numpy", "torch", "math", "libdevice", "triton"];

impl Diagnostic {
    /// If `name` is another language's, says what to write for it.
    pub(crate) fn translate(self, name: &str) -> Diagnostic {
        match SPELLINGS.iter().find(|(names, _)| names.split(' ').any(|known| known == name)) {
            Some((_, advice)) => self.help(*advice),
            None => self,
        }
    }
}
