// Convolution, with an optional ReLU and an optional 2x2 max pooling after it.
//
// What makes it fast: im2col is only an index calculation inside the product. A thread's four rows
// are the four cells of one pooling window, so the large map before pooling is never written, and
// neither is its gradient. `pool` is the window's side: 2, or 1 for none.

#include "common.cuh"
#include "product.cuh"

struct Position {
    int n, y, x;
};

// Numbers the outputs that pooling looks at, window by window. An odd last row has no number.
DEVICE int position_count(const Window& w, int pool) {
    return w.N * (w.OH / pool) * (w.OW / pool) * pool * pool;
}

DEVICE Position position_of(const Window& w, int pool, int m) {
    const int shift = pool - 1, window = m >> (2 * shift);
    const int across = w.OW >> shift, down = w.OH >> shift;
    return {window / (across * down), window / across % down * pool + (m >> 1 & shift),
            window % across * pool + (m & shift)};
}

DEVICE int output_index(const Window& w, int pool, Position at, int f) {
    const int shift = pool - 1;
    return ((at.n * w.FN + f) * (w.OH >> shift) + (at.y >> shift)) * (w.OW >> shift) + (at.x >> shift);
}

// The entry of im2col's matrix in the row of position `at` and column k.
DEVICE float patch(const Window& w, const float* x, Position at, int k) {
    const int c = k / (w.FH * w.FW);
    const int i = at.y * w.stride - w.pad + k / w.FW % w.FH, j = at.x * w.stride - w.pad + k % w.FW;
    const bool is_inside = 0 <= i && i < w.H && 0 <= j && j < w.W;
    return is_inside ? x[((at.n * w.C + c) * w.H + i) * w.W + j] : 0.0f;
}

// The gradient of the convolution's own output, through the pooling and the ReLU.
DEVICE float gradient(const Window& w, int pool, int has_relu, const float* dout, const float* out,
                      const unsigned char* winners, Position at, int f) {
    const int i = output_index(w, pool, at, f);
    const float g = before_relu(has_relu, dout, out, i);
    return pool == 1 ? g : g * (winners[i] == (at.y & 1) * 2 + (at.x & 1));
}

KERNEL convolution_forward(float* out, unsigned char* winners, const float* x, const float* W,
                           const float* b, const Window* window, int pool, int has_relu) {
    __shared__ Slabs slabs;
    const Window w = *window;
    const int M = position_count(w, pool), K = w.C * w.FH * w.FW;
    const auto finished = [=](float sum, int f) { return has_relu ? relu(sum + b[f]) : sum + b[f]; };
    const auto unpooled = one_by_one(M, [=](int m, int f, float sum) {
        out[output_index(w, 1, position_of(w, 1, m), f)] = finished(sum, f);
    });
    product_tile<ALONG_K, ALONG_K>(
        slabs, blockIdx.x, M, w.FN, 0, K,
        [=](int m, int k) { return patch(w, x, position_of(w, pool, m), k); },
        [=](int f, int k) { return W[f * K + k]; },
        [=](int m, int f, const float (&sums)[EACH]) {
            if (pool == 1) return unpooled(m, f, sums);
            float best = finished(sums[0], f);
            int winner = 0;
#pragma unroll
            for (int cell = 1; cell < EACH; ++cell)
                if (beats(finished(sums[cell], f), best)) best = finished(sums[cell], f), winner = cell;
            const int i = output_index(w, pool, position_of(w, pool, m), f);
            out[i] = best;
            winners[i] = winner;
        });
}

// There are few weights and many positions, so each block sums only `m_each` positions.
// partial: (parts, FN, K + 1), where the last column is the bias's.
KERNEL convolution_weight_gradient(float* partial, const float* dout, const float* out,
                                   const unsigned char* winners, const float* x,
                                   const Window* window, int pool, int has_relu, int m_each) {
    __shared__ Slabs slabs;
    const Window w = *window;
    const int M = position_count(w, pool), K = w.C * w.FH * w.FW;
    const int tiles = tile_count(K + 1, w.FN), part = blockIdx.x / tiles;
    product_tile<ALONG_K, ALONG_K>(
        slabs, blockIdx.x % tiles, K + 1, w.FN, part * m_each, min((part + 1) * m_each, M),
        [=](int k, int m) {
            const float pixel = patch(w, x, position_of(w, pool, m), min(k, K - 1));
            return k < K ? pixel : 1.0f;
        },
        [=](int f, int m) {
            return gradient(w, pool, has_relu, dout, out, winners, position_of(w, pool, m), f);
        },
        one_by_one(K + 1, [=](int k, int f, float sum) {
            partial[(part * w.FN + f) * (K + 1) + k] = sum;
        }));
}

// Eight threads share each weight's parts, since there may be hundreds.
KERNEL convolution_sum_parts(float* dW, float* db, const float* partial, int FN, int K, int parts) {
    constexpr int TEAM = 8, WEIGHTS = THREADS / TEAM;
    __shared__ float sums[THREADS];
    const int size = FN * (K + 1), i = blockIdx.x * WEIGHTS + threadIdx.x % WEIGHTS;
    float sum = 0.0f;
    for (int part = threadIdx.x / WEIGHTS; i < size && part < parts; part += TEAM)
        sum += partial[part * size + i];
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x >= WEIGHTS || i >= size) return;
    for (int member = 1; member < TEAM; ++member) sum += sums[member * WEIGHTS + threadIdx.x];
    const int f = i / (K + 1), k = i % (K + 1);
    (k < K ? dW[f * K + k] : db[f]) = sum;
}

// Each pixel gathers from the outputs that saw it, where col2im would scatter.
KERNEL convolution_input_gradient(float* dx, const float* dout, const float* out,
                                  const unsigned char* winners, const float* W,
                                  const Window* window, int pool, int has_relu) {
    __shared__ Slabs slabs;
    const Window w = *window;
    const int pixels = w.H * w.W, cells = w.FH * w.FW;
    product_tile<ALONG_K, ALONG_K>(
        slabs, blockIdx.x, w.N * pixels, w.C, 0, w.FN * cells,
        [=](int m, int k) {
            Position at = {m / pixels, m / w.W % w.H + w.pad - k / w.FW % w.FH, m % w.W + w.pad - k % w.FW};
            const int f = k / cells;
            if (at.y < 0 || at.x < 0) return 0.0f;
            if (w.stride > 1) {
                if (at.y % w.stride || at.x % w.stride) return 0.0f;
                at.y /= w.stride, at.x /= w.stride;
            }
            if (at.y >= (w.OH & -pool) || at.x >= (w.OW & -pool)) return 0.0f;
            return gradient(w, pool, has_relu, dout, out, winners, at, f);
        },
        [=](int c, int k) { return W[(k / cells * w.C + c) * cells + k % cells]; },
        one_by_one(w.N * pixels, [=](int m, int c, float sum) {
            dx[(m / pixels * w.C + c) * pixels + m % pixels] = sum;
        }));
}
