"""The text of an ExecuTorch binding that does not depend on the kernel."""

from string import Template

# Bindings from several exports share these definitions in one program, so any change to them needs
# a new number in the namespace. SPINKERNELS_BESIDE_CUSTOM_OPS is set for a whole program.
BINDING = Template(r"""// Written by spinkernels $version. It registers $operators
// with the ExecuTorch runtime when the program starts. Link it with $name.o.

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <initializer_list>
#include <string_view>

#include <executorch/runtime/core/exec_aten/util/tensor_util.h>
#include <executorch/runtime/kernel/kernel_runtime_context.h>
#include <executorch/runtime/kernel/operator_registry.h>

#include "$name.h"

namespace spinkernels::binding_v1 {

// The guards are for unity builds, which compile several bindings as one file.
#ifndef SPINKERNELS_BINDING_V1
#define SPINKERNELS_BINDING_V1

namespace runtime = ::executorch::ET_RUNTIME_NAMESPACE;
using ::executorch::aten::ScalarType;
using ::executorch::aten::SizesType;
using ::executorch::aten::Tensor;
using ::executorch::runtime::Error;
using ::executorch::runtime::EValue;
using Stack = ::executorch::runtime::Span<EValue*>;
using Sizes = std::initializer_list<int64_t>;

// One call of an operator. Each is_... asks whether an argument is what a kernel was exported for.
class Call {
 public:
  Call(runtime::KernelRuntimeContext& context, Stack stack) : context_(context), stack_(stack) {}

  // The last argument that any kernel got as far as looking at.
  size_t furthest() const { return furthest_; }

  // The first argument, whose leading sizes count the rows.
  bool is_batch(ScalarType dtype, Sizes row) {
    if (!is_dense(0, dtype) || size_t(tensor(0).dim()) < row.size()) return false;
    rank_ = tensor(0).dim();
    leading_ = rank_ - int64_t(row.size());
    rows_ = 1;
    for (int64_t axis = 0; axis < leading_; ++axis) rows_ *= tensor(0).size(axis);
    return has_sizes(tensor(0), leading_, row);
  }

  bool has_rank(int64_t rank) const { return rank_ == rank; }

  bool is_input(size_t index, ScalarType dtype, Sizes row) {
    return is_dense(index, dtype) && has_sizes(tensor(index), leading_, row);
  }

  bool is_parameter(size_t index, ScalarType dtype, Sizes sizes) {
    return is_dense(index, dtype) && has_sizes(tensor(index), 0, sizes);
  }

  bool is_output(size_t index, ScalarType dtype, Sizes row) {
    return is_resized(index, dtype, leading_, row);
  }

  bool is_transposed_output(size_t index, ScalarType dtype) {
    return is_resized(index, dtype, 0, {tensor(0).size(1), tensor(0).size(0)});
  }

  bool is_none(size_t index) { return at(index).isNone(); }

  bool is_bool(size_t index, bool value) {
    return at(index).isBool() && at(index).toBool() == value;
  }

  bool is_int(size_t index, int64_t value) {
    return at(index).isInt() && at(index).toInt() == value;
  }

  bool is_dtype(size_t index, ScalarType dtype) { return is_int(index, int64_t(dtype)); }

  bool is_axis(size_t index, int64_t from_end) {
    return is_int(index, from_end) || is_int(index, rank_ + from_end);
  }

  bool is_double(size_t index, double value) {
    const EValue& given = at(index);
    return given.isDouble() ? given.toDouble() == value : given.isInt() && given.toInt() == value;
  }

  bool is_string(size_t index, std::string_view value) {
    if (!at(index).isString()) return false;
    const auto given = at(index).toString();
    return std::string_view(given.data(), given.size()) == value;
  }

  bool is_ints(size_t index, Sizes values) {
    if (!at(index).isIntList()) return false;
    const auto given = at(index).toIntList();
    return std::equal(given.begin(), given.end(), values.begin(), values.end());
  }

  // Two axes, in either order.
  bool is_axis_pair(size_t index, int64_t first, int64_t second) {
    return (is_axis(index, first) && is_axis(index + 1, second)) ||
           (is_axis(index, second) && is_axis(index + 1, first));
  }

  // Leading axes stay where they are. The others are counted from the end.
  bool is_permutation(size_t index, Sizes last) {
    if (!at(index).isIntList()) return false;
    const auto given = at(index).toIntList();
    const int64_t fixed = rank_ - int64_t(last.size());
    if (int64_t(given.size()) != rank_ || fixed < 0) return false;
    for (int64_t axis = 0; axis < rank_; ++axis) {
      const int64_t wanted = axis < fixed ? axis - rank_ : last.begin()[axis - fixed];
      if (given[axis] != wanted && given[axis] != wanted + rank_) return false;
    }
    return true;
  }

  // The 1 and -1 that the object holds, in whichever dtype the program stores them.
  bool is_signs(size_t index, Sizes sizes, const int8_t* signs) {
    if (!is_tensor(index) || !is_parameter(index, tensor(index).scalar_type(), sizes)) return false;
    switch (tensor(index).scalar_type()) {
      case ScalarType::Char: return holds<int8_t>(index, signs, 1, -1);
      case ScalarType::Short: return holds<int16_t>(index, signs, 1, -1);
      case ScalarType::Int: return holds<int32_t>(index, signs, 1, -1);
      case ScalarType::Long: return holds<int64_t>(index, signs, 1, -1);
      case ScalarType::Half: return holds<uint16_t>(index, signs, 0x3C00, 0xBC00);
      case ScalarType::BFloat16: return holds<uint16_t>(index, signs, 0x3F80, 0xBF80);
      case ScalarType::Float: return holds<float>(index, signs, 1, -1);
      case ScalarType::Double: return holds<double>(index, signs, 1, -1);
      default: return false;
    }
  }

  // A list of tensors, which then have the indices item(0), item(1) and so on.
  bool is_list(size_t index, size_t length) {
    if (!at(index).isTensorList()) return false;
    list_ = at(index).toTensorList();
    return list_.size() == length;
  }

  size_t item(size_t position) const { return stack_.size() + position; }

  // Converts to whichever pointer type the kernel takes.
  struct Data {
    void* address;
    template <class T>
    operator T*() const { return static_cast<T*>(address); }
  };

  template <class Kernel, class... Indices>
  bool run(Kernel kernel, size_t scratch_bytes, Indices... indices) {
    auto scratch = context_.allocate_temp(scratch_bytes);
    if (!scratch.ok()) {
      context_.fail(scratch.error());
    } else if (kernel(Data{tensor(indices).mutable_data_ptr()}..., rows_, scratch.get()) != 0) {
      ET_LOG(Error, "a tensor has no data, or an output overlaps another tensor");
      context_.fail(Error::InvalidArgument);
    }
    return true;
  }

 private:
  EValue& at(size_t index) {
    furthest_ = std::max(furthest_, index);
    return *stack_[index];
  }

  bool is_tensor(size_t index) { return index >= stack_.size() || at(index).isTensor(); }

  const Tensor& tensor(size_t index) const {
    return index < stack_.size() ? stack_[index]->toTensor() : list_[index - stack_.size()];
  }

  bool is_dense(size_t index, ScalarType dtype) {
    if (!is_tensor(index) || tensor(index).scalar_type() != dtype) return false;
    const Tensor& given = tensor(index);
    int64_t stride = 1;
    for (int64_t axis = given.dim() - 1; axis >= 0 && given.numel() > 0; --axis) {
      if (given.size(axis) != 1 && given.strides()[axis] != stride) return false;
      stride *= given.size(axis);
    }
    return true;
  }

  // The first argument's `leading` sizes, and then `last`.
  bool has_sizes(const Tensor& given, int64_t leading, Sizes last) const {
    const auto sizes = given.sizes();
    return sizes.size() == leading + last.size() &&
           std::equal(sizes.begin(), sizes.begin() + leading, tensor(0).sizes().begin()) &&
           std::equal(last.begin(), last.end(), sizes.begin() + leading);
  }

  bool is_resized(size_t index, ScalarType dtype, int64_t leading, Sizes last) {
    SizesType sizes[::executorch::runtime::kTensorDimensionLimit];
    const size_t rank = leading + last.size();
    if (!is_tensor(index) || rank > std::size(sizes)) return false;
    std::copy(last.begin(), last.end(), std::copy_n(tensor(0).sizes().begin(), leading, sizes));
    const ::executorch::aten::ArrayRef<SizesType> wanted(sizes, rank);
    return runtime::resize_tensor(tensor(index), wanted) == Error::Ok && is_dense(index, dtype);
  }

  template <class T>
  bool holds(size_t index, const int8_t* signs, T plus, T minus) const {
    const T* given = static_cast<const T*>(tensor(index).const_data_ptr());
    int differ = 0;
    for (int64_t i = 0, count = tensor(index).numel(); i < count; ++i) {
      differ |= given[i] != (signs[i] > 0 ? plus : minus);
    }
    return !differ;
  }

  runtime::KernelRuntimeContext& context_;
  Stack stack_;
  ::executorch::aten::ArrayRef<Tensor> list_;
  int64_t rank_ = 0, leading_ = 0, rows_ = 0;
  size_t furthest_ = 0;
};

// ExecuTorch takes one function for each operator, so every kernel that is linked in joins a list.
template <class Operator>
class Registration {
 public:
  explicit Registration(bool (*attempt)(Call&)) : attempt_(attempt), next_(first_) {
    first_ = this;
#ifdef SPINKERNELS_BESIDE_CUSTOM_OPS
    if (!next_ && is_theirs_too) {
      register_by_key();
      return;
    }
#endif
    if (!next_) (void)runtime::register_kernel(runtime::Kernel(Operator::name, dispatch));
  }

 private:
#ifdef SPINKERNELS_BESIDE_CUSTOM_OPS
  static constexpr bool is_theirs_too = std::string_view(Operator::name).substr(0, 7) == "llama::";

  // A second general kernel would abort the program. One for given dtypes and dimension orders is
  // allowed, and is preferred. Its key lists x, out and the result.
  static void register_by_key() {
    static char keys[16][48];
    auto* key = keys;
    using Type = ScalarType;
    for (Type dtype : {Type::Half, Type::BFloat16, Type::Float, Type::Double}) {
      for (const char* order : {"0", "0,1", "0,1,2", "0,1,2,3"}) {
        const int n = int(dtype);
        std::snprintf(*key, sizeof *key, "v1/%d;%s|%d;%s|%d;%s", n, order, n, order, n, order);
        (void)runtime::register_kernel(
            runtime::Kernel(Operator::name, runtime::KernelKey(*key++), dispatch));
      }
    }
  }
#endif

  static void dispatch(runtime::KernelRuntimeContext& context, Stack stack) {
    Call call(context, stack);
    if (stack.size() >= std::size(Operator::arguments)) {
      for (const Registration* each = first_; each; each = each->next_) {
        if (each->attempt_(call)) return;
      }
    }
#ifdef SPINKERNELS_BESIDE_CUSTOM_OPS
    if (is_theirs_too) {
      const auto theirs = runtime::get_op_function_from_registry(Operator::name);
      if (theirs.ok()) return theirs.get()(context, stack);
    }
#endif
    ET_LOG(Error, "%s: no exported kernel takes this '%s' (its value, shape, dtype or layout)",
           Operator::name, Operator::arguments[call.furthest()]);
    context.fail(Error::InvalidArgument);
  }

  static inline const Registration* first_ = nullptr;
  bool (*attempt_)(Call&);
  const Registration* next_;
};

#endif

$declarations

namespace {

$registrations

}  // namespace
}  // namespace spinkernels::binding_v1
""")

CMAKE = Template("""\
# Written by spinkernels $version. It registers $operators.
# Once ExecuTorch's targets are defined:
#
#   include(path/to/$name.cmake)
#   set_property(TARGET my_runner APPEND PROPERTY LINK_LIBRARIES ${name}_executorch)

# The binding is compiled into the runner itself: nothing refers to it, so the linker would leave
# it out of a static library.
add_library(${name}_executorch INTERFACE)
target_sources(${name}_executorch INTERFACE
  "$${CMAKE_CURRENT_LIST_DIR}/${name}_executorch.cpp"
  "$${CMAKE_CURRENT_LIST_DIR}/$name.o")
target_compile_features(${name}_executorch INTERFACE cxx_std_17)

# That library has its own llama::fast_hadamard_transform, which cannot be left out of it.
if(TARGET custom_ops OR SPINKERNELS_BESIDE_CUSTOM_OPS)
  target_compile_definitions(${name}_executorch INTERFACE SPINKERNELS_BESIDE_CUSTOM_OPS)
endif()

if(TARGET executorch_core)
  target_link_libraries(${name}_executorch INTERFACE executorch_core)
elseif(TARGET executorch::runtime)
  # The Python wheel of ExecuTorch 1.6.
  target_link_libraries(${name}_executorch INTERFACE executorch::runtime)
elseif(EXECUTORCH_COMPILE_DEFINITIONS AND EXECUTORCH_LIBRARIES)
  # The same, which defines no targets before CMake 3.28.
  target_link_libraries(${name}_executorch INTERFACE $${EXECUTORCH_LIBRARIES})
  target_include_directories(${name}_executorch SYSTEM INTERFACE $${EXECUTORCH_INCLUDE_DIRS})
  target_compile_definitions(${name}_executorch INTERFACE $${EXECUTORCH_COMPILE_DEFINITIONS})
elseif(TARGET _portable_lib)
  # The Python wheel of ExecuTorch 1.4.
  target_link_libraries(${name}_executorch INTERFACE _portable_lib)
  target_include_directories(${name}_executorch INTERFACE
    "$${EXECUTORCH_INCLUDE_DIRS}/executorch/runtime/core/portable_type/c10")
  target_compile_definitions(${name}_executorch INTERFACE C10_USING_CUSTOM_GENERATED_MACROS)
else()
  message(FATAL_ERROR "Include $name.cmake after add_subdirectory or find_package for executorch")
endif()
""")
