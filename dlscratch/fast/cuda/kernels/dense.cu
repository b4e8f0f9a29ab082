// Affine, with an optional ReLU. x: (N, inputs); W: (inputs, outputs).
//
// What makes it fast: a small batch has too few tiles to fill a GPU, so the forward sum is split
// along k among blocks. All three gradients share one launch.

#include "common.cuh"
#include "product.cuh"

// Each block sums `k_each` inputs. If that is not all, it writes partial sums for dense_finish.
KERNEL dense_forward(float* out, const float* x, const float* W, const float* b, int N, int inputs,
                     int outputs, int k_each, int has_relu) {
    __shared__ Slabs slabs;
    const int tiles = tile_count(N, outputs), part = blockIdx.x / tiles;
    product_tile<ALONG_K, ACROSS_K>(
        slabs, blockIdx.x % tiles, N, outputs, part * k_each, min((part + 1) * k_each, inputs),
        [=](int n, int k) { return x[n * inputs + k]; },
        [=](int o, int k) { return W[k * outputs + o]; },
        one_by_one(N, [=](int n, int o, float sum) {
            if (k_each >= inputs) sum = has_relu ? relu(sum + b[o]) : sum + b[o];
            out[(part * N + n) * outputs + o] = sum;
        }));
}

// `partial` may be `out` itself, as it is after a product by cuBLAS.
KERNEL dense_finish(float* out, const float* partial, const float* b, int size, int outputs,
                    int parts, int has_relu) {
    const int i = thread_index();
    if (i >= size) return;
    float sum = 0.0f;
    for (int part = 0; part < parts; ++part) sum += partial[part * size + i];
    sum += b[i % outputs];
    out[i] = has_relu ? relu(sum) : sum;
}

// The first blocks compute dW, and db as the row of one more input that is always 1. Any further
// blocks compute dx. With inputs = 0, db is all that is left.
KERNEL dense_backward(float* dW, float* db, float* dx, const float* dout, const float* out,
                      const float* x, const float* W, int N, int inputs, int outputs, int has_relu) {
    __shared__ Slabs slabs;
    const auto g = [=](int n, int o) { return before_relu(has_relu, dout, out, n * outputs + o); };
    const int weight_tiles = tile_count(inputs + 1, outputs);
    if (blockIdx.x < weight_tiles) {
        product_tile<ACROSS_K, ACROSS_K>(
            slabs, blockIdx.x, inputs + 1, outputs, 0, N,
            [=](int i, int n) { return i < inputs ? x[n * inputs + i] : 1.0f; },
            [=](int o, int n) { return g(n, o); },
            one_by_one(inputs + 1, [=](int i, int o, float sum) {
                (i < inputs ? dW[i * outputs + o] : db[o]) = sum;
            }));
    } else {
        product_tile<ALONG_K, ALONG_K>(
            slabs, blockIdx.x - weight_tiles, inputs, N, 0, outputs,
            [=](int i, int o) { return W[i * outputs + o]; }, g,
            one_by_one(inputs, [=](int i, int n, float sum) { dx[n * inputs + i] = sum; }));
    }
}
