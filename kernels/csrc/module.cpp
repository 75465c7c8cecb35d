// The Python bindings. The structs keep raw pointers into the arrays that they are given, so Python must keep those.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "program.h"

namespace nb = nanobind;
using namespace baton;

namespace {

using Floats = nb::ndarray<const float, nb::ndim<1>, nb::c_contig>;
using Ints = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig>;
using Bytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig>;
template <class T>
using Table = nb::ndarray<T, nb::ndim<2>, nb::c_contig>;

template <class T>
T field(nb::handle object, const char* name) {
  return nb::cast<T>(object.attr(name));
}

// Reads a sequence attribute. An `array.array` is copied in bulk, and a list item by item.
template <class T>
std::vector<T> items(nb::handle object, const char* name) {
  nb::object given = object.attr(name);
  if (!PyObject_CheckBuffer(given.ptr()) || nb::len(given) == 0) return nb::cast<std::vector<T>>(given);
  auto array = nb::cast<nb::ndarray<const T, nb::ndim<1>, nb::c_contig>>(given);
  return {array.data(), array.data() + array.size()};
}

// The `read_` functions convert the types of baton_kernels/step.py.
std::vector<BlocksAt> read_blocks(nb::handle chunk, const char* name) {
  std::vector<BlocksAt> read;
  for (nb::handle blocks : chunk.attr(name)) read.push_back({field<int>(blocks, "at"), items<int>(blocks, "ids")});
  return read;
}

std::vector<ImageRows> read_images(nb::handle chunk) {
  std::vector<ImageRows> read;
  for (nb::handle image : chunk.attr("images")) {
    auto rows = field<Table<const float>>(image, "rows");
    read.push_back({field<int>(image, "at"), int(rows.shape(0)), {rows.data(), rows.data() + rows.size()}});
  }
  return read;
}

std::vector<int> read_rope_positions(nb::handle chunk) {
  auto given = field<std::optional<Table<const int64_t>>>(chunk, "rope_positions");
  return given ? std::vector<int>(given->data(), given->data() + given->size()) : std::vector<int>();
}

std::vector<Chunk> read_chunks(nb::iterable chunks) {
  std::vector<Chunk> read;
  for (nb::handle chunk : chunks) {
    read.push_back({items<int>(chunk, "tokens"), field<int>(chunk, "position"), items<int>(chunk, "blocks"),
                    field<int>(chunk, "rotation"), field<int>(chunk, "outputs"), read_blocks(chunk, "windows"),
                    items<int>(chunk, "state"), read_blocks(chunk, "saves"), field<int>(chunk, "adapter"),
                    read_images(chunk), field<int>(chunk, "rope_shift"), read_rope_positions(chunk)});
  }
  return read;
}

std::vector<SamplingRow> read_sampling_rows(nb::iterable sampling) {
  std::vector<SamplingRow> read;
  for (nb::handle row : sampling) {
    auto allowed = field<nb::bytes>(row, "allowed");
    auto optional = [&](const char* name) { return field<std::optional<int>>(row, name).value_or(-1); };
    auto number = [&](const char* name) { return float(field<double>(row, name)); };
    read.push_back({optional("forced"), optional("logprobs"), items<int>(row, "repeated"),
                    number("repetition_penalty"), items<int>(row, "biased"), items<float>(row, "biases"),
                    std::string(allowed.c_str(), allowed.size()), number("temperature"), number("min_p"),
                    field<int>(row, "top_k"), number("top_p"), field<uint64_t>(row, "key"),
                    field<bool>(row, "processed"), field<bool>(row, "normalized")});
  }
  return read;
}

nb::list to_python(const std::vector<SampledToken>& sampled) {
  nb::list written;
  for (const SampledToken& each : sampled) {
    nb::list top;
    for (auto [token, logprob] : each.top) top.append(nb::make_tuple(token, logprob));
    written.append(nb::make_tuple(each.token, each.logprob, nb::tuple(top), each.rank));
  }
  return written;
}

// Binds an aggregate, with a constructor that takes its leading `Fields` in order.
template <class T, class... Fields>
nb::class_<T> bind(nb::module_& module, const char* name) {
  return nb::class_<T>(module, name).def("__init__", [](T* self, Fields... fields) { new (self) T{fields...}; });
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

  module.def("search", [](const std::string& isa, Table<const float> values, Floats importance, std::vector<int> levels,
                          Table<uint8_t> codes, Table<float> scales, Table<float> block_scales) {
    const int rows = int(values.shape(0)), inputs = int(values.shape(1));
    if (inputs % Grouping::kStrip || importance.size() != size_t(inputs) || codes.size() != values.size() ||
        scales.size() * Grouping::kStrip != values.size() ||
        block_scales.size() != size_t(rows) * ceil_div(inputs, Grouping::kBlock)) {
      throw std::invalid_argument("the shapes do not fit");
    }
    const Kernels& kernels = kernels_named(isa);
    nb::gil_scoped_release released;
    FlushDenormals mode;
    kernels.search({values.data(), importance.data(), rows, inputs, levels.data(), int(levels.size()), codes.data(),
                    scales.data(), block_scales.data()});
  });

  nb::enum_<Type>(module, "Type")
      .value("float32", Type::float32)
      .value("bfloat16", Type::bfloat16)
      .value("int8", Type::int8)
      .value("fp8_e4m3", Type::fp8_e4m3)
      .value("fp8_e5m2", Type::fp8_e5m2)
      .value("grouped", Type::grouped);

  nb::enum_<Number>(module, "Number")
      .value("none", Number::none)
      .value("uint4", Number::uint4)
      .value("int8", Number::int8)
      .value("zero_point", Number::uint8)
      .value("float16", Number::float16)
      .value("bfloat16", Number::bfloat16)
      .value("float32", Number::float32);

  nb::enum_<Activation::Kind>(module, "ActivationKind")
      .value("silu", Activation::Kind::silu)
      .value("gelu", Activation::Kind::gelu)
      .value("gelu_tanh", Activation::Kind::gelu_tanh)
      .value("clamped", Activation::Kind::clamped)
      .value("relu", Activation::Kind::relu)
      .value("sigmoid", Activation::Kind::sigmoid)
      .value("identity", Activation::Kind::identity);

  nb::enum_<Elementwise::Kind>(module, "ElementwiseKind")
      .value("add", Elementwise::Kind::add)
      .value("mul", Elementwise::Kind::mul)
      .value("mul_by_position", Elementwise::Kind::mul_by_position)
      .value("glu", Elementwise::Kind::glu)
      .value("activate", Elementwise::Kind::activate)
      .value("softcap", Elementwise::Kind::softcap)
      .value("clamp", Elementwise::Kind::clamp);

  nb::enum_<Pool::Kind>(module, "PoolKind")
      .value("first", Pool::Kind::first)
      .value("last", Pool::Kind::last)
      .value("mean", Pool::Kind::mean)
      .value("max", Pool::Kind::max)
      .value("concat", Pool::Kind::concat);

  nb::enum_<Replaced::Kind>(module, "ReplacedKind")
      .value("embeddings", Replaced::Kind::embeddings)
      .value("logits", Replaced::Kind::logits)
      .value("scale", Replaced::Kind::scale);

  bind<Rows>(module, "Rows").def("__init__", [](Rows* self, nb::ndarray<float, nb::ndim<2>> array) {
    new (self) Rows{array.data(), int(array.shape(1)), int(array.stride(0))};
  });

  bind<Vector>(module, "Vector").def("__init__", [](Vector* self, Floats values) {
    new (self) Vector{values.data(), int(values.size())};
  });

  bind<Grouping, int, int, int, int, uint64_t, uint64_t, Number, Number, Number>(module, "Grouping").def(nb::init<>());

  nb::class_<Matrix>(module, "Matrix")
      .def("__init__", [](Matrix* self, nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig> packed, Type type,
                          int outputs, int inputs, bool gated, bool dot_product, Grouping grouping) {
        auto data = reinterpret_cast<const char*>(packed.data());
        new (self) Matrix{data, type, outputs, inputs, gated, dot_product, grouping};
        if (packed.size() != self->panels() * self->panel_bytes()) throw std::invalid_argument("wrong packed size");
      });

  nb::class_<Cache>(module, "Cache")
      .def("__init__", [](Cache* self, nb::ndarray<uint8_t, nb::ndim<2>> layer, Type type, Type compute,
                          int block_size, int heads, int head_size, int value_size, int table, int columns, int column) {
        new (self) Cache{reinterpret_cast<char*>(layer.data()), size_t(layer.stride(0)), type, compute, block_size,
                         heads, head_size, value_size, table, columns, column};
        if (layer.shape(1) != size_t(heads) * (block_size / kPanel) * self->slab_bytes()) {
          throw std::invalid_argument("wrong block size");
        }
      });

  nb::class_<State>(module, "State")
      .def("__init__", [](State* self, nb::ndarray<uint8_t, nb::ndim<2>> pool, int floats, int per_block, int first) {
        new (self) State{reinterpret_cast<char*>(pool.data()), size_t(pool.stride(0)), floats, per_block, first};
        if (pool.shape(1) < floats * sizeof(float) * per_block) throw std::invalid_argument("wrong block size");
      });

  bind<AdapterParts>(module, "AdapterParts").def("__init__", [](AdapterParts* self, nb::ndarray<uint8_t, nb::ndim<2>> slots) {
    new (self) AdapterParts{reinterpret_cast<char*>(slots.data()), size_t(slots.stride(0))};
  });

  bind<Lora, AdapterParts, Type, int>(module, "Lora");
  bind<Norm, Vector, float, int>(module, "Norm");
  bind<Activation, Activation::Kind, float, float>(module, "Activation");
  bind<Rotation, std::vector<float>, float>(module, "Rotation");
  bind<Heads, Rows, Norm, Rows, int, bool>(module, "Heads");
  bind<EncoderBounds, std::vector<int>, int, int>(module, "EncoderBounds");
  bind<Bounds, int, int, int, int, int, int, std::vector<int>, int, int, EncoderBounds, int>(module, "Bounds");

  bind<Embed, Matrix, int, Rows>(module, "Embed");
  bind<Angles, std::vector<Rotation>, std::vector<int>, Rows>(module, "Angles");
  bind<Linear, Rows, Norm, Matrix, Vector, Vector, Activation, bool, Rows, Rows, Lora>(module, "Linear");
  bind<AddLora, Lora, Rows, Rows>(module, "AddLora");
  bind<Replaced, Replaced::Kind, AdapterParts, int, Type, Vector, Rows, Rows, Rows>(module, "Replaced");
  bind<LayerNorm, Rows, Vector, Vector, float, Rows>(module, "LayerNorm");
  bind<Elementwise, Elementwise::Kind, Rows, Rows, float, float, int, Activation, Rows>(module, "Elementwise");
  bind<NormRope, Heads, Rows>(module, "NormRope");
  bind<CacheWrite, Heads, Rows, Cache>(module, "CacheWrite");
  bind<Attention, Rows, Cache, float, int, Vector, Rows, bool, bool, Rows, bool>(module, "Attention");
  bind<Concat, Rows, Rows, int, Rows>(module, "Concat");
  bind<Conv, Rows, Vector, Vector, bool, State, Rows>(module, "Conv");
  bind<Scan, Rows, Rows, Rows, Rows, Rows, Vector, Vector, Vector, bool, State, Rows>(module, "Scan");
  bind<Route, Rows, bool, bool, Vector, Vector, int, int, Rows>(module, "Route");
  bind<Experts, Rows, std::vector<Linear>, bool, Rows>(module, "Experts");
  bind<AllGather, int>(module, "AllGather");
  bind<UseRows, bool>(module, "UseRows");
  bind<Outputs, Rows, Rows>(module, "Outputs");
  bind<Pool, Pool::Kind, Rows, Rows>(module, "Pool");
  bind<Splice, Rows>(module, "Splice");

  nb::class_<Program>(module, "Program")
      .def("__init__",
           [](Program* self, const std::string& isa, std::vector<Op> ops, int ops_for_cache, Rows logits, Bounds bounds,
              int threads) { new (self) Program(kernels_named(isa), std::move(ops), ops_for_cache, logits, bounds, threads); })
      .def("share_cores",
           [](Program& self, Bytes table, int slot, std::vector<int> cores) {
             auto claims = reinterpret_cast<CoreClaims::Claim*>(table.data());
             self.share_cores(CoreClaims({claims, table.size() / sizeof *claims}, slot, cores), int(cores.size()));
           })
      .def_rw("all_gather", &Program::all_gather)
      .def("release_cores", &Program::release_cores)
      .def("cores_contended", &Program::cores_contended)
      .def("run",
           [](Program& self, nb::iterable given_chunks, nb::iterable given_sampling) {
             auto chunks = read_chunks(given_chunks);
             auto sampling = read_sampling_rows(given_sampling);
             StepResult result;
             {
               nb::gil_scoped_release released;
               result = self.run(chunks, sampling);
             }
             return nb::make_tuple(to_python(result.sampled), result.broken);
           })
      .def("encode",
           [](Program& self, Ints lengths, Ints ids) {
             nb::gil_scoped_release released;
             self.encode({lengths.data(), lengths.data() + lengths.size()}, {ids.data(), ids.data() + ids.size()});
           })
      .def("sample", [](Program& self, Rows logits, nb::iterable sampling) {
        return to_python(self.sample(logits, read_sampling_rows(sampling)));
      });
}
