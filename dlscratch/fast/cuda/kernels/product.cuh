// The one matrix product behind dense layers and convolutions.
//
// What makes it fast: a block loads thin slabs of both factors into shared memory, and each thread
// keeps 4x4 sums in registers, so a loaded value is used 32 or 64 times. The next slab is fetched
// while this one is multiplied. The factors are functions and not arrays, so that im2col, a
// transpose or a ReLU's mask costs no pass over memory.

constexpr int ROWS = 64, COLUMNS = 32, DEPTH = 16, EACH = 4;
static_assert(ROWS * COLUMNS == THREADS * EACH * EACH, "the threads' sums cover the tile");

struct Slabs {  // the padding spreads one column over different banks of shared memory
    alignas(16) float left[DEPTH][ROWS + 4];
    alignas(16) float right[DEPTH][COLUMNS + 4];
};

// Which way neighbouring threads step through a factor: best the way that it lies in memory.
enum Walk { ALONG_K, ACROSS_K };

// One thread's part of a slab, on its way from global to shared memory.
template <int SIZE, Walk WALK>
struct Share {
    static constexpr int COUNT = SIZE * DEPTH / THREADS;
    float values[COUNT];

    DEVICE int place(int j) const {
        return WALK == ALONG_K ? threadIdx.x / DEPTH + j * (THREADS / DEPTH) : threadIdx.x % SIZE;
    }
    DEVICE int depth(int j) const {
        return WALK == ALONG_K ? threadIdx.x % DEPTH : threadIdx.x / SIZE + j * (THREADS / SIZE);
    }

    // Indices are clamped, not tested, so the compiler can lift their arithmetic out of the loops.
    template <class Factor>
    DEVICE void fetch(Factor factor, int first, int size, int k, int k_end) {
#pragma unroll
        for (int j = 0; j < COUNT; ++j) {
            const float value = factor(min(first + place(j), size - 1), min(k + depth(j), k_end - 1));
            values[j] = k + depth(j) < k_end ? value : 0.0f;
        }
    }

    DEVICE void store(float (&slab)[DEPTH][SIZE + 4]) const {
#pragma unroll
        for (int j = 0; j < COUNT; ++j) slab[depth(j)][place(j)] = values[j];
    }
};

DEVICE int tile_count(int M, int N) { return divide_up(M, ROWS) * divide_up(N, COLUMNS); }

// Computes one tile of the M x N product, the sum over k of left(m, k) * right(n, k), for k from
// k_begin up to k_end. Calls emit(m, n, sums) with the sums of rows m to m + 3, some perhaps past M.
template <Walk LEFT, Walk RIGHT, class Left, class Right, class Emit>
DEVICE void product_tile(Slabs& slabs, int tile, int M, int N, int k_begin, int k_end, Left left,
                         Right right, Emit emit) {
    const int first_m = tile / divide_up(N, COLUMNS) * ROWS;
    const int first_n = tile % divide_up(N, COLUMNS) * COLUMNS;
    const int my_m = threadIdx.x % (ROWS / EACH) * EACH, my_n = threadIdx.x / (ROWS / EACH) * EACH;

    float sums[EACH][EACH] = {};
    Share<ROWS, LEFT> a;
    Share<COLUMNS, RIGHT> b;
    a.fetch(left, first_m, M, k_begin, k_end);
    b.fetch(right, first_n, N, k_begin, k_end);
    for (int k = k_begin; k < k_end; k += DEPTH) {
        a.store(slabs.left);
        b.store(slabs.right);
        __syncthreads();  // the slabs are full
        a.fetch(left, first_m, M, k + DEPTH, k_end);
        b.fetch(right, first_n, N, k + DEPTH, k_end);
#pragma unroll
        for (int d = 0; d < DEPTH; ++d)
#pragma unroll
            for (int j = 0; j < EACH; ++j)
#pragma unroll
                for (int i = 0; i < EACH; ++i)
                    sums[j][i] += slabs.left[d][my_m + i] * slabs.right[d][my_n + j];
        __syncthreads();  // the slabs are used up
    }
#pragma unroll
    for (int j = 0; j < EACH; ++j)
        if (first_m + my_m < M && first_n + my_n + j < N)
            emit(first_m + my_m, first_n + my_n + j, sums[j]);
}

// Makes an `emit` from write(m, n, sum), for the products that take their sums one at a time.
template <class Write>
DEVICE auto one_by_one(int M, Write write) {
    return [=](int m, int n, const float (&sums)[EACH]) {
#pragma unroll
        for (int i = 0; i < EACH; ++i)
            if (m + i < M) write(m + i, n, sums[i]);
    };
}
