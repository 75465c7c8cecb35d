// The ops for which an adapter brings rows of a weight: embeddings, the LM head or a norm's scale.
#pragma once

#include "ops.h"

namespace baton {

// `slots` has an entry for each row. Only embeddings read `tokens`.
void run_replaced(const Kernels& kernels, ThreadPool& pool, const Replaced& op, std::span<const int> slots,
                  std::span<const int> tokens);

}  // namespace baton
