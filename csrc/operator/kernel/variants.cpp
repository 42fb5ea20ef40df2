#include "variants.h"

#include "outputs.h"

namespace torch_dlpack_ext::op {
namespace {

constexpr int64_t kAbsent = -1;   // None, or the dtype of an optional tensor that is None
constexpr int64_t kNewText = -2;  // a string that no loaded key has

}  // namespace

Callee::Callee(const Reader& description) : function(description.object("function")) {
  if (PyObject* found = description.optional("tvm")) tvm.emplace(description.on(found));
}

// NOLINTBEGIN(*.UndefinedBinaryOperatorResult): a key has one value for each part
DLX_INLINE size_t Variants::slot_of(const int64_t* key) const {
  uint64_t hash = 0;
  for (size_t at = 0; at < parts_.size(); ++at) {
    hash = (hash + static_cast<uint64_t>(key[at])) * 0x9e37'79b9'7f4a'7c15;
  }
  for (size_t slot = hash >> 32;; ++slot) {
    slot &= slots_.size() - 1;
    if (slots_[slot] < 0) return slot;
    const int64_t* other = loaded_[slots_[slot]].key;
    size_t at = 0;
    while (at < parts_.size() && key[at] == other[at]) ++at;
    if (at == parts_.size()) return slot;
  }
}
// NOLINTEND(*.UndefinedBinaryOperatorResult)

DLX_INLINE int64_t Variants::number_of(PyObject* value) const {
  if (PyLong_Check(value)) return as_int64(value);
  if (const auto dtype = as_dtype(value)) return static_cast<int64_t>(*dtype);
  if (value == Py_None) return kAbsent;
  PyObject* number = PyDict_GetItem(texts_, value);
  return number != nullptr ? as_int64(number) : kNewText;
}

Variants::Variants(const Reader& description, Shapes& shapes)
    : texts_(description.keep(dlx::python::checked(PyDict_New()))) {
  description.for_each("key", [&](const Reader& part) {
    const auto source = static_cast<Source>(part.number("source"));
    parts_.push_back({source, source == Source::kSize ? shapes.number_of(part.text("name"))
                                                      : part.number("at")});
  });
  if (parts_.size() > kMostParts) {
    dlx::fail(dlx::ErrorKind::kValue, "a key has at most ", kMostParts, " parts");
  }
  description.for_each("variants", [&](const Reader& variant) {
    loaded_.push_back({{}, Callee(variant)});
    int64_t* key = loaded_.back().key;
    variant.for_each("key", [&](const Reader& value) {
      if (number_of(value.get()) == kNewText && PyUnicode_Check(value.get())) {
        const auto number = dlx::python::checked(PyLong_FromSsize_t(PyDict_Size(texts_)));
        if (PyDict_SetItem(texts_, value.get(), number.get()) != 0)
          throw dlx::python::PythonError();
      }
      *key++ = number_of(value.get());
    });
  });
  size_t room = 1;
  while (room < 2 * loaded_.size()) room *= 2;
  slots_.assign(room, -1);
  for (size_t at = 0; at < loaded_.size(); ++at) {
    slots_[slot_of(loaded_[at].key)] = static_cast<int32_t>(at);
  }
}

DLX_INLINE const Callee* Variants::find(PyObject* const* values,
                                        const dlx::NamedSizes& sizes) const {
  int64_t key[kMostParts];
  for (size_t at = 0; at < parts_.size(); ++at) {
    const Py_ssize_t index = parts_[at].index;
    if (parts_[at].source == Source::kSize) {
      key[at] = sizes[index];
    } else if (parts_[at].source == Source::kArgument) {
      key[at] = number_of(values[index]);
    } else {
      key[at] = values[index] == Py_None
                    ? kAbsent
                    : static_cast<int64_t>(unwrap(values[index]).scalar_type());
    }
  }
  const int32_t found = slots_[slot_of(key)];
  return found < 0 ? nullptr : &loaded_[found].callee;
}

}  // namespace torch_dlpack_ext::op
