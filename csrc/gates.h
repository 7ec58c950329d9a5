// The GRU's gate formulas, for the CPU and the CUDA kernels. V is float or a vector of floats.
#pragma once

#if defined(__CUDACC__)
#define FASTGRU_INLINE __device__ __forceinline__
#else
#define FASTGRU_INLINE inline __attribute__((always_inline))
#endif

namespace fastgru {

// `hidden_n` is the candidate's hidden product with its bias, before the reset gate scales it.
template <class V>
struct Gates {
  V r, z, n, hidden_n;
};

// Math supplies sigmoid(V) and tanh(V). The two sums hold both products and both biases.
template <class Math, class V>
FASTGRU_INLINE Gates<V> open_gates(V reset_sum, V update_sum, V input_n, V hidden_n) {
  const V r = Math::sigmoid(reset_sum);
  return {r, Math::sigmoid(update_sum), Math::tanh(input_n + r * hidden_n), hidden_n};
}

template <class V>
FASTGRU_INLINE V next_state(const Gates<V>& gates, V state) {
  return gates.n + gates.z * (state - gates.n);
}

// The gradients of open_gates' four arguments, given the previous state and the new one's gradient.
// The previous state receives `grad * gates.z` plus the (r, z, hidden_n) gradients times W_hh.
template <class V>
FASTGRU_INLINE Gates<V> gate_gradients(const Gates<V>& gates, V state, V grad) {
  const V taken = grad * (1.0f - gates.z);
  const V n = taken * (1.0f - gates.n * gates.n);
  const V hidden_n = n * gates.r;
  return {hidden_n * (1.0f - gates.r) * gates.hidden_n, taken * gates.z * (state - gates.n), n,
          hidden_n};
}

}  // namespace fastgru
