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

// Math supplies sigmoid(V) and tanh(V). A constant `relu` costs nothing. NaN stays NaN.
template <class Math, class V>
FASTGRU_INLINE V activate(V sum, bool relu) {
  if (relu) return sum < 0.0f ? V{} : sum;
  return Math::tanh(sum);
}

template <class Math, class V>
FASTGRU_INLINE V candidate(V r, V input_n, V hidden_n, bool relu = false) {
  return activate<Math>(input_n + r * hidden_n, relu);
}

// The two sums hold both products and both biases.
template <class Math, class V>
FASTGRU_INLINE Gates<V> compute_gates(V reset_sum, V update_sum, V input_n, V hidden_n,
                                      bool relu = false) {
  const V r = Math::sigmoid(reset_sum);
  return {r, Math::sigmoid(update_sum), candidate<Math>(r, input_n, hidden_n, relu), hidden_n};
}

// The form in which `r`, a sigmoid, has scaled the state already, before the candidate's product.
template <class Math, class V>
FASTGRU_INLINE Gates<V> compute_gates_reset_before(V r, V update_sum, V input_n, V hidden_n,
                                                   bool relu) {
  return {r, Math::sigmoid(update_sum), activate<Math>(input_n + hidden_n, relu), hidden_n};
}

// Here and below, `state` is the one that the step starts from: after any reset and decay, and
// without the recurrent mask.
template <class V>
FASTGRU_INLINE V next_state(const Gates<V>& gates, V state, bool relu = false) {
  if (relu)
    return (1.0f - gates.z) * gates.n + gates.z * state;  // a large n would swallow the state
  return gates.n + gates.z * (state - gates.n);
}

// Exactly `state` where `hold` is 1, and exactly `next` where it is 0.
template <class V>
FASTGRU_INLINE V held_state(V next, V state, V hold) {
  return hold * state + (1.0f - hold) * next;
}

// The gradients of compute_gates' four arguments, given the previous state and the new one's
// gradient. The previous state receives `grad * gates.z` plus the (r, z, hidden_n) gradients times
// W_hh. With the reset before the product only z and n hold, and n is the gradient of hidden_n too.
template <class V>
FASTGRU_INLINE Gates<V> gate_gradients(const Gates<V>& gates, V state, V grad, bool relu = false) {
  const V taken = grad * (1.0f - gates.z);
  V n = taken * (1.0f - gates.n * gates.n);
  if (relu) n = gates.n <= 0.0f ? V{} : taken;
  const V hidden_n = n * gates.r;
  return {hidden_n * (1.0f - gates.r) * gates.hidden_n, taken * gates.z * (state - gates.n), n,
          hidden_n};
}

// The gradient of r's sum, given that of `r * read`, where `read` is the masked state. `read`
// itself receives `grad * r`.
template <class V>
FASTGRU_INLINE V reset_before_gradient(V r, V read, V grad) {
  return grad * read * r * (1.0f - r);
}

template <class V>
struct HoldGradients {
  V next, state, hold;  // of held_state's arguments; `next` goes on to gate_gradients
};

template <class V>
FASTGRU_INLINE HoldGradients<V> hold_gradients(const Gates<V>& gates, V state, V hold, V grad) {
  return {grad * (1.0f - hold), grad * hold, grad * (1.0f - gates.z) * (state - gates.n)};
}

template <class V>
struct DecayGradients {
  V undecayed, decay;
};

// Given the whole gradient of `state = decay * undecayed`.
template <class V>
FASTGRU_INLINE DecayGradients<V> decay_gradients(V undecayed, V decay, V grad) {
  return {grad * decay, grad * undecayed};
}

}  // namespace fastgru
