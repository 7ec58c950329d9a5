// A checked view of a PyTorch tensor, read through DLPack's exchange table. That takes some tens
// of nanoseconds, and needs neither libtorch nor trust in the caller's sizes.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <initializer_list>
#include <stdexcept>
#include <string>

#include "core/core.h"
#include "core/memory_pool.h"

namespace fastgru {

namespace nb = nanobind;

class Tensor {
 public:
  // Finds the exchange table. Call once, before any view is made.
  static void connect() {
    const nb::object type = nb::module_::import_("torch").attr("Tensor");
    void* table =
        PyCapsule_GetPointer(type.attr("__dlpack_c_exchange_api__").ptr(), "dlpack_exchange_api");
    if (!table) throw nb::python_error();
    exchange_ = static_cast<const Exchange*>(table);
    if (exchange_->major != 1) throw nb::import_error("this PyTorch has an unknown DLPack version");
    type_ = reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr());
  }

  // None gives an absent tensor, whose views have null data.
  Tensor(nb::handle object, const char* name) : name_(name) {
    if (object.is_none()) return;
    if (!PyObject_TypeCheck(object.ptr(), type_)) fail("is not a tensor");
    if (exchange_->view(object.ptr(), &view_)) throw nb::python_error();
    if (view_.device.device_type != nb::device::cpu::value) fail("is not on the CPU");
    if (!view_.data || is_view_of_nothing(object)) fail("is empty, or its storage has been freed");
    if (view_.ndim > kMostAxes) fail("has too many dimensions");
    for (int axis = 0; axis < view_.ndim; ++axis) {
      sizes_[axis] = view_.shape[axis];
      strides_[axis] = sizes_[axis] == 1 && axis == view_.ndim - 1 ? 1 : view_.strides[axis];
      if (sizes_[axis] < 1) fail("is empty");
      if (__builtin_mul_overflow(count_, sizes_[axis], &count_) || count_ > kMostElements)
        throw std::bad_alloc();
    }
    view_.data = static_cast<char*>(view_.data) + view_.byte_offset;
  }

  explicit operator bool() const { return view_.data; }
  void* address() const { return view_.data; }
  int rank() const { return view_.ndim; }
  Index count() const { return count_; }
  Index stride(int axis) const { return strides_[axis < 0 ? axis + rank() : axis]; }
  Index size(int axis) const {
    if (axis < 0) axis += rank();
    if (axis < 0 || axis >= rank()) fail("has too few dimensions");
    return sizes_[axis];
  }

  const Tensor& required() const {
    if (!*this) fail("is missing");
    return *this;
  }

  using Shape = std::initializer_list<Index>;

  // Its axes of size 1 stretch to the shape's.
  Tensor expanded(Shape shape) const {
    Tensor result = *this;
    for (int axis = 0; axis < min(rank(), shape.size()); ++axis)
      if (sizes_[axis] == 1 && shape.begin()[axis] > 1)
        result.sizes_[axis] = shape.begin()[axis], result.strides_[axis] = 0;
    return result.shaped(shape);
  }

  // One entry of an axis that it is known to have, without that axis.
  Tensor select(int axis, Index index) const {
    Tensor result = *this;
    if (!*this) return result;
    if (axis < 0) axis += rank();
    result.view_.data =
        static_cast<char*>(view_.data) + index * strides_[axis] * (view_.dtype.bits / 8);
    result.count_ /= sizes_[axis];
    for (--result.view_.ndim; axis < result.rank(); ++axis)
      result.sizes_[axis] = sizes_[axis + 1], result.strides_[axis] = strides_[axis + 1];
    return result;
  }

  const Tensor& shaped(Shape shape) const {
    if (*this && !std::equal(shape.begin(), shape.end(), sizes_, sizes_ + rank()))
      fail("has the wrong shape");
    return *this;
  }

  const Tensor& dense() const {
    Index expected = 1;
    for (int axis = rank() - 1; axis >= 0; expected *= sizes_[axis--])
      if (sizes_[axis] > 1 && strides_[axis] != expected) fail("is not contiguous");
    return *this;
  }

  // A tensor that the kernel fills.
  const Tensor& result() const {
    prefer_huge_pages(view_.data, count_ * view_.dtype.bits / 8);
    return dense();
  }

  template <class T>
  bool holds() const {
    return view_.dtype == nb::dtype<T>();
  }

  template <class T>
  const Tensor& holding() const {
    if (*this && !holds<T>()) fail("has the wrong dtype");
    return *this;
  }

  template <class T>
  T* data() const {
    holding<T>().dense();
    return static_cast<T*>(view_.data);
  }

  Type type() const {
    using Code = nb::dlpack::dtype_code;
    const auto code = Code(view_.dtype.code);
    if (holds<float>()) return Type::float32;
    if (view_.dtype.bits == 16 && code == Code::Bfloat) return Type::bfloat16;
    if (view_.dtype.bits == 16 && code == Code::Float) return Type::float16;
    fail("is not float32, bfloat16 or float16");
  }

  Format format() const { return required().holds<std::int8_t>() ? Format::int8 : Format(type()); }

  // The last axis, the last two, or the last three where there are as many.
  Line line() const {
    if (!*this) return {};
    return {view_.data, type(), rank() ? Axis{size(-1), stride(-1)} : Axis{1, 0}};
  }
  Matrix matrix() const { return *this ? Matrix{line(), {size(-2), stride(-2)}} : Matrix{}; }
  Lines lines(const Index* starts = nullptr) const {
    return *this ? Lines{line(), rank() > 2 ? stride(-3) : 0, stride(-2), starts} : Lines{};
  }

  // Sparse strips are a single column of vectors, and hold their own sizes.
  Strips strips(Index hidden, Index inputs, Index lanes, Index gates = 3) const {
    const Strips own = {dense().address(), format(), size(1) == 1};
    const Index count = gates * ceil_div(hidden, lanes),
                width = lanes * Strips::per_lane(own.format);
    if (!own.sparse) {
      shaped({count, Strips::vectors(own.format, inputs), width});
      return own;
    }
    const auto& sizes = *static_cast<const SparseStrips*>(shaped({size(0), 1, width}).address());
    if (sizes.hidden != hidden || sizes.inputs != inputs || sizes.strips != count)
      fail("has the wrong shape");
    shaped({sizes.layout(own.format, lanes).end, 1, width});
    return own;
  }

  [[noreturn]] void fail(const char* problem) const {
    throw std::runtime_error(std::string(name_) + " " + problem);
  }

 private:
  static constexpr int kMostAxes = 5;
  // An expanded tensor can claim any size; this keeps the sizes of workspaces from overflowing.
  static constexpr Index kMostElements = Index{1} << 44;

  struct Exchange {
    std::uint32_t major, minor;
    const void *previous, *allocate, *export_owned, *import_owned;
    int (*view)(void* object, nb::dlpack::dltensor* out);
  };

  // A view of freed storage, as FSDP leaves them, has its offset for an address. Asking for the
  // offset is slow, so only low addresses are suspected.
  bool is_view_of_nothing(nb::handle object) const {
    const auto address = reinterpret_cast<std::uintptr_t>(view_.data);
    return address < std::uintptr_t{1} << 40 &&
           address ==
               nb::cast<std::uintptr_t>(object.attr("storage_offset")()) * view_.dtype.bits / 8;
  }

  static inline const Exchange* exchange_;
  static inline PyTypeObject* type_;
  const char* name_;
  nb::dlpack::dltensor view_;
  Index sizes_[kMostAxes], strides_[kMostAxes], count_ = 1;
};

}  // namespace fastgru
