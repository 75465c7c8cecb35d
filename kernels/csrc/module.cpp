// The Python face of Program. It keeps pointers into the arrays that it is given, and Python keeps those alive.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "program.h"

namespace nb = nanobind;
using namespace baton;

namespace {

using Floats = nb::ndarray<const float, nb::ndim<1>, nb::c_contig>;
using Bytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig>;

constexpr auto kGiven = nb::arg();
constexpr auto kOptional = nb::arg().none();

template <class T>
T field(nb::handle object, const char* name) {
  return nb::cast<T>(object.attr(name));
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : available_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor cannot run " + name);
}

// These read the `Chunk` and `Draw` of baton_kernels.step.
std::vector<Chunk> read_chunks(nb::iterable chunks) {
  std::vector<Chunk> read;
  for (nb::handle chunk : chunks) {
    read.push_back({field<std::vector<int>>(chunk, "tokens"), field<int>(chunk, "position"),
                    field<std::vector<int>>(chunk, "blocks"), field<int>(chunk, "rotation"),
                    field<int>(chunk, "outputs")});
  }
  return read;
}

std::vector<Draw> read_draws(nb::iterable draws) {
  std::vector<Draw> read;
  for (nb::handle draw : draws) {
    auto allowed = field<nb::bytes>(draw, "allowed");
    read.push_back({field<std::optional<int>>(draw, "forced").value_or(-1),
                    field<std::optional<int>>(draw, "logprobs").value_or(-1),
                    float(field<double>(draw, "temperature")), float(field<double>(draw, "top_p")),
                    float(field<double>(draw, "min_p")), field<int>(draw, "top_k"), field<uint64_t>(draw, "key"),
                    float(field<double>(draw, "repetition_penalty")), field<std::vector<int>>(draw, "repeated"),
                    field<std::vector<int>>(draw, "biased"), field<std::vector<float>>(draw, "biases"),
                    std::string(allowed.c_str(), allowed.size())});
  }
  return read;
}

nb::list write_picks(const std::vector<Pick>& picks) {
  nb::list written;
  for (const Pick& pick : picks) {
    nb::list top;
    for (int at = 0; at < pick.alternatives; at++) top.append(nb::make_tuple(pick.top_tokens[at], pick.top_logprobs[at]));
    written.append(nb::make_tuple(pick.token, pick.logprob, nb::tuple(top)));
  }
  return written;
}

Linear linear_of(Rows in, std::optional<Norm> norm, const Matrix& matrix, Rows out) {
  Linear op;
  op.in = in, op.norm = norm.value_or(Norm()), op.matrix = matrix, op.out = out;
  return op;
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // a worker's daemon threads hold its program until the process ends
  module.attr("CLAIM_BYTES") = sizeof(CoreClaims::Claim);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : available_kernels()) names.push_back(kernels->name);
    return names;
  });

  module.def("has_dot_product", [](const std::string& isa) { return kernels_named(isa).has_dot_product(); });

  nb::enum_<Type>(module, "Type")
      .value("float32", Type::float32)
      .value("bfloat16", Type::bfloat16)
      .value("int8", Type::int8)
      .value("fp8_e4m3", Type::fp8_e4m3)
      .value("fp8_e5m2", Type::fp8_e5m2);

  nb::class_<Rows>(module, "Rows").def("__init__", [](Rows* self, nb::ndarray<float, nb::ndim<2>> array) {
    new (self) Rows{array.data(), int(array.shape(1)), int(array.stride(0))};
  });

  nb::class_<Norm>(module, "Norm").def("__init__", [](Norm* self, Floats weight, double eps) {
    new (self) Norm{weight.data(), int(weight.size()), float(eps)};
  });

  nb::class_<Matrix>(module, "Matrix")
      .def("__init__", [](Matrix* self, nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig> packed, Type type,
                          int outputs, int inputs, bool gated, bool dot_product) {
        new (self) Matrix{reinterpret_cast<const char*>(packed.data()), type, outputs, inputs, gated, dot_product};
        if (packed.size() != self->panels() * self->panel_bytes()) throw std::invalid_argument("wrong packed size");
      });

  nb::class_<Cache>(module, "Cache")
      .def("__init__", [](Cache* self, nb::ndarray<uint8_t, nb::ndim<2>> pool, Type type, Type compute, int layers,
                          int block_size, int heads, int head_size) {
        new (self) Cache{reinterpret_cast<char*>(pool.data()), type, compute, size_t(pool.stride(0)),
                         int(pool.shape(0)), block_size, heads, head_size};
        if (pool.shape(1) != size_t(layers) * heads * (block_size / kPanel) * self->slab_bytes()) {
          throw std::invalid_argument("wrong block size");
        }
      });

  nb::class_<Program>(module, "Program")
      .def("__init__",
           [](Program* self, const std::string& isa, const Cache& cache, int rows, int outputs, int threads) {
             new (self) Program(kernels_named(isa), cache, rows, outputs, threads);
           })
      .def("share_cores",
           [](Program& self, Bytes table, int slot, uint64_t mask, int cores) {
             auto claims = reinterpret_cast<CoreClaims::Claim*>(table.data());
             self.share_cores(CoreClaims({claims, table.size() / sizeof *claims}, slot, mask), cores);
           })
      .def("release_cores", &Program::release_cores)
      .def("cores_contended", &Program::cores_contended)
      .def("profile", &Program::profile)
      .def("add_embedding", &Program::add_embedding)
      .def("add_angles",
           [](Program& self, std::vector<std::pair<std::vector<float>, float>> given, Rows out) {
             std::vector<Rotation> rotations;
             for (auto& [frequencies, factor] : given) rotations.push_back({frequencies, factor});
             self.add_angles(rotations, out);
           })
      .def("add_linear",
           [](Program& self, Rows in, std::optional<Norm> norm, const Matrix& matrix, std::optional<Floats> bias,
              std::optional<Rows> residual, Rows out) {
             Linear op = linear_of(in, norm, matrix, out);
             op.bias = bias ? bias->data() : nullptr, op.residual = residual.value_or(Rows());
             self.add_linear(op);
           },
           kGiven, kOptional, kGiven, kOptional, kOptional, kGiven)
      .def("add_logits", [](Program& self, Rows in, std::optional<Norm> norm, const Matrix& matrix,
                            Rows out) { self.add_logits(linear_of(in, norm, matrix, out)); },
           kGiven, kOptional, kGiven, kGiven)
      .def("add_experts",
           [](Program& self, Rows in, Norm norm, Rows router_logits, Floats selection_bias, int chosen,
              std::vector<Matrix> gate_up, std::vector<Matrix> down, Rows hidden, Rows out) {
             self.add_experts({in, norm, router_logits, selection_bias.data(), chosen, {}, {}, hidden, out}, gate_up,
                              down);
           })
      .def("add_cache_write",
           [](Program& self, Rows qkv, Rows angles, std::optional<Norm> query_norm, std::optional<Norm> key_norm,
              int layer, Rows queries) {
             self.add_cache_write({qkv, angles, queries, query_norm.value_or(Norm()), key_norm.value_or(Norm()), layer});
           },
           kGiven, kGiven, kOptional, kOptional, kGiven, kGiven)
      .def("add_attention", [](Program& self, Rows queries, int layer, int window,
                               Rows out) { self.add_attention({queries, out, layer, window}); })
      .def("run",
           [](Program& self, nb::iterable given_chunks, nb::iterable given_draws) {
             auto chunks = read_chunks(given_chunks);
             auto draws = read_draws(given_draws);
             StepResult result;
             {
               nb::gil_scoped_release released;
               result = self.run(chunks, draws);
             }
             return nb::make_tuple(write_picks(result.picks), result.broken);
           })
      .def("sample", [](Program& self, Rows logits, nb::iterable draws) {
        return write_picks(self.sample(logits, read_draws(draws)));
      });
}
