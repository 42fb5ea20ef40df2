#include "source_cycles.h"

#include "compat.h"

#include <atomic>
#include <iterator>
#include <unordered_map>
#include <utility>
#include <vector>

#include <dlx/python/guard.h>

#include "describe.h"
#include "held_source.h"
#include "reachability.h"
#include "source_link.h"

namespace torch_dlpack_ext {
namespace {

namespace py = dlx::python;

// Released only after a walk over the list, since finalisers may change it.
using Released = std::vector<py::Ref>;

void let_go(HeldSource& held, Released& released) {
  released.push_back(py::Ref::steal(std::exchange(held.tensor, nullptr)));
}

// Visits each hold whose tensor has no references but those of holds, and `extra` of the caller's.
template <class Visit>
void visit_abandoned(Py_ssize_t extra, const Visit& visit) {
  std::unordered_map<PyObject*, Py_ssize_t> holds;
  for (HeldSource* held = HeldSource::first; held; held = held->next) ++holds[held->tensor];
  std::vector<HeldSource*> abandoned;
  for (HeldSource* held = HeldSource::first; held; held = held->next) {
    if (held->tensor != nullptr && Py_REFCNT(held->tensor) == holds[held->tensor] + extra &&
        unwrap(held->tensor).use_count() == 1) {
      abandoned.push_back(held);
    }
  }
  for (HeldSource* held : abandoned) visit(*held);
}

// An abandoned tensor can get no owner any more, so one that has none is held for nothing. This
// also breaks a cycle through another library's objects.
void release_bare_sources() {
  std::unordered_map<PyObject*, py::Ref> bare;
  visit_abandoned(0, [&](HeldSource& held) { bare[held.tensor] = py::Ref::share(held.tensor); });
  // This may run Python code, so the list is read again afterwards.
  for (auto entry = bare.begin(); entry != bare.end();) {
    entry = may_carry_owner(entry->first) ? bare.erase(entry) : std::next(entry);
  }
  Released released;
  visit_abandoned(1, [&](HeldSource& held) {
    // A view may be all that holds a gradient.
    const bool holds_gradient = held.began_in_backward && unwrap(held.tensor).is_view();
    if (bare.count(held.tensor) != 0 && !holds_gradient) let_go(held, released);
  });
}

void release_unreachable_links() {
  HiddenReferences hidden;
  std::vector<StoragePtr> storages;
  for (HeldSource* held = HeldSource::first; held; held = held->next) {
    if (!held->holder || held->tensor == nullptr) continue;
    const StoragePtr& storage = storages.emplace_back(held->holder->lock());
    // Torch may have moved the link into another storage.
    const StorageHold* link = storage ? linked_hold(*storage) : nullptr;
    if (link != nullptr && link->source() == held) hidden.emplace(storage.get(), held->tensor);
  }
  Released released;
  for (c10::StorageImpl* storage : find_unreachable(hidden)) {
    let_go(*linked_hold(*storage)->source(), released);
  }
}

PyObject* before_collection(PyObject* /*self*/, PyObject* args) {
  PyObject* phase = nullptr;
  PyObject* facts = nullptr;
  if (PyArg_ParseTuple(args, "UO!", &phase, &PyDict_Type, &facts) == 0) return nullptr;
  return py::guard([&] {
    PyObject* generation = PyDict_GetItemString(facts, "generation");
    if (PyUnicode_CompareWithASCIIString(phase, "start") == 0 && generation != nullptr &&
        PyLong_AsLong(generation) == 2) {
      release_bare_sources();
      release_unreachable_links();
    }
    return py::Ref::share(Py_None);
  });
}

}  // namespace

void watch_source_cycles() {
  static PyMethodDef callback{"release_dlpack_sources", before_collection, METH_VARARGS, nullptr};
  static std::atomic<bool> watching{false};
  if (watching.load(std::memory_order_relaxed) || watching.exchange(true)) return;
  const auto gc = py::checked(PyImport_ImportModule("gc"));
  const auto callbacks = py::checked(PyObject_GetAttrString(gc.get(), "callbacks"));
  py::checked(
      PyObject_CallMethod(callbacks.get(), "append", "N", PyCFunction_New(&callback, nullptr)));
}

}  // namespace torch_dlpack_ext
