// The kit's version, namespace and compiler hints.
#pragma once

#define DLX_VERSION_MAJOR 0  // of the kit
#define DLX_VERSION_MINOR 4  // rises with each change of a type's layout

// Symbols carry the version, so modules built with different kits can share a process.
#define DLX_JOIN_VERSION(major, minor) v##major##_##minor
#define DLX_VERSION_NAME(major, minor) DLX_JOIN_VERSION(major, minor)
#define DLX_BEGIN_NAMESPACE \
  namespace dlx {           \
  inline namespace DLX_VERSION_NAME(DLX_VERSION_MAJOR, DLX_VERSION_MINOR) {
#define DLX_END_NAMESPACE \
  }                       \
  }

#if defined(__CUDACC__) || defined(__HIPCC__)
#define DLX_HOST_DEVICE __host__ __device__
#else
#define DLX_HOST_DEVICE
#endif

#if defined(__GNUC__) && !defined(_WIN32)
#define DLX_HIDDEN __attribute__((visibility("hidden")))
#else
#define DLX_HIDDEN
#endif

#ifdef __GNUC__
#define DLX_KEPT __attribute__((used))
#define DLX_INLINE inline __attribute__((always_inline))
#define DLX_INLINE_LAMBDA __attribute__((always_inline))
#define DLX_COLD __attribute__((noinline, cold))
#define DLX_NOINLINE __attribute__((noinline))
#define DLX_UNLIKELY(condition) __builtin_expect(static_cast<bool>(condition), false)
#else
#define DLX_KEPT
#define DLX_INLINE __forceinline
#define DLX_INLINE_LAMBDA
#define DLX_COLD __declspec(noinline)
#define DLX_NOINLINE __declspec(noinline)
#define DLX_UNLIKELY(condition) (condition)
#endif
