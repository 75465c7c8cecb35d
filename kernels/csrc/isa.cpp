// Instantiates every kernel for the instruction set that BATON_ISA names. It is compiled once for each.
//
// The linker keeps one copy of a template that several objects share, and might keep an AVX-512 copy for a
// processor that cannot run it. So kernels instantiate containers only over types of their own namespace.
#include "attention.h"
#include "cache_write.h"
#include "elementwise.h"
#include "embed.h"
#include "experts.h"
#include "layer_norm.h"
#include "linear.h"
#include "lora.h"
#include "pooling.h"
#include "recurrent.h"
#include "sampler.h"
#include "search.h"

#define BATON_QUOTE(name) #name
#define BATON_NAME(name) BATON_QUOTE(name)

namespace baton {

namespace BATON_ISA {
constexpr Kernels table(const char* name, bool has_matrix_unit) {
  return {name, has_dot_product, has_matrix_unit, look_up, linear, add_lora, layer_norm, elementwise, norm_rope,
          write_cache, attend, conv, scan, route, experts, pool_spans, sample, search};
}
extern const Kernels kernels = table(BATON_NAME(BATON_ISA), false);
}

#if defined(BATON_MATRIX_UNIT)
namespace BATON_MATRIX_UNIT {
extern const Kernels kernels = BATON_ISA::table(BATON_NAME(BATON_MATRIX_UNIT), true);
}
#endif

}  // namespace baton
