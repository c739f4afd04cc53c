// Every operator.
#pragma once

#include "moesaic/activate.h"
#include "moesaic/backward.h"
#include "moesaic/dispatch.h"
#include "moesaic/experts.h"
#include "moesaic/grouped_gemm.h"
#include "moesaic/moe.h"
#include "moesaic/permute.h"
#include "moesaic/route.h"
#include "moesaic/router_logits.h"
