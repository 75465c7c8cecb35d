// Instantiates every kernel for the instruction set that BATON_ISA names. It is compiled once for each.
//
// The linker keeps one copy of a template that several objects share, and might keep an AVX-512 copy for a
// processor that cannot run it. So kernels instantiate containers only over types of their own namespace.
#include "attention.h"
#include "cache_write.h"
#include "elementwise.h"
#include "embed.h"
#include "experts.h"
#include "linear.h"
#include "recurrent.h"
#include "sampler.h"
#include "search.h"

#define BATON_QUOTE(name) #name
#define BATON_NAME(name) BATON_QUOTE(name)

namespace baton::BATON_ISA {
extern const Kernels kernels = {BATON_NAME(BATON_ISA), has_dot_product, look_up, linear, elementwise, norm_rope,
                                write_cache, attend, conv, scan, route, experts, sample, search};
}
