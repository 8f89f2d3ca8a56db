// 4-bit GEMM for few tokens, where the time is that of reading the weights once.
//
// A block owns up to four slabs over all of K, so no sums cross blocks. Its warps take K tiles in
// turn, and each streams them through a ring of its own. A stage holds the tokens' rows of A, and
// then each slab's part of its tile.
// clang-format off
// module: w4_skinny_int4_fp16 sm_80 sm_90 -DLEVELS=Int4<Fp16> -DHAS_LONG_GROUPS
// module: w4_skinny_int4_bf16 sm_80 sm_90 -DLEVELS=Int4<Bf16> -DHAS_LONG_GROUPS
// module: w4_skinny_fp4_fp16 sm_80 sm_90 -DLEVELS=Fp4<Fp16>
// module: w4_skinny_fp4_bf16 sm_80 sm_90 -DLEVELS=Fp4<Bf16>
// clang-format on

#include <tokenspeed/async_copy.cuh>
#include <tokenspeed/cache.cuh>
#include <tokenspeed/dependent_launch.cuh>

#include "../../gpu/staging.cuh"
#include "epilogue.cuh"

constexpr int MAX_SLABS = 4;
constexpr int MAX_WARPS = 16;
constexpr int BLOCK_COLUMNS = MAX_SLABS * SLAB_COLUMNS;
// In floats, between the tokens of a warp's sums. The padding avoids bank conflicts.
constexpr int SUMS_PITCH = 2 * BLOCK_COLUMNS + 4;
// What a slab has of a tile's nibbles for one half of K, and of its scales for one group.
constexpr int SLAB_HALF_BYTES = WARP_SIZE * VECTOR_BYTES;
constexpr int SLAB_GROUP_VECTORS = GROUP_BYTES / SLABS_PER_TILE / VECTOR_BYTES;

static_assert(2 * A_ROW_VECTORS == WARP_SIZE, "half a warp copies a row of A");
static_assert(SUMS_PITCH * sizeof(float) <= 2 * A_ROW_BYTES, "two stages have room for the sums");

// The part of the product that a block has, and how its warps copy it.
struct Share {
    const Params& p;
    u32 first_slab;
    u32 slabs;
    u32 slab_bytes;
    // The lane's vectors in each slab's first tile. Those of the groups count from the nibbles.
    const u8* nibbles[MAX_SLABS];
    u32 group_offsets[MAX_SLABS];
    bool has_group;

    TS_DEVICE Share(const Params& p, const Rings& rings) : p(p), slab_bytes(rings.slab_bytes) {
        first_slab = blockIdx.x * rings.slabs + min(blockIdx.x, rings.longer_blocks);
        slabs = rings.slabs + (blockIdx.x < rings.longer_blocks);

        const u32 lane = lane_index();
        const u32 group_at = NIBBLES_BYTES + lane / SLAB_GROUP_VECTORS * GROUP_BYTES;
        has_group = group_at < p.weights.tile_bytes;
#pragma unroll
        for (int slab = 0; slab < MAX_SLABS; ++slab) {
            const u32 in_tile = (first_slab + slab) % SLABS_PER_TILE;
            const u32 nibbles_at = (in_tile * WARP_SIZE + lane) * VECTOR_BYTES;
            const u32 in_group = in_tile * SLAB_GROUP_VECTORS + lane % SLAB_GROUP_VECTORS;
            nibbles[slab] = p.weights.tile((first_slab + slab) / SLABS_PER_TILE, 0) + nibbles_at;
            group_offsets[slab] = group_at + in_group * VECTOR_BYTES - nibbles_at;
            // Opaque, or the main loop would work them out again, with a third of its instructions.
            asm("" : "+l"(nibbles[slab]), "+r"(group_offsets[slab]));
        }
    }

    TS_DEVICE u32 slab_in(u32 stage, int slab) const {
        return stage + p.m * A_ROW_BYTES + slab * slab_bytes;
    }

    // A slab keeps the layout of a tile, as if that had one warp.
    TS_DEVICE void copy_weights(u32 stage, u32 k_tile) const {
        const u64 policy = evict_first();
#pragma unroll
        for (int slab = 0; slab < MAX_SLABS; ++slab) {
            if (slab > 0 && slab >= slabs) return;
            const u8* from = nibbles[slab] + size_t(k_tile) * p.weights.tile_bytes;
            const u32 to = slab_in(stage, slab) + lane_index() * VECTOR_BYTES;
            copy_async(to, from, true, policy);
            copy_async(to + SLAB_HALF_BYTES, from + NIBBLES_BYTES / HALVES, true, policy);
            if (has_group) {
                copy_async(to + HALVES * SLAB_HALF_BYTES, from + group_offsets[slab], true, policy);
            }
        }
    }

    // Past K there are zeros.
    TS_DEVICE void copy_a(u32 stage, u32 k_tile) const {
        const int vector = lane_index() % A_ROW_VECTORS;
        const int k = k_tile * TILE_K + vector * VECTOR_ELEMENTS;
        const int first_token = lane_index() / A_ROW_VECTORS;
        const u16* from = p.a.row(first_token) + (k < p.k ? k : 0);
#pragma unroll 1
        for (int token = first_token; token < p.m; token += 2) {
            copy_async(stage + swizzled<A_ROW_BYTES>(token, vector), from, k < p.k);
            from += 2 * p.a.pitch;
        }
    }
};

// The fragments of A for half a tile's K. Each vector serves two steps along it. Tokens that do not
// exist repeat the last one, and their sums are not stored.
template <int WIDTH>
struct Tokens {
    uint4 fragments[WIDTH / MMA_N][FRAGMENTS_PER_HALF / 2];

    TS_DEVICE void load(u32 stage, int half, int tokens) {
        constexpr int VECTORS_PER_LOAD = 2 * MMA_K_BYTES / VECTOR_BYTES;
#pragma unroll
        for (int j = 0; j < WIDTH / MMA_N; ++j) {
            const u32 token = min(j * MMA_N + u32(lane_index()) % 8, u32(tokens) - 1);
#pragma unroll
            for (int i = 0; i < FRAGMENTS_PER_HALF / 2; ++i) {
                const int vector =
                    half * A_ROW_VECTORS / HALVES + i * VECTORS_PER_LOAD + lane_index() / 8;
                fragments[j][i] = load_matrices(stage + swizzled<A_ROW_BYTES>(token, vector));
            }
        }
    }

    template <class T>
    TS_DEVICE void multiply(float (&acc)[WIDTH / 2],
                            const uint4 (&weights)[FRAGMENTS_PER_HALF]) const {
#pragma unroll
        for (int i = 0; i < FRAGMENTS_PER_HALF; ++i) {
#pragma unroll
            for (int j = 0; j < WIDTH / MMA_N; ++j) {
                const uint4 a = fragments[j][i / 2];
                auto& of_tokens = reinterpret_cast<float (&)[4]>(acc[4 * j]);
                mma(T{}, of_tokens, weights[i], i % 2 ? a.z : a.x, i % 2 ? a.w : a.y);
            }
        }
    }
};

// Where half a tile's K has one scale for a row, that multiplies its sums: there are fewer of those
// than of weights.
template <class Levels, bool SCALES_SUMS, int WIDTH>
TS_DEVICE void multiply_half(float (&acc)[WIDTH / 2], const Tokens<WIDTH>& tokens,
                             const StagedTile<WARP_SIZE>& slab, int half) {
    using T = typename Levels::T;
    uint4 fragments[FRAGMENTS_PER_HALF];
    if constexpr (SCALES_SUMS) {
        const Group group = slab.group_at<Levels>(half * HALF_K);
        slab.unpack_half<Levels>(fragments, half, group.offsets);
        float sums[WIDTH / 2] = {};
        tokens.template multiply<T>(sums, fragments);
        const float scales[] = {T::widen(group.scales), T::widen(group.scales >> 16)};
#pragma unroll
        for (int i = 0; i < WIDTH / 2; ++i) acc[i] += sums[i] * scales[i / 2 % 2];
    } else {
        slab.dequantize_half<Levels>(fragments, half);
        tokens.template multiply<T>(acc, fragments);
    }
}

template <class Levels, bool SCALES_SUMS, int WIDTH>
TS_DEVICE void skinny_mm_w4(const Params& p, const Rings& rings) {
    extern __shared__ __align__(128) u8 shared[];
    const Share share(p, rings);
    const int warps = blockDim.x / WARP_SIZE;
    const int warp = uniform_warp_index();
    const int k_tiles = p.weights.k_tiles;
    // How many K tiles the copies are ahead of the products.
    const int lead = (rings.stages - 1) * warps;
    const u32 ring_bytes = rings.stages * rings.stage_bytes;
    const u32 ring = shared_address(shared) + warp * ring_bytes;
    follow_previous_kernel();

    float acc[MAX_SLABS][WIDTH / 2] = {};
    // The stage to fill. The next in the ring is the one to multiply.
    u32 stage = ring;
#pragma unroll 1
    for (int k_tile = warp - lead; k_tile < k_tiles; k_tile += warps) {
        if (const int ahead = k_tile + lead; ahead < k_tiles) {
            share.copy_weights(stage, ahead);
            share.copy_a(stage, ahead);
        }
        commit_copies();
        stage += rings.stage_bytes;
        if (stage == ring + ring_bytes) stage = ring;
        if (k_tile < 0) continue;

        wait_for_oldest_copies(rings.stages);
        __syncwarp();
        Tokens<WIDTH> tokens[HALVES];
#pragma unroll
        for (int half = 0; half < HALVES; ++half) tokens[half].load(stage, half, p.m);
#pragma unroll
        for (int slab = 0; slab < MAX_SLABS; ++slab) {
            if (slab > 0 && slab >= share.slabs) break;
            const StagedTile<WARP_SIZE> staged = {p.weights, share.slab_in(stage, slab),
                                                  u32(lane_index())};
#pragma unroll
            for (int half = 0; half < HALVES; ++half) {
                multiply_half<Levels, SCALES_SUMS>(acc[slab], tokens[half], staged, half);
            }
        }
        __syncwarp();
    }

    constexpr int RUNS = BLOCK_COLUMNS / RUN;
    const int in_block = threadIdx.x % RUNS * RUN;
    const Epilogue<typename Levels::T> epilogue(p, share.first_slab * SLAB_COLUMNS + in_block);
    // Each warp leaves its sums in its own ring.
#pragma unroll
    for (int slab = 0; slab < MAX_SLABS; ++slab) {
        float* sums = shared_pointer<float>(ring) + slab * SLAB_COLUMNS;
        store_sums(acc[slab], sums, BLOCK_COLUMNS, SUMS_PITCH, p.m);
    }
    __syncthreads();
    if (in_block >= share.slabs * SLAB_COLUMNS) return;
#pragma unroll 1
    for (int token = threadIdx.x / RUNS; token < p.m; token += blockDim.x / RUNS) {
        RunPair total = epilogue.biases;
        const u8* sums = shared + (token * SUMS_PITCH + in_block) * sizeof(float);
#pragma unroll 4
        for (int owner = 0; owner < warps; ++owner) {
            const float4* runs = reinterpret_cast<const float4*>(sums + owner * ring_bytes);
            total.first.add(runs[0]);
            total.second.add(runs[RUNS]);
        }
        epilogue.store(token, total);
    }
}

// The widest has the registers for only half as many warps.
#define KERNEL(name, SCALES_SUMS, WIDTH)                                                      \
    extern "C" __global__ void __launch_bounds__(MAX_WARPS* WARP_SIZE / (WIDTH > 16 ? 2 : 1)) \
        skinny_mm_w4_##name##_##WIDTH(const __grid_constant__ Params p, const Rings rings) {  \
        skinny_mm_w4<LEVELS, SCALES_SUMS, WIDTH>(p, rings);                                   \
    }

KERNEL(weights, false, 8)
KERNEL(weights, false, 16)
KERNEL(weights, false, 32)
// Groups of fp4 are always too short.
#ifdef HAS_LONG_GROUPS
KERNEL(sums, true, 8)
KERNEL(sums, true, 16)
KERNEL(sums, true, 32)
#endif
