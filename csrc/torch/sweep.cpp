#include "sweep.h"

#include <atomic>
#include <iterator>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include <dlx/python/guard.h>

#include "describe.h"
#include "link.h"
#include "own/read_only.h"
#include "reachability.h"
#include "result_impl.h"
#include "torch_function.h"

namespace torch_dlpack_ext {
namespace {

namespace py = dlx::python;

// Letting go of one source can uncover another, such as the base of a view.
constexpr int kMostRounds = 8;

enum class Depth : uint8_t { kCountsOnly, kSearch };
using Sources = std::unordered_map<PyObject*, py::Ref>;

// Fetched once and never freed, because nothing can be imported while the interpreter shuts down.
PyObject* get_weak_references = nullptr;
PyObject* get_referents = nullptr;

bool has_weak_callback(PyObject* object) {
  const auto all = py::checked(PyObject_CallOneArg(get_weak_references, object));
  for (Py_ssize_t at = 0; at < PyList_GET_SIZE(all.get()); ++at) {
    PyObject* reference = PyList_GET_ITEM(all.get(), at);
    if (!PyWeakref_CheckRef(reference) ||
        py::checked(PyObject_GetAttrString(reference, "__callback__")).get() != Py_None) {
      return true;
    }
  }
  return false;
}

// Empty where the tensor is no view.
py::Ref base_of(PyObject* tensor) {
  if (!unwrap(tensor).is_view()) return {};
  const NoTorchFunction unseen;
  py::Ref base = py::checked(PyObject_GetAttrString(tensor, "_base"));
  return is_tensor(base.get()) && base.get() != tensor ? std::move(base) : py::Ref();
}

// The tensor on the same memory that this one holds against autograd, if any. It takes the place of
// a source that is let go.
py::Ref successor_of(PyObject* tensor) {
  if (py::Ref base = base_of(tensor)) return base;
  const Claim* claim = ResultImpl::claim_of(unwrap(tensor));
  return claim != nullptr ? claim->share_source() : py::Ref();
}

bool is_plain_value(PyObject* object) {
  const std::string_view type = Py_TYPE(object)->tp_name;
  return Py_TYPE(object)->tp_basicsize == sizeof(PyObject) || PyLong_Check(object) ||
         PyFloat_Check(object) || PyComplex_Check(object) || PyUnicode_Check(object) ||
         PyBytes_Check(object) || PyRange_Check(object) || type == "torch.dtype" ||
         type == "torch.device";
}

// Another library's array or a DLPack capsule, which is how an export hangs on its source.
bool may_be_export(PyObject* object) {
  if (PyCapsule_CheckExact(object)) {
    const char* name = PyCapsule_GetName(object);
    return name != nullptr && std::string_view(name).find("dltensor") != std::string_view::npos;
  }
  return !is_tensor(object) &&
         PyObject_HasAttrString(reinterpret_cast<PyObject*>(Py_TYPE(object)), "__dlpack__") != 0;
}

// Whether freeing the source could run a finaliser, its own or that of an object that hangs on it.
// A pool may take that as its sign to hand the memory out again. In doubt, it could.
bool may_run_finalizer(PyObject* source, Depth depth) {
  if (!may_carry_owner(source)) return false;
  const size_t most_objects = depth == Depth::kSearch ? 16384 : 64;
  const auto* plain = reinterpret_cast<PyTypeObject*>(THPVariableClass);
  std::vector<py::Ref> found;
  std::unordered_set<PyObject*> seen;
  const auto add = [&](PyObject* object) {
    // These lead to the whole program, and nobody hangs one on a tensor to own its memory.
    if (object == nullptr || PyType_Check(object) || PyModule_Check(object) ||
        PyTraceBack_Check(object)) {
      return;
    }
    if (seen.insert(object).second) found.push_back(py::Ref::share(object));
  };
  add(source);
  for (size_t next = 0; next < found.size(); ++next) {
    if (found.size() > most_objects) return true;
    PyObject* object = found[next].get();
    const destructor usual = is_tensor(object) ? plain->tp_finalize : nullptr;
    if (Py_TYPE(object)->tp_finalize != usual || has_weak_callback(object)) return true;
    if (may_be_export(object)) continue;
    // From Python 3.13 the collector can enter a capsule, but it still cannot see the destructor.
    if (PyCapsule_CheckExact(object)) return true;
    if (PyFunction_Check(object)) {
      add(PyFunction_GetClosure(object));
      add(PyFunction_GetDefaults(object));
    } else if (PyObject_IS_GC(object)) {
      const auto held = py::checked(PyObject_CallOneArg(get_referents, object));
      for (Py_ssize_t at = 0; at < PyList_GET_SIZE(held.get()); ++at) {
        add(PyList_GET_ITEM(held.get(), at));
      }
      // The source's own successor stays alive in its place.
      if (object != source && is_tensor(object)) add(successor_of(object).get());
    } else if (!is_plain_value(object)) {
      return true;  // an extension's object, whose destructor may do anything
    }
  }
  return false;
}

// One round. No Python code runs while the list of claims is read, since that could change it.
class Sweep {
 public:
  explicit Sweep(Depth depth) : depth_(depth) {}

  // Returns whether it let go of anything.
  bool run() {
    if (depth_ == Depth::kCountsOnly && !find_suspects()) return false;
    find_bare_sources();
    find_unneeded();
    if (successors_.empty()) return !released_.empty();
    const OwnershipLock locked;
    Claim::for_each([&](Claim& claim) {
      const auto found = successors_.find(claim.source);
      if (found != successors_.end() && only_serves_autograd(claim)) {
        let_go(claim, found->second.get());
      }
    });
    return !released_.empty();
  }

 private:
  void let_go(Claim& claim, PyObject* successor) {
    py::Ref& place = released_.emplace_back();
    place = claim.let_go(successor);
  }

  bool is_candidate(const Claim& claim) const {
    return claim.source != nullptr &&
           (depth_ == Depth::kSearch || suspects_.count(claim.source) != 0);
  }

  // The sources that may have no references but those of claims. Sources can share a counter, which
  // only adds suspects, and spares an export that sweeps a map of all of them.
  bool find_suspects() {
    const GilStandIn locked;
    std::vector<uint32_t> counters(4 * Claim::count() + 1);
    const auto counter_of = [&](const PyObject* source) -> uint32_t& {
      return counters[reinterpret_cast<uintptr_t>(source) % counters.size()];
    };
    Claim::for_each([&](const Claim& claim) { ++counter_of(claim.source); });
    Claim::for_each([&](const Claim& claim) {
      if (claim.source != nullptr && Py_REFCNT(claim.source) <= counter_of(claim.source)) {
        suspects_.insert(claim.source);
      }
    });
    return !suspects_.empty();
  }

  bool only_serves_autograd(const Claim& claim) const {
    return claim.role == Claim::Role::kForeignExport ? bare_.count(claim.source) != 0
                                                     : claim.role != Claim::Role::kOwnerLink;
  }

  // Finds the sources on foreign memory that carry no owner of that memory. Once nothing reaches
  // such a source, nobody can hang an owner on it.
  void find_bare_sources() {
    {
      const GilStandIn locked;
      Claim::for_each([&](const Claim& claim) {
        if (claim.role == Claim::Role::kForeignExport && is_candidate(claim)) {
          bare_[claim.source] = py::Ref::share(claim.source);
        }
      });
    }
    for (auto entry = bare_.begin(); entry != bare_.end();) {
      entry = may_carry_owner(entry->first) ? bare_.erase(entry) : std::next(entry);
    }
  }

  void find_unneeded() {
    search();
    for (const auto& [source, reference] : unneeded_) {
      // Another thread may have hung an owner on it before the search.
      if (bare_.count(source) != 0 && may_carry_owner(source)) continue;
      if (may_run_finalizer(source, depth_)) continue;
      successors_[source] = successor_of(source);
    }
  }

  void search() {
    std::optional<compat::OtherThreadsStopped> alone;
    if (depth_ == Depth::kSearch) alone.emplace();
    const OwnershipLock locked;
    HiddenReferences hidden;
    hidden.follows_references = alone && *alone;
    for (const auto& [source, reference] : bare_) ++hidden.uncounted[source];
    Claim::for_each([&](const Claim& claim) {
      if (!is_candidate(claim)) return;
      if (only_serves_autograd(claim)) {
        ++hidden.uncounted[claim.source];
      } else if (claim.link && hidden.follows_references) {
        const StoragePtr& storage = links_.emplace_back(claim.link->lock());
        // Torch may have moved the link into another storage.
        const StorageHold* hold = storage ? Links::hold_of(*storage) : nullptr;
        if (hold != nullptr && hold->claim() == &claim) hidden.links[storage.get()] = claim.source;
      }
    });
    const Unreachable unreachable = find_unreachable(hidden);
    for (PyObject* source : unreachable.objects) unneeded_[source] = py::Ref::share(source);
    for (c10::StorageImpl* link : unreachable.links) {
      let_go(*Links::hold_of(*link)->claim(), nullptr);
    }
  }

  Depth depth_;
  std::unordered_set<const PyObject*> suspects_;
  // Each of these may hold a last reference, so they are freed only when the round is over.
  Sources bare_;
  Sources unneeded_;
  Sources successors_;
  std::vector<StoragePtr> links_;
  std::vector<py::Ref> released_;
};

void sweep(Depth depth) {
  static std::atomic<bool> running{false};
  if (running.exchange(true)) return;
  const struct Reset {
    ~Reset() { running.store(false); }
  } at_the_end;
  for (int round = 0; round < kMostRounds && Sweep(depth).run();) ++round;
  Pins::settle_all();
}

PyObject* around_collection(PyObject* /*self*/, PyObject* args) {
  PyObject* phase = nullptr;
  PyObject* facts = nullptr;
  if (PyArg_ParseTuple(args, "UO!", &phase, &PyDict_Type, &facts) == 0) return nullptr;
  return py::guard([&] {
    Claim::release_deferred();
    PyObject* generation = PyDict_GetItemString(facts, "generation");
    if (generation != nullptr && PyLong_AsLong(generation) == 2 &&
        PyUnicode_CompareWithASCIIString(phase, "start") == 0) {
      sweep(Depth::kSearch);
    }
    release_unshared_originals();
    return py::Ref::share(Py_None);
  });
}

}  // namespace

void watch_collections() {
  static PyMethodDef callback{"release_dlpack_sources", around_collection, METH_VARARGS, nullptr};
  const auto gc = py::checked(PyImport_ImportModule("gc"));
  const auto weakref = py::checked(PyImport_ImportModule("_weakref"));
  get_weak_references = py::checked(PyObject_GetAttrString(weakref.get(), "getweakrefs")).release();
  get_referents = py::checked(PyObject_GetAttrString(gc.get(), "get_referents")).release();
  const auto callbacks = py::checked(PyObject_GetAttrString(gc.get(), "callbacks"));
  py::checked(
      PyObject_CallMethod(callbacks.get(), "append", "N", PyCFunction_New(&callback, nullptr)));
}

bool may_carry_owner(PyObject* tensor) {
  const auto* plain = reinterpret_cast<PyTypeObject*>(THPVariableClass);
  if (Py_TYPE(tensor)->tp_finalize != plain->tp_finalize ||
      Py_TYPE(tensor)->tp_basicsize != plain->tp_basicsize ||
      PyDict_Size(py::checked(PyObject_GenericGetDict(tensor, nullptr)).get()) != 0 ||
      has_weak_callback(tensor)) {
    return true;
  }
  const py::Ref base = base_of(tensor);
  return base && may_carry_owner(base.get());
}

void shorten_chain(PyObject* source) {
  Claim* claim = ResultImpl::claim_of(unwrap(source));
  if (claim == nullptr) return;
  const py::Ref earlier = claim->share_source();
  const auto is_abandoned = [&] {
    const at::Tensor& tensor = unwrap(earlier.get());
    return Py_REFCNT(earlier.get()) == 2 && tensor.use_count() == 1 && !tensor.is_view();
  };
  if (!earlier || !is_abandoned() || may_run_finalizer(earlier.get(), Depth::kCountsOnly)) return;
  py::Ref released;  // declared first, so that it is freed outside the lock
  const OwnershipLock locked;
  if (claim->source != earlier.get() || !is_abandoned()) return;
  const Claim* further = ResultImpl::claim_of(unwrap(earlier.get()));
  released = claim->let_go(further != nullptr ? further->source : nullptr);
}

void do_chores() noexcept {
  std::optional<py::PythonError> pending;
  if (PyErr_Occurred() != nullptr) pending.emplace();
  const bool is_sweep_due = Claim::take_chores();
  Claim::release_deferred();
  try {
    if (is_sweep_due) sweep(Depth::kCountsOnly);
  } catch (...) {
    // The export that happened to come by is not at fault, and the next sweep tries again.
    py::raise_in_python();
    PyErr_WriteUnraisable(nullptr);
  }
  if (pending) pending->restore();
}

}  // namespace torch_dlpack_ext
