// Serves an export from C++, with no Python: serve OP_LIBRARY EXPORT INPUT_OP OUTPUT_OP ID...
//
// The model takes one vector of int64 ids. `saved_model_cli show --all` gives the ops' names.

#include <cstdio>
#include <cstdlib>

#include "tensorflow/c/c_api.h"

int main(int argc, char** argv) {
  if (argc < 6) return std::fputs("serve OP_LIBRARY EXPORT INPUT_OP OUTPUT_OP ID...\n", stderr), 2;
  TF_Status* status = TF_NewStatus();
  const auto failed = [&] {
    return TF_GetCode(status) != TF_OK && std::fprintf(stderr, "%s\n", TF_Message(status));
  };

  TF_LoadLibrary(argv[1], status);  // before any model that has its ops
  if (failed()) return 1;
  TF_Graph* graph = TF_NewGraph();
  const char* tags[] = {"serve"};
  TF_Session* session = TF_LoadSessionFromSavedModel(TF_NewSessionOptions(), nullptr, argv[2], tags,
                                                     1, graph, nullptr, status);
  if (failed()) return 1;

  const TF_Output input{TF_GraphOperationByName(graph, argv[3]), 0};
  const TF_Output output{TF_GraphOperationByName(graph, argv[4]), 0};
  if (!input.oper || !output.oper) return std::fputs("The model has no such op.\n", stderr), 1;
  const int64_t count = argc - 5;
  TF_Tensor *ids = TF_AllocateTensor(TF_INT64, &count, 1, count * sizeof(int64_t)), *answer;
  for (int i = 0; i < count; ++i) {
    static_cast<int64_t*>(TF_TensorData(ids))[i] = std::strtoll(argv[5 + i], nullptr, 10);
  }
  TF_SessionRun(session, nullptr, &input, &ids, 1, &output, &answer, 1, nullptr, 0, nullptr,
                status);
  if (failed()) return 1;
  for (int64_t i = 0; i < TF_TensorElementCount(answer); ++i) {
    std::printf("%.9g\n", static_cast<const float*>(TF_TensorData(answer))[i]);
  }
}
