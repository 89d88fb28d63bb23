// Places a serialized GraphDef on one host and some imaginary GPUs, with TensorFlow's own Placer.
// Each node comes back with its device, and with the slots that its kernel keeps in host memory.
#include <memory>
#include <string>
#include <vector>

#include "tensorflow/core/common_runtime/graph_constructor.h"
#include "tensorflow/core/common_runtime/placer.h"
#include "tensorflow/core/framework/memory_types.h"
#include "tensorflow/core/framework/node_def_util.h"

namespace tf = tensorflow;

namespace {

class Imaginary : public tf::Device {
 public:
  Imaginary(const std::string& kind, int number) : tf::Device(nullptr, Describe(kind, number)) {}
  absl::Status Sync() override { return {}; }

 private:
  static tf::DeviceAttributes Describe(const std::string& kind, int number) {
    tf::DeviceAttributes described;
    described.set_name("/job:localhost/replica:0/task:0/device:" + kind + ":" +
                       std::to_string(number));
    described.set_device_type(kind);
    return described;
  }
};

std::vector<int> HostSlots(const tf::MemoryTypeVector& types) {
  std::vector<int> slots;
  for (size_t slot = 0; slot < types.size(); ++slot) {
    if (types[slot] == tf::HOST_MEMORY) slots.push_back(slot);
  }
  return slots;
}

absl::Status Annotate(const std::string& serialized, int gpus, std::string* result) {
  tf::GraphDef def;
  def.ParseFromString(serialized);
  tf::GraphConstructorOptions options;
  options.allow_internal_ops = true;
  tf::Graph graph(tf::OpRegistry::Global());
  if (auto read = tf::ConvertGraphDefToGraph(options, def, &graph); !read.ok()) return read;

  std::vector<std::unique_ptr<Imaginary>> machine;
  machine.push_back(std::make_unique<Imaginary>("CPU", 0));
  for (int i = 0; i < gpus; ++i) machine.push_back(std::make_unique<Imaginary>("GPU", i));
  tf::DeviceSet devices;
  for (auto& device : machine) devices.AddDevice(device.get());
  tf::Placer placer(&graph, "block", &graph.flib_def(), &devices, nullptr,
                    /*allow_soft_placement=*/true, /*log_device_placement=*/false);
  if (auto placed = placer.Run(); !placed.ok()) return placed;

  tf::GraphDef annotated;
  for (const tf::Node* node : graph.op_nodes()) {
    tf::NodeDef* copy = annotated.add_node();
    *copy = node->def();
    copy->set_device(node->assigned_device_name());
    tf::MemoryTypeVector inputs, outputs;
    tf::MemoryTypesForNode(graph.op_registry(), tf::DeviceType("GPU"), node->def(), &inputs,
                           &outputs).IgnoreError();
    tf::AddNodeAttr("host_inputs", HostSlots(inputs), copy);
    tf::AddNodeAttr("host_outputs", HostSlots(outputs), copy);
    tf::AddNodeAttr("output_types", node->output_types(), copy);
  }
  annotated.SerializeToString(result);
  return {};
}

}  // namespace

// Calls `answer(ok, bytes, size)` with the annotated graph, or with an error message.
extern "C" void place(const char* graph, size_t size, int gpus,
                      void (*answer)(bool, const char*, size_t)) {
  std::string result;
  absl::Status status = Annotate(std::string(graph, size), gpus, &result);
  if (!status.ok()) result = status.ToString();
  answer(status.ok(), result.data(), result.size());
}
