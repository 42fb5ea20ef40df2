#include "dtypes.h"

#include <string_view>

namespace torch_dlpack_ext {
namespace {

struct NamedDType {
  std::string_view name;
  DLDataType dlpack;
};

// By torch's name, so that a row applies on exactly the versions that have the dtype. Codes from 7
// on are numbers because older headers lack their names. The first row for a DLPack type imports.
// clang-format off
constexpr NamedDType kNamedDTypes[] = {
    {"Bool", {kDLBool, 8, 1}},
    {"Byte", {kDLUInt, 8, 1}},    {"UInt16", {kDLUInt, 16, 1}},
    {"UInt32", {kDLUInt, 32, 1}}, {"UInt64", {kDLUInt, 64, 1}},
    {"Char", {kDLInt, 8, 1}},     {"Short", {kDLInt, 16, 1}},
    {"Int", {kDLInt, 32, 1}},     {"Long", {kDLInt, 64, 1}},
    {"Half", {kDLFloat, 16, 1}},  {"Float", {kDLFloat, 32, 1}}, {"Double", {kDLFloat, 64, 1}},
    {"BFloat16", {kDLBfloat, 16, 1}},
    {"ComplexHalf", {kDLComplex, 32, 1}},    {"ComplexFloat", {kDLComplex, 64, 1}},
    {"ComplexDouble", {kDLComplex, 128, 1}}, {"BComplex32", {18, 32, 1}},
    {"Float8_e4m3fn", {10, 8, 1}},  {"Float8_e4m3fnuz", {11, 8, 1}},
    {"Float8_e5m2", {12, 8, 1}},    {"Float8_e5m2fnuz", {13, 8, 1}},
    {"Float8_e8m0fnu", {14, 8, 1}}, {"Float4_e2m1fn_x2", {17, 4, 2}},
    {"UInt1", {kDLUInt, 8, 1}}, {"UInt2", {kDLUInt, 8, 1}}, {"UInt3", {kDLUInt, 8, 1}},
    {"UInt4", {kDLUInt, 8, 1}}, {"UInt5", {kDLUInt, 8, 1}}, {"UInt6", {kDLUInt, 8, 1}},
    {"UInt7", {kDLUInt, 8, 1}},
    {"Int1", {kDLInt, 8, 1}},   {"Int2", {kDLInt, 8, 1}},   {"Int3", {kDLInt, 8, 1}},
    {"Int4", {kDLInt, 8, 1}},   {"Int5", {kDLInt, 8, 1}},   {"Int6", {kDLInt, 8, 1}},
    {"Int7", {kDLInt, 8, 1}},
};
// clang-format on

}  // namespace

void DTypes::initialize() {
  for (const NamedDType& row : kNamedDTypes) {
    for (int index = 0; index < static_cast<int>(c10::ScalarType::Undefined); ++index) {
      const auto type = static_cast<c10::ScalarType>(index);
      if (row.name != c10::toString(type)) continue;
      by_torch_[index] = {row.dlpack, static_cast<uint32_t>(dlx::element_bits(row.dlpack) / 8)};
      const Entry& imported = by_torch_[static_cast<uint8_t>(slot(row.dlpack))];
      if (!dlx::same(imported.dlpack, row.dlpack)) slot(row.dlpack) = type;
    }
  }
}

}  // namespace torch_dlpack_ext
