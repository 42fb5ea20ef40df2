#include "variants.h"

#include "outputs.h"
#include "shapes.h"

namespace torch_dlpack_ext::op {
namespace {

constexpr int64_t kNoDtype = -1;  // of an optional tensor that is None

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

Variants::Variants(const Reader& description) {
  description.for_each("key", [&](const Reader& part) {
    parts_.push_back({static_cast<Source>(part.number("source")), part.number("at")});
  });
  if (parts_.size() > kMostParts) {
    dlx::fail(dlx::ErrorKind::kValue, "a key has at most ", kMostParts, " parts");
  }
  description.for_each("variants", [&](const Reader& variant) {
    loaded_.push_back({{}, Callee(variant)});
    int64_t* key = loaded_.back().key;
    variant.for_each("key", [&](const Reader& value) {
      const auto dtype = as_dtype(value.get());
      *key++ = dtype                    ? static_cast<int64_t>(*dtype)
               : value.get() == Py_None ? kNoDtype
                                        : as_int64(value.get());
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
      key[at] = as_int64(values[index]);
    } else {
      key[at] = values[index] == Py_None
                    ? kNoDtype
                    : static_cast<int64_t>(unwrap(values[index]).scalar_type());
    }
  }
  const int32_t found = slots_[slot_of(key)];
  return found < 0 ? nullptr : &loaded_[found].callee;
}

}  // namespace torch_dlpack_ext::op
