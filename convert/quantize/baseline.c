/* The quantizer's kernels for any processor, on the 128-bit vectors that all of them have. */
#define LANES 4
#define TARGET
#define KERNELS QUANTIZE_BASELINE
#include "convert/quantize/all.h"
