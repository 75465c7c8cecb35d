// Runs a Program for foreign.py, so that kernels built for another processor or by another compiler need no Python.
// Usage: driver MEMORY_FILE, with the program and then its steps on standard input.
//
// Every value is decimal words. A struct or a vector is a count and then its parts; a pointer is an offset into
// the file, or -1. A step begins with 1 if it is an encoder's, and otherwise with 0.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <iostream>

#include "program.h"

#if defined(MODEL_AMX)
#include "amx_model.h"
namespace baton::avx512_amx { extern const Kernels kernels; }
#endif

using namespace baton;

const Kernels& find_kernels(const std::string& name) {
#if defined(MODEL_AMX)
  if (name == avx512_amx::kernels.name) return amx_model::install(), avx512_amx::kernels;
#endif
  return kernels_named(name);
}

char* memory;

template <class T>
T read();

struct Next {
  template <class T>
  operator T() const {
    return read<T>();
  }
};

template <class T, size_t... Field>
T read_struct(size_t fields, std::index_sequence<Field...>) {
  if (fields == sizeof...(Field)) return T{(void(Field), Next{})...};
  if constexpr (requires { T{(void(Field), Next{})..., Next{}}; }) {
    return read_struct<T>(fields, std::make_index_sequence<sizeof...(Field) + 1>());
  }
  std::abort();
}

template <size_t Index = 0>
Op read_op(size_t index) {
  if constexpr (Index + 1 < std::variant_size_v<Op>) {
    if (index != Index) return read_op<Index + 1>(index);
  }
  return read<std::variant_alternative_t<Index, Op>>();
}

template <class T>
T read() {
  if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
    std::conditional_t<std::is_floating_point_v<T>, double, uint64_t> word;
    if (!(std::cin >> word)) std::exit(0);
    return T(word);
  } else if constexpr (std::is_pointer_v<T>) {
    int64_t offset = read<int64_t>();
    return offset < 0 ? nullptr : reinterpret_cast<T>(memory + offset);
  } else if constexpr (std::is_same_v<T, Op>) {
    return read_op(read<size_t>());
  } else if constexpr (std::is_aggregate_v<T>) {
    return read_struct<T>(read<size_t>(), std::index_sequence<>());
  } else {
    T items;
    for (size_t left = read<size_t>(); left; left--) items.push_back(read<typename T::value_type>());
    return items;
  }
}

int main(int, char** arguments) {
  int file = open(arguments[1], O_RDWR);
  memory = static_cast<char*>(mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  std::cout.precision(17);

  const Kernels& kernels = find_kernels(read<std::string>());
  Program program{kernels, read<std::vector<Op>>(), read<int>(), read<Rows>(), read<Bounds>(), read<int>()};
  for (;;) {
    if (read<bool>()) {
      auto lengths = read<std::vector<int64_t>>();
      program.encode(lengths, read<std::vector<int64_t>>());
      std::cout << "encoded" << std::endl;
      continue;
    }
    auto chunks = read<std::vector<Chunk>>();
    StepResult result = program.run(chunks, read<std::vector<SamplingRow>>());
    for (const SampledToken& sampled : result.sampled) {
      std::cout << sampled.token << ' ' << sampled.logprob << ' ' << sampled.rank;
      for (auto [token, logprob] : sampled.top) std::cout << ' ' << token << ' ' << logprob;
      std::cout << '\n';
    }
    for (bool broken : result.broken) std::cout << broken << ' ';
    std::cout << std::endl;
  }
}
