// Calls deleters and slots from threads that Python did not start.
#include <Python.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <future>
#include <random>
#include <thread>
#include <vector>

#include <dlx/core/abi.h>

namespace {

using Managed = DLManagedTensorVersioned;

void release(Managed* managed) {
  if (managed != nullptr) managed->deleter(managed);
}

// Every soak tensor holds ones.
bool holds_one(const DLTensor& tensor) { return *static_cast<const float*>(tensor.data) == 1; }

// Up to Python 3.11, a child hangs inside os.fork() if a thread was making or dropping its Python
// state just then. There, each thread keeps one state for its life.
struct LastingThreadState {
#if PY_VERSION_HEX < 0x030C0000
  ~LastingThreadState() {
    PyEval_RestoreThread(saved);
    PyGILState_Release(state);
  }
  PyGILState_STATE state = PyGILState_Ensure();
  PyThreadState* saved = PyEval_SaveThread();
#endif
};

struct Soak {
  const DLPackExchangeAPI& table;
  PyObject* tensors;
  std::array<std::atomic<Managed*>, 64> mailboxes{};
  std::atomic<long> steps{0};
  std::atomic<bool> failed{false};

  Managed* allocate(int rank) {
    std::vector<int64_t> shape(rank, 1);
    DLTensor prototype{nullptr, {kDLCPU, 0}, rank, {kDLFloat, 32, 1}, shape.data(), nullptr, 0};
    Managed* made = nullptr;
    if (table.managed_tensor_allocator(&prototype, &made, nullptr, nullptr) != 0) return nullptr;
    *static_cast<float*>(made->dl_tensor.data) = 1;
    return made;
  }

  // Exports a tensor of the list, or `given` after importing it.
  Managed* export_one(size_t choice, Managed* given) {
    const PyGILState_STATE state = PyGILState_Ensure();
    void* object = nullptr;
    if (given == nullptr) {
      object = PySequence_GetItem(tensors, static_cast<Py_ssize_t>(choice % PyList_Size(tensors)));
    } else {
      table.managed_tensor_to_py_object_no_sync(given, &object);
    }
    Managed* made = nullptr;
    if (object != nullptr) table.managed_tensor_from_py_object_no_sync(object, &made);
    Py_XDECREF(static_cast<PyObject*>(object));
    PyGILState_Release(state);
    return made;
  }

  void work(unsigned seed, std::chrono::steady_clock::time_point end) {
    [[maybe_unused]] const LastingThreadState python;
    std::minstd_rand random(seed);
    const auto mailbox = [&]() -> auto& { return mailboxes[random() % mailboxes.size()]; };
    while (!failed && std::chrono::steady_clock::now() < end) {
      const size_t action = random() % 3;
      Managed* made = action == 0
                          ? allocate(static_cast<int>(random() % 14))
                          : export_one(random(), action == 1 ? mailbox().exchange({}) : nullptr);
      if (made == nullptr || !holds_one(made->dl_tensor)) failed = true;
      Managed* other = mailbox().exchange(made);
      if (other != nullptr && !holds_one(other->dl_tensor)) failed = true;
      release(other);
      ++steps;
    }
  }
};

}  // namespace

extern "C" {

// Call with the GIL, which this keeps: whether another thread can run the deleter meanwhile.
int deletes_without_the_gil(Managed* managed, int milliseconds) {
  std::packaged_task<void(Managed*)> task(release);
  const std::future<void> done = task.get_future();
  std::thread thread(std::move(task), managed);
  const auto status = done.wait_for(std::chrono::milliseconds(milliseconds));
  PyThreadState* state = PyEval_SaveThread();
  thread.join();
  PyEval_RestoreThread(state);
  return status == std::future_status::ready ? 1 : 0;
}

// After the interpreter has been finalised.
void delete_at_exit(Managed* managed) {
  on_exit([](int /*code*/, void* tensor) { release(static_cast<Managed*>(tensor)); }, managed);
}

// On a detached thread, over the next second or so.
void delete_slowly(Managed** tensors, int count) {
  std::thread([all = std::vector<Managed*>(tensors, tensors + count)] {
    for (Managed* managed : all) {
      release(managed);
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }).detach();
}

// A planted fault: an allocator slot that loses 64 bytes in each call.
DLPackExchangeAPI sound_table;
int allocate_and_leak(DLTensor* prototype, Managed** out, void* context,
                      void (*set_error)(void*, const char*, const char*)) {
  static std::atomic<void*> latest;
  latest = new std::array<char, 64>{1};
  return sound_table.managed_tensor_allocator(prototype, out, context, set_error);
}

// Call without the GIL. Eight new threads pass tensors to each other. Returns the steps, or -1.
long soak(const DLPackExchangeAPI* table, PyObject* tensors, int milliseconds, unsigned seed) {
  Soak shared{*table, tensors};
  const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(milliseconds);
  std::array<std::thread, 8> threads;
  for (std::thread& thread : threads) thread = std::thread(&Soak::work, &shared, ++seed, end);
  for (std::thread& thread : threads) thread.join();
  for (auto& mailbox : shared.mailboxes) release(mailbox);
  return shared.failed ? -1 : shared.steps.load();
}
}
