// Streams, events and stream capture.
#include "machine.h"

using namespace standin;

struct CUgraphExec_st {
  std::vector<Work> nodes;
};

namespace {

// The host may not wait for a stream, or ask about it, while it is being captured.
bool spoils(CUgraph_st* capture) {
  if (capture != nullptr) capture->invalidated = true;
  return capture != nullptr;
}

}  // namespace

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -5);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return answer(stream, Locked()->add_stream(current_device));
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}
cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  const Locked machine;
  CUstream_st& stream = machine->stream(handle);
  if (spoils(stream.capture) || machine->is_unsafe_now()) {
    return fail(cudaErrorStreamCaptureUnsupported);
  }
  stream.run_to(stream.end());
  return cudaSuccess;
}
cudaError_t cudaStreamQuery(cudaStream_t handle) {
  const Locked machine;
  const CUstream_st& stream = machine->stream(handle);
  if (spoils(stream.capture)) return fail(cudaErrorStreamCaptureUnsupported);
  return stream.pending.empty() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return answer(event, new CUevent_st);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  const Locked machine;
  CUstream_st& stream = machine->stream(handle);
  return answer(event, CUevent_st{&stream, stream.end(), stream.capture});
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned) {
  return cudaEventRecord(event, handle);
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const Locked machine;
  if (machine->is_unsafe_now()) return fail(cudaErrorStreamCaptureUnsupported);
  if (event->stream != nullptr) event->stream->run_to(event->position);
  return cudaSuccess;
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Locked machine;
  if (machine->is_unsafe_now()) return fail(cudaErrorStreamCaptureUnsupported);
  const bool passed = event->stream == nullptr || event->stream->done >= event->position;
  return passed ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  const Locked machine;
  CUstream_st& stream = machine->stream(handle);
  if (event->capture != nullptr) {
    // The stream joins the capture, whose nodes run in the order of issue.
    if (event->stream->capture == event->capture) stream.capture = event->capture;
  } else if (event->stream != nullptr) {
    if (spoils(stream.capture)) return fail(cudaErrorStreamCaptureIsolation);
    stream.push([recorded = *event] { recorded.stream->run_to(recorded.position); });
  }
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode) {
  const Locked machine;
  machine->stream(handle).capture = new CUgraph_st{{}, ++machine->captures, false};
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  const Locked machine;
  std::unique_ptr<CUgraph_st> capture(machine->stream(handle).capture);
  if (!capture) return fail(cudaErrorIllegalState);
  for (const auto& stream : machine->streams) {
    if (stream->capture == capture.get()) stream->capture = nullptr;
  }
  *graph = capture->invalidated ? nullptr : capture.release();
  return *graph == nullptr ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  const Locked machine;
  CUgraph_st* capture = machine->stream(handle).capture;
  if (capture == nullptr) return answer(status, cudaStreamCaptureStatusNone);
  if (id != nullptr) *id = capture->id;
  if (graph != nullptr) *graph = capture;
  return answer(status, capture->invalidated ? cudaStreamCaptureStatusInvalidated
                                             : cudaStreamCaptureStatusActive);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return answer(count, graph->nodes.size());
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph,
                                          unsigned long long) {
  return answer(ready, new CUgraphExec_st{graph->nodes});
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t handle) {
  const Locked machine;
  for (const Work& node : ready->nodes) machine->stream(handle).push(node);
  return cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t ready) {
  delete ready;
  return cudaSuccess;
}
}
