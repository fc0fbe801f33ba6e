// Prints what CuTe defines for a product, as lines of a case's number, a name and integers.

#include <cstdint>
#include <cstdio>
#include <cute/arch/util.hpp>
// The host has no shared memory, so a pointer stands for its own address there.
#define cast_smem_ptr_to_uint(pointer) uint32_t(uintptr_t(pointer))
#include <cute/tensor.hpp>
#include <cute/atom/copy_traits_sm100.hpp>
#include <cute/atom/mma_traits_sm100.hpp>
#include <cute/atom/mma_traits_sm120.hpp>

using namespace cute;
using UMMA::Major;

template <class F> void line(int id, const char* name, int count, F at) {
    printf("%d %s", id, name);
    for (int i = 0; i < count; i++) printf(" %llu", (unsigned long long)at(i));
    printf("\n");
}

// A tile in shared memory, with the widest swizzle that its rows allow.
template <class T, int Rows, int K, Major major> auto shared_tile() {
    constexpr int bytes = (major == Major::K ? K : Rows) * sizeof(T);
    auto in_order = [](auto atom, auto order) {
        return make_tensor(make_smem_ptr((T*)nullptr), tile_to_shape(atom, Shape<Int<Rows>, Int<K>>{}, order));
    };
    if constexpr (major == Major::MN) return in_order(UMMA::Layout_MN_SW128_Atom<T>{}, Step<_2, _1>{});
    else if constexpr (bytes >= 128) return in_order(UMMA::Layout_K_SW128_Atom<T>{}, Step<_1, _2>{});
    else if constexpr (bytes == 64) return in_order(UMMA::Layout_K_SW64_Atom<T>{}, Step<_1, _2>{});
    else return in_order(UMMA::Layout_K_SW32_Atom<T>{}, Step<_1, _2>{});
}

// For each step along K, and each strip of `Own` rows.
template <class T, int Rows, int K, int Own, Major major> void descriptors(int id, const char* name) {
    constexpr int depth = 32 / sizeof(T), strips = Rows / Own;
    auto tile = shared_tile<T, Rows, K, major>();
    line(id, name, K / depth * strips, [&](int i) {
        auto part = local_tile(tile, Shape<Int<Own>, Int<depth>>{}, make_coord(i % strips, i / strips));
        return UMMA::make_umma_desc<major>(part).desc_;
    });
}

// The address of each byte, row by row.
template <int Rows, int Bytes> void addresses(int id, const char* name) {
    auto tile = shared_tile<uint8_t, Rows, Bytes, Major::K>();
    line(id, name, Rows * Bytes, [&](int i) { return uintptr_t(&tile(i / Bytes, i % Bytes)); });
}

template <class A, class B, class C, int M, int N, Major a, Major b> void plain(int id) {
    line(id, "instruction", 1, [](int) { return UMMA::make_instr_desc<A, B, C, M, N, a, b>().desc_; });
}

// Where each sum of an instruction is in tensor memory, row by row.
template <int M, int N, int Blocks> void sums(int id) {
    auto tile = UMMA::tmem_frg<float, uint32_t, Blocks>::make(Shape<Shape<Int<M>, Int<N>>, _1, _1>{});
    line(id, "sums", M * N, [&](int i) { return tile.layout()(make_coord(i / N, i % N), 0, 0); });
}

// The same for each 16-bit number of an operand in tensor memory, in halves of a cell.
template <class T, int M, int K> void operand(int id) {
    using Fragment = UMMA::tmem_frg_1sm<T, T, UMMA::TmemAllocMode::NonInterleaved>;
    auto tile = Fragment::make(Shape<Shape<Int<M>, Int<K>>, _1, _1>{});
    line(id, "operand", M * K, [&](int i) { return tile.layout()(make_coord(i / K, i % K), 0, 0); });
}

// The descriptor of each step, and the bytes of tensor memory with the first step's scales: by row, copy and block.
template <class T, class Scale, int N, int K, int Block> void scaled(int id) {
    constexpr int depth = 256 / sizeof_bits_v<T>, count = depth / Block, rows = N > 128 ? N : 128;
    using Tile = Shape<Shape<Int<rows>, Shape<Int<Block>, Int<count>>>, _1, Shape<Int<4 / count>, _4>>;
    using Scales = UMMA::tmem_sf_frg<Scale, Block, 1, true, UMMA::TmemAllocMode::ScaleFactorDuplicated4by1>;
    auto tile = Scales::make(Tile{});
    line(id, "instruction", K / depth, [&](int step) {
        uint32_t at = raw_pointer_cast(tile(_, 0, step).data());
        return UMMA::make_runtime_instr_desc_block_scaled<T, T, float, Scale, 128, N, Major::K, Major::K>(at, at) >> 32;
    });
    line(id, "scales", rows * 4 * count, [&](int i) {
        auto row = make_coord(i / count / 4, i / count % 4);
        return tile.layout()(make_coord(row, make_coord(0, i % count)), 0, 0);
    });
}

// For each lane, the index in its matrix of each of the lane's values.
template <class L> void fragment(int id, const char* name, L layout) {
    int each = size<1>(layout);
    line(id, name, 32 * each, [&](int i) { return layout(i / each, i % each); });
}

template <class Op> void fragments(int id) {
    using Traits = MMA_Traits<Op>;
    fragment(id, "fragment0", typename Traits::ALayout{});
    fragment(id, "fragment1", typename Traits::BLayout{});
    fragment(id, "scales0", typename Traits::SFALayout{});
    fragment(id, "scales1", typename Traits::SFBLayout{});
    fragment(id, "sums", typename Traits::CLayout{});
    uint32_t ones[2] = {1, 1};
    using SM120::BLOCKSCALED::fp4_shift_A, SM120::BLOCKSCALED::fp4_shift_B, cute::fp4_shift_A, cute::fp4_shift_B;
    fp4_shift_A(Op{}, make_tensor(&ones[0], Layout<_1>{}));
    fp4_shift_B(Op{}, make_tensor(&ones[1], Layout<_1>{}));
    line(id, "shifts", 2, [&](int side) { return __builtin_ctz(ones[side]); });
}

// For each lane, the address in tensor memory of each of its registers. Loads and stores have the same shapes.
template <class Op> void access(const char* name) {
    using Traits = Copy_Traits<Op>;
    typename Traits::DstLayout layout;
    int each = size<1>(layout) / 32;
    line(-1, name, 32 * each, [&](int i) { return typename Traits::ValID{}(layout(i / each, i % each * 32)) / 32; });
}
