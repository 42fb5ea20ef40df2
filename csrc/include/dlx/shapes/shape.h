// The model of a declared shape, and holding one call's sizes against it. Typed kernels and
// torch_dlpack_ext's operators both use it. named_sizes.py is its twin for symbolic sizes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "../core/error.h"
#include "../core/view.h"

DLX_BEGIN_NAMESPACE

// A node of an axis's expression. The names of one kernel are numbered from 0 to 63.
struct ShapeTerm {
  // kAny takes any size, and kGroup any run of axes. Neither is ever an operand.
  enum class Kind : uint8_t { kNumber, kName, kAny, kGroup, kAdd, kSubtract, kMultiply, kDivide };

  // `value` is the number, or that of the name. A group that has no name has -1.
  static constexpr ShapeTerm leaf(Kind kind, int64_t value) noexcept {
    const bool is_named = kind == Kind::kName || (kind == Kind::kGroup && value >= 0);
    const uint64_t bit = is_named ? uint64_t{1} << value : 0;
    return {kind, 0, 0, value, bit, bit};
  }

  // `left` and `right` are positions in `terms`.
  static constexpr ShapeTerm join(Kind kind, const ShapeTerm* terms, int left, int right) noexcept {
    const ShapeTerm& a = terms[left];
    const ShapeTerm& b = terms[right];
    const uint64_t once = (a.solvable & ~b.names) | (b.solvable & ~a.names);
    return {kind, left, right, 0, a.names | b.names, kind == Kind::kDivide ? 0 : once};
  }

  // Whether a size for it leaves none of its names open, given the set of those that are known.
  constexpr bool is_settled_by(uint64_t known) const noexcept {
    const uint64_t open = names & ~known;
    return (open & (open - 1)) == 0 && (open & ~solvable) == 0;
  }

  Kind kind = Kind::kAny;
  int left = 0;
  int right = 0;
  int64_t value = 0;
  uint64_t names = 0;     // a bit for each name in it
  uint64_t solvable = 0;  // those that stand once, and in no division
};

// One axis of a declared shape.
struct ShapeAxis {
  constexpr bool is_formula() const noexcept { return root.kind >= ShapeTerm::Kind::kAdd; }

  ShapeTerm root;
  const ShapeTerm* terms = nullptr;  // where the operands lie
  const char* text = "";
};

// What one call's arguments say about the named sizes. Give it each input with match(), call
// solve(), and then ask for the sizes of the outputs. A misfit throws an Error.
class NamedSizes {
  using Kind = ShapeTerm::Kind;

 public:
  // The most axes with arithmetic that the inputs of one call may have.
  static constexpr size_t kMostFormulas = 64;

  // Where a size stands. `axis` is -1 for an int argument.
  struct Place {
    const char* argument;
    int32_t axis;
  };

  NamedSizes() noexcept {}  // NOLINT(modernize-use-equals-default): must not zero the arrays

  // `fixed` is the number of declared axes beside a group.
  DLX_INLINE static void check_rank(Extents shape, size_t fixed, bool has_group, const char* name) {
    if (DLX_UNLIKELY(has_group ? shape.size() < fixed : shape.size() != fixed)) {
      fail(ErrorKind::kValue, name, " has shape ", to_string(shape), ", but must have rank ", fixed,
           has_group ? " or more" : "");
    }
  }

  // For any axis but a group. `axis` must outlive solve().
  DLX_INLINE void match(const ShapeAxis& axis, int64_t size, Place place) {
    const int64_t value = axis.root.value;
    if (axis.root.kind == Kind::kName) {
      if (!learn(axis.root.names, value, size, place) && DLX_UNLIKELY(size != known_[value].size)) {
        fail_named(axis.text, size, place, known_[value].size, known_[value].place);
      }
    } else if (axis.is_formula()) {
      waiting_[waiting_count_++] = {&axis, size, place};
    } else if (DLX_UNLIKELY(axis.root.kind == Kind::kNumber && size != value)) {
      fail(ErrorKind::kValue, spell(size, place), ", but must have ", value);
    }
  }

  // For an int argument.
  DLX_INLINE void match_number(const ShapeAxis& axis, int64_t size, const char* argument) {
    if (DLX_UNLIKELY(size < 0)) {
      fail(ErrorKind::kValue, argument, " is ", size, ", but a size must be 0 or more");
    }
    match(axis, size, {argument, -1});
  }

  // `sizes` must outlive this object.
  DLX_INLINE void match_group(const ShapeAxis& axis, Extents sizes, Place place) {
    if (axis.root.names == 0) return;
    const int64_t name = axis.root.value;
    if (learn(axis.root.names, name, static_cast<int64_t>(sizes.size()), place)) {
      known_[name].group = sizes.data();
      return;
    }
    const Extents first = group(axis);
    bool equal = sizes.size() == first.size();
    for (size_t at = 0; equal && at < sizes.size(); ++at) equal = sizes[at] == first[at];
    if (DLX_UNLIKELY(!equal)) {
      fail(ErrorKind::kValue, place.argument,
           place.axis == 0 ? " has the leading sizes " : " has the inner sizes ", to_string(sizes),
           ", but ", known_[name].place.argument, " has ", to_string(first));
    }
  }

  // Checks the axes that have arithmetic, and learns the names that stand only in those.
  DLX_INLINE void solve() {
    while (waiting_count_ != 0) {
      size_t kept = 0;
      for (size_t at = 0; at < waiting_count_; ++at) {
        if (waiting_[at].axis->root.is_settled_by(learnt_) && settle(waiting_[at])) continue;
        waiting_[kept++] = waiting_[at];
      }
      if (DLX_UNLIKELY(kept == waiting_count_)) fail_stuck();
      waiting_count_ = kept;
    }
  }

  // The size of a name that is known.
  DLX_INLINE int64_t operator[](int64_t name) const noexcept { return known_[name].size; }

  // The sizes of a group that is known.
  DLX_INLINE Extents group(const ShapeAxis& axis) const noexcept {
    const Known& known = known_[axis.root.value];
    return {known.group, static_cast<size_t>(known.size)};
  }

  // For an output's axis that is no group, and whose names are known.
  DLX_INLINE int64_t size_of(const ShapeAxis& axis, Place place) const {
    const int64_t size = evaluate(axis.root, axis, place);
    if (DLX_UNLIKELY(size < 0)) fail_formula(axis, place, "is " + std::to_string(size));
    return size;
  }

 private:
  static constexpr int64_t kLargest = INT64_MAX;

  struct Known {
    int64_t size;  // for a group, its number of axes
    const int64_t* group;
    Place place;
  };
  struct Waiting {
    const ShapeAxis* axis;
    int64_t size;
    Place place;
  };

  // False where the name was known.
  DLX_INLINE bool learn(uint64_t bit, int64_t name, int64_t size, Place place) noexcept {
    if ((learnt_ & bit) != 0) return false;
    learnt_ |= bit;
    known_[name].size = size;
    known_[name].place = place;
    return true;
  }

  // Operands and results lie between -kLargest and kLargest. Division rounds down, as in Python.
  DLX_INLINE static int64_t apply(Kind kind, int64_t a, int64_t b, const ShapeAxis& axis,
                                  Place place) {
    if (kind == Kind::kDivide) {
      if (DLX_UNLIKELY(b == 0)) fail_formula(axis, place, "divides by zero");
      return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
    }
    if (kind == Kind::kMultiply) {
      const int64_t x = a < 0 ? -a : a;
      const int64_t y = b < 0 ? -b : b;
      if (DLX_UNLIKELY((x | y) >> 31 != 0 && x != 0 && y > kLargest / x)) {
        fail_formula(axis, place, "overflows 64 bits");
      }
      return a * b;
    }
    if (kind == Kind::kSubtract) b = -b;
    if (DLX_UNLIKELY(b > 0 ? a > kLargest - b : a < -kLargest - b)) {
      fail_formula(axis, place, "overflows 64 bits");
    }
    return a + b;
  }

  DLX_INLINE int64_t evaluate(const ShapeTerm& term, const ShapeAxis& axis, Place place) const {
    if (term.kind == Kind::kName) return known_[term.value].size;
    return term.kind == Kind::kNumber ? term.value : compute(term, axis, place);
  }

  DLX_NOINLINE int64_t compute(const ShapeTerm& term, const ShapeAxis& axis, Place place) const {
    const int64_t left = evaluate(axis.terms[term.left], axis, place);
    return apply(term.kind, left, evaluate(axis.terms[term.right], axis, place), axis, place);
  }

  // With an open name, undoes each operation on the way down to it. False where a factor of
  // zero hides the name, which another axis may still give.
  DLX_INLINE bool settle(const Waiting& given) {
    const ShapeAxis& axis = *given.axis;
    const uint64_t open = axis.root.names & ~learnt_;
    if (open == 0) {
      const int64_t expected = compute(axis.root, axis, given.place);
      if (DLX_UNLIKELY(expected != given.size)) {
        fail(ErrorKind::kValue, spell(given.size, given.place), ", but ", axis.text, " is ",
             expected);
      }
      return true;
    }
    int64_t rest = given.size;
    const ShapeTerm* term = &axis.root;
    while (term->kind != Kind::kName) {
      const bool is_left = (axis.terms[term->left].names & open) != 0;
      const int64_t other =
          evaluate(axis.terms[is_left ? term->right : term->left], axis, given.place);
      if (term->kind == Kind::kMultiply) {
        if (DLX_UNLIKELY(other == 0)) return false;
        if (DLX_UNLIKELY(rest % other != 0)) fail_unsolved(given);
        rest /= other;
      } else if (term->kind == Kind::kAdd) {
        rest = apply(Kind::kSubtract, rest, other, axis, given.place);
      } else {
        rest = apply(is_left ? Kind::kAdd : Kind::kSubtract, other, rest, axis, given.place);
      }
      term = &axis.terms[is_left ? term->left : term->right];
    }
    if (DLX_UNLIKELY(rest < 0)) fail_unsolved(given);
    learn(open, term->value, rest, given.place);
    return true;
  }

  DLX_COLD static std::string spell(int64_t size, Place place) {
    const std::string number = std::to_string(size);
    return place.argument +
           (place.axis < 0 ? " is " + number
                           : " has " + number + " elements on axis " + std::to_string(place.axis));
  }

  [[noreturn]] DLX_COLD static void fail_named(const char* name, int64_t size, Place place,
                                               int64_t known, Place source) {
    fail(ErrorKind::kValue, spell(size, place), ", but ", name, " is ", known, " (from ",
         source.argument, source.axis < 0 ? "" : ", axis " + std::to_string(source.axis), ")");
  }

  [[noreturn]] DLX_COLD void fail_stuck() const {
    for (size_t at = 0; at < waiting_count_; ++at) {
      const Waiting& each = waiting_[at];
      if (each.axis->root.is_settled_by(learnt_)) {
        fail_formula(*each.axis, each.place, "has a factor of zero");
      }
    }
    fail_formula(*waiting_[0].axis, waiting_[0].place, "has a name that no argument gives");
  }

  [[noreturn]] DLX_COLD static void fail_unsolved(const Waiting& given) {
    fail(ErrorKind::kValue, spell(given.size, given.place), ", which ", given.axis->text,
         " cannot be; pass a size of that form");
  }

  [[noreturn]] DLX_COLD static void fail_formula(const ShapeAxis& axis, Place place,
                                                 const std::string& problem) {
    fail(ErrorKind::kValue, "axis ", place.axis, " of ", place.argument, " is ", axis.text,
         ", which ", problem, " here; pass other sizes");
  }

  uint64_t learnt_ = 0;
  size_t waiting_count_ = 0;
  Known known_[64];
  Waiting waiting_[kMostFormulas];
};

DLX_END_NAMESPACE
