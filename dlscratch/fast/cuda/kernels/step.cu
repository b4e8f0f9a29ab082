// The two ends of a replayed step, which let it run again and again with no word from the host.

#include "common.cuh"

// A block for each sample of the batch that starts at order[*position].
KERNEL gather_batch(float* x, float* t, const float* all_x, const float* all_t,
                    const long long* order, const long long* position, int x_width, int t_width) {
    const long long sample = order[*position + blockIdx.x];
    for (int j = threadIdx.x; j < x_width; j += THREADS)
        x[blockIdx.x * x_width + j] = all_x[sample * x_width + j];
    for (int j = threadIdx.x; j < t_width; j += THREADS)
        t[blockIdx.x * t_width + j] = all_t[sample * t_width + j];
}

// One block adds up the loss, writes it into a ring, and moves every counter on.
KERNEL finish_step(float* history, int ring, const long long* steps_taken, const float* losses,
                   int loss_count, const float* penalties, int penalty_count, long long* counters,
                   const long long* strides, int counter_count) {
    __shared__ float scratch[THREADS];
    const int slot = *steps_taken % ring;  // read before the sum's barriers, as it is a counter too
    float loss = 0.0f;
    for (int i = threadIdx.x; i < loss_count; i += THREADS) loss += losses[i];
    for (int i = threadIdx.x; i < penalty_count; i += THREADS) loss += penalties[i];
    loss = block_sum(scratch, loss);
    if (threadIdx.x == 0) history[slot] = loss;
    for (int i = threadIdx.x; i < counter_count; i += THREADS) counters[i] += strides[i];
}
